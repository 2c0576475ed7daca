"""Adds the tasks, actors, groups and requests that wait in Ray to a `RayModel`, as events.

Ray's status only counts requests by shape. This matches those counts with Ray's lists of tasks and
actors, so that each has the best name that Ray knows.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from roost.core.fit.resources import check_fits_group, copies
from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import listed, sentence
from roost.core.model.reasons import ReasonCode, Wording
from roost.core.model.shapes import ANY_BUNDLE, Shape
from roost.core.model.states import DemandKind
from roost.core.state.demands import Floor
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.events_pb2 import Event
from roost.internal.ray import wire_pb2 as ray
from roost.ray_cluster import requests
from roost.ray_cluster.findings import RayCode, RayDemand, RayFinding
from roost.ray_cluster.model import JOB, RayModel, bundle_ref
from roost.ray_cluster.reading import ACTOR_ALIVE, GROUP_WAITS, PLAIN_TASK
from roost.ray_cluster.requests import Wanted

# The state in which a task waits for a node.
PENDING_NODE_ASSIGNMENT = 2
_CONSTRUCTING = RayFinding.of(
    ReasonCode.STARTING,
    1,
    Wording("It has its resources and a worker; its constructor has not returned."),
)


@dataclass
class _EqualRequests:
    """All that asks for one thing. Ray counts tasks and actors together, and names neither."""

    count: int = 0
    unmodelled: str = ""
    infeasible: bool = False
    actors: list[ray.Actor] = field(default_factory=list)
    tasks: list[ray.Task] = field(default_factory=list)


class WaitingWork:
    """The waiting work of a reading. Building it adds that work to the model."""

    def __init__(self, model: RayModel) -> None:
        self.model, self.state, self.reading = model, model.state, model.reading
        # What was added to the state, by the id of its demand there.
        self.subjects: dict[str, RayDemand] = {}
        # Findings that do not need the core's reasons.
        self.settled: list[tuple[RayDemand, RayFinding]] = []
        # What Ray lists as waiting for a node, and leaves out of its demand.
        self.uncounted: list[tuple[RayDemand, Shape, int]] = []
        self._constructors = {task.spec.actor_id: task for task in self.reading.waiting_tasks}
        self._started = {task.spec.actor_id for task in self.reading.running_tasks}
        self._started.update(w.actor_id for each in self.reading.workers.values() for w in each)
        self._add_groups()
        for wanted, equal in self._equal_requests().items():
            self._add_requests(wanted, equal)
        self._add_floor()

    def _add_groups(self) -> None:
        """Add each of Ray's waiting groups as a subject, or note why it cannot be judged."""
        status, known = self.reading.status, self.reading.groups
        infeasible = {requests.gang_details(gang)[0] for gang in status.scaling.infeasible_gangs}
        gangs = {requests.gang_details(gang)[0]: gang for gang in status.usage.gangs}
        for id in {**gangs, **{id: g for id, g in known.items() if g.state in GROUP_WAITS}}:
            group = known.get(id, ray.Group())
            gang = gangs.get(id, ray.Gang())
            unmodelled = _unmodelled_in_group(group, gang)
            subject = RayDemand(
                id,
                DemandKind.GROUP,
                group.name,
                group.job_id.hex(),
                group.created_ms,
                unmodelled,
                id in infeasible,
            )
            if id not in gangs:
                self._give_up(subject, 1, "Ray's status does not list its bundles just now")
            elif id in self.model.unfit_groups:
                self._give_up(subject, 1, self.model.unfit_groups[id])
            else:
                self.subjects[id] = subject

    def _equal_requests(self) -> dict[Wanted, _EqualRequests]:
        """Group Ray's counts of requests, and its waiting tasks and actors, by what they want."""
        by_wanted: dict[Wanted, _EqualRequests] = {}
        for each in self.reading.status.usage.requests:
            request = each.request
            try:
                wanted = requests.wanted(request)
            except InvalidInput as error:
                subject = RayDemand(_id_of(sorted(request.amounts.items())), DemandKind.TASK, "")
                self._give_up(subject, each.count, str(error))
                continue
            equal = by_wanted.setdefault(wanted, _EqualRequests())
            equal.count += max(each.count, 0)
            equal.unmodelled = equal.unmodelled or requests.unmodelled_constraint(request)
        refused = Counter(
            _wanted_or_empty(request) for request in self.reading.status.scaling.infeasible_requests
        )
        for wanted, equal in by_wanted.items():
            # At a cap, Ray launches for some equal requests and calls the rest infeasible.
            needed = max(equal.count, 1) if self.reading.launching else 1
            equal.infeasible = refused[wanted] >= needed
        for task in self.reading.waiting_tasks:
            if task.spec.kind == PLAIN_TASK:
                wanted = _wanted_or_empty(task.spec)
                by_wanted.setdefault(wanted, _EqualRequests()).tasks.append(task)
        for actor in self.reading.actors.values():
            if actor.state != ACTOR_ALIVE:
                wanted = _wanted_or_empty(actor)
                # One that states no CPU may need one to be placed, and Ray lists what it holds.
                placing = wanted._replace(shape=wanted.shape.with_placement_cpu())
                exact = by_wanted.get(wanted, _EqualRequests())
                with_cpu = by_wanted.get(placing, _EqualRequests())
                if not exact.count and with_cpu.count > len(with_cpu.tasks):
                    wanted = placing
                by_wanted.setdefault(wanted, _EqualRequests()).actors.append(actor)
        return by_wanted

    def _add_requests(self, wanted: Wanted, equal: _EqualRequests) -> None:
        """Add the requests that still need resources, and settle those that have them already."""
        group = self.state.groups.live.get(wanted.bundle.group_id) if wanted.bundle else None
        left = max(equal.count, len(equal.actors)) if group and not group.placed else equal.count
        self.settled += [
            (self._of_actor(a, equal), _CONSTRUCTING) for a in equal.actors if a.id in self._started
        ]
        actors = [self._of_actor(a, equal) for a in equal.actors if a.id not in self._started]
        # Ray stops counting a request once it has set resources aside. It serves the oldest first.
        # An actor goes by its id here, and all tasks by "".
        ages = [(actor.since_ms, actor.id) for actor in actors]
        ages += [(_since_ms([task]), "") for task in equal.tasks]
        nodes = self._set_aside(wanted, len(ages) - left)
        served = Counter(id for _, id in sorted(ages)[: nodes.total()])
        where = f" on {listed(list(nodes))}" if nodes else ""
        preparing = Wording(
            f"It has its resources{where}, and no worker yet: one is starting, or its runtime_env "
            "is being built. If this lasts, see the runtime_env_setup log and raylet.out there."
        )
        for actor in actors:
            if left and actor.id not in served:
                self._add(actor, wanted, 1)
                left -= 1
            elif actor.id in served or not wanted.shape.amounts:
                self.settled.append((actor, RayFinding.of(ReasonCode.PREPARING_ENV, 1, preparing)))
            else:
                self._add_uncounted(actor, wanted, 1)
        tasks = self._of_tasks(wanted, equal)
        if not wanted.shape.amounts and not equal.count:
            # What needs nothing is never short of resources.
            served[""] = len(equal.tasks)
        if served[""]:
            self.settled.append(
                (tasks, RayFinding.of(ReasonCode.PREPARING_ENV, served[""], preparing))
            )
        if left:
            self._add(tasks, wanted, left)
        elif not equal.count and (rest := len(equal.tasks) - served[""]):
            self._add_uncounted(tasks, wanted, rest)

    def _add_uncounted(self, subject: RayDemand, wanted: Wanted, count: int) -> None:
        """Deal with work that Ray lists as waiting, and leaves out of its demand.

        Ray leaves out what names its nodes, since no launch would help. If those nodes are full,
        the core can still judge it.
        """
        free = (node.resources for node in self.state.nodes.live.values())
        if wanted.shape.named_nodes and not any(copies(each, wanted.shape) for each in free):
            self._add(subject, wanted, count)
        else:
            self.uncounted.append((subject, wanted.shape, count))

    def _of_actor(self, actor: ray.Actor, equal: _EqualRequests) -> RayDemand:
        name, job_id = actor.name or actor.class_name, actor.job_id.hex()
        since_ms = _since_ms([self._constructors.get(actor.id, ray.Task())])
        return RayDemand(
            actor.id.hex(),
            DemandKind.ACTOR,
            name,
            job_id,
            since_ms,
            equal.unmodelled,
            equal.infeasible,
        )

    def _of_tasks(self, wanted: Wanted, equal: _EqualRequests) -> RayDemand:
        """Return one subject for all the waiting tasks that make the same request."""
        names = Counter(task.spec.name for task in equal.tasks)
        jobs = {task.job_id.hex() for task in equal.tasks}
        name = listed([each for each, _ in names.most_common()])
        job_id = jobs.pop() if len(jobs) == 1 else ""
        since_ms = _since_ms(equal.tasks)
        return RayDemand(
            _id_of(wanted),
            DemandKind.TASK,
            name,
            job_id,
            since_ms,
            equal.unmodelled,
            equal.infeasible,
        )

    def _add(self, subject: RayDemand, wanted: Wanted, count: int) -> None:
        """Add an actor or a backlog to the state."""
        try:
            self._check_bundle(wanted)
        except InvalidInput as error:
            self._give_up(subject, count, str(error))
            return
        shape, bundle = self.model.pinned(wanted.shape).to_proto(), bundle_ref(wanted.bundle)
        self.subjects[subject.id], home_id = subject, self.model.head_id
        if subject.kind == DemandKind.ACTOR:
            actor = types.ActorSpec(id=subject.id, job_id=JOB, home_id=home_id, shape=shape)
            actor.MergeFrom(types.ActorSpec(class_name=subject.name, bundle=bundle))
            self.model.turn.emit(Event(actor_created=actor))
        else:
            task_class = types.TaskClass(job_id=JOB, shape=shape, bundle=bundle)
            backlog = events.BacklogChanged(
                id=subject.id, home_id=home_id, task_class=task_class, wanted=count
            )
            backlog.name = subject.name
            self.model.turn.emit(Event(backlog_changed=backlog))

    def _check_bundle(self, wanted: Wanted) -> None:
        if wanted.bundle is None:
            return
        id, position = wanted.bundle
        if id not in self.state.groups.live:
            why = self.model.unfit_groups.get(id, "it may have been removed")
            raise InvalidInput(f"it is in group {id[:8]}, whose bundles are not known ({why})")
        check_fits_group(wanted.shape, self.state.groups.live[id].bundles, position)

    def _set_aside(self, wanted: Wanted, most: int) -> Counter[str]:
        """Count, by node, the equal leases that a raylet has handed out and that have no worker.

        It counts at most `most`, and takes them out of the unclaimed resources.
        """
        nodes: Counter[str] = Counter()
        if not wanted.shape.amounts:
            return nodes
        for node_id, bundle, free, holder_id in self.model.unclaimed:
            anywhere = bundle._replace(position=ANY_BUNDLE) if bundle else None
            times = min(copies(free, wanted.shape), most - nodes.total())
            if times > 0 and wanted.bundle in (bundle, anywhere):
                nodes[self.state.nodes.live[node_id].title] += times
                title = "work that waits for a worker or its runtime_env"
                self.model.holders[holder_id] = "", title
                renamed = events.WorkObserved(id=holder_id, title=title)
                self.model.turn.emit(Event(work_observed=renamed))
                for name, units in wanted.shape.amounts:
                    free.amounts[name] -= units * times
        return nodes

    def _add_floor(self) -> None:
        """Add what `request_resources` has asked for."""
        status = self.reading.status
        asked = [each for floor in status.usage.floors for each in floor.requests if each.count > 0]
        infeasible = bool(status.scaling.infeasible_floors)
        subject = RayDemand(
            Floor.id_of(JOB), DemandKind.REQUEST, "request_resources", infeasible=infeasible
        )
        try:
            shapes = [
                types.ShapeCount(
                    shape=self.model.shape_of(each.request).to_proto(), count=each.count
                )
                for each in asked
            ]
        except InvalidInput as error:
            self._give_up(subject, 1, str(error))
            return
        if shapes:
            self.subjects[subject.id] = subject
            self.model.turn.emit(Event(floor_set=events.FloorSet(job_id=JOB, shapes=shapes)))

    def _give_up(self, subject: RayDemand, count: int, why: str) -> None:
        """Settle the demand as one that Roost cannot judge."""
        words = Wording(sentence(f"Roost cannot judge it: {why}"), "See `ray status -v`.")
        self.settled.append((subject, RayFinding.of(RayCode.CANNOT_TELL, count, words)))


def _unmodelled_in_group(group: ray.Group, gang: ray.Gang) -> str:
    """Name a constraint of the group that Ray places by and Roost cannot, if it has one."""
    if group.topology:
        return "a topology strategy"
    if len(gang.options) > 1:
        return "fallback bundles"
    of_bundles = map(requests.unmodelled_constraint, requests.bundles_of(gang))
    return next(filter(None, of_bundles), "")


def _wanted_or_empty(asker: ray.Request | ray.Task.Spec | ray.Actor) -> Wanted:
    """Return what a request wants, or an empty shape if it is not valid.

    Such a request has been reported already.
    """
    try:
        return requests.wanted(asker)
    except InvalidInput:
        return Wanted(Shape(), None)


def _id_of(request: object) -> str:
    """Return an id for a shape's tasks, which Ray has none for. It is the same in every reading."""
    return hashlib.sha256(repr(request).encode()).hexdigest()[:8]


def _since_ms(tasks: Iterable[ray.Task]) -> int:
    """Return when the oldest of these tasks began to wait for a node, or 0 if Ray does not say."""
    times_ns = (task.progress.entered_ns.get(PENDING_NODE_ASSIGNMENT, 0) for task in tasks)
    return min(filter(None, times_ns), default=0) // 10**6
