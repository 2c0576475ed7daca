"""Counts this home's tasks by job and function, and keeps a row for each that has lately ended.

`tasks` reports each task as it is admitted and as it ends, and a host each constructor that it has
run. `task_writer` takes the batches to store. This is the per-task path.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from msgspec import msgpack

from roost import protocol as p
from roost.core.model.phrases import exception_of
from roost.core.state.failures import FailureCode
from roost.internal.causes_pb2 import Cause, CauseSubject
from roost.protocol import Failure, Value
from roost.task_records.rows import (
    OTHER_FUNCTIONS,
    EndedRows,
    FunctionCounts,
    RecordedState,
    TaskBatch,
    TaskKind,
    TaskLevels,
    TaskNeed,
    TaskRow,
    pack,
)
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.ports import Loop

# For each job, the most rows that wait to be stored. Beyond that the oldest are dropped.
MAX_LATEST_ROWS = 10_000
MAX_FAILED_ROWS = 1000
# A job's first failures are kept apart: this many of one function and kind of error, and in all.
MAX_FIRST_ALIKE = 100
_MAX_FIRST = 5000
# Once a job has this many counts, calls are not counted by actor; and then functions not by name.
_MAX_COUNTS_BY_ACTOR = 2000
MAX_COUNTS = 3000
_MAX_NAME_CHARACTERS = 200
_MAX_ERROR_CHARACTERS = 1000
_TRACEBACK_LINES, _TRACEBACK_CHARACTERS = 30, 3000
_ENDED_JOBS_REMEMBERED = 1000
_AWAITED = {TaskState.WAITING: TaskNeed.INPUT, TaskState.PUSHED: TaskNeed.WORKER}
_CODES: dict[Failure | None, FailureCode] = {
    failure: code
    for code, failures in {
        FailureCode.EXCEPTION: (Failure.RAISED,),
        FailureCode.NODE_LOST: (Failure.NODE_DIED,),
        FailureCode.OUT_OF_MEMORY: (Failure.OUT_OF_MEMORY,),
        FailureCode.ENVIRONMENT_FAILED: (Failure.ENVIRONMENT_FAILED,),
        FailureCode.REFUSED: (Failure.IMPOSSIBLE, Failure.REFUSED, Failure.GROUP_REMOVED),
        FailureCode.OBJECT_LOST: (Failure.OBJECT_LOST, Failure.NOT_REMADE, Failure.OWNER_DIED),
        FailureCode.ACTOR_DIED: (
            Failure.ACTOR_DIED,
            Failure.ACTOR_INIT_FAILED,
            Failure.ACTOR_REFUSED,
            Failure.ACTOR_PREEMPTED,
            Failure.ACTOR_UNAVAILABLE,
        ),
    }.items()
    for failure in failures
}


@dataclass(slots=True)
class _JobRecords:
    """One job's counts at this home, and its rows that have yet to be stored."""

    # Its counts are stored under this name. If it is forgotten and made again, the two add up.
    writer: str
    has_ended: bool
    # By name and actor.
    counts: dict[tuple[str, str], FunctionCounts] = field(default_factory=dict)
    first: list[TaskRow] = field(default_factory=list)
    failed: deque[TaskRow] = field(default_factory=lambda: deque(maxlen=MAX_FAILED_ROWS))
    latest: deque[TaskRow] = field(default_factory=lambda: deque(maxlen=MAX_LATEST_ROWS))
    # How many first failures have been kept, by function and kind of error, and in all.
    alike: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    first_total: int = 0
    batches: int = 0
    last_levels: bytes = b""
    was_closed: bool = False

    @property
    def has_rows(self) -> bool:
        return bool(self.first or self.failed or self.latest)

    def new_counts(self, name: str, kind: TaskKind, actor_id: str) -> FunctionCounts:
        """Return the counts for a function that has none, or shared ones if the job has many."""
        if len(self.counts) >= _MAX_COUNTS_BY_ACTOR:
            actor_id = ""
        if len(self.counts) >= MAX_COUNTS and (name, "") not in self.counts:
            name = OTHER_FUNCTIONS
        if (counts := self.counts.get((name, actor_id))) is None:
            counts = FunctionCounts(name[:_MAX_NAME_CHARACTERS], kind, actor_id)
            self.counts[name, actor_id] = counts
        return counts

    def add(self, row: TaskRow, counts: FunctionCounts) -> None:
        """Count a task that has ended, and keep its row in the list that it belongs in."""
        if row.state is RecordedState.FAILED:
            counts.failed += 1
            is_first = not row.failed_ids and self._counts_as_first(row)
            (self.first if is_first else self.failed).append(row)
            return
        self.latest.append(row)
        if row.state is RecordedState.CANCELLED:
            counts.cancelled += 1
        else:
            counts.finished += 1
            counts.total_s += row.duration_s or 0.0
            counts.max_s = max(counts.max_s, row.duration_s or 0.0)

    def _counts_as_first(self, row: TaskRow) -> bool:
        error_class = row.error.partition(":")[0] if row.cause == FailureCode.EXCEPTION else ""
        key = row.name, row.cause, error_class
        if self.first_total >= _MAX_FIRST or self.alike[key] >= MAX_FIRST_ALIKE:
            return False
        self.alike[key] += 1
        self.first_total += 1
        return True


