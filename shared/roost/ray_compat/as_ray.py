"""`python -m roost.ray_compat.as_ray SCRIPT ARGS` runs SCRIPT with Roost as `ray`."""

import importlib
import os
import sys
import types
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import NoReturn

from roost.ray_compat.ray_logger import configure_logger

PUBLIC_MODULES = (
    "roost",
    "roost.actor",
    "roost.autoscaler",
    "roost.autoscaler.sdk",
    "roost.cloudpickle",
    "roost.exceptions",
    "roost.remote_function",
    "roost.runtime_context",
    "roost.runtime_env",
    "roost.types",
    "roost.util",
    "roost.util.accelerators",
    "roost.util.actor_pool",
    "roost.util.placement_group",
    "roost.util.queue",
    "roost.util.scheduling_strategies",
)
# Apart from those, as workers do not start with them loaded.
SERVE_MODULES = (
    "roost.serve",
    "roost.serve.config",
    "roost.serve.context",
    "roost.serve.exceptions",
    "roost.serve.handle",
    "roost.serve.schema",
)
_ALIASES = {"ray" + name.removeprefix("roost"): name for name in PUBLIC_MODULES + SERVE_MODULES}
# Other paths by which programs import public names, the first as Ray's own manual does.
_ALIASES |= {
    "ray._raylet": "roost",
    "ray.serve.api": "roost.serve",
    "ray.serve.deployment": "roost.serve",
    "ray.util.check_serialize": "roost.util",
    "ray.util.serialization": "roost.util",
}


class _Aliases:
    """Comes first, as an installed Ray must not supply what Roost lacks."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _ALIASES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name.startswith("ray."):
            raise ModuleNotFoundError(f"Roost does not support the module {name}", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a stand-in, and afterwards takes whatever has replaced it."""

    def exec_module(self, module: types.ModuleType) -> None:
        importlib.import_module(_ALIASES[module.__name__])
        _alias_loaded_modules()


class _Missing:
    """Comes last. `from ray import tune` looks for `roost.tune`, and ends up here."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("roost."):
            raise ImportError(f"Roost does not support ray.{name.removeprefix('roost.')}")


def install() -> None:
    _alias_loaded_modules()
    sys.meta_path[:] = [_Aliases(), *sys.meta_path, _Missing()]
    importlib.import_module("roost.sdk.client.runtime").process.as_ray = True
    configure_logger()
    _pass_on_to_subprocesses()


def _alias_loaded_modules() -> None:
    """All at once: importing one later would rebind the function `util.placement_group`."""
    sys.modules.update(
        {alias: sys.modules[name] for alias, name in _ALIASES.items() if name in sys.modules}
    )


def _pass_on_to_subprocesses() -> None:
    """By both paths, as a child of `multiprocessing` takes its parent's `sys.path`."""
    folder = os.path.join(os.path.dirname(__file__), "as_ray_path")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if folder not in (inherited := os.environ.get("PYTHONPATH", "")).split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, inherited]))


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    if len(sys.argv) < 2:
        _fail("name a script to run")
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    loader = SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        _fail(f"cannot read {sys.argv[0]}: {error.strerror}")
    if not sys.flags.safe_path:
        del sys.path[0]
    install()
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # Unlike with runpy, the script stays `__main__` for its threads and exit handlers.
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__, script.__loader__ = path, loader
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(script))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
