"""Importing is most of a service's start-up, and a third of that can be saved."""

import contextlib
import gc
import sys
from collections.abc import Iterator

# structlog loads the first, and redis-py the second, if they are installed. No service uses either.
_UNUSED = ("rich", "opentelemetry")


@contextlib.contextmanager
def lean_imports() -> Iterator[None]:
    """For the imports in a service's `main`. They make no garbage, so none is looked for."""
    hidden = [name for name in _UNUSED if name not in sys.modules]
    for name in hidden:
        # This makes an import of it fail.
        sys.modules[name] = None  # type: ignore[assignment]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
