"""The state that Roost keeps for a whole driver or worker: its session, and the task that it runs.

`init`, `shutdown` and the worker write it, and the rest of the SDK reads it.
"""

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from roost import protocol as p
from roost.sdk.client import auto_init
from roost.sdk.client.session import Session


@dataclass(slots=True)
class RunningTask:
    """A task or an actor's call that this worker has received and has not finished."""

    task: p.Task
    cancelled: bool = False


@dataclass
class ProcessState:
    """What this process is to the cluster. `process` is the one instance."""

    session: Session | None = None
    # True if `import ray` gives Roost here.
    as_ray: bool = False
    # With `as_ray`: returns the version of the wheel of Ray's that this process would load, or "".
    find_ray_version: Callable[[], str] = str
    is_worker: bool = False
    # The runtime environment: the job's in a driver, and in a worker that of its tasks.
    environment: p.Environment | None = None
    # The resources of this worker's lease.
    assigned: p.StartLease = field(default_factory=lambda: p.StartLease({}, {}, ""))
    # True while that lease is warned that it must give way.
    is_preempted: bool = False
    # Set in a worker that is an actor.
    actor: p.ConstructActor | None = None
    # The task that began last. A thread that a task starts inherits no context, and so sees this.
    latest: RunningTask | None = None
    # In a worker: the functions and classes that it has loaded, by their digests.
    code: Mapping[bytes, object] = field(default_factory=dict)
    # The threads that wait for objects, and have lent out the task's CPU.
    blocked_threads: set[int] = field(default_factory=set)

    def leave_parent(self) -> None:
        """Forget the parent's job and task if this is a forked child, so it can start its own."""
        if self.session and self.session.is_inherited:
            vars(self).update(vars(ProcessState(None, self.as_ray, self.find_ray_version)))
            running.set(None)


process = ProcessState()
# The task of the current thread or asyncio task.
running: ContextVar[RunningTask | None] = ContextVar("running", default=None)
# The sessions of the processes that this one was forked from. They are never freed, as a finaliser
# could write to a connection that the parent still uses.
inherited_sessions: list[Session] = []


def session() -> Session:
    """Return this process's session. If it has none, connect as `init()` with no arguments does."""
    if process.session is None:
        auto_init.connect()
    if process.session is None:
        raise RuntimeError("roost.shutdown() was called while another thread was connecting")
    return process.session


def current() -> RunningTask | None:
    """Return the task that the calling code belongs to, or None outside any task."""
    return running.get() or process.latest


def _disown() -> None:
    """Stop a forked child from using its parent's session."""
    if inherited := process.session:
        inherited.disown()
        inherited_sessions.append(inherited)


os.register_at_fork(after_in_child=_disown)
