"""Chooses the archives of a node's kit: Roost, and the versions of its dependencies that run here.

A dependency is packed from this installation if that suits the node's Python and platform. If not,
it is a wheel from ROOST_KIT_WHEELS, or else one that pip downloads. So a node needs no index.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import msgspec
from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from roost.kit.bootstrap import KitFailure
from roost.system.failure_summary import summarize_failure
from roost_autoscaler.kits.archives import KitArchive, pack_installed, pack_roost, read_archive

WHEELS_VARIABLE = "ROOST_KIT_WHEELS"
# Only the solver of `roost plan` needs it, and it is half as large as all the rest. So only the
# head gets it, and in any version, as each suits few versions of Python.
_NUMPY = "numpy"
_DOWNLOAD_TIMEOUT_S = 300
_OLD_PLATFORM_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class NodePlatform(msgspec.Struct, frozen=True):
    """What a node's bootstrap says of it."""

    python: Annotated[str, msgspec.Meta(pattern=r"^3\.\d{1,2}\.\d{1,3}\w{0,8}\+?$")]
    # `cpython`, and then any flags, such as `t` for a free-threaded build.
    abi: Annotated[str, msgspec.Meta(pattern=r"^\w{1,20}$")]
    machine: Annotated[str, msgspec.Meta(pattern=r"^\w{1,20}$")]
    # Empty for musl.
    glibc: Annotated[str, msgspec.Meta(pattern=r"^(2\.\d{1,2}(\.\d+)?)?$")]
    head: bool

    def __str__(self) -> str:
        libc = f"glibc {self.glibc}" if self.glibc else "musl"
        return f"Python {self.minor} ({self.abi}) on {self.machine} with {libc}"

    @property
    def minor(self) -> str:
        return ".".join(self.python.split(".")[:2])

    @property
    def abi_tag(self) -> str:
        return f"cp{self.minor.replace('.', '')}{self.abi.removeprefix('cpython')}"

    def platform_tags(self) -> list[str]:
        if not self.glibc:
            return [f"musllinux_1_{minor}_{self.machine}" for minor in (2, 1)]
        minors = range(int(self.glibc.split(".")[1]), 4, -1)
        old_names = [_OLD_PLATFORM_NAMES[each] for each in minors if each in _OLD_PLATFORM_NAMES]
        names = [*(f"manylinux_2_{each}" for each in minors), *old_names]
        return [f"{name}_{self.machine}" for name in names]

    def wheel_tags(self) -> set[tags.Tag]:
        version, platforms = Version(self.minor).release, self.platform_tags()
        return {
            *tags.cpython_tags(version, [self.abi_tag], platforms),
            *tags.compatible_tags(version, None, platforms),
        }


@dataclass
class _Dependency:
    """One package of a kit, and its installation here if it has one."""

    name: str
    installed: metadata.Distribution | None
    # The oldest version that Roost and the kit's other packages accept.
    floor: Version = field(default_factory=lambda: Version("0"))
    extras: set[str] = field(default_factory=set)

    @property
    def requirement(self) -> Requirement:
        if self.installed and self.name != _NUMPY:
            return Requirement(f"{self.name}=={self.installed.version}")
        return Requirement(f"{self.name}>={self.floor}")


class KitContents:
    """Makes kits, one at a time, and keeps their archives. Its calls block."""

    def __init__(self) -> None:
        # Every archive, by its hash.
        self.archives: dict[str, KitArchive] = {}
        self._roost: KitArchive | None = None
        self._installed: dict[str, KitArchive] = {}
        self._wheels: dict[str, KitArchive] = {}
        self._lock = threading.Lock()

    def manifest(self, node: NodePlatform) -> dict[str, Any]:
        """Return the list of a node's kit, or raise `KitFailure` if there can be none."""
        if not node.abi.startswith("cpython"):
            raise KitFailure("NO_KIT", f"it has {node}. Use an image with CPython")
        wanted, usable = _dependencies(node), node.wheel_tags()
        with self._lock:
            if folder := os.environ.get(WHEELS_VARIABLE):
                self._open_wheels(Path(folder), wanted, usable)
            missing = [each for each in wanted if not self._has(each, usable)]
        if missing:
            with tempfile.TemporaryDirectory() as folder:
                _download(missing, node, folder)
                with self._lock:
                    self._open_wheels(Path(folder), missing, usable)
        with self._lock:
            self._roost = own = self._roost or pack_roost()
            manifest: dict[str, Any] = {"archives": {own.sha256: ""}, "packages": {}}
            self.archives[own.sha256] = own
            for each in wanted:
                if (archive := self._find(each, usable)) is None:
                    raise KitFailure("NO_KIT", f"no wheel of {each.requirement} suits {node}")
                self.archives[archive.sha256] = archive
                manifest["archives"][archive.sha256] = "lib"
                package = {"modules": archive.modules, "floor": each.floor.release}
                manifest["packages"][each.name] = package
        return manifest

    def _has(self, wanted: _Dependency, usable: set[tags.Tag]) -> bool:
        has_wheel = any(_suits(name, wanted, usable) for name in self._wheels)
        return has_wheel or bool(_tags_of(wanted.installed) & usable)

    def _find(self, wanted: _Dependency, usable: set[tags.Tag]) -> KitArchive | None:
        if (installed := wanted.installed) and _tags_of(installed) & usable:
            if wanted.name not in self._installed:
                self._installed[wanted.name] = pack_installed(installed)
            return self._installed[wanted.name]
        suited = (each for name, each in self._wheels.items() if _suits(name, wanted, usable))
        return next(suited, None)

    def _open_wheels(self, folder: Path, wanted: list[_Dependency], usable: set[tags.Tag]) -> None:
        for path in folder.glob("*.whl"):
            if path.name not in self._wheels and any(_suits(path.name, w, usable) for w in wanted):
                self._wheels[path.name] = read_archive(path.open("rb"))


