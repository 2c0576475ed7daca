"""An actor with async methods: all its code runs on one event loop, in a thread of its own."""

import asyncio
import inspect
import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING

from roost.sdk import protocol as p
from roost.sdk.runtime import Running

if TYPE_CHECKING:
    from roost.sdk.worker import Worker


class AsyncActor:
    def __init__(
        self, worker: "Worker", limits: dict[str, int], build: Coroutine[None, None, None]
    ) -> None:
        self._worker = worker
        self._places = {group: asyncio.Semaphore(most) for group, most in limits.items()}
        self._calls: dict[p.ObjectId, asyncio.Task[None]] = {}
        self._begun: set[p.ObjectId] = set()
        self._loop = asyncio.new_event_loop()
        # No call is sent here before this has finished.
        self._build = self._loop.create_task(build)
        threading.Thread(target=self._loop.run_forever, name="roost-actor", daemon=True).start()

    def begin(self, run: p.Run, running: Running) -> None:
        def create() -> None:
            self._calls[run.task.id] = self._loop.create_task(self._execute(run, running))

        self._loop.call_soon_threadsafe(create)

    def cancel(self, running: Running) -> None:
        def cancel_call() -> None:
            # One that has not begun would never reach its `except`. It sees `running.cancelled`.
            if running.task.id in self._begun:
                self._calls[running.task.id].cancel()

        self._loop.call_soon_threadsafe(cancel_call)

    async def _execute(self, run: p.Run, running: Running) -> None:
        worker, task, result, error = self._worker, run.task, None, None
        self._begun.add(task.id)
        try:
            if not running.cancelled:
                async with self._places[task.concurrency_group]:
                    worker.enter(running)
                    if all(key in run.values for key in task.inputs):
                        function, args, kwargs = worker.prepare(run)
                    else:
                        function, args, kwargs = await asyncio.to_thread(worker.prepare, run)
                    result = function(*args, **kwargs)
                    if inspect.iscoroutine(result):
                        result = await result
                        # It may have caught the CancelledError, and its result then counts.
                        running.cancelled &= task.yields is not None
                    if task.yields:
                        generator, result = result, worker.runner(running, task.yields)
                        await result.run_async(generator)
        except BaseException as caught:
            error = caught
        self._begun.discard(task.id)
        del self._calls[task.id]
        worker.finish(running, result, error, 0.0)
        del error
