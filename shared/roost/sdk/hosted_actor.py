"""In a worker that is an actor: the instance, from its constructor to its clean-up."""

import atexit
import contextlib
import gc
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any

from roost.sdk import protocol as p
from roost.sdk import values
from roost.sdk.actors import BUILT_IN_METHODS
from roost.sdk.runtime import Running
from roost.sdk.session import Session
from roost.sdk.wire import printable

if TYPE_CHECKING:
    from roost.sdk.worker import Worker

# It goes into the log, as the cause of an actor's death.
_MAX_DETAIL_CHARACTERS = 8000
_MAX_TITLE_CHARACTERS = 100


class HostedActor:
    def __init__(self, worker: "Worker", session: Session) -> None:
        self._worker = worker
        self._session = session
        self._instance: Any = None
        self.leaving = threading.Lock()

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
        self.leaving.acquire()
        self._session.send(p.Exiting(f"it called {called}"))
        _clean_up(self._instance)

    @contextlib.contextmanager
    def _building(self, task: p.Task) -> Iterator[None]:
        """Tells the host how the constructor within it went. If that raises, the process ends."""
        self._worker.enter(Running(task))
        try:
            yield
        except SystemExit as request:
            self._worker.exit(request)
        except BaseException as error:
            text = values.describe(f"{task.name}.__init__", error)
            # Nobody may ever call it, and so see the error.
            with contextlib.suppress(Exception):
                print(text, file=sys.stderr)
            if len(text) > _MAX_DETAIL_CHARACTERS:
                half = _MAX_DETAIL_CHARACTERS // 2
                text = f"{text[:half]}\n...\n{text[-half:]}"
            self._session.send(p.Exiting(text, p.Failure.ACTOR_INIT_FAILED))
            flush_output()
            os._exit(1)
        flush_output()
        self._session.send(p.Constructed(_title_of(self._instance, task.name)))


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (`suppress` costs more than the flush)
            stream.flush()
        except Exception:
            pass


def _title_of(instance: object, class_name: str) -> str:
    """An actor with a `__repr__` of its own prints under that."""
    with contextlib.suppress(Exception):
        if type(instance).__repr__ is not object.__repr__:
            return printable(repr(instance)[:_MAX_TITLE_CHARACTERS].partition("\n")[0])
    return class_name


def _clean_up(instance: object) -> None:
    """What the interpreter would do at exit, which a forked process cannot wait for.

    Tracebacks and other threads may still refer to the actor, so it is finalised by hand.
    """
    for step in (
        getattr(instance, "__ray_shutdown__", None),
        atexit._run_exitfuncs,
        getattr(instance, "__del__", None),
        getattr(instance, "__dict__", {}).clear,
        gc.collect,
    ):
        try:
            if step:
                step()
        except BaseException:
            traceback.print_exc()
