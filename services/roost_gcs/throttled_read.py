"""Limits how much of the leader's time a costly read of its state takes, such as the status.

Callers that ask at about the same time share one answer, and a slow read is followed by a pause.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from roost.core.views.answers import StateReader

# With this pause, the reads take at most a tenth of the leader's time, however many clients poll.
_PAUSE_PER_READ_TIME = 9
# A read that is quicker than this is followed by no pause.
_QUICK_READ_S = 0.005
# The pause is capped, as beyond this a waiting command matters more than the leader's time.
_LONGEST_PAUSE_S = 3.0

T = TypeVar("T")


class ThrottledRead(Generic[T]):
    """One function of the leader's state, run for many callers at a limited rate.

    A caller gets only an answer that was read after it asked, so it always sees its own changes.
    """

    def __init__(self, read: Callable[[StateReader], T]) -> None:
        self._read = read
        self._lock = asyncio.Lock()
        self._next_read_s = 0.0
        self._asked = 0
        # The last answer while others wait for it, and how many questions had come by then.
        self._answer: tuple[T, int] | None = None

    async def ask(self, leader_reads: Callable[[Callable[[StateReader], T]], Awaitable[T]]) -> T:
        """Return an answer, read through `Leader.read`. It is shared, so it must not be changed."""
        self._asked += 1
        number = self._asked
        async with self._lock:
            if self._answer:
                answer, asked_by_then = self._answer
                if number <= asked_by_then:
                    return answer
            self._answer = None
            if (pause_s := self._next_read_s - time.monotonic()) > 0:
                await asyncio.sleep(pause_s)
            return await leader_reads(self._timed_read)

    def _timed_read(self, reader: StateReader) -> T:
        started_s = time.thread_time()
        answer = self._read(reader)
        if (took_s := time.thread_time() - started_s) > _QUICK_READ_S:
            self._next_read_s = time.monotonic() + min(
                took_s * _PAUSE_PER_READ_TIME, _LONGEST_PAUSE_S
            )
        self._answer = answer, self._asked
        return answer
