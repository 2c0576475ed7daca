"""The import hook for `ray` and all its submodules."""

import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from roost.ray_compat import refusals, versions, wheel
from roost.ray_compat.arrow import DataLoader
from roost.ray_compat.pools import JOBLIB_MODULE, POOL_MODULE, JoblibLoader, PoolLoader
from roost.ray_compat.public_modules import ALIASES
from roost.ray_compat.ray_module import RayModule, has_adapter

# The modules of the wheel whose loading has a further step.
_LOADERS = {"ray.data": DataLoader, POOL_MODULE: PoolLoader, JOBLIB_MODULE: JoblibLoader}


class RayFinder:
    """An import finder and loader, which comes first on `sys.meta_path`.

    It answers with Roost's public module, the adapter's module, an allowed file of the wheel, or
    "not found". The packages that it makes have an empty `__path__`, so no later finder reaches
    the rest of the wheel, such as its `__init__.py` or its native code.
    """

    def __init__(self, drivers_version: str | None = None) -> None:
        # None in a driver.
        self._drivers_version = drivers_version

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "ray" and not name.startswith("ray."):
            return None
        root = wheel.allowed_root(name)
        if name in ALIASES or (not root and (has_adapter(name) or wheel.holds_allowed(name))):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        callers = list(_callers())
        # An import wants an error that says what is missing. `importlib.util.find_spec` wants None.
        is_import = "_find_and_load_unlocked" in callers[:2]
        if root and (spec := wheel.find_spec(name)):
            if is_import and name in wheel.LIBRARIES:
                versions.check(name, self._drivers_version)
            wheel.use()
            if name in _LOADERS and spec.origin:
                spec.loader = _LOADERS[name](name, spec.origin)
            return spec
        if not is_import or (root and wheel.find()):
            return None
        # `from ray import x` would replace the words of a ModuleNotFoundError with its own.
        error = ImportError if "_handle_fromlist" in callers else ModuleNotFoundError
        raise error(refusals.refuse(name), name=name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return RayModule(spec.name)

    def exec_module(self, module: RayModule) -> None:
        # `LazyLoader`, with which Prefect imports Ray, has given the module another class.
        module.__class__ = RayModule
        module._import_sources()

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Give `importlib.metadata` a distribution named ray, unless the wheel is there to."""
        wanted = getattr(context, "name", None)
        if wanted and wanted.lower() == "ray" and not wheel.find():
            from roost.ray_compat.distribution import StandInDistribution

            yield StandInDistribution()


def _callers() -> Iterator[str]:
    """Yield the names of the import system's functions that led to `find_spec`, innermost first."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_filename == "<frozen importlib._bootstrap>":
        yield frame.f_code.co_name
        frame = frame.f_back
