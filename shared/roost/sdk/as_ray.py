"""`python -m roost.sdk.as_ray SCRIPT ARGS` runs a script in which `import ray` gives Roost."""

import importlib
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import NoReturn

PUBLIC_MODULES = (
    "roost",
    "roost.actor",
    "roost.autoscaler",
    "roost.autoscaler.sdk",
    "roost.exceptions",
    "roost.remote_function",
    "roost.runtime_context",
    "roost.util",
    "roost.util.placement_group",
    "roost.util.scheduling_strategies",
)


class _Unsupported:
    """Only the modules that Roost lacks get this far. An installed Ray must not supply them."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith("ray."):
            raise ModuleNotFoundError(f"Roost does not support the module {name}", name=name)


def install() -> None:
    # Importing an alias later would rebind `util.placement_group` from the function to its module.
    for name in PUBLIC_MODULES:
        sys.modules["ray" + name.removeprefix("roost")] = importlib.import_module(name)
    sys.meta_path.insert(0, _Unsupported)
    importlib.import_module("roost.sdk.runtime").process.as_ray = True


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
