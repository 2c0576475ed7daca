"""Answers `Why` for the present: what waits, and the chain from a failure to its first cause.

The state has the links for jobs, actors and nodes. Those for tasks come from their records.
"""

from collections.abc import Sequence

from roost.core.model.errors import InvalidInput, Refused
from roost.core.model.states import ActorState
from roost.core.state.cluster import State
from roost.core.state.failures import FailureCode
from roost.core.views.failures import FailureChain, actor_chain, chain_of, lost_node_id, node_links
from roost.core.views.lookup import Subject, SubjectKind, job_ids_of
from roost.core.views.node_reasons import node_reasons
from roost.internal.causes_pb2 import Cause
from roost.task_records.rows import TASK_ID_CHARACTERS, RecordedState, TaskRow
from roost.v1.control_plane_pb2 import WhyResponse
from roost.v1.status_pb2 import Waiting
from roost.v1.tasks_pb2 import FailureLink, Task
from roost_gcs.tasks.listing import tasks_of
from roost_gcs.tasks.lookup import resolve_with
from roost_gcs.tasks.reading import RecordReader, show_task

_MAX_LINKS = 200


async def why(records: RecordReader, query: str) -> WhyResponse:
    """Return why a query's work waits, and why it failed. An empty one means all that waits."""
    read = records.leader.read
    if not query:
        return WhyResponse(waiting=await read(lambda reader: reader.why("")))
    try:
        subject = await resolve_with(records, query)
    except (Refused, InvalidInput) as error:
        # It may yet name a group, a request, or the start of several ids.
        try:
            return WhyResponse(waiting=await read(lambda reader: reader.why(query)))
        except Refused:
            raise error from None
    waiting = await read(lambda reader: reader.why(query, is_known=True))
    if subject.task and subject.task.state == RecordedState.WAITING:
        waiting = await _waits_of_its_function(records, subject.task)
    node = await read(lambda reader: node_reasons(reader.state, subject, reader.now_ms))
    return WhyResponse(waiting=waiting, failure=await _links(records, subject), node=node)


async def _waits_of_its_function(records: RecordReader, task: Task) -> list[Waiting]:
    waiting = await records.leader.read(lambda reader: reader.why(task.name, is_known=True))
    return [each for each in waiting if each.job_id == task.job_id or each.id == task.actor_id]


async def _links(records: RecordReader, subject: Subject) -> list[FailureLink]:
    """Return the chain of a subject's failure. For a function it is its first in its last job."""
    task = subject.task
    if subject.kind is SubjectKind.FUNCTION:
        failed = await tasks_of(
            records, subject._replace(ids=subject.ids[:1]), 1, [RecordedState.FAILED]
        )
        task = next(iter(failed.tasks), None)
    if task and task.state == RecordedState.FAILED:
        chain, job_id = FailureChain((), (task.id,)), task.job_id
    else:
        chain = await records.leader.read(lambda reader: chain_of(reader.state, subject))
        job_id = chain.links[0].job_id if chain.links else ""
    links, followed = list(chain.links), set()
    job_ids = await records.leader.read(lambda reader: _with_drivers(reader.state, job_id))
    while chain.failed_ids and chain.failed_ids[0] not in followed and len(links) < _MAX_LINKS:
        followed.add(chain.failed_ids[0])
        chain = await _follow(records, chain.failed_ids, job_ids)
        links += chain.links
    return links


async def _follow(
    records: RecordReader, failed_ids: Sequence[str], job_ids: tuple[str, ...]
) -> FailureChain:
    """Return the links for the task that made the first of these objects."""
    if (found := await records.find(failed_ids[0], job_ids)) is None:
        link = FailureLink(kind=SubjectKind.TASK, id=failed_ids[0][:TASK_ID_CHARACTERS])
        link.cause, link.error = FailureCode.RECORD_LOST, "no record of it is kept"
        return FailureChain([link], failed_ids[1:])
    job, row = found
    if row.state is not RecordedState.FAILED:
        return FailureChain()
    task = show_task(job, row)
    link = FailureLink(
        kind=SubjectKind.TASK,
        id=task.id,
        name=task.name,
        cause=task.cause,
        error=task.error,
        traceback=task.traceback,
        job_id=task.job_id,
        node_id=task.node_id,
        time_ms=round(task.ended_s * 1000) or None,
        attempts=task.attempts,
    )
    behind = await records.leader.read(lambda reader: _behind(reader.state, row))
    return FailureChain([link, *behind.links], behind.failed_ids)


def _behind(state: State, row: TaskRow) -> FailureChain:
    """Return what a task failed of: another task, its actor or its node."""
    if row.failed_ids:
        return FailureChain((), row.failed_ids)
    actor = state.actors.get(row.actor_id)
    if actor and row.cause not in (FailureCode.EXCEPTION, FailureCode.RECORD_LOST):
        # An actor keeps only its last cause, so a call that was lost with it has the better one.
        is_last = not row.loss or (actor.state is ActorState.DEAD and not actor.restarts)
        if is_last and actor.cause:
            return actor_chain(state, actor)
    loss = Cause.FromString(row.loss)
    if node_id := lost_node_id(loss):
        return FailureChain(node_links(state, node_id))
    return FailureChain((), tuple(loss.failed_ids))


def _with_drivers(state: State, job_id: str) -> tuple[str, ...]:
    job = state.jobs.get(job_id)
    return job_ids_of(state, job) if job else ()
