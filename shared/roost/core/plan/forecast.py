"""The forecast: a series of plans that show what the waiting demand can expect.

The autoscaler acts on it, and `feasibility` reads the reasons for waiting from it. Each stage plans
what the one before left unassigned, with one more obstacle removed: `now`, `after_leaving`,
`after_back_off` and `uncapped`. The first stage that assigns some work shows what it waits for.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from roost.core.fit.group_search import LaunchBudget
from roost.core.fit.index import FitIndex
from roost.core.fit.resources import UNLIMITED, FreeResources
from roost.core.model.shapes import Shape
from roost.core.model.spec import NodeType
from roost.core.model.states import InstanceState
from roost.core.plan.caps import (
    Headroom,
    LaunchRateLimit,
    backed_off,
    empty_resources,
    makes_room_for_group,
    stays,
)
from roost.core.plan.device_nodes import DeviceNodeRule
from roost.core.plan.earmarks import EarmarkReader, PlannedLaunch
from roost.core.plan.inputs import PlanningInputs, nodes_kept_for
from roost.core.plan.packing import plan_greedily
from roost.core.plan.portions import plan_fairly
from roost.core.plan.problem import Origin, Plan, PlannedNodes, Planner, Problem, Request, new_nodes
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, GroupAsk
from roost.core.state.nodes import Instance


class Stage(NamedTuple):
    """A plan, and the counts of workers once it is carried out."""

    plan: Plan
    headroom: Headroom


def floor_requests(shapes: Iterable[tuple[Shape, int]]) -> list[Request]:
    """Sum the shapes of floors into requests, largest first so that small ones fill the gaps."""
    total: Counter[Shape] = Counter()
    for shape, count in shapes:
        total[shape] += count
    order = sorted(total, key=lambda s: (len(s.amounts), s.amounts, s.selector), reverse=True)
    return [Request(Ask(shape, shape), total[shape]) for shape in order]


class Forecast:
    """The stages for one state at one time, each planned when it is first read.

    Only `now` leads to launches for waiting work, so only it uses `planner`. The other stages, and
    the floors, are planned greedily. `planned_launches` are those that the rate limit put off.
    """

    def __init__(
        self,
        state: State,
        now_ms: int,
        inputs: PlanningInputs,
        planner: Planner = plan_greedily,
        planned_launches: Sequence[PlannedLaunch] = (),
    ) -> None:
        self.state, self.now_ms, self.inputs, self.queues = state, now_ms, inputs, inputs.queues
        self._planner, self._planned_launches = planner, planned_launches
        self._available = [
            t for t in state.spec.node_types if not backed_off(state, t.name, now_ms)
        ]

    @cached_property
    def now(self) -> Stage:
        """The plan on the nodes that run or start, and those that may be launched at once."""
        return self._plan_all(self.inputs.planned_nodes, Headroom.of(self.state), self._earmarked())

    def now_without(self, replicas: Sequence[list[Instance]]) -> Stage:
        """Return what `now` will be once these unused replicas, and the leaving nodes, have gone.

        Unlike `after_leaving`, it may move the work that `now` has assigned.
        """
        earmarked = [
            planned
            for planned in self.now.plan.planned_nodes
            if planned.assignments and planned.origin is not Origin.RUNNING
        ]
        nodes, headroom = self._without(
            replicas, self.inputs.planned_nodes, Headroom.of(self.state)
        )
        return self._plan_all(nodes, headroom, earmarked)

    @cached_property
    def unused_replicas(self) -> list[list[Instance]]:
        """The replicas that no work uses, names or is planned on. A minimum may need them."""
        assigned = {planned.id for planned in self.now.plan.planned_nodes if planned.assignments}
        assigned.update(
            self.inputs.earmarked, self.inputs.held.allocations, self.inputs.held.nominated
        )
        for ask in self.state.queues:
            assigned.update(node.id for node in nodes_kept_for(self.state, ask))
        unused = {
            instance.id
            for instance in self.state.instances.live.values()
            if not self._in_use(instance)
            if stays(self.state, instance) and planned_id(instance) not in assigned
        }
        if not unused:
            return []
        replicas = [
            self.state.replica(id)
            for id, hosts in reversed(self.state.replicas.items())
            if unused.issuperset(hosts)
        ]
        # Those still starting go first, and then those idle longest.
        return sorted(replicas, key=lambda replica: idle_since_ms(self.state, replica) or 0)

    @cached_property
    def displaced(self) -> list[list[Instance]]:
        """The unused replicas that no minimum needs, which `after_leaving` does without."""
        headroom, replicas = self.now.headroom.copy(), []
        for replica in self.unused_replicas:
            if headroom.may_lose(replica[0].node_type.name, len(replica)):
                headroom.add(replica[0].node_type.name, -len(replica))
                replicas.append(replica)
        return replicas

    @cached_property
    def after_leaving(self) -> Stage:
        """The plan once unused and leaving nodes have stopped counting against the caps."""
        if not any(self.now.plan.unassigned) or not (self.displaced or self.leaving):
            return _unchanged(self.now)
        planned_nodes, headroom = self._without(
            self.displaced, self.now.plan.planned_nodes, self.now.headroom
        )
        return self._plan(
            planned_nodes, headroom, self._available, self._requests(self.now.plan.unassigned)
        )

    @cached_property
    def after_back_off(self) -> Stage:
        """The plan once the types whose launches fail may be tried again."""
        plan, headroom = self.after_leaving
        node_types = self.state.spec.node_types
        if len(node_types) == len(self._available):
            return _unchanged(self.after_leaving)
        return self._plan(
            plan.planned_nodes, headroom.copy(), node_types, self._requests(plan.unassigned)
        )

    @cached_property
    def uncapped(self) -> Stage:
        """The plan if the caps were raised. It prefers to raise only the cluster-wide one."""
        plan, headroom = self.after_back_off
        spec = self.state.spec
        workers = [t for t in spec.node_types if t.name != spec.head_type or t.max_workers]
        supplies = headroom.launch_budget(t for t in workers if not t.suspended).supplies
        # A type that is capped at zero is the last choice.
        beyond = tuple(
            s._replace(replicas=UNLIMITED, penalty=1 if spec.bounds[s.node_type].maximum else 2)
            for s in supplies
        )
        budget = LaunchBudget(supplies + beyond, UNLIMITED)
        requests, new, planned_nodes = self._requests(plan.unassigned), Origin.NEW, []
        # A lease that is still unassigned fits no planned node, so only groups need those nodes.
        # The earlier stages' launches are marked as starting, so that only this stage's are new.
        if any(times and isinstance(ask, GroupAsk) for ask, times in requests):
            planned_nodes = [
                x._replace(origin=Origin.STARTING) if x.origin is new else x
                for x in plan.planned_nodes
            ]
        problem = Problem(
            _without_assignments(planned_nodes), budget, requests, device_rule=self.device_rule
        )
        return _solve(plan_greedily, problem, headroom.copy())

    @cached_property
    def floors(self) -> Stage:
        """The plan for `request_resources`, on all the nodes of `now` as if they were empty."""
        if not self.state.floors:
            return _unchanged(self.now)
        unused_ids = {planned_id(host) for replica in self.unused_replicas for host in replica}
        ordered = sorted(self.now.plan.planned_nodes, key=lambda planned: planned.id in unused_ids)
        planned_nodes = [
            planned._replace(resources=self.total_resources(planned)) for planned in ordered
        ]
        requests = floor_requests(s for floor in self.state.floors.values() for s in floor.shapes)
        return self._plan(planned_nodes, self.now.headroom.copy(), self._available, requests)

    @cached_property
    def leaving(self) -> list[Instance]:
        """The instances that will go without waiting for any work to end."""
        return [
            instance
            for instance in self.state.instances.live.values()
            if not stays(self.state, instance)
            and not any(self._in_use(host) for host in self.state.replica(instance.replica_id))
        ]

    @cached_property
    def rate_limit(self) -> LaunchRateLimit:
        """The state's limit on pending launches. Callers share it, and must not add to it."""
        return LaunchRateLimit.of(self.state)

    @cached_property
    def device_rule(self) -> DeviceNodeRule:
        """The rule on buying devices, which knows only the types that work may wait for.

        That leaves out a type that is backed off, and one that has a penalty and could be launched.
        """
        headroom = Headroom.of(self.state)
        trusted = [
            each
            for each in self._available
            if not (self._penalty(each.name) and headroom.may_launch(each.name))
        ]
        return DeviceNodeRule(self.state, self.state.spec, trusted)

    def is_planned_now(self, planned: PlannedNodes) -> bool:
        """True if this very object is in the plan of `now`, with work assigned to it."""
        return id(planned) in self._planned_now

    @cached_property
    def _planned_now(self) -> set[int]:
        return {id(planned) for planned in self.now.plan.planned_nodes if planned.assignments}

    def fit_index(
        self, resources: Iterable[FreeResources], equal: Iterable[int] | None = None
    ) -> FitIndex:
        """Return an index of these resources for the shapes of all the queues."""
        shapes = (shape for queue in self.queues for shape in queue.ask.shapes)
        return FitIndex(resources, shapes, equal)

    def total_resources(self, planned: PlannedNodes) -> FreeResources:
        """Return what each of these nodes would have with nothing on it."""
        if planned.origin is Origin.RUNNING:
            return self.state.nodes.live[planned.id].empty
        return empty_resources(self.state.spec.types[planned.node_type])

    def _requests(self, counts: Sequence[int]) -> list[Request]:
        return [
            Request(queue.to_plan, count) for queue, count in zip(self.queues, counts, strict=True)
        ]

    def _earmarked(self) -> list[PlannedNodes]:
        """Return the last plan's assignments, read from starting and put-off launches' earmarks."""
        types, instances = self.state.spec.types, self.state.instances.live
        marked = [
            (planned, instances[planned.id].earmarks)
            for planned in self.inputs.planned_nodes
            if planned.origin is Origin.STARTING
        ]
        marked += [
            (PlannedNodes(Origin.NEW, name, empty_resources(types[name]), nodes=nodes), earmarks)
            for name, nodes, earmarks in self._planned_launches
            if name in types
        ]
        reader = EarmarkReader(self.queues if marked else ())
        return [
            planned._replace(assignments=reader.assignments_of(earmarks))
            for planned, earmarks in marked
            if earmarks
        ]

    def _without(
        self, replicas: Sequence[list[Instance]], nodes: list[PlannedNodes], headroom: Headroom
    ) -> tuple[list[PlannedNodes], Headroom]:
        """Return the nodes and headroom that are left once these replicas and `leaving` go."""
        headroom = headroom.copy()
        for replica in replicas:
            headroom.add(replica[0].node_type.name, -len(replica))
        headroom.existing.subtract(instance.node_type.name for instance in self.leaving)
        gone = {planned_id(host) for replica in replicas for host in replica}
        return [planned for planned in nodes if planned.id not in gone], headroom

    def _plan_all(
        self, planned_nodes: list[PlannedNodes], headroom: Headroom, earmarked: list[PlannedNodes]
    ) -> Stage:
        """Plan all the waiting demand with `planner`."""
        counts = [sum(queue.counts) for queue in self.queues]
        problem = self._problem(planned_nodes, headroom, self._available, self._requests(counts))
        if self._awaits_places_for_group:
            problem = problem._replace(budget=problem.budget._replace(nodes=0))
        planner = partial(plan_fairly, self.state, self.queues, self._planner)
        return _solve(planner, problem._replace(earmarked=earmarked), headroom)

    @cached_property
    def _awaits_places_for_group(self) -> bool:
        """True while instances stop to make room for a group, which needs all their places."""
        instances = self.state.instances.live.values()
        return any(makes_room_for_group(x.cause) and not x.stop_failure for x in instances)

    def _plan(
        self,
        planned_nodes: list[PlannedNodes],
        headroom: Headroom,
        node_types: Sequence[NodeType],
        requests: list[Request],
    ) -> Stage:
        return _solve(
            plan_greedily, self._problem(planned_nodes, headroom, node_types, requests), headroom
        )

    def _problem(
        self,
        planned_nodes: list[PlannedNodes],
        headroom: Headroom,
        node_types: Sequence[NodeType],
        requests: list[Request],
    ) -> Problem:
        """Return a stage's problem, having added the nodes for the minimums to `headroom`."""
        planned_nodes = _without_assignments(planned_nodes) + nodes_for_minimums(
            headroom, node_types
        )
        budget = headroom.launch_budget(node_types)
        supplies = tuple(s._replace(penalty=self._penalty(s.node_type)) for s in budget.supplies)
        return Problem(
            planned_nodes,
            budget._replace(supplies=supplies),
            requests,
            device_rule=self.device_rule,
        )

    def _penalty(self, name: str) -> int:
        """Return 0 for a type in good standing, or the time of failure for one to avoid for now.

        So among the types that failed recently, the one that failed first is tried first.
        """
        back_off = self.state.back_offs.get(name)
        return back_off.failed_ms if back_off and self.now_ms < back_off.avoid_until_ms else 0

    def _in_use(self, instance: Instance) -> bool:
        node = self.state.nodes.live.get(instance.node_id)
        return node is not None and node.in_use


