"""Defines the records of tasks, and turns them into bytes and back.

They are stored as arrays and outlive an upgrade, so each may only gain fields, last and with a
default. Ids are as users see them, and times are dates in seconds.
"""

import zlib
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, msgpack

# The id of a task's later result, or of an item that it yields, is the task's own and more digits.
TASK_ID_CHARACTERS = 28
# The name under which a job's functions are counted once it has too many.
OTHER_FUNCTIONS = "(other functions)"


class RecordedState(StrEnum):
    """A task's state as users see it."""

    WAITING = "WAITING"
    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


class TaskKind(StrEnum):
    """What is called: a function, an actor's method, or its constructor."""

    TASK = "task"
    CALL = "call"
    CONSTRUCTOR = "constructor"


class TaskNeed(StrEnum):
    """What a waiting task lacks."""

    INPUT = "input"
    LEASE = "lease"
    WORKER = "worker"


class TaskRow(Struct, array_like=True, gc=False, omit_defaults=True):
    """One task. `roost.v1.Task` describes the fields that it shares."""

    id: str
    name: str
    actor_id: str
    parent_id: str
    node_id: str
    pid: int
    attempts: int
    submitted_s: float
    # When it began to run, or ended.
    changed_s: float
    duration_s: float | None
    state: RecordedState = RecordedState.FINISHED
    cause: str = ""
    error: str = ""
    traceback: str = ""
    # As in `Cause.failed_ids`.
    failed_ids: tuple[str, ...] = ()
    # A serialised `Cause`, if it ended with its worker or its node.
    loss: bytes = b""
    waits_for: str = ""

    @property
    def kind(self) -> TaskKind:
        if not self.actor_id:
            return TaskKind.TASK
        return TaskKind.CONSTRUCTOR if self.id == self.actor_id else TaskKind.CALL


class FunctionCounts(Struct, array_like=True, gc=False):
    """The tasks of one function, or the calls of one method on one actor."""

    name: str
    kind: TaskKind
    # Empty for a task, and for calls that are counted together as the job has too many actors.
    actor_id: str
    submitted: int = 0
    running: int = 0
    finished: int = 0
    failed: int = 0
    cancelled: int = 0
    # The sum and the longest of the finished tasks' durations.
    total_s: float = 0.0
    max_s: float = 0.0

    @property
    def unfinished(self) -> int:
        return self.submitted - self.finished - self.failed - self.cancelled


class TaskLevels(Struct, array_like=True, gc=False):
    """How one job's tasks stand at one home. A later one replaces it."""

    node_id: str
    # True if the job has ended or the node is leaving, so that the node's end loses no record.
    is_closed: bool
    counts: list[FunctionCounts]
    # The tasks that run, and the oldest that wait.
    unfinished: list[TaskRow]


class EndedRows(NamedTuple):
    """A job's ended tasks, in three lists with a bound each, so that a flood fills only one.

    Each is oldest first.
    """

    # The first tasks of each function that failed by themselves, for each kind of error.
    first: Sequence[TaskRow]
    # The latest of all other failures, such as those for want of an input.
    failed: Sequence[TaskRow]
    # The latest that finished or were cancelled.
    latest: Sequence[TaskRow]


class TaskBatch(NamedTuple):
    """What a home stores of one job at one time. Storing it again changes nothing."""

    job_id: str
    # Names the counts that it replaces, and `number` orders the batches of that name.
    writer: str
    number: int
    levels: bytes
    # The packed lists of an `EndedRows`, each empty if it has no new row.
    ended: tuple[bytes, ...]


_LEVELS, _ROWS = msgpack.Decoder(TaskLevels), msgpack.Decoder(list[TaskRow])


def pack(content: TaskLevels | Sequence[TaskRow]) -> bytes:
    return zlib.compress(msgpack.encode(content), level=1)


def unpack_levels(data: bytes) -> TaskLevels:
    return _LEVELS.decode(zlib.decompress(data))


def unpack_rows(data: bytes, containing: str = "") -> list[TaskRow]:
    """Return packed rows. It saves the time, and returns none, if no row has this text in it."""
    plain = zlib.decompress(data)
    return _ROWS.decode(plain) if containing.encode() in plain else []
