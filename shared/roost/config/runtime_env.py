"""Checks the entries of a `runtime_env`, for the SDK, the commands and the GCS.

The checks read local files and make paths absolute. They upload nothing, and need no cluster.
"""

import os
import re
import shlex
import warnings
from collections.abc import Callable, Container, Mapping
from types import ModuleType
from typing import Any

from roost._unsupported import nearest_way, refusal
from roost.config import requirements
from roost.core.model.spelling import closest

PACKAGE_TOOLS = ("pip", "uv")
SETUP_HOOK_KEY = "worker_process_setup_hook"
# The runtime context names an uploaded archive with this, so that what it shows can be given again.
UPLOADED_SCHEME = "roost://"
BUCKET_SCHEMES = ("s3://", "gs://")
URL_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")


def checked_entry(key: str, value: Any, others: Container[str]) -> Any:
    """Return an entry's value in its checked form. `others` are the keys that it stands beside."""
    if key not in CHECKS:
        meant = closest(key, CHECKS)
        hint = f"did you mean {meant!r}?" if meant else f"it takes {', '.join(CHECKS)}"
        words = refusal(str(key), f"runtime_env[{key!r}]")
        raise NotImplementedError(words if nearest_way(str(key)) else f"{words}; {hint}")
    if key in PACKAGE_TOOLS and any(tool in others for tool in PACKAGE_TOOLS if tool != key):
        raise ValueError("a runtime_env takes 'pip' or 'uv', and not both")
    return CHECKS[key](value)


def _checked_variables(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise TypeError(f"runtime_env['env_vars'] must be a dict, not {type(given).__name__}")
    for variable, text in given.items():
        if not isinstance(variable, str) or not isinstance(text, str):
            raise TypeError(f"env_vars must map str to str, which {variable!r} does not")
        both = variable + text
        unfit = "\0" in both or both.encode(errors="replace").decode() != both
        if not variable or "=" in variable or unfit:
            raise ValueError(f"env_vars has {variable!r}, which an environment cannot hold")
    return dict(given)


def _checked_path(key: str, given: Any, suffixes: tuple[str, ...]) -> str:
    """Return a local path made absolute, or a URL. A file must end in one of `suffixes`."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"runtime_env[{key!r}] takes a path, not {given!r}")
    path = os.fsdecode(given)
    if path.startswith(UPLOADED_SCHEME):
        return path
    if remote := URL_SCHEME.match(path):
        return _checked_url(key, path, remote[0], [each for each in suffixes if each != ".py"])
    path = os.path.expanduser(path)
    if not os.path.exists(path):
        raise ValueError(f"runtime_env[{key!r}] names {path!r}, which does not exist")
    if not (os.path.isdir(path) or (os.path.isfile(path) and path.endswith(suffixes))):
        raise ValueError(
            f"runtime_env[{key!r}] names {path!r}, which is neither a folder nor a "
            f"{' or '.join(suffixes)} file"
        )
    return os.path.abspath(path)


def _checked_url(key: str, url: str, scheme: str, suffixes: list[str]) -> str:
    """Return the URL if a node can fetch it. No error repeats it, as it may hold a secret."""
    if scheme in BUCKET_SCHEMES:
        # The key is literal, as it is to the clouds' own commands.
        plain = re.fullmatch(r"\w+://[A-Za-z0-9][\w.-]*/.+", url, re.ASCII)
        if not (plain and url.isprintable() and url.endswith(tuple(suffixes))):
            raise ValueError(
                f"a URL in runtime_env[{key!r}] must be {scheme}BUCKET/KEY, and name a "
                f"{' or '.join(suffixes)} file. It takes no credentials, as each node uses its own"
            )
        return url
    if scheme not in ("https://", "http://"):
        raise NotImplementedError(
            f"Roost does not support a URI ({scheme}) in runtime_env[{key!r}]: "
            "give a local path, or an https, s3 or gs URL"
        )
    plain = re.fullmatch(r"\w+://[^/?#]+(/[^?#]*).*", url)
    if not plain or re.search(r"[^!-~]", url) or not plain[1].endswith(tuple(suffixes)):
        raise ValueError(
            f"a URL in runtime_env[{key!r}] must name a {' or '.join(suffixes)} file, "
            "in ASCII with no spaces"
        )
    return url


def _checked_modules(given: Any) -> list[str]:
    if not isinstance(given, list | tuple):
        raise TypeError(f"runtime_env['py_modules'] must be a list, not {given!r}")
    paths = [_path_of(each) if isinstance(each, ModuleType) else each for each in given]
    return [_checked_path("py_modules", path, (".py", ".whl", ".zip")) for path in paths]


def _path_of(module: ModuleType) -> str:
    """Return the one file or folder that an imported module came from."""
    places = list(dict.fromkeys(getattr(module, "__path__", [getattr(module, "__file__", None)])))
    if len(places) != 1 or not places[0]:
        raise ValueError(f"py_modules has {module.__name__}, which is not one file or folder")
    return str(places[0])


def _checked_excludes(given: Any) -> list[str]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, str) for each in given):
        raise TypeError(f"runtime_env['excludes'] must be a list of str, not {given!r}")
    return list(given)


def _checked_config(given: Any) -> dict[str, Any]:
    """Return a runtime environment's `config` without `eager_install`, or raise if it is bad."""
    if not isinstance(given, Mapping):
        raise TypeError(f"runtime_env['config'] must be a dict, not {given!r}")
    config = dict(given)
    if config.pop("eager_install", False):
        warnings.warn(
            "eager_install has no effect: a node builds an environment when work first needs it",
            stacklevel=2,
        )
    for key, seconds in config.items():
        if key != "setup_timeout_seconds":
            raise NotImplementedError(f"Roost does not support runtime_env['config'][{key!r}]")
        if isinstance(seconds, bool) or not isinstance(seconds, int):
            raise TypeError(f"{key} must be an int, not {seconds!r}")
        if seconds != -1 and not 0 < seconds < 2**31:
            raise ValueError(f"{key} is {seconds}; it must be above 0, or -1 for no limit")
    return config


def _checked_executable(given: Any) -> str:
    """Return a shell command. No error repeats it, as it may hold a secret."""
    if isinstance(given, os.PathLike):
        given = shlex.quote(os.fsdecode(given))
    if not isinstance(given, str):
        raise TypeError(f"runtime_env['py_executable'] must be a str, not {type(given).__name__}")
    try:
        shlex.split(given)
    except ValueError as error:
        raise ValueError(f"runtime_env['py_executable'] is no shell command: {error}") from None
    if not given.strip().isprintable():
        raise ValueError("runtime_env['py_executable'] must be one line of printable text")
    return given.strip()


def _checked_hook(given: Any) -> Any:
    key = f"runtime_env[{SETUP_HOOK_KEY!r}]"
    if not callable(given) and not isinstance(given, str):
        raise TypeError(f"{key} must be a function or its import path, not {given!r}")
    if isinstance(given, str) and not (given.isprintable() and all(given.rpartition("."))):
        raise ValueError(f"{key} is {given!r}; an import path is written module.function")
    return given


CHECKS: dict[str, Callable[[Any], object]] = {
    "env_vars": _checked_variables,
    "working_dir": lambda given: _checked_path("working_dir", given, (".zip",)),
    "py_modules": _checked_modules,
    "excludes": _checked_excludes,
    "pip": lambda given: requirements.checked("pip", given),
    "uv": lambda given: requirements.checked("uv", given),
    "config": _checked_config,
    "py_executable": _checked_executable,
    SETUP_HOOK_KEY: _checked_hook,
}