class TaskRecords:
    """The records of every job that has tasks here.

    Until it is taken, a row has whole ids, and its time of submission on the steady clock.
    """

    def __init__(self, node_id: str, loop: Loop) -> None:
        self._node_id = node_id
        self._loop = loop
        # What turns the steady time into a date. `task_writer` keeps it up to date.
        self.date_offset_s = 0.0
        self.is_leaving = False
        self._jobs: dict[str, _JobRecords] = {}
        self._writers = 0
        self._ended_job_ids: deque[str] = deque(maxlen=_ENDED_JOBS_REMEMBERED)

    @property
    def has_unstored(self) -> bool:
        """True if a task has ended since the last batches were taken, or a job has been closed."""
        return any(map(self._is_due, self._jobs.values()))

    def date_s(self) -> float:
        return self._loop.now_us() / 1e6 + self.date_offset_s

    def on_admitted(self, pending: PendingTask) -> None:
        """Count a new task. One that runs again for a lost result is not counted twice."""
        task = pending.task
        job = self._jobs.get(pending.job.id) or self._new_job(pending.job.id)
        actor_id = task.actor and p.hex_of(task.actor)
        if (counts := job.counts.get((task.name, actor_id))) is None:
            kind = TaskKind.CALL if actor_id else TaskKind.TASK
            counts = job.new_counts(task.name, kind, actor_id)
        if pending.remake and counts.finished:
            # Its own duration is not kept, so the mean stands for that.
            counts.total_s -= counts.total_s / counts.finished
            counts.finished -= 1
        else:
            counts.submitted += 1
        pending.counts = counts

    def on_ran(self, pending: PendingTask, finished: p.Finished) -> None:
        """Record a task whose worker has answered, with a result or an error."""
        task, counts, duration_s = pending.task, pending.counts, finished.duration_s
        row = TaskRow(
            task.id,
            task.name,
            task.actor,
            task.parent,
            pending.host,
            finished.pid,
            pending.attempts,
            pending.submitted_us,
            finished.ended_s,
            duration_s,
        )
        job, values = self._jobs[pending.job.id], finished.values
        if (last := values[-1] if values else finished.unreturned) and last.failure:
            row.changed_s, row.failed_ids = row.changed_s or self.date_s(), finished.failed_ids
            _describe_failure(row, last)
            job.add(row, counts)
            return
        # This does what `add` would, with fewer steps.
        job.latest.append(row)
        counts.finished += 1
        counts.total_s += duration_s
        if duration_s > counts.max_s:
            counts.max_s = duration_s

    def on_failed(self, pending: PendingTask, failure: Value) -> None:
        """Record a task that has ended with no answer from a worker."""
        job = self._jobs[pending.job.id]
        if failure.failure is Failure.CANCELLED and pending.is_rerun:
            # It had finished, and only its repetition is called off.
            counts = pending.counts
            counts.total_s += counts.total_s / counts.finished if counts.finished else counts.max_s
            counts.finished += 1
            job.last_levels = b""
            return
        row = _row_of(pending)
        row.changed_s, row.loss = self.date_s(), pending.loss
        if pending.began:
            row.duration_s = max(row.changed_s - pending.began[0], 0.0)
        _describe_failure(row, failure)
        if failure.origin and row.state is RecordedState.FAILED:
            row.cause, row.traceback = FailureCode.INPUT_FAILED, ""
            row.failed_ids, row.loss = (p.hex_of(failure.origin),), b""
        job.add(row, pending.counts)

    def on_constructed(self, job_id: str, row: TaskRow, is_detached: bool) -> None:
        """Record a constructor that has ended on this node, in the job that created its actor."""
        # The host of a detached actor is not told when that job ends.
        job = self._jobs.get(job_id) or self._new_job(job_id, has_ended=is_detached)
        counts = job.new_counts(row.name, TaskKind.CONSTRUCTOR, row.actor_id)
        counts.submitted += 1
        job.add(row, counts)

    def end_job(self, job_id: str) -> None:
        """Have a job's records forgotten, once its last task has ended and they are taken."""
        self._ended_job_ids.append(job_id)
        if job := self._jobs.get(job_id):
            job.has_ended = True

    def take(
        self, running: Sequence[PendingTask], waiting: Iterable[PendingTask]
    ) -> list[TaskBatch]:
        """Return a batch for each job that has changed, given all that runs and some that wait."""
        unfinished: dict[str, list[TaskRow]] = {}
        for pending in running:
            pending.counts.running += 1
        for pending in dict.fromkeys(chain(running, waiting)):
            row = _row_of(pending)
            if pending.push and pending.began:
                row.state, row.changed_s = RecordedState.RUNNING, pending.began[0]
            else:
                row.state, row.node_id, row.pid = RecordedState.WAITING, "", 0
                row.attempts = pending.attempts - 1
                row.waits_for = _AWAITED.get(pending.state, TaskNeed.LEASE)
            unfinished.setdefault(pending.job.id, []).append(row)
        batches = [self._batch(id, unfinished.get(id, [])) for id in list(self._jobs)]
        for pending in running:
            pending.counts.running = 0
        return [batch for batch in batches if batch]

    def _new_job(self, job_id: str, has_ended: bool = False) -> _JobRecords:
        self._writers += 1
        has_ended = has_ended or job_id in self._ended_job_ids
        job = self._jobs[job_id] = _JobRecords(f"{self._node_id}-{self._writers}", has_ended)
        return job

    def _is_due(self, job: _JobRecords) -> bool:
        is_closed = job.has_ended or self.is_leaving
        return job.has_rows or not job.last_levels or is_closed != job.was_closed

    def _batch(self, job_id: str, unfinished: list[TaskRow]) -> TaskBatch | None:
        """Take a job's new rows with its levels. Return None if nothing has changed."""
        job = self._jobs[job_id]
        is_idle = not any(counts.unfinished for counts in job.counts.values())
        if is_idle and job.has_ended:
            del self._jobs[job_id]
        if is_idle and not self._is_due(job):
            return None
        job.was_closed = job.has_ended or self.is_leaving
        counts = list(job.counts.values())
        levels = pack(TaskLevels(self._node_id, job.was_closed, counts, self._public(unfinished)))
        if levels == job.last_levels and not job.has_rows:
            return None
        lists = EndedRows(job.first, job.failed, job.latest)
        ended = tuple(pack(self._public(rows)) if rows else b"" for rows in lists)
        for rows in (job.first, job.failed, job.latest):
            rows.clear()
        job.batches, job.last_levels = job.batches + 1, levels
        return TaskBatch(job_id, job.writer, job.batches, levels, ended)

    def _public(self, rows: Iterable[TaskRow]) -> list[TaskRow]:
        """Give rows the ids and the dates that users see, and return them."""
        offset_s, listed = self.date_offset_s, list(rows)
        for row in listed:
            # These do what `hex_of` and `id_of` would, with fewer steps.
            row.id, row.node_id = row.id.rpartition("/")[2], row.node_id.partition("@")[0]
            row.name = row.name[:_MAX_NAME_CHARACTERS]
            row.submitted_s = row.submitted_s / 1e6 + offset_s
            if row.actor_id or row.parent_id:
                row.actor_id, row.parent_id = p.hex_of(row.actor_id), p.hex_of(row.parent_id)
        return listed


