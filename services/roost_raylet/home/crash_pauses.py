"""Delays the retries of tasks and calls that keep crashing, so that they do not spin.

Each backlog and each actor route has its own CrashPauses.
"""

import asyncio
from collections.abc import Callable

from roost.core.model.crash_loops import restart_pause_ms
from roost_raylet.home.tasks import PendingTask

_RAISED_AGAIN = "it raised an exception that its retry_exceptions covers"


class CrashPauses:
    """The paused tasks of one backlog or route. `resume` gets each when its pause is over."""

    __slots__ = ("_resume", "_timers")

    def __init__(self, resume: Callable[[PendingTask], None]) -> None:
        self._resume = resume
        self._timers: dict[PendingTask, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._timers)

    def __contains__(self, pending: PendingTask) -> bool:
        return pending in self._timers

    def after_crash(self, pending: PendingTask, cause: str) -> bool:
        """Count a crash of a task that is to be retried. Returns True if it is now paused."""
        pending.crashes = (pending.crashes[0] + 1 if pending.crashes else 1), cause
        if not (pause_ms := restart_pause_ms(pending.crashes[0])):
            return False
        pending.push = None
        loop = asyncio.get_running_loop()
        self._timers[pending] = loop.call_later(pause_ms / 1000, self._end_pause, pending)
        return True

    def after_exception(self, pending: PendingTask) -> bool:
        """Count a retried exception as a crash, if retries are unlimited. True if it is paused."""
        return pending.retries < 0 and self.after_crash(pending, _RAISED_AGAIN)

    def left_ms(self, pending: PendingTask) -> int | None:
        """Return the time until a task's next try, or None if it is not paused."""
        if (timer := self._timers.get(pending)) is None:
            return None
        return round(1000 * (timer.when() - asyncio.get_running_loop().time()))

    def remove(self, pending: PendingTask) -> bool:
        """End a task's pause without resuming it. Return True if it was paused."""
        if timer := self._timers.pop(pending, None):
            timer.cancel()
        return timer is not None

    def remove_all(self) -> list[PendingTask]:
        return [pending for pending in list(self._timers) if self.remove(pending)]

    def _end_pause(self, pending: PendingTask) -> None:
        del self._timers[pending]
        self._resume(pending)
