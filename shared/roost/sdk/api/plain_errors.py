"""Keeps the core's InvalidInput out of programs, which see the ValueError that Ray would raise."""

import contextlib
from collections.abc import Iterator

from roost.core.model.errors import InvalidInput


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn InvalidInput into a plain ValueError, within a block or as a function's decorator."""
    try:
        yield
    except InvalidInput as error:
        raise ValueError(str(error)) from None