def node_loss(node: p.NodeRef) -> bytes:
    """Return the `loss` of a task whose node died. The GCS knows how that came about."""
    gone = Cause(code=Cause.NODE_GONE, subject=CauseSubject(kind="node", id=p.id_of(node)))
    return gone.SerializeToString()


def _row_of(pending: PendingTask) -> TaskRow:
    """Return the row of a task that no worker has answered for."""
    task, pid = pending.task, pending.began[1] if pending.began else 0
    attempts = pending.attempts if pending.host else 0
    where = pending.host, pid, attempts
    return TaskRow(
        task.id, task.name, task.actor, task.parent, *where, pending.submitted_us, 0.0, None
    )


def _describe_failure(row: TaskRow, failure: Value) -> None:
    """Put in a row how its task failed, or that it was cancelled."""
    if failure.failure is Failure.CANCELLED:
        row.state = RecordedState.CANCELLED
        return
    row.state, row.cause = RecordedState.FAILED, _CODES.get(failure.failure, FailureCode.OTHER)
    if not failure.data:
        # The error is that of an input, and has been spilled to disk.
        row.error = "an input failed"
    elif failure.failure is Failure.RAISED:
        raised = msgpack.decode(failure.data, type=p.Raised)
        lines = raised.traceback[-_TRACEBACK_CHARACTERS:].split("\n")
        row.error, row.traceback = raised.summary, "\n".join(lines[-_TRACEBACK_LINES:])
    elif failure.failure is Failure.IMPOSSIBLE:
        row.error = str(msgpack.decode(failure.data, type=p.Reason))[:_MAX_ERROR_CHARACTERS]
    else:
        # A traceback or an installer's log may follow the first line.
        text = failure.data.decode()
        error = text.partition("\n")[0]
        if (exception := exception_of(text)) != text:
            error = f"{error}: {exception}"
        row.error = error[:_MAX_ERROR_CHARACTERS]
        if "\n" in text:
            row.traceback = text[-_TRACEBACK_CHARACTERS:]
