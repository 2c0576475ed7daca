"""Checks the `pip` and `uv` entries of a runtime environment, and reads the files that they name.

An entry is a list of requirements, the path of a requirements file, or a dict. `runtime_env` calls
it where the entry is given, and a node's installer for the files that only its lines name.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 2**20
_MAX_FILES = 100
OPTIONS = {"pip": "pip_install_options", "uv": "uv_pip_install_options"}
_PATH = r"""[\s=]*(?P<quote>["']?)(?P<path>[^$:]+?)(?P=quote)"""
_INCLUDE = re.compile(rf"(?:-r|--requirements?|(?P<constrains>-c|--constraints?)){_PATH}")
FIND_LINKS = re.compile(rf"(?:-f|--find-links){_PATH}")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
# The private key under which an entry keeps the lines of the constraints files that it named.
CONSTRAINTS = "_constraints"
_COMMENT = re.compile(r"(^|\s)#.*")


def checked(tool: str, given: Any) -> dict[str, Any]:
    """Return a user's entry for `tool` as a checked dict, with any requirements file read."""
    where = f"runtime_env[{tool!r}]"
    entry = dict(given) if isinstance(given, Mapping) else {"packages": given}
    kinds = {f"{tool}_check": bool, OPTIONS[tool]: list, f"{tool}_version": str}
    # An entry may have been checked before, but one from a client of the GCS can have anything.
    if not isinstance(constraints := entry.get(CONSTRAINTS, []), list):
        raise TypeError(f"{where}[{CONSTRAINTS!r}] must be a list")
    for key, value in entry.items():
        if key == "uv_version":
            raise NotImplementedError(f"Roost does not support {where}[{key!r}]: it has its own uv")
        if key not in ("packages", CONSTRAINTS) and key not in kinds:
            raise ValueError(f"unknown key {key!r} in {where}; it takes {['packages', *kinds]}")
        if not isinstance(value, kinds.get(key, object)):
            raise TypeError(f"{where}[{key!r}] must be a {kinds[key].__name__}, not {value!r}")
    if "packages" not in entry:
        raise ValueError(f"{where} needs the key 'packages'")
    packages = entry["packages"]
    if isinstance(packages, str | os.PathLike):
        reader = RequirementsReader({})
        reader.read(Path(packages), reader.requirements)
        packages = reader.requirements
        if reader.constraints:
            entry[CONSTRAINTS] = reader.constraints
    if not isinstance(packages, list | tuple):
        kind = type(packages).__name__
        raise TypeError(f"{where} takes a list of packages or a file's path, not a {kind}")
    for word in (*packages, *constraints, *entry.get(OPTIONS[tool], ())):
        if not isinstance(word, str):
            raise TypeError(f"{where} holds {word!r}, which is not a str")
        if "\0" in word or word.encode(errors="replace").decode() != word:
            raise ValueError(f"{where} holds a character that cannot be in a requirement")
    return entry | {"packages": list(dict.fromkeys(packages))}


def expand(line: str, variables: Mapping[str, str]) -> str:
    """Substitute variables in a line as pip does: only the form `${NAME}`, and only if set."""
    return _VARIABLE.sub(lambda found: variables.get(found[1], found[0]), line)


class RequirementsReader:
    """Collects lines of requirements and of constraints, following `-r` and `-c`.

    A relative path starts in the folder of the file that names it.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.requirements: list[str] = []
        self.constraints: list[str] = []
        self._variables = variables
        self._seen: set[tuple[Path, bool]] = set()

    def read(self, path: Path, into: list[str]) -> None:
        """Add a file's lines to `into`, unless that has been done already."""
        key = path.resolve(), into is self.constraints
        if key not in self._seen:
            self._seen.add(key)
            if len(self._seen) > _MAX_FILES:
                raise ValueError(f"{path} is past the limit of {_MAX_FILES} requirements files")
            self.add(_lines_of(path), path.parent, into)

    def add(self, lines: Iterable[str], folder: Path, into: list[str]) -> None:
        """Add lines from a file in `folder` to `into`, which is one of this reader's lists."""
        for line in (_COMMENT.sub("", each).strip() for each in lines):
            expanded = expand(line, self._variables)
            if included := _INCLUDE.fullmatch(expanded):
                kind = self.constraints if included["constrains"] else into
                self.read(folder / included["path"], kind)
            elif links := FIND_LINKS.fullmatch(expanded):
                # pip also looks for the folder beside the file. Both paths are kept, as another
                # machine may have only the relative one.
                beside = os.path.abspath(folder / links["path"])
                places = [links["path"]]
                if os.path.exists(beside):
                    places.insert(0, beside)
                self.requirements += [f"-f {shlex.quote(each)}" for each in dict.fromkeys(places)]
            elif line.startswith("-"):
                # An option applies to the whole installation, whichever file has it.
                self.requirements.append(line)
            elif line:
                into.append(line)


def _lines_of(path: Path) -> list[str]:
    """Return a requirements file's lines, with comments removed and continued lines joined."""
    from roost.config.encodings import decode

    if not os.path.isfile(path):
        raise ValueError(
            f"the requirements file {path} does not exist; a package's name goes in a list"
        )
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        text = decode(path.read_bytes(), str(path))
    except OSError as error:
        raise ValueError(f"cannot read the requirements file {path}: {error.strerror}") from None
    uncommented = "\n".join(_COMMENT.sub("", line) for line in text.splitlines())
    return uncommented.replace("\\\n", " ").splitlines()
