"""Typed forms of the option `runtime_env`."""

from roost.sdk.environments import RuntimeEnv, RuntimeEnvConfig

__all__ = ["RuntimeEnv", "RuntimeEnvConfig"]
