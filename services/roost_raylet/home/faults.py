"""Turns an exception in the raylet's own code into a failure, so that nobody waits for ever.

Whoever calls a handler knows what depended on its message. Only a machine knows what depends on a
callback that it has left with a port, so it guards that callback itself.
"""

from collections.abc import Callable
from typing import TypeVar

from roost.protocol import Failure, Value, failed

T = TypeVar("T")


def fault(kind: Failure, error: Exception) -> Value:
    """Return the failure that takes the place of a value when the raylet's own code has raised."""
    return failed(kind, f"a fault in the raylet, whose log has the traceback: {error!r}")


def guarded(
    step: Callable[[T], None], on_fault: Callable[[Exception], None]
) -> Callable[[T], None]:
    """Return a callback that runs `step`. An exception goes to `on_fault`, and then to the log."""

    def run(argument: T) -> None:
        try:
            step(argument)
        except Exception as error:
            on_fault(error)
            raise

    return run
