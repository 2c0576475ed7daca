"""Answers `ListTasks`: adds up the counts of a subject's homes, and picks the tasks to list."""

from collections import Counter
from collections.abc import Iterable, Sequence

from roost.core.model.errors import InvalidInput
from roost.core.model.names import is_called
from roost.core.model.phrases import listed
from roost.core.model.states import ActorState
from roost.core.state.cluster import State
from roost.core.state.submitted_jobs import whole_job
from roost.core.views.lookup import Subject, SubjectKind
from roost.task_records.rows import (
    OTHER_FUNCTIONS,
    FunctionCounts,
    RecordedState,
    TaskKind,
    TaskLevels,
    TaskNeed,
    TaskRow,
)
from roost.v1.tasks_pb2 import ListTasksRequest, ListTasksResponse, TaskSummary
from roost_gcs.tasks.lookup import resolve_with
from roost_gcs.tasks.reading import RecordedJob, RecordReader, show_task

DEFAULT_LIMIT, MAX_LIMIT = 100, 10_000
_MAX_SUMMARIES = 10_000
_MAX_LISTED_BYTES = 24 * 2**20
_ENDED_WELL = (RecordedState.FINISHED, RecordedState.CANCELLED)


async def list_tasks(records: RecordReader, request: ListTasksRequest) -> ListTasksResponse:
    """Return the counts and the tasks of a request's subject, or of all jobs."""
    if unknown := [state for state in request.states if state not in RecordedState.__members__]:
        known = listed(list(RecordedState), last=" or ")
        raise InvalidInput(f"{unknown[0]!r} is no state of a task: write {known}")
    subject = await resolve_with(records, request.id) if request.id else None
    return await tasks_of(records, subject, request.limit or DEFAULT_LIMIT, request.states)


async def tasks_of(
    records: RecordReader, subject: Subject | None, limit: int, states: Sequence[str]
) -> ListTasksResponse:
    """Return a subject's counts, and up to `limit` of its tasks in each of these states, or any."""
    listing = _Listing(subject, min(limit, MAX_LIMIT), states)
    if subject and subject.task:
        listing.add_one(subject)
        return listing.response()
    is_of_jobs = subject and subject.kind in (SubjectKind.JOB, SubjectKind.FUNCTION)
    job_ids = subject.ids if subject and is_of_jobs else ()
    recorded = await records.jobs(job_ids)
    starting = await records.leader.read(lambda reader: _constructors(reader.state, job_ids))
    jobs = [job for job in (*recorded, *starting) if listing.add_counts(job)]
    for name in ("first", "failed"):
        for job in jobs:
            await listing.add_list(records, job, name, [RecordedState.FAILED])
    for state in (RecordedState.FAILED, RecordedState.RUNNING, RecordedState.WAITING):
        for job in jobs:
            listing.add_rows(job, (row for row in job.unfinished() if row.state is state))
    for job in jobs:
        await listing.add_list(records, job, "latest", _ENDED_WELL)
    return listing.response(is_partial=records.has_left_out)


