"""`RuntimeEnv`, a user's `runtime_env` that is checked as it is given.

The checks themselves are in `roost.config.runtime_env`, as the GCS needs them too.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from roost._pickled import pickled_as, public
from roost._unsupported import refuse_member
from roost.config.runtime_env import checked_entry
from roost.protocol.environments import DEFAULT_SETUP_TIMEOUT_S


@public("roost.runtime_env")
class RuntimeEnvConfig(dict[str, Any]):
    """The `config` entry of a runtime environment.

    `setup_timeout_seconds` is how long a node may take to build the environment, and -1 is no
    limit.
    """

    def __init__(self, setup_timeout_seconds: int = DEFAULT_SETUP_TIMEOUT_S, **others: Any) -> None:
        given = {"setup_timeout_seconds": setup_timeout_seconds, **others}
        super().__init__(checked_entry("config", given, ()))

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


@public("roost.runtime_env")
class RuntimeEnv(dict[str, Any]):
    """A `runtime_env` dict that is checked as it is made, and whose paths are absolute.

    Its keys are env_vars, working_dir, py_modules, excludes, pip, uv, config, py_executable and
    worker_process_setup_hook. Setting a key to None removes it, and any other key raises
    NotImplementedError.
    """

    def __init__(self, **given: Any) -> None:
        super().__init__()
        for key, value in given.items():
            self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        if value is None:
            self.pop(key, None)
        else:
            super().__setitem__(key, checked_entry(key, value, self))

    if not TYPE_CHECKING:
        __getattr__ = refuse_member

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is not checked again, as the paths need not exist where it is unpickled.
        return unchecked_runtime_env, (dict(self),)

    def set(self, name: str, value: Any) -> None:
        """Check and set one entry, as `env[name] = value` does."""
        self[name] = value

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def env_vars(self) -> dict[str, str]:
        """Return the environment variables."""
        return dict(self.get("env_vars", {}))

    def working_dir(self) -> str:
        """Return the working directory's path or URL, or "" if there is none."""
        return str(self.get("working_dir", ""))

    def py_modules(self) -> list[str]:
        """Return the paths or URLs of the modules."""
        return list(self.get("py_modules", []))

    def py_executable(self) -> str | None:
        """Return the command that starts workers, or None for the node's own Python."""
        return self.get("py_executable")

    def pip_config(self) -> dict[str, Any]:
        """Return the `pip` entry as a dict, which is empty if there is none."""
        return dict(self.get("pip", {}))

    def uv_config(self) -> dict[str, Any]:
        """Return the `uv` entry as a dict, which is empty if there is none."""
        return dict(self.get("uv", {}))


def check_runtime_env(name: str, value: Any) -> RuntimeEnv:
    """Return the option `name` as a `RuntimeEnv`, which does not depend on the current folder."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict with str keys, not {type(value).__name__}")
    return RuntimeEnv(**value)


@pickled_as("runtime_env_v1")
def unchecked_runtime_env(entries: dict[str, Any]) -> RuntimeEnv:
    """Return a `RuntimeEnv` of entries that were checked before, perhaps on another machine."""
    made = RuntimeEnv()
    made.update(entries)
    return made
