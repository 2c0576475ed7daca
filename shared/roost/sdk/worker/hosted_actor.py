"""In a worker that is an actor: the instance, from its constructor to its clean-up."""

import atexit
import contextlib
import functools
import gc
import inspect
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.protocol.wire import printable
from roost.sdk.api.actors import BUILT_IN_METHODS, ExitActor, exit_listeners
from roost.sdk.client import runtime
from roost.sdk.client.blocking import CALL_THREADS
from roost.sdk.client.runtime import Running
from roost.sdk.client.session import Session
from roost.sdk.worker import task_errors

if TYPE_CHECKING:
    from roost.sdk.worker.main import Worker

# It goes into the log, as the cause of an actor's death.
_MAX_DETAIL_CHARACTERS = 8000
_MAX_TITLE_CHARACTERS = 100
# If `exit_actor`'s exception never reaches the worker, this is how long its thread gets to end.
# A call that keeps the main thread busy then gets as long again.
_EXIT_GRACE_S = 1.0


class HostedActor:
    def __init__(self, worker: "Worker", session: Session) -> None:
        self._worker = worker
        self._session = session
        self._instance: Any = None
        # True once the host has been told that it is exiting. No call begins after that.
        self.is_exiting = False
        # The call in which `exit_actor` was raised, which ends the actor even if it catches that.
        self.last_call: Running | None = None
        self.cleaning_up = threading.Lock()
        exit_listeners.append(self._on_exit_actor)

    def method(self, name: str) -> Any:
        if name in BUILT_IN_METHODS:
            return MethodType(BUILT_IN_METHODS[name], self._instance)
        return getattr(self._instance, name)

    def build(self, task: p.Task) -> None:
        with self._building(task):
            cls, args, kwargs = self._worker.prepare(p.Run(task, {}, 0))
            self._instance = cls(*args, **kwargs)

    async def build_async(self, task: p.Task) -> None:
        with self._building(task):
            cls, args, kwargs = self._worker.prepare(p.Run(task, {}, 0))
            if inspect.iscoroutinefunction(cls.__init__):
                self._instance = cls.__new__(cls)
                await self._instance.__init__(*args, **kwargs)
            else:
                self._instance = cls(*args, **kwargs)

    def leave(self, called: str) -> None:
        """Tell the host, and clean up. A second thread waits here for the process to end."""
        self.cleaning_up.acquire()
        self._announce_exit(called)
        _clean_up(self._instance)

    def _announce_exit(self, called: str) -> None:
        """From then on the host gives the process a limited time, in case its clean-up blocks."""
        self.is_exiting = True
        self._session.send(p.Exiting(f"it called {called}"))

    def _on_exit_actor(self, request: ExitActor) -> None:
        if self._worker.is_forked_child or self.is_exiting:
            return
        self._announce_exit("exit_actor()")
        thread, unwound = threading.current_thread(), queue.SimpleQueue[None]()
        if thread is threading.main_thread() or thread.name.startswith(CALL_THREADS):
            self.last_call = runtime.running.get()
            # A call's `finally` blocks are not cut short. The exception is freed once it is caught.
            weakref.finalize(request, unwound.put, None)
        else:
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
        self._worker.exit_on_main_thread()
        time.sleep(_EXIT_GRACE_S)
        self._worker.exit(ExitActor())

    @contextlib.contextmanager
    def _building(self, task: p.Task) -> Iterator[None]:
        """Tells the host how the constructor within it went. If that raises, the process ends."""
        self._worker.enter(running := Running(task))
        try:
            yield
        except BaseException as error:
            self._worker.exit_if_due(running, error)
            try:
                text = task_errors.describe(f"{task.name}.__init__", error)
                # Nobody may ever call it, and so see the error.
                print_error(text)
                detail = task_errors.shortened(text, _MAX_DETAIL_CHARACTERS)
                self._session.send(p.Exiting(detail, p.Failure.ACTOR_INIT_FAILED))
                flush_output()
            finally:
                os._exit(1)
        self._worker.exit_if_due(running, None)
        flush_output()
        self._session.send(p.Constructed(_title_of(self._instance, task.name)))


def flush_output() -> None:
    """The user's code may have closed, replaced or deleted either stream."""
    for name in ("stdout", "stderr"):
        try:  # noqa: SIM105 (`suppress` costs more than the flush)
            getattr(sys, name).flush()
        except BaseException:
            pass


def print_error(text: str) -> None:
    """Write to the process's stderr, whatever the user's code has done to `sys.stderr`."""
    flush_output()
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(escaped(f"{printable(text)}\n", keep="\n\t").encode())


def _title_of(instance: object, class_name: str) -> str:
    """An actor with a `__repr__` of its own prints under that."""
    with contextlib.suppress(BaseException):
        if type(instance).__repr__ is not object.__repr__:
            return printable(repr(instance)[:_MAX_TITLE_CHARACTERS].partition("\n")[0])
    return class_name


def _clean_up(instance: object) -> None:
    """What the interpreter would do at exit, which a forked process cannot wait for.

    Tracebacks and other threads may still refer to the actor, so it is finalised by hand.
    """
    steps = (
        functools.partial(_call_if_defined, instance, "__ray_shutdown__"),
        atexit._run_exitfuncs,
        functools.partial(_call_if_defined, instance, "__del__"),
        lambda: getattr(instance, "__dict__", {}).clear(),
        gc.collect,
    )
    for step in steps:
        try:
            step()
        except SystemExit:
            pass
        except BaseException as error:
            print_error(task_errors.describe(f"{type(instance).__name__}'s clean-up", error))


def _call_if_defined(instance: object, name: str) -> None:
    """The lookup passes over `__getattr__`, which may raise anything, or make up a method."""
    if inspect.getattr_static(instance, name, None):
        getattr(instance, name)()
