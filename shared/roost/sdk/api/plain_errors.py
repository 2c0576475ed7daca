"""The core's InvalidInput is internal. A program sees the ValueError that it would in Ray."""

import contextlib
from collections.abc import Iterator

from roost.core.model.errors import InvalidInput


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise ValueError(str(error)) from None
