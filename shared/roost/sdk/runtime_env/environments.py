"""Runtime environments as users give them: their checks, and how they are inherited."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from roost._pickled import pickled_as, public
from roost.core.model.spelling import closest
from roost.protocol.environments import (
    DEFAULT_SETUP_TIMEOUT_S,
    WORKING_DIR_VARIABLE,
    Archive,
    Environment,
)
from roost.sdk.client import runtime
from roost.sdk.client.refs import ObjectRef
from roost.sdk.runtime_env import requirements, script_modules

_TOOLS = ("pip", "uv")
# How the runtime context names an archive, so that what it shows can be given again.
_UPLOADED = "roost://"
_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")


@public("roost.runtime_env")
class RuntimeEnvConfig(dict[str, Any]):
    """The `config` of a runtime environment. A timeout of -1 is no limit."""

    def __init__(self, setup_timeout_seconds: int = DEFAULT_SETUP_TIMEOUT_S, **others: Any) -> None:
        given = {"setup_timeout_seconds": setup_timeout_seconds, **others}
        super().__init__(_checked_config(given))

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


@public("roost.runtime_env")
class RuntimeEnv(dict[str, Any]):
    """A `runtime_env` dict that is checked as it is made, and whose paths are absolute.

    Its keys are env_vars, working_dir, py_modules, excludes, pip, uv and config.
    """

    def __init__(self, **given: Any) -> None:
        super().__init__()
        for key, value in given.items():
            self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        if value is None:
            self.pop(key, None)
        elif key not in _CHECKS:
            meant = closest(key, _CHECKS)
            hint = f"did you mean {meant!r}?" if meant else f"it takes {', '.join(_CHECKS)}"
            raise NotImplementedError(f"Roost does not support runtime_env[{key!r}]; {hint}")
        elif key in _TOOLS and any(tool in self for tool in _TOOLS if tool != key):
            raise ValueError("a runtime_env takes 'pip' or 'uv', and not both")
        else:
            super().__setitem__(key, _CHECKS[key](value))

    def __reduce__(self) -> tuple[Any, ...]:
        # Its paths need not exist where it is unpickled.
        return _unchecked, (dict(self),)

    def set(self, name: str, value: Any) -> None:
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))

    def working_dir(self) -> str:
        return str(self.get("working_dir", ""))

    def py_modules(self) -> list[str]:
        return list(self.get("py_modules", []))

    def pip_config(self) -> dict[str, Any]:
        return dict(self.get("pip", {}))

    def uv_config(self) -> dict[str, Any]:
        return dict(self.get("uv", {}))


@pickled_as("UploadedPath")
class _UploadedPath(str):
    """It takes a path's place, and keeps the upload alive in whichever process has it."""

    ref: ObjectRef[Any]
    name: str


def uploaded(runtime_env: Mapping[str, Any]) -> RuntimeEnv:
    """The same with its files uploaded now, so that a process on any machine can use it."""
    given, own = check_runtime_env("runtime_env", runtime_env), runtime.process.environment

    def upload(path: str, key: str) -> str:
        archive = _archive(path, key, given, own or Environment())
        if archive.url:
            return path
        made = _UploadedPath(_UPLOADED + archive.digest)
        made.ref, made.name = runtime.session().hold(archive.object_id), archive.name
        return made

    if "working_dir" in given:
        given["working_dir"] = upload(given["working_dir"], "working_dir")
    if "py_modules" in given:
        given["py_modules"] = [upload(path, "py_modules") for path in given["py_modules"]]
    return given


