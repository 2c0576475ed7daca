"""The name by which pickles refer to the helpers of a private cloudpickle. See `imports`.

Under its own name, the pickler would find the user's module. Stored pickles may name this one, so
it must not move.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    from cloudpickle import cloudpickle

    return getattr(cloudpickle, name)
