"""Finds the job, actor, node, task or function that a user means by an id or a name."""

import re

from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.names import is_called
from roost.core.views.lookup import Subject, SubjectKind, find_subject
from roost.store.cluster_store import ClusterStore
from roost.task_records.rows import TASK_ID_CHARACTERS
from roost_gcs.leader import Leader
from roost_gcs.tasks.reading import RecordReader, show_task

# A shorter start of an id may also be a function's name, such as `add`, and then means that.
_SURELY_AN_ID_CHARACTERS = 8
_OBJECT_ID = re.compile(f"[0-9a-f]{{{TASK_ID_CHARACTERS},}}")


async def resolve(store: ClusterStore, leader: Leader, query: str) -> Subject:
    """Return what a query stands for, live or ended. Raises `Refused` or `InvalidInput`."""
    return await resolve_with(RecordReader(store, leader), query)


async def resolve_with(records: RecordReader, query: str) -> Subject:
    """Do as `resolve` does, for a caller that goes on to read the records."""
    read, may_be_name = records.leader.read, len(query) < _SURELY_AN_ID_CHARACTERS
    subject = await read(lambda reader: find_subject(reader.state, query, whole_only=may_be_name))
    subject = subject or await _in_records(records, query)
    if subject is None and may_be_name:
        subject = await read(lambda reader: find_subject(reader.state, query))
    if subject:
        return subject
    hint = ""
    if _OBJECT_ID.fullmatch(query):
        hint = "; of a job's tasks, only the failed, the running and the latest are kept"
    message = f"no task, actor, job or group is known as {query!r}{hint}"
    raise Refused(RefusalCode.NOT_FOUND, message)


async def _in_records(records: RecordReader, query: str) -> Subject | None:
    """Return the task that has this id or made this object, or else the function of this name."""
    if _OBJECT_ID.fullmatch(query) and (found := await records.find(query)):
        task = show_task(*found)
        return Subject(SubjectKind.TASK, task.name, (task.id,), task)
    job_ids = tuple(
        job.id
        for job in await records.jobs()
        if any(is_called(counts.name, query) for each in job.levels for counts in each.counts)
    )
    return Subject(SubjectKind.FUNCTION, query, job_ids) if job_ids else None
