"""Queues the input for the leader's next turn.

Raylets' calls have a queue of their own, of which a turn takes only so many. A flood of them
therefore delays no report and no read of the state.
"""

import asyncio
from collections.abc import Sequence
from typing import Generic, TypeVar

from roost_gcs.waiting_calls import OpenCall

# This keeps a turn short enough for the heartbeats, reads and renewals that wait behind it.
CALLS_PER_TURN = 1000
_CALLS_PER_ENTRY = 100
_MAX_ENTRIES = 256

T = TypeVar("T")


class Inbox(Generic[T]):
    """Two bounded queues: one of raylets' calls, and one of all other items.

    Both `put` methods wait while their queue is full. One caller's calls stay in their order.
    """

    def __init__(self) -> None:
        self._items: asyncio.Queue[Sequence[T]] = asyncio.Queue(_MAX_ENTRIES)
        self._calls: asyncio.Queue[Sequence[OpenCall]] = asyncio.Queue(_MAX_ENTRIES)
        self._woken = asyncio.Event()

    async def put(self, items: Sequence[T]) -> None:
        await self._items.put(items)
        self.wake()

    def offer(self, items: Sequence[T]) -> bool:
        """Queue items if that needs no wait, and return whether they were queued."""
        if self._items.full():
            return False
        self._items.put_nowait(items)
        self.wake()
        return True

    async def put_calls(self, calls: Sequence[OpenCall]) -> None:
        for start in range(0, len(calls), _CALLS_PER_ENTRY):
            await self._calls.put(calls[start : start + _CALLS_PER_ENTRY])
            self.wake()

    def wake(self) -> None:
        """Make `take` return, even if nothing is queued."""
        self._woken.set()

    async def take(self) -> tuple[list[OpenCall], list[T]]:
        """Wait for input, then return about `CALLS_PER_TURN` calls at most, and all other items.

        What came during the last append is taken together, so that one fsync serves it all.
        """
        if self._woken.is_set():
            # A turn with nothing to append never waits, and would let nothing else run.
            await asyncio.sleep(0)
        await self._woken.wait()
        calls: list[OpenCall] = []
        items: list[T] = []
        while len(calls) < CALLS_PER_TURN and not self._calls.empty():
            calls += self._calls.get_nowait()
        while not self._items.empty():
            items += self._items.get_nowait()
        if self._calls.empty():
            self._woken.clear()
        return calls, items
