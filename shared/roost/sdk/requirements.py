"""The `pip` and `uv` entries of a runtime environment, in each of their forms."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roost.sdk.protocol.environments import Packages

MAX_FILE_BYTES = 2**20
_MAX_FILES = 100
_OPTIONS = {"pip": "pip_install_options", "uv": "uv_pip_install_options"}
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[\s=]+)([^$:]+)")
_COMMENT = re.compile(r"(^|\s)#.*")


def checked(tool: str, given: Any) -> dict[str, Any]:
    """In the form of a dict, with any requirements file read."""
    where = f"runtime_env[{tool!r}]"
    entry = dict(given) if isinstance(given, Mapping) else {"packages": given}
    kinds = {f"{tool}_check": bool, _OPTIONS[tool]: list, f"{tool}_version": str}
    for key, value in entry.items():
        if key == "uv_version":
            raise NotImplementedError(f"Roost does not support {where}[{key!r}]: it has its own uv")
        if key != "packages" and key not in kinds:
            raise ValueError(f"unknown key {key!r} in {where}; it takes {['packages', *kinds]}")
        if not isinstance(value, kinds.get(key, object)):
            raise TypeError(f"{where}[{key!r}] must be a {kinds[key].__name__}, not {value!r}")
    if "packages" not in entry:
        raise ValueError(f"{where} needs the key 'packages'")
    packages = entry["packages"]
    if isinstance(packages, str | os.PathLike):
        packages = _read(Path(packages), set())
    if not isinstance(packages, list | tuple):
        kind = type(packages).__name__
        raise TypeError(f"{where} takes a list of packages or a file's path, not a {kind}")
    for word in (*packages, *entry.get(_OPTIONS[tool], ())):
        if not isinstance(word, str):
            raise TypeError(f"{where} holds {word!r}, which is not a str")
        if "\0" in word or word.encode(errors="replace").decode() != word:
            raise ValueError(f"{where} holds a character that cannot be in a requirement")
    return entry | {"packages": list(dict.fromkeys(packages))}


def to_packages(tool: str, entry: Mapping[str, Any]) -> Packages | None:
    if not (lines := entry["packages"]):
        return None
    pinned = [f"pip{entry['pip_version']}"] if "pip_version" in entry else []
    options = tuple(entry.get(_OPTIONS[tool], ()))
    return Packages(tool, (*lines, *pinned), options, entry.get(f"{tool}_check", False))


def to_entry(packages: Packages) -> dict[str, Any]:
    entry = {"packages": list(packages.requirements), f"{packages.tool}_check": packages.check}
    if packages.options:
        entry[_OPTIONS[packages.tool]] = list(packages.options)
    return entry


def _read(path: Path, seen: set[Path]) -> list[str]:
    """The files that it includes are read too, since other machines will not have them."""
    from roost.config.encodings import decode

    if not os.path.isfile(path):
        raise ValueError(
            f"the requirements file {path} does not exist; a package's name goes in a list"
        )
    if path.resolve() in seen:
        return []
    seen.add(path.resolve())
    if len(seen) > _MAX_FILES:
        raise ValueError(f"{path} is past the limit of {_MAX_FILES} requirements files")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        text = decode(path.read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read the requirements file {path}: {error.strerror}") from None
    uncommented = "\n".join(_COMMENT.sub("", line) for line in text.splitlines())
    lines: list[str] = []
    for line in map(str.strip, uncommented.replace("\\\n", " ").splitlines()):
        if included := _INCLUDE.fullmatch(line):
            lines += _read(path.parent / included[1], seen)
        elif line:
            lines.append(line)
    return lines
