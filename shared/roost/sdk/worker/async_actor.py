"""An actor with async methods: all its code runs on one event loop, in a thread of its own."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn, cast

from roost import protocol as p
from roost.sdk.client.blocking import CALL_THREADS
from roost.sdk.client.runtime import Running

if TYPE_CHECKING:
    from roost.sdk.worker.main import Prepared, Worker

_INPUT_THREADS = 32


class AsyncActor:
    """The user's code shares the loop, so nothing here relies on its executor or task factory."""

    def __init__(
        self, worker: "Worker", limits: dict[str, int], build: Coroutine[None, None, None]
    ) -> None:
        self._worker = worker
        self._places = {group: asyncio.Semaphore(most) for group, most in limits.items()}
        self._unbegun: dict[asyncio.Task[None], Running] = {}
        self._begun: dict[p.ObjectId, asyncio.Task[None]] = {}
        self._input_threads = ThreadPoolExecutor(_INPUT_THREADS, "roost-inputs")
        self._loop = asyncio.new_event_loop()
        # No call is sent here before this has finished.
        self._build = self._loop.create_task(build)
        # A forked child that went on with the loop would take the wake-ups meant for its parent.
        os.register_at_fork(after_in_child=self._loop.stop)
        threading.Thread(target=self._run_loop, name=CALL_THREADS, daemon=True).start()

    def begin(self, run: p.Run, running: Running) -> None:
        def create() -> None:
            call = asyncio.Task(self._execute(run, running), loop=self._loop)
            call.add_done_callback(self._answer_skipped)
            self._unbegun[call] = running

        self._loop.call_soon_threadsafe(create)

    def cancel(self, running: Running) -> None:
        def cancel_call() -> None:
            # One that has not begun sees `running.cancelled` when it does.
            if call := self._begun.get(running.task.id):
                call.cancel()

        self._loop.call_soon_threadsafe(cancel_call)

    def _run_loop(self) -> NoReturn:
        """The loop goes on after `loop.stop()`, as the actor's calls still need it."""
        while not self._worker.is_forked_child:
            try:
                self._loop.run_forever()
            except SystemExit as request:
                self._worker.exit(request)
            except KeyboardInterrupt:
                # asyncio lets it out of the loop, but also gives it to whoever awaits that task.
                pass
            except BaseException:
                self._worker.crash()
        self._worker.exit(SystemExit())

    def _answer_skipped(self, call: asyncio.Task[None]) -> None:
        """Code that cancels all the loop's tasks can cancel a call before its first line."""
        self._worker.finish(self._unbegun.pop(call), None, asyncio.CancelledError(), 0.0)

    async def _prepare_off_loop(self, run: p.Run) -> "Prepared | BaseException":
        """An error is returned, because an asyncio future cannot carry every kind."""

        def prepare() -> "Prepared | BaseException":
            try:
                return self._worker.prepare(run)
            except BaseException as error:
                return error

        context = contextvars.copy_context()
        return await self._loop.run_in_executor(self._input_threads, context.run, prepare)

    async def _execute(self, run: p.Run, running: Running) -> None:
        worker, task, result, error = self._worker, run.task, None, None
        call = self._begun[task.id] = cast("asyncio.Task[None]", asyncio.current_task(self._loop))
        # The callback would cost each call one more turn of the loop.
        call.remove_done_callback(self._answer_skipped)
        del self._unbegun[call]
        try:
            if not running.cancelled:
                async with self._places[task.concurrency_group]:
                    worker.enter(running)
                    if all(key in run.values for key in task.inputs):
                        function, args, kwargs = worker.prepare(run)
                    elif isinstance(prepared := await self._prepare_off_loop(run), tuple):
                        function, args, kwargs = prepared
                    else:
                        raise prepared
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
        del self._begun[task.id]
        worker.finish(running, result, error, 0.0)
        del error
