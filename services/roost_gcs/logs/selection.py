"""Turns a user's id or name into the logs to read, and the part of them that is meant."""

from typing import NamedTuple

from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.views import status as views
from roost.core.views.answers import StateReader
from roost.core.views.lookup import Subject, SubjectKind
from roost.store.cluster_store import ClusterStore
from roost.store.output import subjects
from roost.store.output.logs import lists_logs
from roost.v1.logs_pb2 import ReadLogsRequest
from roost.v1.status_pb2 import Job
from roost.v1.tasks_pb2 import Task
from roost_gcs.leader import Leader
from roost_gcs.tasks.lookup import resolve

# Redis looks at each of them in one script, so a name stands for only the live or newest so many.
_MAX_SUBJECTS = 2000
_UNFINISHED = ("WAITING", "RUNNING")


class LogSelection(NamedTuple):
    """What to read. The first four fields are as in `ReadLogsResponse`."""

    kind: SubjectKind
    id: str
    ended: bool
    job: Job | None
    subjects: list[str]
    # If this is set, only the output of tasks with this id or name is meant.
    task: str = ""
    # What a driver that was started by hand died of.
    traceback: str = ""
    # For an actor's call: that actor.
    actor_id: str = ""


async def select(store: ClusterStore, leader: Leader, request: ReadLogsRequest) -> LogSelection:
    """Return the logs that a request means. Raises `Refused` or `InvalidInput`."""
    try:
        subject = await resolve(store, leader, request.id)
    except Refused as refusal:
        # A task's output can outlast its record.
        may_be_task = refusal.code is RefusalCode.NOT_FOUND
        if not (may_be_task and await lists_logs(store, subjects.workers_with_task(request.id))):
            raise
        subject = Subject(SubjectKind.TASK, "", (request.id,))
    if request.workers and subject.kind not in (SubjectKind.JOB, SubjectKind.NODE):
        raise InvalidInput(f"only a job or a node has workers, and {request.id!r} is neither")
    return await leader.read(lambda reader: _selection(reader, subject, request.workers))


def _selection(reader: StateReader, subject: Subject, workers: bool) -> LogSelection:
    state, kind, ids = reader.state, subject.kind, subject.ids[:_MAX_SUBJECTS]
    id = ids[0] if ids else ""
    match kind:
        case SubjectKind.JOB:
            return _of_job(reader, id, workers)
        case SubjectKind.NODE:
            found = [subjects.workers_of(id) if workers else id]
            return LogSelection(kind, id, id not in state.nodes.live, None, found)
        case SubjectKind.ACTOR:
            ended = not any(each in state.actors.live for each in ids)
            found = [subjects.incarnations_of(each) for each in ids]
            return LogSelection(kind, id if len(ids) == 1 else "", ended, None, found)
        case SubjectKind.TASK:
            record = subject.task or Task()
            ended = record.state not in _UNFINISHED
            found = [subjects.workers_with_task(id)]
            return LogSelection(kind, id, ended, None, found, id, actor_id=record.actor_id)
        case SubjectKind.FUNCTION:
            ended = not any(each in state.jobs.live for each in ids)
            found = [subjects.workers_of(each) for each in ids]
            return LogSelection(kind, "", ended, None, found, subject.name)


def _of_job(reader: StateReader, id: str, workers: bool) -> LogSelection:
    """Select a job's logs. A command's own has the lines of the workers that its drivers print."""
    job = reader.find_job(id)
    found = [subjects.workers_of(job.id)]
    if not workers:
        found = [job.id, subjects.unechoed_workers_of(job.id) if job.spec.command else found[0]]
    traceback = job.cause.traceback if job.cause and not (job.spec.command or workers) else ""
    ended, shown = job.id not in reader.state.jobs.live, views.job(job, reader.now_ms)
    return LogSelection(SubjectKind.JOB, job.id, ended, shown, found, traceback=traceback)
