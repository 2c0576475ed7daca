"""Speeds up the imports of a service, which are most of its start-up time."""

import contextlib
import gc
import sys
from collections.abc import Iterator

# structlog loads the first, and redis-py the second, if they are installed. No service uses either.
_UNUSED = ("rich", "opentelemetry")


@contextlib.contextmanager
def lean_imports() -> Iterator[None]:
    """Hide unused optional packages and pause the garbage collector while imports run.

    A service's `main` wraps its imports in this. They make no garbage, so collecting is wasted
    time.
    """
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
