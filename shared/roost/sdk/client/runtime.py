"""What this process is to Roost at the moment: its session, and the task that it runs."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from roost import protocol as p
from roost.sdk.client.session import Session


@dataclass(slots=True)
class Running:
    task: p.Task
    cancelled: bool = False


@dataclass
class ProcessState:
    session: Session | None = None
    as_ray: bool = False
    is_worker: bool = False
    # The job's in a driver; in a worker, that of its tasks.
    environment: p.Environment | None = None
    assigned: p.Assign = field(default_factory=lambda: p.Assign({}, {}, ""))
    actor: p.Construct | None = None
    # What a thread that a task started sees, as it inherits no context.
    latest: Running | None = None
    blocked_threads: set[int] = field(default_factory=set)

    def leave_parent(self) -> None:
        """In a forked child, forget the parent's job and task, so that it can start its own job."""
        if self.session and self.session.is_inherited:
            vars(self).update(vars(ProcessState(as_ray=self.as_ray)))
            running.set(None)


process = ProcessState()
running: ContextVar[Running | None] = ContextVar("running", default=None)
_counting = threading.Lock()
# Never freed, as a finaliser could write to a connection that the parent still uses.
inherited_sessions: list[Session] = []


def session() -> Session:
    """Connects on first use, as `init()` with no arguments does."""
    if process.session is None:
        from roost.sdk.driver.lifecycle import init

        init(ignore_reinit_error=True)
    if process.session is None:
        raise RuntimeError("roost.shutdown() was called while another thread was connecting")
    return process.session


def current() -> Running | None:
    return running.get() or process.latest


@contextlib.contextmanager
def lending(link: Session) -> Iterator[None]:
    """While a task waits, its CPU may go to other work. An actor keeps what it holds."""
    if not process.is_worker or process.actor:
        yield
        return
    try:
        _report_blocked(link, process.blocked_threads.add)
        yield
    finally:
        _report_blocked(link, process.blocked_threads.discard)


def _report_blocked(link: Session, change: Callable[[int], None]) -> None:
    """By a set, as a count would stay wrong once `cancel` had interrupted one of the two calls."""
    with _counting:
        change(threading.get_ident())
        link.send(p.Blocked(bool(process.blocked_threads)))


def _disown() -> None:
    global _counting
    _counting = threading.Lock()
    if link := process.session:
        link.disown()
        inherited_sessions.append(link)


os.register_at_fork(after_in_child=_disown)
