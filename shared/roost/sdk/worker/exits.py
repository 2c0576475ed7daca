"""The ways in which a worker ends itself: `sys.exit`, `exit_actor`, a crash, a forked child's end.

Each ends in `os._exit`, so the actor's clean-up and the flush of output are done here.
"""

import contextlib
import os
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import NoReturn, cast

from roost import protocol as p
from roost.sdk.api.actors import ExitActor, exit_listeners
from roost.sdk.api.runtime_context import GiveWay
from roost.sdk.client import runtime
from roost.sdk.client.blocking import CALL_THREADS
from roost.sdk.client.runtime import RunningTask, process
from roost.sdk.client.session import Session
from roost.sdk.inspection.metric_buffer import metric_buffer
from roost.sdk.worker import task_errors
from roost.sdk.worker.hosted_actor import HostedActor
from roost.sdk.worker.output import flush_output, print_error

# If `exit_actor`'s exception never reaches the worker, this is how long its thread gets to end.
# A call that keeps the main thread busy then gets as long again.
_EXIT_GRACE_S = 1.0


class WorkerExit:
    """Ends this worker's process. Any thread may call it.

    `exit_on_main_thread` has the main thread end the actor, once it has finished what it is
    running.
    """

    def __init__(
        self, session: Session, actor: HostedActor, exit_on_main_thread: Callable[[], None]
    ) -> None:
        self._session = session
        self._actor = actor
        self._exit_on_main_thread = exit_on_main_thread
        exit_listeners.append(self._on_exit_actor)

    def exit_if_due(self, running: RunningTask, error: BaseException | None) -> None:
        """End the process if the user's code that has just returned or raised calls for that."""
        if error is not None and issubclass(type(error), SystemExit):
            self.exit(cast(SystemExit, error))
        if self._session.is_inherited:
            # A child that the task forked has returned into its copy of the worker. Only the parent
            # may answer.
            if error is not None:
                print_error(task_errors.describe(running.task.name, error))
            self.exit(SystemExit(error is not None))
        if running is self._actor.last_call:
            self.exit(ExitActor())

    def exit(self, request: SystemExit) -> NoReturn:
        """End the process with the request's status. An actor that exits with 0 cleans up first."""
        exit_code = 1
        try:
            code = request.code
            if isinstance(code, int):
                exit_code = code & 0xFF
            elif not code:
                exit_code = 0
            if not isinstance(code, int | None):
                print_error(str(code))
            if isinstance(request, GiveWay) and not self._session.is_inherited:
                if process.actor:
                    self._actor.shut_down(p.ExitKind.GAVE_WAY)
                else:
                    self._session.send(p.Exiting(p.ExitKind.GAVE_WAY))
            elif process.actor and not (code or self._session.is_inherited):
                by_exit_actor = isinstance(request, ExitActor)
                self._actor.shut_down(
                    p.ExitKind.EXIT_ACTOR if by_exit_actor else p.ExitKind.SYS_EXIT
                )
            flush_output()
            metric_buffer.flush()
        finally:
            os._exit(exit_code)

    def crash(self) -> NoReturn:
        """End the process for the error that is being handled. Its host then fails its calls."""
        try:
            print_error(traceback.format_exc())
        finally:
            os._exit(1)

    def _on_exit_actor(self, request: ExitActor) -> None:
        """Make sure that the actor ends, even if its code catches `exit_actor`'s exception.

        `exit_actor` calls this on its own thread, before it raises.
        """
        if self._session.is_inherited or self._actor.is_exiting:
            return
        self._actor.announce_exit(p.ExitKind.EXIT_ACTOR)
        thread, unwound = threading.current_thread(), queue.SimpleQueue[None]()
        if thread is threading.main_thread() or thread.name.startswith(CALL_THREADS):
            self._actor.last_call = runtime.running.get()
            # The wait ends when the exception is freed, which is once it has been caught. So the
            # call's `finally` blocks are not cut short.
            weakref.finalize(request, unwound.put, None)
        else:
            # Python ends a thread in silence for SystemExit, but not for a subclass of it.
            report = threading.excepthook
            threading.excepthook = lambda end: None if end.exc_type is ExitActor else report(end)
            unwound.put(None)
        threading.Thread(
            target=self._exit_after, args=(thread, unwound), name="roost-exit", daemon=True
        ).start()

    def _exit_after(self, thread: threading.Thread, unwound: queue.SimpleQueue[None]) -> None:
        """End the actor in case `exit_actor`'s exception does not.

        The main thread cleans up, as it made the instance, unless a call keeps it busy.
        """
        unwound.get()
        # A thread that C code started cannot be joined.
        with contextlib.suppress(AssertionError, RuntimeError):
            thread.join(_EXIT_GRACE_S)
        self._exit_on_main_thread()
        time.sleep(_EXIT_GRACE_S)
        self.exit(ExitActor())
