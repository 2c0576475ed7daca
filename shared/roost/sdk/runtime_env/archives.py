"""Packs folders into the zip files in which they travel, and unpacks those safely.

The process that submits work lists and packs, within limits of size. A node's installer checks and
unpacks.
"""

import io
import os
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from roost.config.encodings import decode

MAX_BYTES = 512 * 2**20
MAX_FILES = 100_000
_IGNORE_FILES = (".gitignore", ".rayignore")
_ENCRYPTED_FLAG = 0x1

# True for a name inside the archive that is to be left out. A folder's name ends with a slash.
Excluded = Callable[[str], bool]


class TooLarge(ValueError):
    """The files are past the limit on their number or total size."""


class Member(NamedTuple):
    """A file or folder to pack. Equal members are taken to have equal content."""

    name: str
    path: str
    size_bytes: int
    mode: int
    # The device and the inode, and for a file the times of its last changes.
    version: tuple[int, ...]


def member(name: str, path: str) -> Member:
    """Return the member for the file or folder at `path`, to be called `name` in the archive."""
    found = os.stat(path)
    version = found.st_dev, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
    if stat.S_ISDIR(found.st_mode):
        return Member(f"{name}/", path, 0, found.st_mode, version[:2])
    return Member(name, path, found.st_size, found.st_mode, version)


def walk(folder: str, excludes: Sequence[str], prefix: str = "") -> Iterator[Member]:
    """Yield the members under `folder` that `excludes` and the ignore files do not leave out.

    Their names start with `prefix`. Links are followed, unless they lead back to a folder above.
    """
    top = member(prefix.rstrip("/"), folder)
    if prefix:
        yield top
    yield from _walk(folder, prefix, [_matcher(excludes, prefix)], {top.version})


def within_limits(
    members: Iterable[Member], what: str, max_bytes: int = MAX_BYTES, max_files: int = MAX_FILES
) -> tuple[Member, ...]:
    """Return the members, or raise TooLarge, whose message calls them `what`.

    It stops at the first file past a limit, so a huge folder is refused at once.
    """
    listed: list[Member] = []
    total_bytes = 0
    for each in members:
        listed.append(each)
        total_bytes += each.size_bytes
        if len(listed) > max_files:
            raise TooLarge(f"{what} has more than the limit of {max_files:,} files")
        if total_bytes > max_bytes:
            largest = max(listed, key=lambda one: one.size_bytes)
            raise TooLarge(
                f"{what} is larger than the limit of {max_bytes // 2**20} MiB "
                f"({largest.name} alone has {largest.size_bytes / 2**20:,.1f} MiB)"
            )
    return tuple(listed)


def pack(members: Iterable[Member], compression: int = zipfile.ZIP_STORED) -> memoryview:
    """Return a zip file of the members. It has no dates, so equal content gives equal bytes."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for each in members:
            info = zipfile.ZipInfo(each.name)
            executable = 0o755 if each.mode & stat.S_IXUSR else 0o644
            info.external_attr = (stat.S_IFMT(each.mode) | executable) << 16
            if info.is_dir():
                archive.writestr(info, b"")
                continue
            info.compress_type = compression
            with open(each.path, "rb") as source, archive.open(info, "w") as target:
                shutil.copyfileobj(source, target)
    return content.getbuffer()


def check(archive: zipfile.ZipFile, what: str) -> None:
    """Refuse an archive that would write outside its folder, or expand past the limits.

    The stated sizes can be trusted, because zipfile reads no further than they say.
    """
    for info in archive.infolist():
        path = PurePosixPath(info.filename.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{what} holds {info.filename!r}, which is outside its folder")
        if stat.S_ISLNK(info.external_attr >> 16):
            raise ValueError(f"{what} holds the link {info.filename!r}: pack the file itself")
        if info.flag_bits & _ENCRYPTED_FLAG:
            raise ValueError(f"{what} is encrypted")
    within_limits((Member(i.filename, "", i.file_size, 0, ()) for i in archive.infolist()), what)


def unpack(content: bytes | memoryview, folder: Path, what: str) -> None:
    """Check a zip file, and extract it into a new folder. Executable files stay executable."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check(archive, what)
        folder.mkdir()
        for info in archive.infolist():
            path = archive.extract(info, folder)
            if info.external_attr >> 16 & stat.S_IXUSR:
                os.chmod(path, 0o755)


def _walk(
    folder: str, prefix: str, rules: list[Excluded], above: set[tuple[int, ...]]
) -> Iterator[Member]:
    """Yield one folder's members. `above` identifies the folders that led to it."""
    for name in _IGNORE_FILES:
        path = Path(folder, name)
        if path.is_file():
            lines = decode(path.read_bytes(), str(path)).splitlines()
            rules = [*rules, _matcher(filter(_is_pattern, lines), prefix)]
    with os.scandir(folder) as entries:
        # Sockets, pipes and links to nothing have no content to carry.
        found = [each for each in entries if os.path.isfile(each) or os.path.isdir(each)]
    for entry in sorted(found, key=lambda each: each.name):
        name = prefix + entry.name
        if any(excluded(f"{name}/" if entry.is_dir() else name) for excluded in rules):
            continue
        each = member(name, entry.path)
        if not entry.is_dir():
            yield each
        elif each.version not in above:
            yield each
            yield from _walk(entry.path, each.name, rules, above | {each.version})


def _is_pattern(line: str) -> bool:
    """True if a line of an ignore file is valid. To git, a broken line matches nothing."""
    try:
        _matcher([line], "")
    except ValueError:
        return False
    return True


def _matcher(patterns: Iterable[str], prefix: str) -> Excluded:
    """Return a test for gitignore patterns that are relative to the folder `prefix`."""
    from pathspec import GitIgnoreSpec

    spec = GitIgnoreSpec.from_lines(patterns)
    return lambda name: spec.match_file(name.removeprefix(prefix))