def _solve(planner: Planner, problem: Problem, headroom: Headroom) -> Stage:
    """Plan a problem, and add the nodes that the plan buys to `headroom`."""
    plan = planner(problem)
    for name, nodes in (new_nodes(plan.planned_nodes) - new_nodes(problem.planned_nodes)).items():
        headroom.add(name, nodes)
    return Stage(plan, headroom)


def _unchanged(stage: Stage) -> Stage:
    """Return the stage that follows this one when there is no obstacle for it to remove."""
    return stage._replace(
        plan=stage.plan._replace(planned_nodes=_without_assignments(stage.plan.planned_nodes))
    )


def _without_assignments(planned_nodes: Iterable[PlannedNodes]) -> list[PlannedNodes]:
    """Drop earlier stages' assignments. What they took stays subtracted from the resources."""
    return [
        planned._replace(assignments=()) if planned.assignments else planned
        for planned in planned_nodes
    ]


def nodes_for_minimums(headroom: Headroom, node_types: Iterable[NodeType]) -> list[PlannedNodes]:
    """Return the nodes that the minimums call for, and add them to `headroom`."""
    planned_nodes = []
    for node_type in node_types:
        if nodes := headroom.replicas_due(node_type.name) * node_type.hosts:
            headroom.add(node_type.name, nodes)
            planned_nodes.append(
                PlannedNodes(Origin.NEW, node_type.name, empty_resources(node_type), nodes=nodes)
            )
    return planned_nodes


def planned_id(instance: Instance) -> str:
    """Return the id by which a plan knows an instance: its node's, once that has joined."""
    return instance.node_id or instance.id


def idle_since_ms(state: State, replica: Sequence[Instance]) -> int | None:
    """Return when an unused replica's last host fell idle, or None while one is starting."""
    if any(host.state is InstanceState.LAUNCHING for host in replica):
        return None
    return max(state.nodes.live[host.node_id].idle_since_ms or 0 for host in replica)
