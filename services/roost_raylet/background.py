"""Runs a node's coroutines and timers beside its handling of messages, until the node stops.

A raylet is one event loop, and is declared dead if it stops reporting for a few seconds. So any
work that may touch a million items goes in slices, one in each turn of the loop.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import structlog

from roost_raylet.ports import SLICE
from roost_raylet.surroundings import Surroundings

T = TypeVar("T")

log = structlog.get_logger()


class Background:
    """The background tasks of one node id, and its machines' Loop. What raises is logged."""

    def __init__(self, surroundings: Surroundings | None = None) -> None:
        self.surroundings = surroundings = surroundings or Surroundings()
        self.now_us = surroundings.now_us
        self.cpu_s = surroundings.cpu_s
        self.new_id = surroundings.new_id
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._stopped = False
        self._loop = asyncio.get_running_loop()
        self.now_s = self._loop.time

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task. After `stop`, it is cancelled before it begins."""
        task = self._loop.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._done)
        if self._stopped:
            task.cancel()
        return task

    def soon(self, callback: Callable[..., object], *arguments: Any) -> None:
        self._loop.call_soon(self.call, callback, *arguments)

    def later(
        self, delay_s: float, callback: Callable[..., object], *arguments: Any
    ) -> asyncio.TimerHandle:
        return self._loop.call_later(delay_s, self.call, callback, *arguments)

    def call(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Call back now, unless the node has stopped."""
        if not self._stopped:
            try:
                callback(*arguments)
            except Exception:
                log.exception("a callback failed")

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


async def called_back(start: Callable[[Callable[[T], None]], object]) -> T:
    """Call `start` with a callback, and return what that is called with."""
    result: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def then(value: T) -> None:
        if not result.done():
            result.set_result(value)

    start(then)
    return await result