def _dependencies(node: NodePlatform) -> list[_Dependency]:
    """Return all that Roost needs on this node, by the metadata of what is installed here."""
    environment = {
        "python_version": node.minor,
        "python_full_version": node.python.rstrip("+"),
        "platform_machine": node.machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    found: dict[str, _Dependency] = {}
    unread = [(_roosts_requirements(), "")]
    while unread:
        requirements, extra = unread.pop()
        for needed in map(Requirement, requirements):
            if needed.marker and not needed.marker.evaluate(environment | {"extra": extra}):
                continue
            if (name := canonicalize_name(needed.name)) not in found:
                found[name] = _Dependency(name, next(iter(metadata.distributions(name=name)), None))
            each = found[name]
            for bound in needed.specifier:
                if bound.operator in (">=", ">", "==", "~="):
                    each.floor = max(each.floor, Version(bound.version.removesuffix(".*")))
            if each.installed:
                new_extras = {"", *needed.extras} - each.extras
                unread += [(each.installed.requires or [], new) for new in new_extras]
                each.extras |= new_extras
    return [each for each in found.values() if node.head or each.name != _NUMPY]


def _roosts_requirements() -> list[str]:
    """Return Roost's own. A checkout's metadata is as old as its last install, so is not read."""
    with contextlib.suppress(FileNotFoundError, KeyError):
        file = Path(__file__).parents[3] / "pyproject.toml"
        if (project := tomllib.loads(file.read_text())["project"])["name"] == "roost":
            return list(project["dependencies"])
    return metadata.requires("roost") or []


def _tags_of(installed: metadata.Distribution | None) -> set[tags.Tag]:
    """Return where an installed package runs. One that conda or this machine built runs nowhere."""
    if not (installed and installed.read_text("RECORD")):
        return set()
    lines = (installed.read_text("WHEEL") or "").splitlines()
    texts = [line.removeprefix("Tag:").strip() for line in lines if line.startswith("Tag:")]
    return {tag for text in texts for tag in tags.parse_tag(text)}


def _suits(file_name: str, wanted: _Dependency, usable: set[tags.Tag]) -> bool:
    try:
        name, version, _, its_tags = parse_wheel_filename(file_name)
    except InvalidWheelFilename:
        return False
    return (
        name == wanted.name and version in wanted.requirement.specifier and bool(its_tags & usable)
    )


def _download(missing: Collection[_Dependency], node: NodePlatform, folder: str) -> None:
    """Fill a folder with wheels for the node, from the index that pip is set up to use here."""
    command = [sys.executable, "-P", "-m", "pip", "download", "--quiet", "--no-deps", "--no-input"]
    command += ["--disable-pip-version-check", "--no-cache-dir", "--retries=1", "--timeout=15"]
    command += ["--only-binary=:all:", f"--python-version={node.minor}", f"--abi={node.abi_tag}"]
    command += [f"--dest={folder}", *(f"--platform={each}" for each in node.platform_tags())]
    command += [str(each.requirement) for each in missing]
    try:
        subprocess.run(
            command, capture_output=True, text=True, timeout=_DOWNLOAD_TIMEOUT_S, check=True
        )
        return
    except subprocess.TimeoutExpired:
        problem = f"it took over {_DOWNLOAD_TIMEOUT_S} s"
    except subprocess.CalledProcessError as error:
        problem = summarize_failure(error.stderr.strip().rpartition("\n")[2])
    names = ", ".join(sorted(each.name for each in missing))
    raise KitFailure(
        "NO_KIT",
        f"it has {node}, for which the autoscaler lacks {names}, and its pip failed: {problem}. "
        f"Use another image, or put their wheels in a folder that {WHEELS_VARIABLE} names",
    )
