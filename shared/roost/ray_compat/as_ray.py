"""Makes `ray` and its submodules aliases of Roost's public modules.

`python -m roost.ray_compat.as_ray SCRIPT ARGS` installs them and runs SCRIPT. The workers of such a
job, and its subprocesses, call `install` too. It changes `sys.modules`, `sys.meta_path`, `sys.path`
and PYTHONPATH.
"""

import importlib
import os
import sys
import types
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import NoReturn

from roost.sdk.client.ray_logger import configure_logger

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
# Serve's public modules are listed apart, as workers start with only the others loaded.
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


class _AliasFinder:
    """An import finder and loader for `ray.*`.

    It comes first, so an installed Ray supplies nothing.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _ALIASES:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        if name.startswith("ray."):
            raise ModuleNotFoundError(f"Roost does not support the module {name}", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make a placeholder. It then takes whatever `exec_module` put in its place."""

    def exec_module(self, module: types.ModuleType) -> None:
        importlib.import_module(_ALIASES[module.__name__])
        _alias_loaded_modules()


class _UnsupportedFinder:
    """An import finder that comes last, and says that Roost lacks a part of Ray.

    `from ray import tune` looks for `roost.tune`, and ends up here.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("roost."):
            raise ImportError(f"Roost does not support ray.{name.removeprefix('roost.')}")


def install() -> None:
    """Make `import ray` give Roost, in this process and in those that it starts."""
    # Under `python -m`, the current folder leads `sys.path` until `main` removes it. Imported any
    # earlier, the SDK could take a user's `queue.py` there for the standard library's.
    from roost.sdk.client.runtime import process

    _alias_loaded_modules()
    sys.meta_path[:] = [_AliasFinder(), *sys.meta_path, _UnsupportedFinder()]
    process.as_ray = True
    configure_logger()
    _pass_on_to_subprocesses()


def _alias_loaded_modules() -> None:
    """Add the alias of every public module that has been imported.

    They are added at once, as importing one by its alias later would rebind the function
    `util.placement_group` to the module of that name.
    """
    sys.modules.update(
        {alias: sys.modules[name] for alias, name in _ALIASES.items() if name in sys.modules}
    )


def _pass_on_to_subprocesses() -> None:
    """Put the folder with a stand-in `ray.py` on PYTHONPATH and on `sys.path`.

    A child of `multiprocessing` takes its parent's `sys.path`, and any other reads the variable.
    """
    folder = os.path.join(os.path.dirname(__file__), "as_ray_path")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    inherited = os.environ.get("PYTHONPATH", "")
    if folder not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, inherited]))


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    """Install the aliases, and run the script in the arguments as `python SCRIPT` would."""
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
