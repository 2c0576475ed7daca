"""Puts a checked `runtime_env` on top of an `Environment`.

It needs no session, so a raylet also calls it, for the environment of a submitted job.
"""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from roost.config.runtime_env import PACKAGE_TOOLS, SETUP_HOOK_KEY
from roost.protocol.environments import DEFAULT_SETUP_TIMEOUT_S, Archive, Environment, SetupHook
from roost.sdk.runtime_env import requirements


def merge(
    base: Environment, given: Mapping[str, Any], archive_of: Callable[[str, str], Archive]
) -> Environment:
    """Return `base` with the entries of `given`. `archive_of` takes a path and its entry's key.

    Variables are merged one by one. Any other key takes the place of the inherited one. A set-up
    hook that is a function must have been made a `SetupHook`.
    """
    variables = base.env_vars | given.get("env_vars", {})
    literal = tuple(name for name in base.literal_vars if variables[name] == base.env_vars[name])
    changes: dict[str, Any] = {"env_vars": variables, "literal_vars": literal}
    if "working_dir" in given:
        changes["working_dir"] = archive_of(given["working_dir"], "working_dir")
    if "py_modules" in given:
        paths = given["py_modules"]
        changes["py_modules"] = tuple(archive_of(path, "py_modules") for path in paths)
    for tool in PACKAGE_TOOLS:
        if tool in given:
            changes["packages"] = requirements.to_packages(tool, given[tool])
    if "config" in given:
        timeout_s = given["config"].get("setup_timeout_seconds", DEFAULT_SETUP_TIMEOUT_S)
        changes["setup_timeout_s"] = timeout_s
    if "py_executable" in given:
        changes["py_executable"] = given["py_executable"]
    hook = given.get(SETUP_HOOK_KEY)
    # The runtime context shows a pickled hook by its name, and that may be given again.
    if hook is not None and not (base.setup_hook and hook == base.setup_hook.name):
        changes["setup_hook"] = hook if isinstance(hook, SetupHook) else SetupHook(hook)
    return replace(base, **changes)
