"""Decides, in each process of a node, whether a dependency comes from the kit or from the user.

In a kit, each of Roost's packages calls `activate` as it is imported. It changes `sys.meta_path`.

- Roost's own programs, such as the raylet and `roost`, get every dependency from the kit.
- Any other process runs user code, and its `import` gives the user's package. Roost shares that
  one, and the kit supplies only what is missing.
- If the user's is older than Roost needs, Roost gets the kit's in `private_imports`.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder

_KIT = __file__.removesuffix("/path/roost/kit/imports.py")
_LIB = f"{_KIT}/lib"
# Those of the raylet's modules that run user code.
_WORKERS = "roost_raylet.processes."
# Serve passes these packages' objects to and from the user's application, so two would not mix.
_ALWAYS_SHARED = ("starlette", "anyio")
_INSTALLED = re.compile(r"([\w.]+)-(\d+(?:\.\d+)*).*\.(?:dist|egg)-info")


class KitFinder:
    """Finds some of the kit's top-level modules, and what is inside them."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        *parents, _ = name.split(".")
        if name.partition(".")[0] not in self._names:
            return None
        folder = os.path.join(_LIB, *parents)
        # The kit adds to a namespace such as `google`, but never to a package of the user's.
        if parents and os.path.exists(f"{folder}/__init__.py") and folder not in (path or ()):
            return None
        return PathFinder.find_spec(name, [folder])


class MissingFinder(KitFinder):
    """Finds what the user lacks, as if the kit came last on `sys.path`.

    It goes before the standard finder, which would take any folder named `grpc` for that package.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        kits = super().find_spec(name, path)
        if not (kits and (found := PathFinder.find_spec(name, path))):
            return kits
        # A namespace has no origin. The user's `google` has packages that the kit's lacks.
        return kits if kits.origin and found.origin in (None, kits.origin) else None


def activate() -> None:
    """Make the kit's dependencies available to this process, unless that has been done."""
    if any(isinstance(finder, KitFinder) for finder in sys.meta_path):
        return
    with open(f"{_KIT}/kit.json", "rb") as file:
        packages = json.load(file)["packages"]
    names = {name for package in packages.values() for name in package["modules"]}
    main = _roosts_main_module()
    if main.startswith("roost_") and not main.startswith(_WORKERS):
        # A .pth file may have imported the user's.
        for loaded in [name for name in sys.modules if name.partition(".")[0] in names]:
            del sys.modules[loaded]
        sys.meta_path.insert(0, KitFinder(names))
        return
    versions, missing, too_old = _users_versions(), set(), set()
    for name, package in packages.items():
        if name not in versions:
            missing.update(package["modules"])
        elif versions[name] < package["floor"] and name not in _ALWAYS_SHARED:
            too_old.update(package["modules"])
    sys.meta_path.insert(0, MissingFinder(missing))
    if too_old:
        from roost.kit.private_imports import PrivateImports

        private = PrivateImports(too_old, KitFinder(too_old), sys.meta_path[0])
        sys.meta_path.insert(0, private)
        if main:
            vars(sys.modules["__main__"])["__builtins__"] = private.builtins


def _roosts_main_module() -> str:
    """Return the module of Roost's that `python -m` is about to run, if there is one."""
    if sys.argv[:1] != ["-m"]:
        return ""
    module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return module if os.path.isdir(f"{_KIT}/path/{module.partition('.')[0]}") else ""


def _users_versions() -> dict[str, list[int]]:
    """Return the version of each package on `sys.path`, with zeros after it, by name.

    This reads folders' names, as `importlib.metadata` would take longer than `import roost`.
    """
    versions: dict[str, list[int]] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for found in filter(None, map(_INSTALLED.fullmatch, os.listdir(folder))):
                name = found[1].lower().replace("_", "-").replace(".", "-")
                versions.setdefault(name, [*map(int, found[2].split(".")), 0, 0])
    return versions
