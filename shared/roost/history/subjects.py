"""Who is who in a story: the names behind the log's ids, and which of them a user means."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from roost.core.demands import Actor, Backlog, Demand, Floor, Group, Job
from roost.core.errors import InvalidInput
from roost.core.names import has_part
from roost.core.nodes import Node
from roost.core.state import State
from roost.core.why.phrases import listed
from roost.internal.events_pb2 import Batch, Event, LeaseGranted
from roost.internal.types_pb2 import NodeInfo

NODE, INSTANCE = "node", "instance"


@dataclass(slots=True)
class Subject:
    id: str
    kind: str
    name: str
    title: str
    # Whose story it is also part of: its job's, or for a node its instance's.
    parent_id: str = ""
    # An actor's class, or a node's instance.
    alias: str = ""
    # While it waits.
    waiting_since_ms: int | None = None
    # The gist of each reason that it was last told to have.
    reasons: tuple[str, ...] = ()
    # The ids of the demands that a launch is for, until it joins.
    bought_for: list[str] = field(default_factory=list)
    # The id of the node of each placed bundle, until the group is removed.
    bundles: dict[int, str] = field(default_factory=dict)


class Held(NamedTuple):
    demand: Subject
    node: Subject


class Subjects:
    def __init__(self, state: State) -> None:
        self.by_id = {subject.id: subject for subject in subjects_of(state)}
        self.leases = {
            id: Held(self[lease.demand_id], self[lease.node_id])
            for id, lease in state.leases.items()
        }

    def __getitem__(self, id: str) -> Subject:
        """A lease or an earmark can outlast all that was kept of its demand."""
        return self.by_id.get(id) or _demand(id, Backlog.kind, "", "")

    def hold(self, grant: LeaseGranted) -> Held:
        held = self.leases[grant.id] = Held(self[grant.demand_id], self[grant.node_id])
        return held

    def meet(self, kind: str, event: Event) -> None:
        if new := introduced(kind, event):
            known = self.by_id.get(new.id)
            if known is None or known.kind != Backlog.kind:
                self.by_id[new.id] = new
            elif new.name:
                known.name, known.title = new.name, new.title


def subjects_of(state: State) -> Iterator[Subject]:
    for instance in (*state.instances.past.values(), *state.instances.live.values()):
        subject = _instance(instance.id)
        if not instance.node_id:
            subject.waiting_since_ms = instance.launched_ms
            subject.bought_for = [earmark.demand_id for earmark in instance.earmarks]
        yield subject
    for node in (*state.nodes.past.values(), *state.nodes.live.values()):
        yield _node(node.info)
    # A detached actor shares its id with its job, and comes later so as to stand for both.
    for table in (state.jobs, state.actors, state.groups):
        yield from map(_of_record, (*table.past.values(), *table.live.values()))
    yield from map(_of_record, (*state.backlogs.values(), *state.floors.values()))


def introduced(kind: str, event: Event) -> Subject | None:
    """What an event brings in, or gives a new name."""
    match kind:
        case "backlog_changed":
            backlog = event.backlog_changed
            return _demand(backlog.id, Backlog.kind, backlog.name, backlog.task_class.job_id)
        case "backlog_ended" if event.backlog_ended.refusal:
            # One that is refused at its first report has no other event.
            return _demand(event.backlog_ended.id, Backlog.kind, "", "")
        case "job_started":
            return _demand(event.job_started.id, Job.kind, event.job_started.name, "")
        case "actor_created":
            actor = event.actor_created
            name = actor.name or actor.class_name
            return _demand(actor.id, Actor.kind, name, actor.job_id, actor.class_name)
        case "group_created":
            group = event.group_created
            return _demand(group.id, Group.kind, group.name, group.creator_id or group.job_id)
        case "floor_set":
            job_id = event.floor_set.job_id
            return _demand(Floor.id_of(job_id), Floor.kind, "request_resources", job_id)
        case "node_joined":
            return _node(event.node_joined)
        case "instance_launched":
            return _instance(event.instance_launched.id)
    return None


def find(query: str, state: State, batches: Iterable[Batch]) -> set[str]:
    """The ids of all that ever had this id or name, or else of the one whose id starts so."""
    events = (event for batch in batches for event in batch.events)
    later = (introduced(event.WhichOneof("kind") or "", event) for event in events)
    exact: set[str] = set()
    started: dict[str, Subject] = {}
    for subjects in (subjects_of(state), filter(None, later)):
        for subject in subjects:
            if query in (subject.id, subject.alias) or has_part(subject.name, query):
                exact |= _ids(subject)
            elif subject.id.startswith(query):
                started[subject.id] = subject
    if not exact and len(started) > 1:
        ids = listed(list(started), last=" or ")
        raise InvalidInput(f"{query!r} is the start of more than one id: {ids}")
    return exact or {id for subject in started.values() for id in _ids(subject)}


def _ids(subject: Subject) -> set[str]:
    """A node's story begins with its launch."""
    launched = subject.kind == NODE and subject.parent_id
    return {subject.id, subject.parent_id} if launched else {subject.id}


def _demand(id: str, kind: str, name: str, job_id: str, alias: str = "") -> Subject:
    return Subject(id, kind, name, f"{kind} {name or id[:8]}", job_id, alias)


def _of_record(demand: Demand) -> Subject:
    subject = _demand(demand.id, demand.kind, demand.name, demand.creator_id)
    subject.waiting_since_ms = demand.waiting_since_ms if demand.unmet else None
    if isinstance(demand, Actor):
        subject.alias = demand.spec.class_name
    elif isinstance(demand, Group):
        subject.bundles = {i: each.node_id for i, each in demand.placed.items() if not each.ending}
    return subject


def _node(info: NodeInfo) -> Subject:
    name = "head" if info.head else info.instance_id
    return Subject(info.id, NODE, name, Node.of(info, 0, None).title, info.instance_id)


def _instance(id: str) -> Subject:
    return Subject(id, INSTANCE, id, f"instance {id}")
