"""Installs the import hook by which `import ray` gives Roost.

`python -m roost.ray_compat.as_ray SCRIPT ARGS` installs it and runs SCRIPT, which may also be
`-m MODULE`. The workers of such a job, and its subprocesses, call `install` too. It changes
`sys.modules`, `sys.meta_path`, `sys.path` and PYTHONPATH.
"""

import importlib.util
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import NoReturn

# What `install` and `import ray` load, for the fork server to load ahead of all its workers.
HOOK_MODULES = (
    "roost.ray_compat.adapter.util",
    "roost.ray_compat.finder",
    "roost.ray_compat.members",
    "roost.sdk.client.ray_logger",
)


def install(drivers_version: str | None = None) -> None:
    """Make `import ray` give Roost, in this process and in those that it starts.

    A worker passes the version of its driver's wheel, which is "" if that has none.
    """
    # Under `python -m`, the current folder leads `sys.path` until `main` removes it. Imported any
    # earlier, the SDK could take a user's `queue.py` there for the standard library's.
    from roost.ray_compat import members, wheel
    from roost.ray_compat.finder import RayFinder
    from roost.ray_compat.ray_module import STAND_IN_FOLDER
    from roost.sdk.client.ray_logger import configure_logger
    from roost.sdk.client.runtime import process

    if not process.as_ray:
        sys.meta_path.insert(0, RayFinder(drivers_version))
        process.as_ray, process.find_ray_version = True, wheel.find_version
        members.add_all()
        configure_logger()
    _pass_on_to_subprocesses(STAND_IN_FOLDER)


def replace_stand_in() -> None:
    """Install the hook, and put its `ray` in the place of the stand-in that is being imported."""
    install()
    del sys.modules["ray"]
    spec = importlib.util.find_spec("ray")
    if spec and spec.loader:
        sys.modules["ray"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _pass_on_to_subprocesses(folder: str) -> None:
    """Put the folder with a stand-in `ray.py` on PYTHONPATH and on `sys.path`.

    A child of `multiprocessing` takes its parent's `sys.path`, and any other reads the variable.
    """
    if folder not in sys.path:
        sys.path.insert(0, folder)
    inherited = os.environ.get("PYTHONPATH", "")
    if folder not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, inherited]))


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    """Install the hook, and run the script or the module in the arguments as `python` would."""
    del sys.argv[0]
    if sys.argv in ([], ["-m"]):
        _fail("name a script to run, or a module after -m")
    if sys.argv[0] == "-m":
        _run_module(sys.argv.pop(1))
    else:
        _run_script()


def _run_module(name: str) -> None:
    import runpy

    current_folder = [] if sys.flags.safe_path else [sys.path.pop(0)]
    install()
    sys.path[:0] = current_folder
    sys.modules["__main__"] = types.ModuleType("__main__")
    # `python -m` itself calls this. `run_module` would take `__main__` back when the module ends.
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _run_script() -> None:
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
    vars(script)["__builtins__"] = sys.modules["builtins"]
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(script))
    except Exception as error:
        # As Python does. The job's exit handler reads it.
        sys.last_value = error
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    main()
