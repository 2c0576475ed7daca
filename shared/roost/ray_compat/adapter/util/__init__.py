"""The names in `ray.util` that come from the wheel's helpers."""

from importlib import import_module
from typing import Any

_DEFINED_IN = {
    "PublicAPI": "ray.util.annotations",
    "disable_log_once_globally": "ray.util.debug",
    "enable_periodic_logging": "ray.util.debug",
    "log_once": "ray.util.debug",
}
__all__ = list(_DEFINED_IN)


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(name)
    return getattr(import_module(_DEFINED_IN[name]), name)
