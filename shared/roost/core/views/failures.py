"""Says why a job, actor or node failed, as the links of a chain that ends at the first cause.

These are the links that the state knows. The GCS adds those of tasks from their records.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import has_code
from roost.core.model.phrases import exception_of
from roost.core.model.states import JobState
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Job
from roost.core.state.failures import FailureCode, causes_behind, failure_code, is_failure
from roost.core.state.submitted_jobs import whole_job
from roost.core.views.lookup import Subject, SubjectKind
from roost.internal.causes_pb2 import Cause
from roost.v1.tasks_pb2 import FailureLink

_MAX_ERROR_CHARACTERS = 500


class FailureChain(NamedTuple):
    """Links that follow from each other, and where to go on from the last."""

    links: Sequence[FailureLink] = ()
    # The objects whose error the last link passed on, as in `Cause.failed_ids`.
    failed_ids: Sequence[str] = ()


def chain_of(state: State, subject: Subject | None) -> FailureChain:
    """Return a subject's links, or none if it has not failed. Of several actors, the first counts.

    A live actor has links if a failure made it restart.
    """
    if subject is None:
        return FailureChain()
    if subject.kind is SubjectKind.JOB:
        return _job_chain(state, state.jobs[subject.ids[0]])
    if subject.kind is SubjectKind.NODE:
        has_failed = is_failure(state.nodes[subject.ids[0]].cause)
        return FailureChain(node_links(state, subject.ids[0]) if has_failed else ())
    for id in subject.ids if subject.kind is SubjectKind.ACTOR else ():
        if (actor := state.actors.get(id)) and is_failure(actor.cause):
            return actor_chain(state, actor)
    return FailureChain()


def actor_chain(state: State, actor: Actor) -> FailureChain:
    """Return the links for an actor's death or last restart, be that a failure or not."""
    return _chain(state, actor, actor.cause) if actor.cause else FailureChain()


def node_links(state: State, node_id: str) -> list[FailureLink]:
    """Return the link for a node's death, or none if it lives or is forgotten."""
    if (node := state.nodes.past.get(node_id)) is None:
        return []
    link = FailureLink(kind=SubjectKind.NODE, id=node.id, cause=FailureCode.NODE_LOST)
    link.name = "head" if node.info.head else node.info.instance_id
    link.error = cause_words(node.cause)
    return [link]


def lost_node_id(cause: Cause | None) -> str:
    """Return the id of the node whose loss is behind a cause, or "" if none is."""
    for each in causes_behind(cause):
        if each.code == Cause.NODE_GONE:
            return each.subject.id
        if each.code in (Cause.PREEMPTED, Cause.DRAIN_DEADLINE_PASSED, Cause.STOPPED):
            return each.node_id
    return ""


def job_cause(job: Job, raised: Mapping[str, Cause]) -> Cause | None:
    """Return why a job failed. A command that only passed on its driver's exception has that."""
    if has_code(job.cause, Cause.COMMAND_ENDED) and (job.exit_code or 0) > 0:
        return raised.get(job.id, job.cause)
    return job.cause


def drivers_exceptions(state: State) -> dict[str, Cause]:
    """Return, by submitted job, the exception that ended the last of its drivers, if one did."""
    last = {job.spec.parent_id: job for job in state.jobs.past.values() if job.home_id}
    return {
        id: driver.cause
        for id, driver in last.items()
        if driver.cause and driver.cause.code == Cause.DRIVER_RAISED
    }


def error_line(cause: Cause | None) -> str:
    """Return a cause's exception as a traceback ends with it, or else the cause in words."""
    if cause is not None and cause.code == Cause.DRIVER_RAISED and cause.text:
        line = cause.text
    elif cause is not None and cause.code == Cause.CONSTRUCTOR_RAISED:
        line = exception_of(cause.text) or "its constructor raised an exception"
    else:
        line = cause_words(cause)
    return line if len(line) <= _MAX_ERROR_CHARACTERS else f"{line[:_MAX_ERROR_CHARACTERS]}..."


def traceback_of(cause: Cause) -> str:
    return cause.text if cause.code == Cause.CONSTRUCTOR_RAISED else cause.traceback


def _job_chain(state: State, job: Job) -> FailureChain:
    cause = job_cause(job, drivers_exceptions(state)) if job.state is JobState.FAILED else None
    return _chain(state, job, cause) if cause else FailureChain()


def _chain(state: State, demand: Job | Actor, cause: Cause) -> FailureChain:
    job = state.jobs.get(demand.job_id)
    link = FailureLink(
        kind=demand.kind,
        id=demand.id,
        name=demand.name,
        cause=failure_code(cause),
        error=error_line(cause),
        traceback=traceback_of(cause),
        job_id=whole_job(state, job).id if job else demand.job_id,
        node_id=demand.node_id or cause.node_id,
        time_ms=None if demand.ended_ms is None else demand.ended_ms + state.clock_offset_ms,
    )
    return FailureChain([link, *node_links(state, lost_node_id(cause))], tuple(cause.failed_ids))
