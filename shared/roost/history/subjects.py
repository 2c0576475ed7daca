"""Who is who in a story: the names behind the log's ids, and which of them a user means."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from roost.core.model.errors import InvalidInput
from roost.core.model.names import has_part
from roost.core.model.phrases import listed
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Demand, Floor, Group, Job
from roost.core.state.nodes import Node
from roost.history.task_progress import TaskProgress, function_names
from roost.internal.events_pb2 import Batch, Event
from roost.internal.types_pb2 import JobSpec, NodeInfo

NODE, INSTANCE = "node", "instance"
# Launches and late reports still name a backlog for a while after it has ended.
_ENDED_BACKLOGS_KEPT = 10_000


@dataclass(slots=True)
class StorySubject:
    id: str
    kind: str
    name: str
    title: str
    # Whose story it is also part of: its job's, or for a node its instance's.
    parent_id: str = ""
    # An actor's class.
    alias: str = ""
    # While it waits.
    waiting_since_ms: int | None = None
    # The gist of each reason that it was last told to have.
    reasons: tuple[str, ...] = ()
    # The ids of the demands that a launch is for, until it joins.
    bought_for: list[str] = field(default_factory=list)
    # The id of the node of each placed bundle, until the group is removed.
    bundles: dict[int, str] = field(default_factory=dict)
    # For a submitted job: the name of each driver that its command started, by id.
    drivers: dict[str, str] | None = None
    # For an actor: whether an argument of its constructor is not ready.
    awaits_inputs: bool = False
    tasks: TaskProgress = field(default_factory=TaskProgress)

    def as_functions(self, *names: str) -> "StorySubject":
        """A backlog, under the names of those of its functions that a line is about."""
        if not any(names) or names == (self.name,):
            return self
        title = listed([f"{self.kind} {name}" for name in names])
        return replace(self, name=names[0], title=f"the backlog of {title}" if names[1:] else title)


class LeaseHolder(NamedTuple):
    demand: StorySubject
    node: StorySubject


class _Naming(NamedTuple):
    """An id and a name by which a user may ask for a subject."""

    id: str
    name: str
    subject: StorySubject


class Subjects:
    """The id of a driver that a submitted command started gives the submitted job."""

    def __init__(self, state: State) -> None:
        self.by_id: dict[str, StorySubject] = {}
        self._ended: deque[str] = deque()
        self._restore(state)
        self.leases = {
            id: LeaseHolder(self[lease.demand_id], self[lease.node_id])
            for id, lease in state.leases.items()
        }

    def __getitem__(self, id: str) -> StorySubject:
        """A lease can outlast all that was kept of its demand, which then has no kind."""
        return self.by_id.get(id) or StorySubject(id, "", "", "work that has ended")

    def namings(self) -> Iterator[_Naming]:
        for id, subject in self.by_id.items():
            names = subject.tasks.functions or [(subject.drivers or {}).get(id, subject.name)]
            yield from (_Naming(id, name, subject) for name in names)

    def meet(self, kind: str, event: Event) -> list[_Naming]:
        """Take in what an event introduces, and return the names that it gives."""
        match kind:
            case "backlog_changed":
                changed = event.backlog_changed
                if changed.HasField("task_class"):
                    job_id = changed.task_class.job_id
                    self._add_work(changed.id, Backlog.kind, changed.name, job_id)
                backlog = self[changed.id]
                if changed.name:
                    backlog.name, backlog.title = changed.name, f"{backlog.kind} {changed.name}"
                return [_Naming(backlog.id, name, backlog) for name in function_names(changed)]
            case "backlog_ended":
                ended = event.backlog_ended
                self._forget_later(ended.id)
                if ended.id in self.by_id or not ended.name:
                    return []
                new = self._add_work(ended.id, Backlog.kind, ended.name, ended.job_id)
            case "lease_granted":
                grant = event.lease_granted
                self.leases[grant.id] = LeaseHolder(self[grant.demand_id], self[grant.node_id])
                return []
            case "lease_ended":
                backlog = self.leases[event.lease_ended.id].demand
                name = event.lease_ended.task_name
                return [_Naming(backlog.id, name, backlog)] if name else []
            case "job_started":
                job = event.job_started
                return [_Naming(job.id, job.name, self._add_job(job))]
            case "actor_created":
                actor = event.actor_created
                name = actor.name or actor.class_name
                new = self._add_work(actor.id, Actor.kind, name, actor.job_id)
                new.alias, new.awaits_inputs = actor.class_name, actor.awaits_inputs
            case "group_created":
                group = event.group_created
                creator_id = group.creator_id or group.job_id
                new = self._add_work(group.id, Group.kind, group.name, creator_id)
            case "floor_set" if event.floor_set.shapes:
                job_id = event.floor_set.job_id
                new = self._add_work(Floor.id_of(job_id), Floor.kind, "request_resources", job_id)
            case "node_joined":
                new = self._add(_node(event.node_joined))
            case "instance_launched":
                new = self._add(_instance(event.instance_launched.id))
            case _:
                return []
        return [_Naming(new.id, new.name, new)]

    def _restore(self, state: State) -> None:
        for instance in (*state.instances.past.values(), *state.instances.live.values()):
            subject = self._add(_instance(instance.id))
            if not instance.node_id:
                subject.waiting_since_ms = instance.launched_ms
                subject.bought_for = [earmark.demand_id for earmark in instance.earmarks]
        for node in (*state.nodes.past.values(), *state.nodes.live.values()):
            self._add(_node(node.info))
        jobs = (*state.jobs.past.values(), *state.jobs.live.values())
        for job in sorted(jobs, key=lambda job: not job.spec.command):
            subject = self._add_job(job.spec)
            if job.unmet:
                subject.waiting_since_ms = job.waiting_since_ms
        # A detached actor shares its id with its job, and comes later so as to stand for both.
        tables = (state.actors.past, state.actors.live, state.groups.past, state.groups.live)
        for table in (*tables, state.backlogs, state.floors):
            for demand in table.values():
                self._restore_work(demand)

    def _restore_work(self, demand: Demand) -> None:
        subject = self._add_work(demand.id, demand.kind, demand.name, demand.creator_id)
        subject.waiting_since_ms = demand.waiting_since_ms if demand.unmet else None
        if isinstance(demand, Actor):
            subject.alias, subject.awaits_inputs = demand.spec.class_name, demand.awaits_inputs
        elif isinstance(demand, Group):
            subject.bundles = {i: x.node_id for i, x in demand.placed.items() if not x.ending}
        elif isinstance(demand, Backlog):
            names = dict.fromkeys([demand.name, *(name for name, _ in demand.functions if name)])
            subject.tasks = TaskProgress(
                unfinished=demand.wanted,
                leases=len(demand.leases),
                current=tuple(names),
                functions=names,
                nested=demand.depth > 0,
                unserved=not demand.leases,
            )

    def _add(self, subject: StorySubject) -> StorySubject:
        self.by_id[subject.id] = subject
        return subject

    def _add_work(self, id: str, kind: str, name: str, job_id: str) -> StorySubject:
        return self._add(StorySubject(id, kind, name, f"{kind} {name or id[:8]}", self[job_id].id))

    def _add_job(self, spec: JobSpec) -> StorySubject:
        parent = self[spec.parent_id]
        if spec.home_id and parent.drivers is not None:
            parent.drivers[spec.id], self.by_id[spec.id] = spec.name, parent
            return parent
        job = self._add_work(spec.id, Job.kind, spec.name, "")
        job.drivers = {} if spec.command else None
        return job

    def _forget_later(self, backlog_id: str) -> None:
        self._ended.append(backlog_id)
        if len(self._ended) > _ENDED_BACKLOGS_KEPT:
            self.by_id.pop(self._ended.popleft(), None)


def find(query: str, state: State, batches: Iterable[Batch]) -> set[str]:
    """The ids of all that ever had this id or name, or else of the one whose id starts so."""
    subjects = Subjects(state)

    def later() -> Iterator[_Naming]:
        for event in (event for batch in batches for event in batch.events):
            kind = event.WhichOneof("kind") or ""
            yield from subjects.meet(kind, event)
            if kind == "lease_ended":
                del subjects.leases[event.lease_ended.id]

    exact: set[str] = set()
    started: dict[str, StorySubject] = {}
    for id, name, subject in chain(subjects.namings(), later()):
        if query in (id, subject.alias) or has_part(name, query):
            exact |= _ids(subject)
        elif id.startswith(query):
            started[subject.id] = subject
    if not exact and len(started) > 1:
        ids = listed(list(started), last=" or ")
        raise InvalidInput(f"{query!r} is the start of more than one id: {ids}")
    return exact or {id for subject in started.values() for id in _ids(subject)}


def _ids(subject: StorySubject) -> set[str]:
    """A node's story begins with its launch."""
    launched = subject.kind == NODE and subject.parent_id
    return {subject.id, subject.parent_id} if launched else {subject.id}


def _node(info: NodeInfo) -> StorySubject:
    name = "head" if info.head else info.instance_id
    return StorySubject(info.id, NODE, name, Node.of(info, 0, None).title, info.instance_id)


def _instance(id: str) -> StorySubject:
    return StorySubject(id, INSTANCE, id, f"instance {id}")