class _Listing:
    """An answer as it is put together."""

    def __init__(self, subject: Subject | None, limit: int, states: Sequence[str]) -> None:
        self._kind = subject.kind if subject else SubjectKind.JOB
        self._name = subject.name if subject else ""
        self._ids = frozenset(subject.ids if subject else ())
        # How many more tasks may be listed in each state.
        self._room = Counter(dict.fromkeys(states or RecordedState, limit))
        self._response = ListTasksResponse()
        self._summaries: dict[tuple[str, str], TaskSummary] = {}
        # By job and state, how many tasks have yet to be found.
        self._unseen: Counter[tuple[str, str]] = Counter()
        self._seen_ids: set[str] = set()
        self._listed_bytes = 0

    def add_one(self, subject: Subject) -> None:
        if task := subject.task:
            self._count(task.job_id, task.name, task.kind, task.state, task.duration_s)
            if self._room[task.state]:
                self._response.tasks.append(task)

    def add_counts(self, job: RecordedJob) -> bool:
        """Add a job's counts to the summary. Return True if any of them is of the subject."""
        response, has_any = self._response, False
        response.partial |= job.was_cut
        for levels in job.levels:
            is_dead = levels.node_id in job.dead_node_ids
            for counts in levels.counts:
                if self._may_cover(counts):
                    has_any = True
                    self._add_counts(job, counts, is_dead)
            has_lost = not levels.is_closed or any(each.unfinished for each in levels.counts)
            is_new = levels.node_id not in response.lost_node_ids
            if has_any and is_dead and has_lost and is_new:
                response.lost_node_ids.append(levels.node_id)
        return has_any

    async def add_list(
        self, records: RecordReader, job: RecordedJob, name: str, states: Sequence[RecordedState]
    ) -> None:
        """List tasks from one of a job's lists, for as long as it may have some that fit."""

        def wants_more() -> bool:
            return any(self._room[state] and self._unseen[job.id, state] > 0 for state in states)

        if wants_more():
            is_by_id = self._kind in (SubjectKind.ACTOR, SubjectKind.NODE) and len(self._ids) == 1
            containing = next(iter(self._ids)) if is_by_id else ""
            async for rows in records.rows(job.id, name, containing, newest_first=name != "first"):
                self.add_rows(job, rows)
                if not wants_more():
                    break

    def add_rows(self, job: RecordedJob, rows: Iterable[TaskRow]) -> None:
        for row in rows:
            if not self._room[row.state] or not self._covers(row):
                continue
            # Each run of a constructor counts, while a task that ran again is listed once.
            if row.id in self._seen_ids and row.kind is not TaskKind.CONSTRUCTOR:
                continue
            task = show_task(job, row)
            self._seen_ids.add(row.id)
            self._room[row.state] -= 1
            self._unseen[job.id, row.state] -= 1
            self._response.tasks.append(task)
            if self._kind is SubjectKind.NODE:
                self._count(task.job_id, task.name, task.kind, task.state, task.duration_s)
            self._listed_bytes += task.ByteSize()
            if self._listed_bytes > _MAX_LISTED_BYTES:
                self._room.clear()

    def response(self, is_partial: bool = False) -> ListTasksResponse:
        response = self._response
        summaries = sorted(self._summaries.values(), key=lambda each: not each.failed)
        for summary in summaries[:_MAX_SUMMARIES]:
            summary.mean_s = summary.total_s / summary.finished if summary.finished else 0
            response.summary.append(summary)
        shown = Counter(task.state for task in response.tasks)
        for state in RecordedState:
            total = sum(getattr(summary, state.lower()) for summary in summaries)
            if total > shown[state]:
                response.omitted[state] = total - shown[state]
        # Counts are not kept by node, so a node's summary has only the tasks that are listed.
        response.partial |= is_partial or self._kind is SubjectKind.NODE
        response.partial |= bool(response.lost_node_ids) or len(summaries) > _MAX_SUMMARIES
        return response

    def _covers(self, row: TaskRow) -> bool:
        if self._kind is SubjectKind.ACTOR:
            return row.actor_id in self._ids
        if self._kind is SubjectKind.NODE:
            return row.node_id in self._ids
        return self._kind is SubjectKind.JOB or is_called(row.name, self._name)

    def _may_cover(self, counts: FunctionCounts) -> bool:
        """True if some of these tasks are the subject's, or may be."""
        if self._kind is SubjectKind.ACTOR:
            is_shared = not counts.actor_id and counts.kind is not TaskKind.TASK
            return is_shared or counts.actor_id in self._ids
        if self._kind is SubjectKind.FUNCTION:
            return counts.name == OTHER_FUNCTIONS or is_called(counts.name, self._name)
        return True

    def _add_counts(self, job: RecordedJob, counts: FunctionCounts, is_dead: bool) -> None:
        lost = counts.unfinished if is_dead else 0
        by_state = {
            RecordedState.WAITING: 0 if is_dead else counts.unfinished - counts.running,
            RecordedState.RUNNING: 0 if is_dead else counts.running,
            RecordedState.FINISHED: counts.finished,
            RecordedState.FAILED: counts.failed + lost,
            RecordedState.CANCELLED: counts.cancelled,
        }
        for state, count in by_state.items():
            self._unseen[job.id, state] += count
        is_exact = {
            SubjectKind.ACTOR: bool(counts.actor_id),
            SubjectKind.FUNCTION: counts.name != OTHER_FUNCTIONS,
            SubjectKind.NODE: False,
        }.get(self._kind, True)
        if not is_exact:
            self._response.partial = True
            return
        summary = self._summary(job.whole_id, counts.name, counts.kind)
        for state, count in by_state.items():
            setattr(summary, state.lower(), getattr(summary, state.lower()) + count)
        summary.lost += lost
        summary.total_s += counts.total_s
        summary.max_s = max(summary.max_s, counts.max_s)

    def _count(self, job_id: str, name: str, kind: str, state: str, duration_s: float) -> None:
        """Add one task to the summary."""
        summary = self._summary(job_id, name, kind)
        setattr(summary, state.lower(), getattr(summary, state.lower()) + 1)
        if state == RecordedState.FINISHED:
            summary.total_s += duration_s
            summary.max_s = max(summary.max_s, duration_s)

    def _summary(self, job_id: str, name: str, kind: str) -> TaskSummary:
        if (job_id, name) not in self._summaries:
            self._summaries[job_id, name] = TaskSummary(name=name, kind=kind, job_id=job_id)
        return self._summaries[job_id, name]


def _constructors(state: State, job_ids: Sequence[str]) -> list[RecordedJob]:
    """Return the constructors that wait or run, of these jobs or of all. No home records those."""
    jobs: dict[str, RecordedJob] = {}
    for actor in sorted(map(state.actors.__getitem__, state.unready_actors), key=lambda a: a.age):
        if job_ids and actor.creator_id not in job_ids:
            continue
        if (job := jobs.get(actor.creator_id)) is None:
            creator = state.jobs.get(actor.creator_id)
            whole_id = whole_job(state, creator).id if creator else actor.creator_id
            job = RecordedJob(actor.creator_id, whole_id, False, [TaskLevels("", True, [], [])])
            jobs[job.id] = job
        name, runs = f"{actor.spec.class_name}.__init__", actor.state is ActorState.STARTING
        submitted_s = actor.spec.submitted_us / 1e6 + state.clock_offset_ms / 1000
        row = TaskRow(
            actor.id, name, actor.id, "", actor.node_id, 0, actor.incarnation, submitted_s, 0, None
        )
        row.state = RecordedState.RUNNING if runs else RecordedState.WAITING
        if not runs:
            row.waits_for = TaskNeed.INPUT if actor.awaits_inputs else TaskNeed.LEASE
        job.levels[0].unfinished.append(row)
        job.levels[0].counts.append(FunctionCounts(name, TaskKind.CONSTRUCTOR, actor.id, 1, runs))
    return list(jobs.values())
