"""A session's records of the objects that its process refers to, and of who waits for them."""

import contextlib
import sys
from collections.abc import Callable
from typing import NamedTuple

from roost.protocol import Value


class KnownObject:
    """What this process knows of one object that it refers to."""

    __slots__ = ("fetching", "is_lost", "ref_count", "value", "waiters", "watching")

    def __init__(self) -> None:
        self.ref_count = 1
        self.value: Value | None = None
        # Whether the home has been asked to send the value, and also to fetch its blob.
        self.watching = False
        self.fetching = False
        # True from the loss of its value until another has come.
        self.is_lost = False
        self.waiters: list[Waiter] = []


class WaitCondition(NamedTuple):
    """When a wait for a set of objects is over."""

    # How many of the objects must be ready.
    values: int
    # If true, a blob counts as ready only once the home stores it.
    fetch: bool
    # If true, one failed object also ends the wait.
    or_failure: bool = False
    # If true, so does one object that has to be made again.
    or_loss: bool = False


class Waiter:
    """One wait for objects. `wake` is called once its condition is met, or the session ends.

    `wake` may run on the session's reader thread, under its lock, so it must not block.
    """

    __slots__ = ("condition", "missing", "objects", "wake")

    def __init__(self, condition: WaitCondition, wake: Callable[[], object]) -> None:
        self.condition = condition
        self.missing = condition.values
        self.wake = wake
        self.objects: list[KnownObject] = []

    def on_ready(self, value: Value) -> None:
        """Count one object as ready."""
        if not self.missing:
            return
        if value.failure and self.condition.or_failure:
            self.missing = 0
        else:
            self.missing -= 1
        if not self.missing:
            call_back(self.wake)

    def on_lost(self) -> None:
        """End the wait, if that is what a lost object does to it."""
        if self.missing and self.condition.or_loss:
            self.missing = 0
            call_back(self.wake)


def call_back(callback: Callable[..., object], *arguments: object) -> None:
    """Run a callback, and print its error if it raises, so that other waiters are still woken."""
    try:
        callback(*arguments)
    except Exception:
        with contextlib.suppress(Exception):
            sys.excepthook(*sys.exc_info())
