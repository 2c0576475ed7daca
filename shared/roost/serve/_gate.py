"""Internal. Holds a replica to its max_ongoing_requests, whoever the callers are."""

import asyncio
import contextlib
import time
from collections import deque


class Gate:
    def __init__(self, most: int) -> None:
        self.ongoing = 0
        self.closed = False
        # While it is set, requests wait or are turned away, as if the replica were full.
        self._paused = False
        self._most = most
        # First come, first served, so that no caller keeps the others out.
        self._line: deque[asyncio.Future[bool]] = deque()
        self._empty = asyncio.Event()
        self._empty.set()
        self._request_seconds = 0.0
        self._changed_s = time.monotonic()

    async def enter(self, patience_s: float) -> bool:
        if self.closed or self._has_room() or not patience_s:
            return self._admit()
        self._line.append(turn := asyncio.get_running_loop().create_future())
        try:
            await asyncio.wait([turn], timeout=patience_s)
        except asyncio.CancelledError:
            if turn.done() and turn.result():
                self.leave()
            raise
        finally:
            with contextlib.suppress(ValueError):
                self._line.remove(turn)
        return turn.done() and turn.result()

    def leave(self) -> None:
        self._count(-1)
        self._serve_line()

    async def pause(self, patience_s: float) -> bool:
        """Admits no more until `resume`. True if the last request has left within `patience_s`."""
        self._paused = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await self._empty.wait()
        return not self.ongoing

    def resume(self, most: int) -> None:
        self._paused, self._most = False, most
        self._serve_line()

    async def close(self, linger_s: float) -> None:
        """Admits no more. Returns once the last request has left, and `linger_s` has passed."""
        self.closed = True
        self._serve_line()
        await asyncio.sleep(linger_s)
        await self._empty.wait()

    def request_seconds(self) -> float:
        """The integral of `ongoing`, which misses no request however short."""
        return self._request_seconds + self.ongoing * (time.monotonic() - self._changed_s)

    def _has_room(self) -> bool:
        return self.ongoing < self._most and not self._paused

    def _admit(self) -> bool:
        if admitted := not self.closed and self._has_room():
            self._count(1)
        return admitted

    def _serve_line(self) -> None:
        while self._line and (self.closed or self._has_room()):
            self._line.popleft().set_result(self._admit())

    def _count(self, change: int) -> None:
        self._request_seconds, self._changed_s = self.request_seconds(), time.monotonic()
        self.ongoing += change
        (self._empty.clear if self.ongoing else self._empty.set)()
