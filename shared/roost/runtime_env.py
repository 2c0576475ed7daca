"""Typed forms of the option `runtime_env`."""

from roost.sdk.runtime_env.validation import RuntimeEnv, RuntimeEnvConfig

__all__ = ["RuntimeEnv", "RuntimeEnvConfig"]