def check_runtime_env(name: str, value: Any) -> RuntimeEnv:
    """What to keep in its place: it no longer depends on the current folder."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict with str keys, not {type(value).__name__}")
    return RuntimeEnv(**value)


def job_environment(runtime_env: Mapping[str, Any] | None) -> Environment | None:
    environment = environment_of(runtime_env)
    if environment and environment.working_dir:
        return replace(environment, has_neighbours=False)
    return environment


def environment_of(
    runtime_env: Mapping[str, Any] | None, detached: bool = False
) -> Environment | None:
    """This process's own environment with `runtime_env` on top, and its files uploaded.

    Variables are merged one by one. Any other key takes the place of the inherited one.
    """
    inherited = runtime.process.environment
    if not runtime_env and not detached:
        return inherited
    given, base = check_runtime_env("runtime_env", runtime_env or {}), inherited or Environment()
    changes: dict[str, Any] = {"env_vars": base.env_vars | given.env_vars()}
    if "working_dir" in given:
        changes["working_dir"] = _archive(given["working_dir"], "working_dir", given, base)
    if "py_modules" in given:
        paths = given["py_modules"]
        changes["py_modules"] = tuple(_archive(path, "py_modules", given, base) for path in paths)
    for tool in _TOOLS:
        if tool in given:
            changes["packages"] = requirements.to_packages(tool, given[tool])
    if "config" in given:
        timeout_s = given["config"].get("setup_timeout_seconds", DEFAULT_SETUP_TIMEOUT_S)
        changes["setup_timeout_s"] = timeout_s
    if detached and base.has_neighbours and not runtime.process.is_worker:
        # It may start on another machine when its driver is no longer there to be asked.
        changes["neighbours"] = script_modules.upload(runtime.session())
    merged = replace(base, **changes)
    _warn_of_no_effect(given, merged)
    return None if merged == Environment() else merged


def describe(environment: Environment | None) -> RuntimeEnv:
    """For the runtime context."""
    if environment is None:
        return RuntimeEnv()
    shown: dict[str, Any] = {
        "env_vars": dict(environment.env_vars),
        "working_dir": environment.working_dir and _UPLOADED + environment.working_dir.digest,
        "py_modules": [_UPLOADED + archive.digest for archive in environment.py_modules],
    }
    if packages := environment.packages:
        shown[packages.tool] = requirements.to_entry(packages)
    if environment.setup_timeout_s != DEFAULT_SETUP_TIMEOUT_S:
        shown["config"] = {"setup_timeout_seconds": environment.setup_timeout_s}
    return _unchecked({key: value for key, value in shown.items() if value})


def _warn_of_no_effect(given: RuntimeEnv, merged: Environment) -> None:
    if not merged.working_dir and WORKING_DIR_VARIABLE not in merged.env_vars:
        for name, text in given.env_vars().items():
            if re.search(rf"\$\{{?{WORKING_DIR_VARIABLE}\b", text):
                warnings.warn(
                    f"env_vars[{name!r}] refers to {WORKING_DIR_VARIABLE}, which is not set, "
                    "as this runtime_env has no working_dir",
                    stacklevel=2,
                )
    paths = [given.working_dir(), *given.py_modules()]
    if given.get("excludes") and not any(
        os.path.isdir(path) or path.startswith(_UPLOADED) for path in paths
    ):
        warnings.warn(
            "excludes has no effect: it applies to the local folders in working_dir and "
            "py_modules of the same runtime_env, and this one has none",
            stacklevel=2,
        )


def _archive(path: str, key: str, given: RuntimeEnv, inherited: Environment) -> Archive:
    if isinstance(path, _UploadedPath):
        return Archive(path.ref._id, path.removeprefix(_UPLOADED), path.name)
    if path.startswith(_UPLOADED):
        for archive in inherited.archives():
            if path == _UPLOADED + archive.digest:
                return archive
        raise ValueError(f"{key} names {path}, which is not of this process's own environment")
    if _SCHEME.match(path):
        from roost.sdk.runtime_env import downloads

        return downloads.archive_at(path)
    from roost.sdk.runtime_env import uploads

    upload = uploads.working_dir if key == "working_dir" else uploads.py_module
    return upload(runtime.session(), path, given.get("excludes", ()))


@pickled_as("runtime_env_v1")
def _unchecked(entries: dict[str, Any]) -> RuntimeEnv:
    made = RuntimeEnv()
    made.update(entries)
    return made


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
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"runtime_env[{key!r}] takes a path, not {given!r}")
    if (path := os.fsdecode(given)).startswith(_UPLOADED):
        return path
    if remote := _SCHEME.match(path):
        return _checked_url(key, path, remote[0], [each for each in suffixes if each != ".py"])
    if not os.path.exists(path := os.path.expanduser(path)):
        raise ValueError(f"runtime_env[{key!r}] names {path!r}, which does not exist")
    if not (os.path.isdir(path) or (os.path.isfile(path) and path.endswith(suffixes))):
        raise ValueError(
            f"runtime_env[{key!r}] names {path!r}, which is neither a folder nor a "
            f"{' or '.join(suffixes)} file"
        )
    return os.path.abspath(path)


def _checked_url(key: str, url: str, scheme: str, suffixes: list[str]) -> str:
    """No error repeats it, as it may hold a secret."""
    if scheme not in ("https://", "http://"):
        raise NotImplementedError(
            f"Roost does not support a URI ({scheme}) in runtime_env[{key!r}]: "
            "give a local path or an https URL"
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
    places = list(dict.fromkeys(getattr(module, "__path__", [getattr(module, "__file__", None)])))
    if len(places) != 1 or not places[0]:
        raise ValueError(f"py_modules has {module.__name__}, which is not one file or folder")
    return str(places[0])


def _checked_excludes(given: Any) -> list[str]:
    if not isinstance(given, list | tuple) or not all(isinstance(each, str) for each in given):
        raise TypeError(f"runtime_env['excludes'] must be a list of str, not {given!r}")
    return list(given)


def _checked_config(given: Any) -> dict[str, Any]:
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


_CHECKS: dict[str, Callable[[Any], object]] = {
    "env_vars": _checked_variables,
    "working_dir": lambda given: _checked_path("working_dir", given, (".zip",)),
    "py_modules": _checked_modules,
    "excludes": _checked_excludes,
    "pip": lambda given: requirements.checked("pip", given),
    "uv": lambda given: requirements.checked("uv", given),
    "config": _checked_config,
}
