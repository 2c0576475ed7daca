"""Packs what this Python has installed into zip files for nodes. `contents` calls it."""

import contextlib
import hashlib
import marshal
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import metadata, resources
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source, find_spec
from pathlib import Path
from typing import IO, NamedTuple

from roost._version import __version__

_PACKAGES = (
    *("roost", "roost_autoscaler", "roost_cli", "roost_dashboard", "roost_gcs", "roost_raylet"),
    "roost_supervisor",
)
# The end of each package's `__init__.py` in a kit, so that no other installation pays for it.
_ACTIVATION = b'\n__import__("roost.kit.imports").kit.imports.activate()\n'
# The header of bytecode that is used whatever its source's date, which unpacking changes.
_UNCHECKED_BYTECODE = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
_UNUSED_SUFFIXES = (".pyc", ".pyi", ".pth")
_PROGRAMS = {
    "run": resources.files("roost.kit").joinpath("run.sh").read_text(),
    "bin/roost": '#!/bin/sh\nexec "${0%/bin/roost}/run" roost_cli "$@"\n',
    # For an image that has only `python3`. This folder comes last on PATH.
    "lib/bin/python": (
        '#!/bin/sh\nread -r python <"${0%/lib/bin/python}/python-path"\nexec "$python" "$@"\n'
    ),
}


class KitArchive(NamedTuple):
    """An open zip file. Those that are packed here have no name, and so end with the process."""

    file: IO[bytes]
    sha256: str
    # The top-level modules in it.
    modules: list[str]


def read_archive(file: IO[bytes]) -> KitArchive:
    with zipfile.ZipFile(file) as archive:
        code = [name for name in archive.namelist() if name.endswith((".py", ".so"))]
    tops = {name.partition("/")[0] if "/" in name else name.partition(".")[0] for name in code}
    file.seek(0)
    sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    return KitArchive(file, sha256, sorted(filter(str.isidentifier, tops)))


def pack_roost() -> KitArchive:
    """Return the Roost that runs here, even from a checkout, laid out for the top of a kit."""
    with _new_archive() as (archive, file):
        for name, text in _PROGRAMS.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o755 << 16
            archive.writestr(entry, text)
        # With this, an environment that asks for `roost` gets nothing from an index.
        archive.writestr(
            f"path/roost-{__version__}.dist-info/METADATA",
            f"Metadata-Version: 2.1\nName: roost\nVersion: {__version__}\n",
        )
        for package in _PACKAGES:
            spec = find_spec(package)
            if not (spec and spec.origin):
                raise FileNotFoundError(f"this installation of Roost lacks {package}")
            first = Path(spec.origin)
            archive.writestr(f"path/{package}/{first.name}", first.read_bytes() + _ACTIVATION)
            for path in sorted(set(first.parent.rglob("*")) - {first}):
                _add(archive, path, f"path/{package}/{path.relative_to(first.parent)}")
    return read_archive(file)


def pack_installed(installed: metadata.Distribution) -> KitArchive:
    """Return an installed package as a wheel would have it, and with its bytecode."""
    with _new_archive() as (archive, file):
        for listed in installed.files or ():
            path = Path(listed.locate())
            if listed.parts[0] != "..":
                _add(archive, path, str(listed))
            elif listed.parent.name == "bin" and _is_binary(path):
                archive.write(path, f"{installed.name}.data/scripts/{listed.name}")
    return read_archive(file)


@contextlib.contextmanager
def _new_archive() -> Iterator[tuple[zipfile.ZipFile, IO[bytes]]]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    # The first node waits for this, so it is the fastest level.
    with zipfile.ZipFile(
        file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        yield archive, file


def _add(archive: zipfile.ZipFile, path: Path, name: str) -> None:
    """Add a file, and a module's bytecode, which spares each node seconds of compiling."""
    if path.suffix in _UNUSED_SUFFIXES or not path.is_file():
        return
    archive.write(path, name)
    if path.suffix == ".py":
        with contextlib.suppress(SyntaxError):
            code = SourceFileLoader(name, str(path)).get_code(name)
            archive.writestr(cache_from_source(name), _UNCHECKED_BYTECODE + marshal.dumps(code))


def _is_binary(path: Path) -> bool:
    """True for a program such as uv. A script would name this machine's Python."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(2) != b"#!"
    return False
