"""Works out what a user means by an id or a name, for `tasks`, `logs`, `stack` and `why`.

It finds what the state knows, live or ended. The GCS looks in the task records for the rest.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple, TypeVar

from roost.core.model.errors import InvalidInput
from roost.core.model.names import has_part
from roost.core.model.phrases import listed
from roost.core.state.cluster import State, Table
from roost.core.state.demands import Actor, Job
from roost.core.state.nodes import Node
from roost.core.state.submitted_jobs import is_listed, job_known_as, whole_job
from roost.v1.tasks_pb2 import Task

T = TypeVar("T")


class SubjectKind(StrEnum):
    """What an id or a name can stand for. A Serve replica is an actor."""

    JOB = "job"
    ACTOR = "actor"
    NODE = "node"
    TASK = "task"
    FUNCTION = "function"


class Subject(NamedTuple):
    """What a user asked about."""

    kind: SubjectKind
    name: str
    # For a job, its id and then those of the drivers that its command started. For actors, all that
    # match, with the live ones and then the newest first. For a function, the jobs that have its
    # tasks. Otherwise the one id.
    ids: tuple[str, ...]
    # Set for a task.
    task: Task | None = None


def find_subject(state: State, query: str, whole_only: bool = False) -> Subject | None:
    """Return what a query stands for: a whole id, or else a name, or else the start of an id.

    A name that several jobs have means the newest. Raises `InvalidInput` if it starts several ids.
    """
    if not query:
        raise InvalidInput("name a job, task, actor or node")
    # A detached actor shares its id with its job, so actors come first.
    if found := state.actors.get(query) or job_known_as(state, query) or state.nodes.get(query):
        return _subject(state, found)
    if backlog := state.backlogs.get(query):
        return Subject(SubjectKind.FUNCTION, backlog.name, (backlog.job_id,))
    return _by_name(state, query) or (None if whole_only else _by_start_of_id(state, query))


def newest_first(table: Table[T]) -> list[T]:
    """Return the live records and then the ended ones, each with the newest first."""
    return [*reversed(table.live.values()), *reversed(table.past.values())]


def job_ids_of(state: State, job: Job) -> tuple[str, ...]:
    """Return a job's id, and then those of the drivers that its command started, newest first."""
    children = (each for each in newest_first(state.jobs) if each.spec.parent_id == job.id)
    return job.id, *(each.id for each in children if whole_job(state, each) is job)


def _by_name(state: State, query: str) -> Subject | None:
    named = (whole_job(state, job) for job in newest_first(state.jobs) if job.name == query)
    if job := next((job for job in named if is_listed(state, job)), None):
        return _subject(state, job)
    if actors := [each for each in newest_first(state.actors) if _means_actor(each, query)]:
        return Subject(SubjectKind.ACTOR, query, _ids(actors))
    for node in newest_first(state.nodes):
        if query == node.info.instance_id or (query == "head" and node.info.head):
            return _subject(state, node)
    return None


def _means_actor(actor: Actor, query: str) -> bool:
    """True for an actor's class, its name or a part of that, and the id that ends a replica's."""
    name = actor.spec.name
    is_replica = "#replica-" in name and name.endswith(f"-{query}")
    return query == actor.spec.class_name or is_replica or has_part(name, query)


def _by_start_of_id(state: State, query: str) -> Subject | None:
    jobs = (job for job in newest_first(state.jobs) if job.id.startswith(query))
    records: Sequence[Job | Actor | Node] = [
        *(whole for job in jobs if not (whole := whole_job(state, job)).deleted),
        *(each for each in newest_first(state.actors) if each.id.startswith(query)),
        *(each for each in newest_first(state.nodes) if each.id.startswith(query)),
    ]
    found = {each.id: each for each in records}
    if len(found) > 1:
        ids = listed(list(found), last=" or ")
        raise InvalidInput(f"{query!r} is the start of more than one id: {ids}")
    return _subject(state, found.popitem()[1]) if found else None


def _subject(state: State, record: Job | Actor | Node) -> Subject:
    if isinstance(record, Job):
        return Subject(SubjectKind.JOB, record.name, job_ids_of(state, record))
    if isinstance(record, Actor):
        return Subject(SubjectKind.ACTOR, record.name, (record.id,))
    name = "head" if record.info.head else record.info.instance_id
    return Subject(SubjectKind.NODE, name, (record.id,))


def _ids(actors: Iterable[Actor]) -> tuple[str, ...]:
    return tuple(actor.id for actor in actors)
