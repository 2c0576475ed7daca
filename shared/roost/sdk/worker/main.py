"""The main loop of a worker process, which runs one job's tasks in turn, or is one actor.

The raylet's launcher calls `run_worker` in a new process, once its runtime environment is in place.
The session's reader queues the raylet's messages, and the main thread acts on them.
"""

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import queue
import signal
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

from roost import protocol as p
from roost.protocol import tickets
from roost.sdk.api.actors import ExitActor
from roost.sdk.api.runtime_context import GiveWay
from roost.sdk.client.blocking import CALL_THREADS
from roost.sdk.client.runtime import RunningTask, process
from roost.sdk.client.session import Session
from roost.sdk.client.transport import Transport
from roost.sdk.inspection import own_stacks
from roost.sdk.worker.executor import TaskExecutor
from roost.sdk.worker.exits import WorkerExit
from roost.sdk.worker.hosted_actor import HostedActor
from roost.sdk.worker.postponed import PostponedCalls, Resume
from roost.sdk.worker.preemption import KeptCalls
from roost.sdk.worker.setup_hook import run_setup_hook
from roost.sdk.worker.title import set_title


def run_worker(
    transport: Transport,
    welcome: p.Welcome,
    messages: Iterator[p.Message],
    ticket_pipe: int,
    setup_hook: p.SetupHook | None = None,
) -> NoReturn:
    """Serve the raylet at the other end of `transport` until the process ends."""
    # A crash in C code would otherwise leave nothing in the log.
    faulthandler.enable(2, all_threads=False)
    process.is_worker = True
    process.session = Session(transport, welcome)
    worker = Worker(process.session, ticket_pipe)
    process.session.start(messages, worker.receive)
    if setup_hook:
        run_setup_hook(setup_hook)
    try:
        worker.serve()
    except SystemExit as request:
        # A signal handler of the user's raised it, between two calls.
        worker.exits.exit(request)
    except BaseException:
        worker.exits.crash()


class Worker:
    """Takes the raylet's messages, and decides on which thread each call runs."""

    def __init__(self, session: Session, ticket_pipe: int) -> None:
        self._session = session
        self._ticket_pipe = ticket_pipe
        # The last ticket that this worker took from the pipe.
        self._ticket = 0
        # The function that the process's title names.
        self._titled = ""
        self._inbox: queue.SimpleQueue[p.Message | Resume] = queue.SimpleQueue()
        self._actor = HostedActor(session)
        self.exits = WorkerExit(
            session, self._actor, lambda: self._inbox.put(p.Exiting(p.ExitKind.EXIT_ACTOR))
        )
        self._postponed = PostponedCalls(session, self._inbox.put)
        self._kept = KeptCalls(lambda: self._inbox.put(p.Preempt(process.is_preempted)))
        self._executor = TaskExecutor(session, self._actor, self.exits, self._postponed, self._kept)
        self._unfinished = self._executor.unfinished
        # How a call is begun and cancelled. A threaded or async actor replaces these.
        self._begin: Callable[[p.Run, RunningTask], object] = self._executor.execute
        self._on_cancel: Callable[[RunningTask], object] = self._executor.interrupt

    def receive(self, message: p.Message) -> None:
        """Queue a message for the main thread. This runs on the session's reader thread.

        A Cancel, a Goodbye, a Preempt or an AskStacks is acted on at once, as the main thread may
        be busy.
        """
        if isinstance(message, p.Goodbye):
            os._exit(1)
        if isinstance(message, p.Cancel):
            if running := self._unfinished.get(message.id):
                running.cancelled = True
                self._on_cancel(running)
                self._postponed.on_cancelled(running.task)
            return
        if isinstance(message, p.Run):
            self._unfinished[message.task.id] = RunningTask(message.task)
        elif isinstance(message, p.Preempt | p.StartLease):
            process.is_preempted = isinstance(message, p.Preempt) and message.is_warned
        elif isinstance(message, p.AskStacks):
            own_stacks.answer(message)
            return
        self._inbox.put(message)

    def serve(self) -> NoReturn:
        """Act on the queued messages for ever. This runs on the main thread."""
        signal.signal(signal.SIGINT, self._executor.on_sigint)
        while True:
            message = self._inbox.get()
            if isinstance(message, p.Run):
                self._begin_if_ours(message)
            elif isinstance(message, Resume):
                self._resume(message)
            elif isinstance(message, p.StartLease):
                process.assigned = message
                self._session.send(p.LeaseStarted())
            elif isinstance(message, p.ConstructActor):
                self._construct(message)
            elif isinstance(message, p.Preempt):
                self._follow_preemption()
            elif isinstance(message, p.Exiting):
                # `WorkerExit` queued it, so that this thread runs the actor's clean-up.
                self.exits.exit(ExitActor())
            elif isinstance(message, p.RetireActor) and not self._actor.is_exiting:
                # An actor that is exiting by itself first lets its last call unwind.
                self.exits.exit(ExitActor())
            # A task's arguments must not stay alive while the worker idles.
            del message

    def _follow_preemption(self) -> None:
        """End a preempted actor once no call runs, or begin the calls of one that may stay."""
        if not process.is_preempted:
            for run in self._kept.release():
                self._begin_if_ours(run)
        elif process.actor and not (self._kept.running or self._actor.is_exiting):
            self.exits.exit(GiveWay())

    def _resume(self, resume: Resume) -> None:
        for run in self._postponed.take(resume):
            self._begin_if_ours(run)

    def _begin_if_ours(self, run: p.Run) -> None:
        """Begin a task, unless the host has taken it back by reading its ticket first."""
        running = self._unfinished.get(run.task.id)
        # A task that was taken back may come again, and `running` is then that later one's.
        if running is None or running.task is not run.task or self._actor.is_exiting:
            return
        if self._postponed.by_key and not running.cancelled and self._postponed.join(run):
            return
        if self._ticket < run.ticket:
            self._ticket = max(tickets.take(self._ticket_pipe, 1), default=self._ticket)
        if not process.actor:
            # An earlier task may have set its own handler. The wrapper in `signal` is too slow to
            # call for each task.
            _signal.signal(signal.SIGINT, self._executor.on_sigint)
        if run.ticket in (0, self._ticket):
            if not process.actor and run.task.name != self._titled:
                self._titled = run.task.name
                set_title(self._titled)
            self._begin(run, running)
        else:
            self._executor.forget(running)

    def _construct(self, construct: p.ConstructActor) -> None:
        """Become an actor: build the instance, and choose the threads that run its calls."""
        constructor, self._session.copies = construct.constructor, construct.copies
        process.actor, process.environment = construct, constructor.task.environment
        set_title(f"{constructor.task.name} {construct.name}".rstrip())
        limits = constructor.limits()
        self._executor.output.marks_ends = constructor.runs_calls_in_turn()
        if constructor.is_async:
            from roost.sdk.worker.async_actor import AsyncActor

            actor = AsyncActor(self._session, self._executor, self.exits, limits, constructor.task)
            self._begin, self._on_cancel = actor.begin, actor.cancel
            return
        self._executor.build_actor(constructor.task)
        if sum(limits.values()) > 1:
            from concurrent.futures import ThreadPoolExecutor, thread

            # Otherwise a `multiprocessing` child of a call fails at its exit, as it tries to join
            # its own thread. Later versions of Python do this themselves.
            os.register_at_fork(after_in_child=cast(Any, thread._threads_queues).clear)
            pools = {name: ThreadPoolExecutor(most, CALL_THREADS) for name, most in limits.items()}
            self._begin = lambda run, running: pools[run.task.concurrency_group].submit(
                self._executor.execute, run, running
            )
