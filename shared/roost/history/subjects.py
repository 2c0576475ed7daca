"""Keep the names behind the log's ids for a story, and find the subjects that a user asks about.

A subject is a demand, node or instance. The narrator keeps what it must remember of each on its
`StorySubject`. Nothing here changes the cluster's state.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from roost.core.model.errors import InvalidInput
from roost.core.model.event_kinds import for_every_kind
from roost.core.model.names import has_part
from roost.core.model.phrases import listed
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Demand, Floor, Group, Job
from roost.core.state.nodes import Node
from roost.history.task_progress import TaskProgress, function_names
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.events_pb2 import Batch, Event

NODE, INSTANCE = "node", "instance"
# Launches and late reports still name a backlog for a while after it has ended.
_ENDED_BACKLOGS_KEPT = 10_000


@dataclass(slots=True)
class StorySubject:
    """A demand, node or instance as a story knows it, with what the narrator remembers of it."""

    id: str
    # A demand's kind, `node`, `instance` or `cluster`. Empty for work that is forgotten.
    kind: str
    name: str
    # What a line calls it, such as `actor Counter`.
    title: str
    # Whose story it is also part of: its job's, or for a node its instance's.
    parent_id: str = ""
    # A second name that it can be asked for by: an actor's class.
    alias: str = ""
    # When its present wait began, on the steady clock. None if it does not wait.
    waiting_since_ms: int | None = None
    # The repeat key of each of its present reasons, so that only a new one gets a line.
    reasons: tuple[str, ...] = ()
    # For an instance: the ids of the demands that it is earmarked for, until its node joins.
    earmarked_for: list[str] = field(default_factory=list)
    # For a group: by bundle index, the id of its node, until the group is removed.
    bundles: dict[int, str] = field(default_factory=dict)
    # For a submitted job: the name of each driver that its command started, by id.
    drivers: dict[str, str] | None = None
    # For an actor: whether an argument of its constructor is not ready.
    awaits_inputs: bool = False
    tasks: TaskProgress = field(default_factory=TaskProgress)

    def as_functions(self, *names: str) -> "StorySubject":
        """Return a backlog under the names of those of its functions that a line is about."""
        if not any(names) or names == (self.name,):
            return self
        title = listed([f"{self.kind} {name}" for name in names])
        if len(names) > 1:
            title = f"the backlog of {title}"
        return replace(self, name=names[0], title=title)


class LeaseSubjects(NamedTuple):
    """The demand that a lease serves, and the node that it is on."""

    demand: StorySubject
    node: StorySubject


class _KnownName(NamedTuple):
    """An id and a name by which a user may ask for a subject."""

    id: str
    name: str
    subject: StorySubject


class Subjects:
    """The subjects of a story by id, starting with those in a state.

    A driver that a submitted command started is no subject of its own: its id gives the submitted
    job.
    """

    def __init__(self, state: State) -> None:
        self.by_id: dict[str, StorySubject] = {}
        self._ended: deque[str] = deque()
        self._restore(state)
        self.leases = {
            id: LeaseSubjects(self[lease.demand_id], self[lease.node_id])
            for id, lease in state.leases.items()
        }

    def __getitem__(self, id: str) -> StorySubject:
        """Return a subject, or a stand-in with no kind: a lease can outlast its demand."""
        return self.by_id.get(id) or StorySubject(id, "", "", "work that has ended")

    def known_names(self) -> Iterator[_KnownName]:
        for id, subject in self.by_id.items():
            if subject.tasks.functions:
                yield from (_KnownName(id, name, subject) for name in subject.tasks.functions)
            elif subject.drivers and id in subject.drivers:
                yield _KnownName(id, subject.drivers[id], subject)
            else:
                yield _KnownName(id, subject.name, subject)

    def register(self, kind: str, event: Event) -> list[_KnownName]:
        """Add the subject that an event introduces, if any, and return the names that it gives."""
        return _REGISTRARS[kind](self, getattr(event, kind)) if kind in _REGISTRARS else []

    def _backlog_changed(self, event: events.BacklogChanged) -> list[_KnownName]:
        if event.HasField("task_class"):
            self._add_work(event.id, Backlog.kind, event.name, event.task_class.job_id)
        backlog = self[event.id]
        if event.name:
            backlog.name, backlog.title = event.name, f"{backlog.kind} {event.name}"
        return [_KnownName(backlog.id, name, backlog) for name in function_names(event)]

    def _backlog_ended(self, event: events.BacklogEnded) -> list[_KnownName]:
        self._forget_later(event.id)
        if event.id in self.by_id or not event.name:
            return []
        # The backlog was refused at its first report, so this is the only event about it.
        return _own_name(self._add_work(event.id, Backlog.kind, event.name, event.job_id))

    def _lease_granted(self, event: events.LeaseGranted) -> list[_KnownName]:
        self.leases[event.id] = LeaseSubjects(self[event.demand_id], self[event.node_id])
        return []

    def _lease_ended(self, event: events.LeaseChanged) -> list[_KnownName]:
        backlog = self.leases[event.id].demand
        return [_KnownName(backlog.id, event.task_name, backlog)] if event.task_name else []

    def _job_started(self, spec: types.JobSpec) -> list[_KnownName]:
        return [_KnownName(spec.id, spec.name, self._add_job(spec))]

    def _actor_created(self, spec: types.ActorSpec) -> list[_KnownName]:
        actor = self._add_work(spec.id, Actor.kind, spec.name or spec.class_name, spec.job_id)
        actor.alias, actor.awaits_inputs = spec.class_name, spec.awaits_inputs
        return _own_name(actor)

    def _group_created(self, spec: types.GroupSpec) -> list[_KnownName]:
        creator_id = spec.creator_id or spec.job_id
        return _own_name(self._add_work(spec.id, Group.kind, spec.name, creator_id))

    def _floor_set(self, event: events.FloorSet) -> list[_KnownName]:
        if not event.shapes:
            return []
        id = Floor.id_of(event.job_id)
        return _own_name(self._add_work(id, Floor.kind, "request_resources", event.job_id))

    def _node_joined(self, info: types.NodeInfo) -> list[_KnownName]:
        return _own_name(self._add(_node(info)))

    def _instance_launched(self, event: events.InstanceLaunched) -> list[_KnownName]:
        return _own_name(self._add(_instance(event.id)))

    def _restore(self, state: State) -> None:
        """Add a subject for all that the state has, live or ended."""
        for instance in (*state.instances.past.values(), *state.instances.live.values()):
            subject = self._add(_instance(instance.id))
            if not instance.node_id:
                subject.waiting_since_ms = instance.launched_ms
                subject.earmarked_for = [earmark.demand_id for earmark in instance.earmarks]
        for node in (*state.nodes.past.values(), *state.nodes.live.values()):
            self._add(_node(node.info))
        jobs = (*state.jobs.past.values(), *state.jobs.live.values())
        # Submitted jobs come first, so that each is there when its drivers are added.
        for job in sorted(jobs, key=lambda job: not job.spec.command):
            subject = self._add_job(job.spec)
            if job.unmet:
                subject.waiting_since_ms = job.waiting_since_ms
        # A detached actor shares its id with its job. It is added later, and so replaces the job.
        tables = (state.actors.past, state.actors.live, state.groups.past, state.groups.live)
        for table in (*tables, state.backlogs, state.floors):
            for demand in table.values():
                self._restore_work(demand)

    def _restore_work(self, demand: Demand) -> None:
        """Add the subject for a demand that was in the state before the story began."""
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

    def _add_job(self, spec: types.JobSpec) -> StorySubject:
        """Add a job, or add a driver to the submitted job that started it. Return that job."""
        parent = self[spec.parent_id]
        if spec.home_id and parent.drivers is not None:
            parent.drivers[spec.id], self.by_id[spec.id] = spec.name, parent
            return parent
        job = self._add_work(spec.id, Job.kind, spec.name, "")
        job.drivers = {} if spec.command else None
        return job

    def _forget_later(self, backlog_id: str) -> None:
        """Note that a backlog has ended, and forget the oldest ended one if there are many."""
        self._ended.append(backlog_id)
        if len(self._ended) > _ENDED_BACKLOGS_KEPT:
            self.by_id.pop(self._ended.popleft(), None)


_REGISTRARS: dict[str, Callable[[Subjects, Any], list[_KnownName]]] = for_every_kind(
    {
        "backlog_changed": Subjects._backlog_changed,
        "backlog_ended": Subjects._backlog_ended,
        "lease_granted": Subjects._lease_granted,
        "lease_ended": Subjects._lease_ended,
        "job_started": Subjects._job_started,
        "actor_created": Subjects._actor_created,
        "group_created": Subjects._group_created,
        "floor_set": Subjects._floor_set,
        "node_joined": Subjects._node_joined,
        "instance_launched": Subjects._instance_launched,
    },
    # These are about subjects that an earlier event introduced, and give no new name.
    ignored="""nominations_set move_planned move_ended preemption_started preemption_called_off
        spec_applied autoscaler_changed node_refused node_use_changed drain_started
        drain_called_off node_died job_ended reason_changed preference_dropped hold_started
        hold_ended actor_scheduled actor_started actor_restarting actor_died actor_adopted
        group_placed group_removed bundle_freed group_yielded lease_lent lease_recalled
        lease_revoked lease_preparing lease_blocked instance_earmarked instance_delayed
        instance_stopping instance_stop_failed instance_ended type_backed_off launches_deferred
        try_started job_requeued job_deleted job_failed actor_unscheduled work_observed""",
)


def find(query: str, state: State, batches: Iterable[Batch]) -> set[str]:
    """Return the ids of all that ever had this id or name, or else of the one whose id starts so.

    Raises `InvalidInput` if the query is the start of several ids.
    """
    subjects = Subjects(state)

    def later_names() -> Iterator[_KnownName]:
        for event in (event for batch in batches for event in batch.events):
            kind = event.WhichOneof("kind") or ""
            yield from subjects.register(kind, event)
            if kind == "lease_ended":
                del subjects.leases[event.lease_ended.id]

    exact: set[str] = set()
    by_id_prefix: dict[str, StorySubject] = {}
    for id, name, subject in chain(subjects.known_names(), later_names()):
        if query in (id, subject.alias) or has_part(name, query):
            exact |= _ids(subject)
        elif id.startswith(query):
            by_id_prefix[subject.id] = subject
    if not exact and len(by_id_prefix) > 1:
        ids = listed(list(by_id_prefix), last=" or ")
        raise InvalidInput(f"{query!r} is the start of more than one id: {ids}")
    if exact or not by_id_prefix:
        return exact
    [only] = by_id_prefix.values()
    return _ids(only)


def _own_name(subject: StorySubject) -> list[_KnownName]:
    return [_KnownName(subject.id, subject.name, subject)]


def _ids(subject: StorySubject) -> set[str]:
    """Return the ids in a subject's story. A node's includes its instance, to show the launch."""
    if subject.kind == NODE and subject.parent_id:
        return {subject.id, subject.parent_id}
    return {subject.id}


def _node(info: types.NodeInfo) -> StorySubject:
    name = "head" if info.head else info.instance_id
    return StorySubject(info.id, NODE, name, Node.of(info, 0, None).title, info.instance_id)


def _instance(id: str) -> StorySubject:
    return StorySubject(id, INSTANCE, id, f"instance {id}")
