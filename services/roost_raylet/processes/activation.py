"""Puts a new worker inside its runtime environment: variables, folder, import path and packages.

`launch` calls it in the worker's process, after the fork and before any user code runs. It changes
that process's `os.environ`, working directory, `sys.path` and `sys.modules`.
"""

import contextlib
import os
import site
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import all_suffixes

from roost import protocol as p

# Pickles name the pickler's functions, so a worker needs the version that can read its driver's.
_PICKLER = "cloudpickle"
_NEVER_REPLACED = {"__main__", "roost", "roost_raylet", _PICKLER, *sys.stdlib_module_names}


def site_packages(venv: str) -> str:
    return sysconfig.get_path("purelib", "venv", {"base": venv})


def enter_folder(launch: p.StartWorker, variables: dict[str, str]) -> None:
    """Apply the part of an environment that a new program inherits: its variables and folder."""
    os.environ.update(variables)
    if "TZ" in variables:
        time.tzset()
    tempfile.tempdir = None
    if launch.cwd:
        change_folder(launch.cwd)
    extend_search_paths(launch)


def extend_search_paths(launch: p.StartWorker | p.RunCommand) -> None:
    """Set the variables by which a new program finds an environment's modules and programs."""
    # An environment's own PYTHONPATH has replaced the one on which a kit's Roost is found.
    if kit := os.environ.get("ROOST_KIT"):
        folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if f"{kit}/path" not in folders:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, f"{kit}/path"]))
    if launch.folders:
        _prepend("PYTHONPATH", *launch.folders)
    if launch.venv:
        os.environ["VIRTUAL_ENV"] = launch.venv
        _prepend("PATH", os.path.join(launch.venv, "bin"))


def set_import_path(
    launch: p.StartWorker, variables: dict[str, str], interpreter_path: Sequence[str] = ()
) -> None:
    """Put an environment on `sys.path`, and unload the modules of which it has a version.

    `interpreter_path` is what a `py_executable` began with. `sys.path` is then the node's.
    """
    python_path = [each for each in variables.get("PYTHONPATH", "").split(os.pathsep) if each]
    own_folders = [*launch.folders, *python_path]
    ahead = own_folders.copy()
    packages = [each for each in interpreter_path if each not in sys.path]
    if interpreter_path:
        sys.path[:] = dict.fromkeys([*interpreter_path, *sys.path])
    elif launch.venv:
        sys.prefix = sys.exec_prefix = launch.venv
        sys.executable = os.path.join(launch.venv, "bin", "python")
    if launch.venv:
        packages.append(site_packages(launch.venv))
        _add_packages(launch.venv)
    if packages:
        # The driver's packages must not hide the environment's. Its script's folder still may.
        ahead += [*launch.driver_path[:1], *sys.path]
    sys.path[:] = dict.fromkeys([*ahead, *launch.driver_path, *sys.path])
    replaced: set[str] = set()
    for folder in (*own_folders, *packages):
        replaced.update(_loaded_from(folder))
    if _PICKLER in replaced:
        print(f"roost: the node's {_PICKLER} is used, not the environment's", file=sys.stderr)
    for module in replaced - _NEVER_REPLACED:
        _unload(module)


def change_folder(folder: str) -> None:
    """Change directory. A missing folder only draws a warning, as most work never uses it."""
    try:
        os.chdir(folder)
    except OSError as error:
        problem = f"this worker cannot start in {folder!r}: {error.strerror}"
        print(f"roost: {problem}. Relative paths start at its raylet's folder.", file=sys.stderr)
    else:
        os.environ["PWD"] = folder


def _add_packages(venv: str) -> None:
    """Put a virtual environment's packages after the standard library, and ahead of the others."""
    node_sites = {*site.getsitepackages(), site.getusersitepackages()}
    index = next((n for n, folder in enumerate(sys.path) if folder in node_sites), len(sys.path))
    behind = sys.path[index:]
    del sys.path[index:]
    site.addsitedir(site_packages(venv))
    sys.path += behind


def _prepend(variable: str, *folders: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [*folders, os.environ.get(variable)]))


def _loaded_from(folder: str, prefix: str = "") -> Iterator[str]:
    """Yield the modules in a folder of which this process has already loaded a version."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            path, stem = os.path.join(folder, name), name.partition(".")[0]
            loaded = sys.modules.get(prefix + stem)
            if loaded is None:
                continue
            if name.removeprefix(stem) in all_suffixes() or os.path.isfile(f"{path}/__init__.py"):
                yield prefix + stem
            elif name == stem and getattr(loaded, "__file__", None) is None:
                # A namespace such as `google`, whose packages are replaced one by one.
                yield from _loaded_from(path, f"{prefix}{stem}.")


def _unload(module: str) -> None:
    """Unload a module and its submodules, so that the next import finds the environment's version.

    Roost goes on with the node's. So an environment may pin a protobuf that Roost's own generated
    code would refuse.
    """
    for name in [name for name in sys.modules if f"{name}.".startswith(f"{module}.")]:
        del sys.modules[name]
    parent, _, child = module.rpartition(".")
    if parent in sys.modules:
        vars(sys.modules[parent]).pop(child, None)
