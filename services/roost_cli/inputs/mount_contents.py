"""Lists the files of a launcher file's mounts as rsync would, and writes their archive.

Mount number N is the archive's folder N, which holds its content or its one file.
"""

import gzip
import io
import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from roost.config.cluster_config import FileMount, FileMounts
from roost.config.encodings import decode
from roost.config.findings import Finding, error_finding, warning
from roost.core.model.errors import InvalidInput
from roost.sdk.runtime_env.archives import Member, TooLarge, within_limits

_SIZE_FIX = "Leave some out with rsync_exclude, or fetch them from a bucket in setup_commands."

# True for a name inside the archive that is to be left out. A folder's name ends with a slash.
_Rule = Callable[[str], bool]


class MountContents(NamedTuple):
    """Where each mount goes on a node, the files of them all, and what is wrong with those."""

    targets: list[str]
    members: tuple[Member, ...]
    findings: list[Finding]


def list_contents(file_mounts: FileMounts) -> MountContents:
    """List what the mounts hold. It stops at the first file past the limits."""
    targets: list[str] = []
    findings: list[Finding] = []
    members: tuple[Member, ...] = ()
    # Unlike git, rsync ties a pattern to the top only if it starts with a slash.
    excludes = [each if each[0] == "/" else f"**/{each}" for each in file_mounts.excludes if each]
    for mount in file_mounts.mounts:
        source, place = os.path.expanduser(mount.source), mount.location
        if not (os.path.isdir(source) or os.path.isfile(source)):
            findings.append(_missing(mount))
            continue
        found = _members(source, f"{len(targets)}/", excludes, file_mounts.filter_files)
        try:
            members = within_limits((each for part in (members, found) for each in part), "it")
        except TooLarge as error:
            message = f"{place.name} takes the files for the nodes too far: {error}"
            return MountContents([], (), [*findings, error_finding(place, message, _SIZE_FIX)])
        except OSError as error:
            message = f"{place.name} cannot be read: {error.filename}: {error.strerror}"
            findings.append(error_finding(place, message, "Make it readable, or exclude it."))
        targets.append(_target(mount.target, source))
    return MountContents(targets, members, findings)


def _missing(mount: FileMount) -> Finding:
    path = os.path.abspath(os.path.expanduser(mount.source))
    message = f"{mount.location.name} is {mount.source}, and there is no file or folder {path}"
    if mount.optional:
        return warning(mount.location, message, "Create it and run `roost apply`, or remove it.")
    return error_finding(mount.location, message, "Correct it: it is read on this machine.")


def _target(target: str, source: str) -> str:
    """Return the path on a node, which ends with a slash if and only if the mount is a folder."""
    if os.path.isdir(source):
        return f"{target.rstrip('/')}/"
    return target + os.path.basename(source) if target.endswith("/") else target


def _members(
    source: str, prefix: str, excludes: list[str], filter_files: tuple[str, ...]
) -> Iterator[Member]:
    """Yield one mount's members. Links inside it stay links, as under rsync."""
    real = os.path.realpath(source)
    if os.path.isdir(real):
        yield _member(prefix, real)
        yield from _walk(real, prefix, [_rule(excludes, prefix)], filter_files)
    else:
        yield _member(prefix + os.path.basename(source), real)


def _walk(
    folder: str, prefix: str, rules: list[_Rule], filter_files: tuple[str, ...]
) -> Iterator[Member]:
    for path in (Path(folder, name) for name in filter_files):
        if path.is_file():
            rules = [*rules, _rule(decode(path.read_bytes(), str(path)).splitlines(), prefix)]
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        name = f"{prefix}{entry.name}{'/' * is_folder}"
        # Sockets and pipes have no content to carry.
        has_content = is_folder or entry.is_symlink() or entry.is_file()
        if has_content and not any(excluded(name) for excluded in rules):
            yield _member(name, entry.path)
            if is_folder:
                yield from _walk(entry.path, name, rules, filter_files)


def _member(name: str, path: str) -> Member:
    found = os.lstat(path)
    is_file = stat.S_ISREG(found.st_mode)
    if is_file:
        # An unreadable file fails here, where the mount is known.
        open(path, "rb").close()
    return Member(name, path, found.st_size * is_file, found.st_mode, ())


def _rule(patterns: list[str], prefix: str) -> _Rule:
    """Return a test for gitignore patterns under `prefix`. A broken pattern matches nothing."""
    spec = GitIgnoreSpec.from_lines([])
    for pattern in patterns:
        try:
            spec += GitIgnoreSpec.from_lines([pattern])
        except ValueError:
            continue
    return lambda name: spec.match_file(name.removeprefix(prefix))


def archive_of(members: tuple[Member, ...]) -> bytes:
    """Return a tar.gz file of the members. It has no dates, so equal content gives equal bytes."""
    content = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=content, mode="wb", compresslevel=1, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for each in members:
            info = tarfile.TarInfo(each.name)
            info.mode, info.size = each.mode & 0o777, each.size_bytes
            try:
                if stat.S_ISREG(each.mode):
                    with open(each.path, "rb") as file:
                        archive.addfile(info, file)
                    continue
                info.type = tarfile.DIRTYPE
                if stat.S_ISLNK(each.mode):
                    info.type, info.linkname = tarfile.SYMTYPE, os.readlink(each.path)
                archive.addfile(info)
            except OSError as error:
                raise InvalidInput(f"{each.path} changed as it was being packed: {error}") from None
    return content.getvalue()
