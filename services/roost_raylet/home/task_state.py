"""Says where a task or actor call is at its home, and which moves from there are legal.

`PendingTask.transition` is the only code that changes a task's state. `tasks` and the queues call
it, and the `reasons` read the result. This is the per-task path.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import Protocol

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId
from roost.task_records.rows import FunctionCounts
from roost_raylet.home.generators import Stream


class TaskState(StrEnum):
    """Where a task is."""

    # It is new, or lacks an input, which may be one that it had and that was lost.
    WAITING = "waiting"
    # It has its inputs, and waits in its queue for a lease, for its actor, or for its turn.
    QUEUED = "queued"
    # It has been sent to a host, where it may be running.
    PUSHED = "pushed"
    # It keeps crashing, and waits for its next try.
    PAUSED = "paused"
    # It is a call that ended with its actor, and fails once the GCS has recorded that end.
    LOST = "lost"
    # It has left its queue with many others, and gets its failure in a later slice.
    FAILING = "failing"
    # Its results have their values.
    FINISHED = "finished"


# A task may fail or be cancelled wherever it is.
_ENDED = frozenset({TaskState.FAILING, TaskState.FINISHED})
LEGAL_MOVES: dict[TaskState, frozenset[TaskState]] = {
    TaskState.WAITING: _ENDED | {TaskState.QUEUED},
    TaskState.QUEUED: _ENDED | {TaskState.PUSHED, TaskState.PAUSED, TaskState.WAITING},
    TaskState.PUSHED: _ENDED | {TaskState.QUEUED, TaskState.PAUSED, TaskState.LOST},
    TaskState.PAUSED: _ENDED | {TaskState.QUEUED},
    TaskState.LOST: _ENDED,
    TaskState.FAILING: frozenset({TaskState.FINISHED}),
    # A task that runs again to make a lost result is a new PendingTask.
    TaskState.FINISHED: frozenset(),
}


class IllegalMove(Exception):
    """The raylet's own code tried a move that LEGAL_MOVES does not have."""


class Remake:
    """The lost objects that a task is expected to make again."""

    __slots__ = ("cause", "ids", "is_rerun")

    def __init__(self, cause: str, is_rerun: bool) -> None:
        # How the first of them was lost, in words.
        self.cause = cause
        # False for a generator that had not finished, and yields its items again as it is retried.
        self.is_rerun = is_rerun
        self.ids: dict[ObjectId, None] = {}


class PendingTask:
    """A task as its home follows it. It is the producer of its result objects."""

    outlasts_references = True
    # The counts of its function, from when it is admitted.
    counts: FunctionCounts

    __slots__ = (
        "attempts",
        "began",
        "callee",
        "caller",
        "cancelled",
        "counts",
        "crashes",
        "host",
        "items",
        "job",
        "loss",
        "on_result_freed",
        "push",
        "queue",
        "remake",
        "retries",
        "siblings",
        "state",
        "stream",
        "submitted_us",
        "task",
        "yielded",
    )

    def __init__(self, task: p.Task, job: p.JobInfo, caller: str, submitted_us: int) -> None:
        self.state = TaskState.WAITING
        self.task = task
        self.job = job
        # The submitting process with the concurrency group. One caller's calls to an actor keep
        # their order.
        self.caller = caller
        self.submitted_us = submitted_us
        self.retries = task.retries
        # How often in a row it has crashed, and the last cause.
        self.crashes: tuple[int, str] | None = None
        self.queue: TaskQueue | None = None
        # The host and the grant, exactly while the task is PUSHED.
        self.push: tuple[NodeRef, int] | None = None
        # Whether a cancel has come. A task that is PUSHED stays so until its host answers.
        self.cancelled = False
        self.stream: Stream | None = None
        # How many items its present try has yielded, and for a dynamic generator those items, to
        # each of which it has a reference.
        self.yielded = 0
        self.items: tuple[()] | list[ObjectId] = ()
        self.remake: Remake | None = None
        # The object of its function or actor, while the task has a reference to that.
        self.callee: ObjectId = ""
        # The unfinished tasks of its submitter, which it leaves when it finishes.
        self.siblings: dict[ObjectId, PendingTask] | None = None
        self.on_result_freed: Callable[[PendingTask], None] | None = None
        # The rest is for its record: the number of its try, and the last host that it was sent to.
        self.attempts = 1
        self.host: NodeRef = ""
        # Once that host has said that it runs: the date of its start, and its worker's pid.
        self.began: tuple[float, int] | None = None
        # The serialised Cause, if it fails with its worker or its node.
        self.loss = b""

    @property
    def ended(self) -> bool:
        """True if the task's outcome is settled, even if its results have yet to get it."""
        return self.state in _ENDED

    @property
    def is_rerun(self) -> bool:
        """True if the task had finished, and runs again to make a lost result."""
        return self.remake is not None and self.remake.is_rerun

    def transition(self, state: TaskState, push: tuple[NodeRef, int] | None = None) -> None:
        """Move the task to a state, or raise IllegalMove. PUSHED takes the host and the grant."""
        if state not in LEGAL_MOVES[self.state]:
            raise IllegalMove(f"{self.task.name}() cannot go from {self.state} to {state}")
        self.state = state
        self.push = push

    def on_freed(self) -> None:
        """Note that one of the results was freed. Unless the task is an orphan, it still runs."""
        if self.on_result_freed:
            self.on_result_freed(self)

    def use_retry(self) -> bool:
        """Take one retry. Return False if none is left, or the task has been cancelled."""
        if self.cancelled or not self.retries:
            return False
        # A negative number is unlimited.
        if self.retries > 0:
            self.retries -= 1
        self.attempts += 1
        return True


class TaskQueue(Protocol):
    """Where tasks wait for a place to run: a backlog, or the route to an actor."""

    id: str

    def add(self, pending: PendingTask) -> None:
        """Take a task that is WAITING and has all its inputs."""

    def remove(self, pending: PendingTask) -> None:
        """Remove a task that is about to end without a result from its host."""

    def on_done(self, done: p.Done) -> bool:
        """Take a result. Return False if it is from a grant that has stopped counting."""

    def on_lost(self, lost: p.GrantLost) -> None:
        """Retry or fail the tasks that were pushed under a grant which has ended."""
