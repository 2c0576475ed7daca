"""A costly question to the leader, shared among all who ask it at about the same time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from roost.core.views.answers import StateReader

# So the answers take at most a tenth of the leader's time, however many dashboards poll.
_PAUSE_PER_READ_TIME = 9
# Anything quicker is not worth a wait.
_QUICK_S = 0.005
# Past this, a command that waits for its answer matters more than the tenth.
_LONGEST_PAUSE_S = 3.0

T = TypeVar("T")


class ThrottledRead(Generic[T]):
    """An answer is never older than its question, so a client always sees its own changes."""

    def __init__(self, read: Callable[[StateReader], T]) -> None:
        self._read = read
        self._turn = asyncio.Lock()
        self._next_s = 0.0
        self._asked = 0
        # The last answer while others wait for it, and how many questions had come by then.
        self._answer: tuple[T, int] | None = None

    async def ask(self, leader_reads: Callable[[Callable[[StateReader], T]], Awaitable[T]]) -> T:
        """The answer is shared, so it must not be changed."""
        number = self._asked = self._asked + 1
        async with self._turn:
            if self._answer and self._answer[1] >= number:
                return self._answer[0]
            self._answer = None
            if (pause_s := self._next_s - time.monotonic()) > 0:
                await asyncio.sleep(pause_s)
            return await leader_reads(self._timed)

    def _timed(self, reader: StateReader) -> T:
        started_s = time.thread_time()
        answer = self._read(reader)
        if (took_s := time.thread_time() - started_s) > _QUICK_S:
            self._next_s = time.monotonic() + min(took_s * _PAUSE_PER_READ_TIME, _LONGEST_PAUSE_S)
        self._answer = answer, self._asked
        return answer
