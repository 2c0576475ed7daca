"""The pickler that values and code travel by.

`load` and `loads` also read what an earlier release wrote, since a program may keep such bytes in a
file or in a detached actor's arguments.
"""

from typing import IO, Any

from cloudpickle import (
    CloudPickler,
    Pickler,
    dump,
    dumps,
    register_pickle_by_value,
    unregister_pickle_by_value,
)

from roost.sdk.client import stored_pickles

__all__ = [
    "CloudPickler",
    "Pickler",
    "dump",
    "dumps",
    "load",
    "loads",
    "register_pickle_by_value",
    "unregister_pickle_by_value",
]


def load(file: IO[bytes], **options: Any) -> Any:
    """Read one value from a file, with the options of `pickle.load`."""
    return stored_pickles.load(file, **options)


def loads(data: bytes | memoryview, /, **options: Any) -> Any:
    """Return the value in `data`, with the options of `pickle.loads`."""
    return stored_pickles.loads(data, **options)


def __dir__() -> list[str]:
    return __all__
