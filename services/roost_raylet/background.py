"""Runs a node's coroutines beside its handling of messages, and cancels them when the node stops.

A raylet is one event loop, and is declared dead if it stops reporting for a few seconds. So any
work that may touch a million items goes in slices, one in each turn of the loop.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import structlog

from roost_raylet.surroundings import Surroundings

T = TypeVar("T")

# The most items that one turn of the loop takes, as a million would stall the heartbeat.
SLICE = 5000

log = structlog.get_logger()


class Background:
    """The background tasks of one node id, its clocks and its ids. A task that raises is logged."""

    def __init__(self, surroundings: Surroundings | None = None) -> None:
        self.surroundings = surroundings = surroundings or Surroundings()
        self.now_us = surroundings.now_us
        self.cpu_s = surroundings.cpu_s
        self.new_id = surroundings.new_id
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._stopped = False

    def now_s(self) -> float:
        """Return the event loop's monotonic time."""
        return asyncio.get_running_loop().time()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task. After `stop`, it is cancelled before it begins."""
        task = asyncio.get_running_loop().create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._done)
        if self._stopped:
            task.cancel()
        return task

    def in_slices(self, items: Sequence[T], handle: Callable[[Sequence[T]], None]) -> None:
        """Handle one slice now, and the rest in later turns. A fault in one stops no other."""

        def handle_from(start: int) -> None:
            try:
                handle(items[start : start + SLICE])
            except Exception:
                log.exception("a slice of work failed")

        async def handle_rest() -> None:
            for start in range(SLICE, len(items), SLICE):
                handle_from(start)
                await asyncio.sleep(0)

        handle_from(0)
        if len(items) > SLICE:
            self.spawn(handle_rest())

    async def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _done(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)
