"""Turns a user's `runtime_env` into the `Environment` that a task or actor carries, and back.

It runs in the process that submits the work. It merges in that process's own environment, and
uploads local files through its session.
"""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec import json
from msgspec.structs import replace

from roost._pickled import pickled_as
from roost.config.runtime_env import SETUP_HOOK_KEY, UPLOADED_SCHEME, URL_SCHEME
from roost.protocol.environments import (
    DEFAULT_SETUP_TIMEOUT_S,
    WORKING_DIR_VARIABLE,
    Archive,
    Environment,
    SetupHook,
    SubmittedEnvironment,
)
from roost.protocol.job_variables import JOB_ENVIRONMENT_VARIABLE
from roost.protocol.records import INLINE_BYTES
from roost.sdk.client import runtime, values
from roost.sdk.client.refs import ObjectRef
from roost.sdk.runtime_env import requirements, script_modules
from roost.sdk.runtime_env.merging import merge
from roost.sdk.runtime_env.validation import (
    RuntimeEnv,
    check_runtime_env,
    unchecked_runtime_env,
)


@pickled_as("UploadedPath")
class _UploadedPath(str):
    """A `roost://` path that keeps its upload alive in whichever process has it."""

    ref: ObjectRef[Any]
    name: str


def uploaded(runtime_env: Mapping[str, Any]) -> RuntimeEnv:
    """Return the runtime_env with its files uploaded, so that any machine can use it."""
    given, own = check_runtime_env("runtime_env", runtime_env), runtime.process.environment

    def upload(path: str, key: str) -> str:
        archive = _archive(path, key, given, own or Environment())
        if archive.url:
            return path
        made = _UploadedPath(UPLOADED_SCHEME + archive.digest)
        made.ref, made.name = ObjectRef(archive.object_id, runtime.session()), archive.name
        return made

    if "working_dir" in given:
        given["working_dir"] = upload(given["working_dir"], "working_dir")
    if "py_modules" in given:
        given["py_modules"] = [upload(path, "py_modules") for path in given["py_modules"]]
    return given


def job_environment(runtime_env: Mapping[str, Any] | None) -> Environment | None:
    """Return the environment for `init`. A working_dir takes the place of the script modules."""
    environment = environment_of(runtime_env)
    if environment and runtime_env and runtime_env.get("working_dir"):
        return replace(environment, has_script_modules=False)
    return environment


def submitted_environment() -> Environment | None:
    """Return the environment of the submitted job that started this driver, if that has one."""
    if not (path := os.environ.get(JOB_ENVIRONMENT_VARIABLE)):
        return None
    with open(path, "rb") as file:
        submitted, session = json.decode(file.read(), type=SubmittedEnvironment), runtime.session()
    environment = submitted.environment
    if any(archive.file for archive in environment.archives()):
        from roost.sdk.runtime_env.uploads import as_object

        environment = environment.with_archives(lambda a: as_object(session, a) if a.file else a)
    # A script further down in the working_dir, or outside it, has modules of its own beside it.
    is_at_top = bool(submitted.folder) and submitted.folder == session.job.options.script_folder
    return replace(environment, has_script_modules=not is_at_top)


def environment_of(
    runtime_env: Mapping[str, Any] | None, detached: bool = False
) -> Environment | None:
    """Return this process's own environment with `runtime_env` on top, and its files uploaded.

    The result is None for the default environment.
    """
    inherited = runtime.process.environment
    if not runtime_env and not detached:
        return inherited
    given, base = check_runtime_env("runtime_env", runtime_env or {}), inherited or Environment()
    entries = dict(given)
    if callable(hook := given.get(SETUP_HOOK_KEY)):
        entries[SETUP_HOOK_KEY] = _pickled_hook(hook)
    merged = merge(base, entries, lambda path, key: _archive(path, key, given, base))
    if detached and base.has_script_modules and not runtime.process.is_worker:
        # A detached actor may start on another machine when its driver is gone, and cannot be asked
        # for the script modules.
        merged = replace(merged, script_modules=script_modules.upload(runtime.session()))
    _warn_of_no_effect(given, merged)
    return None if merged == Environment() else merged


def describe(environment: Environment | None) -> RuntimeEnv:
    """Return an environment as a `RuntimeEnv`, for the runtime context to show."""
    if environment is None:
        return RuntimeEnv()
    shown: dict[str, Any] = {
        "env_vars": dict(environment.env_vars),
        "working_dir": environment.working_dir and UPLOADED_SCHEME + environment.working_dir.digest,
        "py_modules": [UPLOADED_SCHEME + archive.digest for archive in environment.py_modules],
        "py_executable": environment.py_executable,
        SETUP_HOOK_KEY: environment.setup_hook and environment.setup_hook.name,
    }
    if packages := environment.packages:
        shown[packages.tool] = requirements.to_entry(packages)
    if environment.setup_timeout_s != DEFAULT_SETUP_TIMEOUT_S:
        shown["config"] = {"setup_timeout_seconds": environment.setup_timeout_s}
    return unchecked_runtime_env({key: value for key, value in shown.items() if value})


def _pickled_hook(hook: Callable[[], object]) -> SetupHook:
    """Return a set-up hook in the form in which it travels inside each task."""
    named = hook if hasattr(hook, "__qualname__") else type(hook)
    name = f"{named.__module__}.{named.__qualname__}"
    pickled = values.dump(hook, f"the {SETUP_HOOK_KEY} {name}", in_one_piece=True)
    if pickled.refs or len(pickled.data) > INLINE_BYTES:
        problem = "an ObjectRef or a handle" if pickled.refs else f"over {INLINE_BYTES // 1024} KiB"
        raise ValueError(
            f"the {SETUP_HOOK_KEY} {name} captures {problem}: have it look up or load what it needs"
        )
    return SetupHook(name, pickled.data)


def _warn_of_no_effect(given: RuntimeEnv, merged: Environment) -> None:
    """Warn of entries that are valid but do nothing in this environment."""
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
        os.path.isdir(path) or path.startswith(UPLOADED_SCHEME) for path in paths
    ):
        warnings.warn(
            "excludes has no effect: it applies to the local folders in working_dir and "
            "py_modules of the same runtime_env, and this one has none",
            stacklevel=2,
        )


def _archive(path: str, key: str, given: RuntimeEnv, inherited: Environment) -> Archive:
    """Return the archive for a path in the entry `key`, uploading it if it is a local one."""
    if isinstance(path, _UploadedPath):
        return Archive(path.ref._id, path.removeprefix(UPLOADED_SCHEME), path.name)
    if path.startswith(UPLOADED_SCHEME):
        for archive in inherited.archives():
            if path == UPLOADED_SCHEME + archive.digest:
                return archive
        raise ValueError(f"{key} names {path}, which is not of this process's own environment")
    if URL_SCHEME.match(path):
        # These two are imported on use, as `urllib` and `zipfile` would slow every start.
        from roost.sdk.runtime_env import downloads

        return downloads.archive_at(path)
    from roost.sdk.runtime_env import uploads

    upload = uploads.working_dir if key == "working_dir" else uploads.py_module
    return upload(partial(uploads.upload, runtime.session()), path, given.get("excludes", ()))
