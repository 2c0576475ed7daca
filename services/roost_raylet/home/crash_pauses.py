"""Delays the retries of tasks and calls that keep crashing, so that they do not spin.

Each backlog and each actor route has its own CrashPauses.
"""

from collections.abc import Callable

from roost.core.model.crash_loops import restart_pause_ms
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.ports import Cancellable, Loop

_RAISED_AGAIN = "it raised an exception that its retry_exceptions covers"


class CrashPauses:
    """The paused tasks of one backlog or route. `resume` gets each when its pause is over."""

    __slots__ = ("_loop", "_resume", "_timers")

    def __init__(self, loop: Loop, resume: Callable[[PendingTask], None]) -> None:
        self._loop = loop
        self._resume = resume
        # For each task, the timer that ends its pause and when that is due.
        self._timers: dict[PendingTask, tuple[Cancellable, float]] = {}

    def __len__(self) -> int:
        return len(self._timers)

    def after_crash(self, pending: PendingTask, cause: str) -> bool:
        """Count a crash of a task that is to be retried. Returns True if it is now paused."""
        pending.crashes = (pending.crashes[0] + 1 if pending.crashes else 1), cause
        if not (pause_ms := restart_pause_ms(pending.crashes[0])):
            return False
        pending.transition(TaskState.PAUSED)
        timer = self._loop.later(pause_ms / 1000, self._end_pause, pending)
        self._timers[pending] = timer, self._loop.now_s() + pause_ms / 1000
        return True

    def after_exception(self, pending: PendingTask) -> bool:
        """Count a retried exception as a crash, if retries are unlimited. True if it is paused."""
        return pending.retries < 0 and self.after_crash(pending, _RAISED_AGAIN)

    def left_ms(self, pending: PendingTask) -> int | None:
        """Return the time until a task's next try, or None if it is not paused."""
        if pending not in self._timers:
            return None
        _, due_s = self._timers[pending]
        return round(1000 * (due_s - self._loop.now_s()))

    def remove(self, pending: PendingTask) -> bool:
        """End a task's pause without resuming it. Return True if it was paused."""
        if pending not in self._timers:
            return False
        timer, _ = self._timers.pop(pending)
        timer.cancel()
        return True

    def remove_all(self) -> list[PendingTask]:
        return [pending for pending in list(self._timers) if self.remove(pending)]

    def _end_pause(self, pending: PendingTask) -> None:
        del self._timers[pending]
        pending.transition(TaskState.QUEUED)
        self._resume(pending)
