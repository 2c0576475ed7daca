"""Gives Roost the kit's version of a package, in a process whose user has an older one.

Both versions are then loaded under one name. `sys.modules` has the user's. Roost's modules, and the
kit's, get an `__import__` of their own, which keeps the private ones elsewhere. Extension modules
look for their package in `sys.modules` as they load, so for the time of a first import the two sets
change places. Another thread that imports the same name just then may get the kit's version.
"""

import builtins
import contextlib
import io
import pickle
import pkgutil
import re
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

_PICKLER = "cloudpickle"
_NAMES_PICKLER = re.compile(_PICKLER.encode())
_ROOSTS_PACKAGES = ("roost", "roost_raylet", "roost_cli")


class _PrivateLoader(SourceFileLoader):
    """Runs a module with other built-in names than the process's."""

    imports: "PrivateImports"

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.imports.builtins
        # protobuf's extension imports its helpers by name, as it builds generated code.
        is_generated = module.__name__.endswith("_pb2")
        with self.imports.inside("google") if is_generated else contextlib.nullcontext():
            super().exec_module(module)
        # It gives its own to each function that it loads, which must have the process's.
        if module.__name__.startswith(_PICKLER):
            vars(module)["__builtins__"] = vars(builtins)


class _PrivateSys:
    """The `sys` of a private module, which may look for its own package in `modules`."""

    def __init__(self, get_modules: Callable[[], MutableMapping[str, ModuleType]]) -> None:
        vars(self)["_get_modules"] = get_modules

    def __getattr__(self, name: str) -> Any:
        return vars(self)["_get_modules"]() if name == "modules" else getattr(sys, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(sys, name, value)


class PrivateImports:
    """The finder, at the front of `sys.meta_path`, of each module that is to see private ones.

    `names` are the private top-level modules, which `private` finds. `missing` finds the rest of
    the kit, for a user who lacks it.
    """

    def __init__(self, names: Collection[str], private: Any, missing: Any) -> None:
        self._names, self._private_finder, self._missing_finder = names, private, missing
        self.builtins = vars(builtins) | {"__import__": self._import}
        # The private modules whose import has ended, and the user's while those are in their place.
        self._private: dict[str, ModuleType] = {}
        self._users: dict[str, ModuleType] = {}
        self._lock = threading.RLock()
        # The thread for which `sys.modules` has the private ones.
        self._inside: int | None = None
        self._pickle = self._pickle_module() if _PICKLER in names else pickle
        self._sys = _PrivateSys(
            lambda: sys.modules if self._inside else ChainMap(self._private, sys.modules)
        )

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        spec: ModuleSpec | None
        if top in self._names:
            is_inside = self._inside == threading.get_ident()
            spec = self._private_finder.find_spec(name, path) if is_inside else None
        elif top in _ROOSTS_PACKAGES:
            spec = PathFinder.find_spec(name, path)
        else:
            spec = self._missing_finder.find_spec(name, path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = loader = _PrivateLoader(name, spec.origin)
            loader.imports = self
        return spec

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        """Stand in for `__import__`."""
        arguments = name, globals, locals, fromlist, level
        # Only C code, such as the unpickler, passes a list. It then looks in `sys.modules`.
        if isinstance(fromlist, list):
            return builtins.__import__(*arguments)
        full_name = resolve_name("." * level + name, globals["__package__"]) if level else name
        top = full_name.partition(".")[0]
        is_inside = self._inside == threading.get_ident()
        if full_name == "pickle":
            return self._pickle
        importer = (globals or {}).get("__name__", "")
        if full_name == "sys" and importer.partition(".")[0] in self._names:
            return self._sys
        if top not in self._names:
            if not is_inside or full_name in sys.modules or top in sys.stdlib_module_names:
                return builtins.__import__(*arguments)
            # A package of the user's must get the user's versions, whoever imports it first.
            with self._swapped():
                return builtins.__import__(*arguments)
        if is_inside:
            return builtins.__import__(*arguments)
        module = self._private.get(full_name)
        if module and all(each in vars(module) for each in fromlist or ()):
            return module if fromlist else self._private[top]
        with self.inside(top):
            return builtins.__import__(*arguments)

    @contextlib.contextmanager
    def inside(self, top: str) -> Iterator[None]:
        """Have the private modules in `sys.modules` for the block, if `top` is one of them."""
        if top not in self._names or self._inside == threading.get_ident():
            yield
            return
        with self._lock, self._swapped():
            if top not in sys.modules:
                _prepare(top)
            yield

    @contextlib.contextmanager
    def _swapped(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        """Put the private modules into `sys.modules` in place of the user's, or the reverse."""
        loaded = [name for name in sys.modules.copy() if name.partition(".")[0] in self._names]
        taken = {name: sys.modules.pop(name) for name in loaded}
        if self._inside is None:
            self._users, self._inside = taken, threading.get_ident()
            sys.modules.update(self._private)
        else:
            self._private, self._inside = taken, None
            sys.modules.update(self._users)

    def _pickle_module(self) -> ModuleType:
        """Return a `pickle` that takes a pickle's cloudpickle to be the private one."""
        private_import = self._import

        class PrivateUnpickler(pickle.Unpickler):
            """Finds cloudpickle's helpers in the private one."""

            def find_class(self, module: str, name: str) -> Any:
                if module.partition(".")[0] == _PICKLER:
                    return getattr(private_import(module, fromlist=(name,)), name)
                # A pickle may hold another, with the function that loads it.
                found = super().find_class(module, name)
                return loads if found is pickle.loads else found

        def load(file: Any, **options: Any) -> Any:
            return PrivateUnpickler(file, **options).load()

        class PrivateLoads:
            """Stands in for `pickle.loads`, which Serve also puts into pickles."""

            def __call__(self, data: Any, /, **options: Any) -> Any:
                if _NAMES_PICKLER.search(data):
                    return load(io.BytesIO(data), **options)
                return pickle.loads(data, **options)

            def __reduce__(self) -> tuple[Any, ...]:
                return pkgutil.resolve_name, ("roost.cloudpickle:loads",)

        stand_in, loads = ModuleType("pickle"), PrivateLoads()
        vars(stand_in).update(vars(pickle), Unpickler=PrivateUnpickler, load=load, loads=loads)
        return stand_in


def _prepare(top: str) -> None:
    """Do at a private package's first import what would later find the user's by its name."""
    if top == "google":
        # The extension needs this one for a descriptor's options, but imports only the user's.
        import_module("google.protobuf.descriptor_pb2")
    elif top == _PICKLER:
        helpers, new_home = import_module("cloudpickle.cloudpickle"), "roost.kit.pickler"
        import_module(new_home)
        for each in vars(helpers).values():
            if getattr(each, "__module__", None) == helpers.__name__:
                each.__module__ = new_home
