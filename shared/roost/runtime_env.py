"""Typed forms of the option `runtime_env`."""

from roost.sdk.runtime_env.environments import RuntimeEnv, RuntimeEnvConfig

__all__ = ["RuntimeEnv", "RuntimeEnvConfig"]
