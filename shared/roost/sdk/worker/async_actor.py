"""Runs an actor that has async methods. All its code runs on one event loop, in its own thread.

The worker imports this only when it becomes such an actor, as asyncio is slow to import.
"""

import asyncio
import contextvars
import inspect
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, cast

from roost import protocol as p
from roost.sdk.client.blocking import CALL_THREADS
from roost.sdk.client.fetching import BeingRemade
from roost.sdk.client.runtime import RunningTask
from roost.sdk.client.session import Session
from roost.sdk.worker.executor import PreparedCall, TaskExecutor
from roost.sdk.worker.exits import WorkerExit
from roost.sdk.worker.generator_runner import GeneratorRunner

_INPUT_THREADS = 32


class AsyncActor:
    """An actor's event loop, and the calls on it. Making one begins the actor's constructor.

    The user's code shares the loop, so nothing here relies on the loop's executor or task factory.
    """

    def __init__(
        self,
        session: Session,
        executor: TaskExecutor,
        exits: WorkerExit,
        limits: dict[str, int],
        constructor: p.Task,
    ) -> None:
        self._session = session
        self._executor = executor
        self._exits = exits
        # By concurrency group: the limit on the calls that run at once.
        self._semaphores = {group: asyncio.Semaphore(most) for group, most in limits.items()}
        self._not_begun: dict[asyncio.Task[None], RunningTask] = {}
        self._begun: dict[p.ObjectId, asyncio.Task[None]] = {}
        self._input_threads = ThreadPoolExecutor(_INPUT_THREADS, "roost-inputs")
        self._loop = asyncio.new_event_loop()
        # The host sends no call before the constructor has finished.
        self._build = self._loop.create_task(executor.build_actor_async(constructor))
        # A forked child that went on with the loop would take the wake-ups meant for its parent.
        os.register_at_fork(after_in_child=self._loop.stop)
        threading.Thread(target=self._run_loop, name=CALL_THREADS, daemon=True).start()

    def begin(self, run: p.Run, running: RunningTask) -> None:
        """Start a call as a task of the loop. Any thread may call this."""

        def create() -> None:
            call = asyncio.Task(self._execute(run, running), loop=self._loop)
            call.add_done_callback(self._answer_skipped)
            self._not_begun[call] = running

        self._loop.call_soon_threadsafe(create)

    def cancel(self, running: RunningTask) -> None:
        """Raise CancelledError in a call that has begun. Any thread may call this."""

        def cancel_call() -> None:
            # A call that has not begun sees `running.cancelled` when it does.
            if call := self._begun.get(running.task.id):
                call.cancel()

        self._loop.call_soon_threadsafe(cancel_call)

    def _run_loop(self) -> NoReturn:
        """Run the loop for good, even after `loop.stop()`, as the actor's calls still need it."""
        while not self._session.is_inherited:
            try:
                self._loop.run_forever()
            except SystemExit as request:
                self._exits.exit(request)
            except KeyboardInterrupt:
                # asyncio lets it out of the loop, but also gives it to whoever awaits that task.
                pass
            except BaseException:
                self._exits.crash()
        self._exits.exit(SystemExit())

    def _answer_skipped(self, call: asyncio.Task[None]) -> None:
        """Answer a call that was cancelled before its first line, as by cancelling all tasks."""
        self._executor.finish(self._not_begun.pop(call), None, asyncio.CancelledError(), 0.0)

    async def _prepare_off_loop(self, run: p.Run) -> PreparedCall | BaseException:
        """Load a call's arguments on another thread, as fetching its inputs blocks.

        An error is returned and not raised, because an asyncio future cannot carry every kind.
        """

        def prepare() -> PreparedCall | BaseException:
            try:
                return self._executor.prepare(run)
            except BaseException as error:
                return error

        context = contextvars.copy_context()
        return await self._loop.run_in_executor(self._input_threads, context.run, prepare)

    async def _execute(self, run: p.Run, running: RunningTask) -> None:
        """Run one call on the actor's loop, within its group's limit, and send the outcome."""
        executor, task, result, error = self._executor, run.task, None, None
        call = self._begun[task.id] = cast("asyncio.Task[None]", asyncio.current_task(self._loop))
        # The callback would cost each call one more turn of the loop.
        call.remove_done_callback(self._answer_skipped)
        del self._not_begun[call]
        began_s = time.perf_counter()
        try:
            if not running.cancelled:
                async with self._semaphores[task.concurrency_group]:
                    if executor.kept.keeps(run):
                        del self._begun[task.id]
                        return
                    executor.enter(running)
                    began_s = time.perf_counter()
                    if all(key in run.values for key in task.inputs):
                        function, args, kwargs = executor.prepare(run)
                    else:
                        prepared = await self._prepare_off_loop(run)
                        if not isinstance(prepared, tuple):
                            raise prepared
                        function, args, kwargs = prepared
                    result = function(*args, **kwargs)
                    if inspect.iscoroutine(result):
                        result = await result
                        if task.yields is None:
                            # The call may have caught the CancelledError, and then its result
                            # counts.
                            running.cancelled = False
                    if task.yields:
                        generator = result
                        result = GeneratorRunner(self._session, running, task.yields)
                        await result.run_async(generator)
        except BeingRemade as remade:
            del self._begun[task.id]
            executor.postpone(run, running, remade.ref)
            return
        except BaseException as caught:
            error = caught
        del self._begun[task.id]
        executor.finish(running, result, error, time.perf_counter() - began_s)
        del error
