"""Keeps a replica within its `max_ongoing_requests`, counting the requests of all callers."""

import asyncio
import contextlib
import time
from collections import deque


class RequestLimiter:
    """A fair semaphore for requests, which can also pause, close and measure its load.

    Only the replica's own event loop may use it.
    """

    def __init__(self, max_ongoing: int) -> None:
        self.ongoing = 0
        self.closed = False
        # While this is set, requests wait or are refused, as if the replica were full.
        self._paused = False
        self._max_ongoing = max_ongoing
        # Waiters are served in order, so that no caller keeps the others out.
        self._waiters: deque[asyncio.Future[bool]] = deque()
        self._idle = asyncio.Event()
        self._idle.set()
        self._request_seconds = 0.0
        self._changed_s = time.monotonic()

    async def enter(self, timeout_s: float) -> bool:
        """Take a slot, waiting up to `timeout_s` for one. If this returns True, call `leave`."""
        if self.closed or self._has_free_slot() or not timeout_s:
            return self._admit()
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await asyncio.wait([waiter], timeout=timeout_s)
        except asyncio.CancelledError:
            # The slot may have been granted between the cancellation and this task's waking.
            if waiter.done() and waiter.result():
                self.leave()
            raise
        finally:
            with contextlib.suppress(ValueError):
                self._waiters.remove(waiter)
        return waiter.done() and waiter.result()

    def leave(self) -> None:
        self._count(-1)
        self._wake_waiters()

    async def pause(self, timeout_s: float) -> bool:
        """Admit no more until `resume`. True if the last request has left within `timeout_s`."""
        self._paused = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._idle.wait()
        return not self.ongoing

    def resume(self, max_ongoing: int) -> None:
        self._paused, self._max_ongoing = False, max_ongoing
        self._wake_waiters()

    async def close(self, linger_s: float) -> None:
        """Admit no more. Return once `linger_s` has passed and the last request has left."""
        self.closed = True
        self._wake_waiters()
        await asyncio.sleep(linger_s)
        await self._idle.wait()

    def request_seconds(self) -> float:
        """Return the integral of `ongoing` over time, which misses no request however short."""
        return self._request_seconds + self.ongoing * (time.monotonic() - self._changed_s)

    def _has_free_slot(self) -> bool:
        return self.ongoing < self._max_ongoing and not self._paused

    def _admit(self) -> bool:
        if self.closed or not self._has_free_slot():
            return False
        self._count(1)
        return True

    def _wake_waiters(self) -> None:
        while self._waiters and (self.closed or self._has_free_slot()):
            self._waiters.popleft().set_result(self._admit())

    def _count(self, change: int) -> None:
        self._request_seconds, self._changed_s = self.request_seconds(), time.monotonic()
        self.ongoing += change
        if self.ongoing:
            self._idle.clear()
        else:
            self._idle.set()
