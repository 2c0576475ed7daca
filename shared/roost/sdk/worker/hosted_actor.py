"""The actor that a worker runs: the user's instance, and its clean-up when it exits."""

import atexit
import contextlib
import functools
import gc
import inspect
import threading
from types import MethodType
from typing import Any

from roost import protocol as p
from roost.protocol.wire import printable
from roost.sdk.api.actors import BUILT_IN_METHODS
from roost.sdk.client.runtime import RunningTask
from roost.sdk.client.session import Session
from roost.sdk.worker import task_errors
from roost.sdk.worker.output import print_error

_MAX_TITLE_CHARACTERS = 100


class HostedActor:
    """The state of this worker's actor. In a worker that runs tasks, `instance` stays None."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.instance: Any = None
        # True once the host has been told that it is exiting. No call begins after that.
        self.is_exiting = False
        # The call in which `exit_actor` was raised, which ends the actor even if it catches that.
        self.last_call: RunningTask | None = None
        # The thread that cleans up takes this, and never releases it.
        self.cleaning_up = threading.Lock()

    def method(self, name: str) -> Any:
        """Return the instance's bound method of that name, or a built-in one."""
        if name in BUILT_IN_METHODS:
            return MethodType(BUILT_IN_METHODS[name], self.instance)
        return getattr(self.instance, name)

    def title(self, class_name: str) -> str:
        """Return the name that the actor's output is printed under: its own repr, if it has one."""
        instance: object = self.instance
        with contextlib.suppress(BaseException):
            if type(instance).__repr__ is not object.__repr__:
                return printable(repr(instance)[:_MAX_TITLE_CHARACTERS].partition("\n")[0])
        return class_name

    def shut_down(self, kind: p.ExitKind) -> None:
        """Tell the host that the actor is exiting, and run its clean-up.

        A second thread that calls this waits here until the process ends.
        """
        self.cleaning_up.acquire()
        self.announce_exit(kind)
        _clean_up(self.instance)

    def announce_exit(self, kind: p.ExitKind) -> None:
        """Tell the host what ends the actor, which decides whether it starts again.

        From then on the host gives the process a limited time, in case its clean-up blocks.
        """
        self.is_exiting = True
        self._session.send(p.Exiting(kind))


def _clean_up(instance: object) -> None:
    """Do what the interpreter would do at exit, which a forked process cannot wait for.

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
    """Call a method if it exists, bypassing `__getattr__`, which may raise or make one up."""
    if inspect.getattr_static(instance, name, None):
        getattr(instance, name)()
