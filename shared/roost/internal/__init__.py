"""`free`, which Ray has under this name, and internal modules.

Those are generated code for reports, events and calls between services. Every service imports them,
so `free` is loaded at its first use.
"""

from importlib import import_module
from typing import Any

__all__ = ["free"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("roost.sdk.api.object_store").free


def __dir__() -> list[str]:
    return __all__
