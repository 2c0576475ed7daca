"""What waits for the leader's next turn. A flood of calls holds up no report and no question."""

import asyncio
from collections.abc import Sequence
from typing import Generic, TypeVar

from roost_gcs.waiting_calls import OpenCall

# A turn is then short enough for the heartbeats, the lead and the questions that wait behind it.
CALLS_PER_TURN = 1000
_CALLS_PER_ENTRY = 100
_ENTRIES = 256

T = TypeVar("T")


class Inbox(Generic[T]):
    """Both `put` methods wait for room. One caller's calls stay in their order."""

    def __init__(self) -> None:
        self._items: asyncio.Queue[Sequence[T]] = asyncio.Queue(_ENTRIES)
        self._calls: asyncio.Queue[Sequence[OpenCall]] = asyncio.Queue(_ENTRIES)
        self._woken = asyncio.Event()

    async def put(self, items: Sequence[T]) -> None:
        await self._items.put(items)
        self.wake()

    def offer(self, items: Sequence[T]) -> bool:
        """Whether there was room, so that they need no `put`."""
        if has_room := not self._items.full():
            self._items.put_nowait(items)
            self.wake()
        return has_room

    async def put_calls(self, calls: Sequence[OpenCall]) -> None:
        for start in range(0, len(calls), _CALLS_PER_ENTRY):
            await self._calls.put(calls[start : start + _CALLS_PER_ENTRY])
            self.wake()

    def wake(self) -> None:
        self._woken.set()

    async def take(self) -> tuple[list[OpenCall], list[T]]:
        """All that came during the last append, so that one fsync serves it all."""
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
