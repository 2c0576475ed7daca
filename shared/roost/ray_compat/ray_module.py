"""The modules that stand for Ray's core, such as `ray`, `ray.util` and `ray._private.worker`."""

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from roost._pickled import pickled_as
from roost.ray_compat import refusals
from roost.ray_compat.public_modules import ALIASES

# A process that has this on its path installs the hook when it first imports `ray`.
STAND_IN_FOLDER = os.path.join(os.path.dirname(__file__), "as_ray_path")
_ADAPTER = "roost.ray_compat.adapter"
_ADAPTER_FOLDER = os.path.join(os.path.dirname(__file__), "adapter")
_MISSING = object()


class RayModule(ModuleType):
    """A module whose names are the adapter's, then Roost's public ones, then its submodules.

    It is not Roost's module under a second name, so nothing of Ray's is ever bound in `roost`.
    """

    _adapter: ModuleType | None = None
    _public: ModuleType | None = None

    def _import_sources(self) -> None:
        """Import the modules that have this one's names. A public name here would hide theirs."""
        if self.__name__ in ALIASES:
            self._public = importlib.import_module(ALIASES[self.__name__])
        if has_adapter(self.__name__):
            self._adapter = importlib.import_module(_ADAPTER + self.__name__.removeprefix("ray"))

    def __getattr__(self, name: str) -> Any:
        if self._adapter and name in self._adapter.__all__:
            # It is not kept, as some of the adapter's values change.
            return getattr(self._adapter, name)
        value = getattr(self._public, name, _MISSING) if self._public else _MISSING
        path = f"{self.__name__}.{name}"
        if value is not _MISSING and not (isinstance(value, ModuleType) and path in ALIASES):
            vars(self)[name] = value
            return value
        if refusals.is_special(name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if name.isidentifier() and (path in sys.modules or importlib.util.find_spec(path)):
            return importlib.import_module(path)
        raise AttributeError(refusals.refuse(path))

    def __setattr__(self, name: str, value: Any) -> None:
        # Some releases of Python make a plain module of one that `LazyLoader` has just loaded.
        if name == "__class__" and value is ModuleType:
            return
        # Importing the module `ray.util.placement_group` must not hide the function of that name.
        if not (isinstance(value, RayModule) and callable(getattr(self._public, name, None))):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        public = dir(self._public) if self._public else []
        return sorted({*vars(self), *public, *(self._adapter.__all__ if self._adapter else ())})

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.__name__,)


def has_adapter(name: str) -> bool:
    """True if the adapter has a file for this module of Ray's."""
    path = os.path.join(_ADAPTER_FOLDER, *name.split(".")[1:])
    return os.path.isfile(f"{path}/__init__.py") or os.path.isfile(f"{path}.py")


@pickled_as("ray_module_v1")
def _restore(name: str) -> ModuleType:
    """Unpickle a module. A job that does not run as Ray gets Roost's own, and never a real Ray."""
    runs_as_ray = isinstance(sys.modules.get("ray"), RayModule) or STAND_IN_FOLDER in sys.path
    if runs_as_ray:
        return importlib.import_module(name)
    if name not in ALIASES:
        raise ImportError(f"this code uses {name}, so only a job with --as-ray can run it")
    return importlib.import_module(ALIASES[name])
