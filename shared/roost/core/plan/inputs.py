"""Reads from the state what planning starts from: the waiting demand, and the nodes that exist.

The nodes' resources are those that waiting work can count on. They include what is about to be
freed, and leave out what is earmarked or held for a particular demand.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from roost.core.fit.resources import FreeResources, copies
from roost.core.model.shapes import Shape
from roost.core.model.states import InstanceState, NodeState
from roost.core.plan.caps import Headroom, empty_resources
from roost.core.plan.device_nodes import DeviceNodeRule
from roost.core.plan.in_isolation import assign_in_isolation
from roost.core.plan.problem import DemandQueue, Origin, PlannedNodes, Problem, Request
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Demand, Group, GroupAsk, Reservation
from roost.core.state.earmarked_nodes import EarmarkedNode, current_earmarks, subtract_earmarks
from roost.core.state.holds import HeldCapacity
from roost.core.state.nodes import Lease, Node
from roost.core.state.order import is_more_urgent, urgency
from roost.core.state.waiting import in_order

# With more queues than this, demands of one ask and priority are planned together, at the position
# of their first.
MAX_QUEUES_IN_ORDER = 128
_NOTHING = Shape()

_Waiting = list[tuple[Ask | GroupAsk, Demand]]
# Demands with one ask that are served one after another.
_Run = tuple[Ask | GroupAsk, list[Demand]]


class PlanningInputs(NamedTuple):
    """The demand queues and the nodes that a forecast plans with."""

    # The waiting demand, in order of service. Demand inside a group needs no node, and is left out.
    queues: list[DemandQueue]
    planned_nodes: list[PlannedNodes]
    # By node id: the bundles that it is earmarked for. They are already subtracted from its
    # resources.
    earmarked: dict[str, list[EarmarkedNode]]
    # The hold for a demand that was passed. It is subtracted too, unless a launch could serve that
    # demand.
    held: HeldCapacity


def planning_inputs(state: State, within_caps: Mapping[str, int]) -> PlanningInputs:
    """Return the inputs for a state. `within_caps` says how much of each capped demand to plan."""
    planned_nodes = running_and_starting(state)
    # What victims leave for needs no plan.
    nominees = filter(None, map(state.demand, state.nominations))
    within_caps = {**{each.id: state.unnominated(each) for each in nominees}, **within_caps}
    earmarked = _subtract_earmarked(state, within_caps, planned_nodes)
    held = HeldCapacity(state)
    # If a launch could serve the claimant, it is planned like any other demand, and its hold ends.
    if held.claimant and not assignable(state, Request(held.claimant.ask, 1), planned_nodes):
        for at, planned in enumerate(planned_nodes):
            if planned.id in held.allocations:
                free = held.left_of(planned.resources, planned.id)
                planned_nodes[at] = planned._replace(resources=free)
    for at, planned in enumerate(planned_nodes if held.nominated else ()):
        if planned.id in held.nominated:
            free = held.left_of_nominated(planned.resources, planned.id)
            planned_nodes[at] = planned._replace(resources=free)
    queues = _demand_queues(state, earmarked, within_caps)
    return PlanningInputs(queues, planned_nodes, earmarked, held)


def _subtract_earmarked(
    state: State, within_caps: Mapping[str, int], planned_nodes: list[PlannedNodes]
) -> dict[str, list[EarmarkedNode]]:
    """Take earmarked bundles out of the nodes in the list, and return them by node id."""
    by_node = current_earmarks(state)
    if not by_node:
        return {}
    counts = Counter(each.group.id for on_node in by_node.values() for each in on_node)
    # A group with a node for every bundle would have nothing left to plan, yet it waits. So its
    # earmarks are ignored and it is planned whole. Those of a group over its cap are ignored too.
    ignored = {id for id, count in counts.items() if count == len(state.groups.live[id].unplaced)}
    ignored |= {id for id in counts if not within_caps.get(id, 1)}
    earmarked = {}
    for at, planned in enumerate(planned_nodes):
        if planned.id in by_node:
            free = planned.resources.copy()
            planned_nodes[at] = planned._replace(resources=free)
            binding = (each for each in by_node[planned.id] if each.group.id not in ignored)
            if subtracted := subtract_earmarks(free, binding):
                earmarked[planned.id] = subtracted
    return earmarked


def running_and_starting(state: State) -> list[PlannedNodes]:
    """Return the alive nodes by tier and then by age, and after them the starting ones.

    Most of their resources are the state's own objects, so they are valid only until it changes.
    """
    alive, running, soon = NodeState.ALIVE, Origin.RUNNING, _free_soon(state)
    nodes = [node for node in state.nodes.live.values() if node.state is alive]
    nodes.sort(key=lambda node: (node.preference(_NOTHING), node.order))
    planned_nodes = [
        PlannedNodes(running, node.info.node_type, soon.get(node.id, node.resources), node.id)
        for node in nodes
    ]
    launching = InstanceState.LAUNCHING
    return planned_nodes + [
        PlannedNodes(
            Origin.STARTING,
            instance.node_type.name,
            empty_resources(instance.node_type),
            instance.id,
        )
        for instance in state.instances.live.values()
        if instance.state is launching
    ]


def nodes_kept_for(state: State, ask: Ask | GroupAsk) -> list[Node]:
    """Return the nodes that a waiting ask names and could run on, which must not leave as idle.

    The autoscaler and the GCS must agree on these, or one would start a drain and the other call it
    off, without end.
    """
    if not isinstance(ask, Ask) or ask.bundle:
        return []
    named = map(state.nodes.live.get, ask.to_place.wanted_nodes)
    return [node for node in named if node and copies(node.empty, ask.to_place)]


def assignable(state: State, request: Request, planned_nodes: list[PlannedNodes]) -> int:
    """Return how much of a request fits on these nodes and on what may still be launched."""
    return assignable_counts(state, [request], planned_nodes)[0]


def assignable_counts(
    state: State, requests: list[Request], planned_nodes: list[PlannedNodes]
) -> list[int]:
    """Return `assignable` for each request, as if the others did not wait."""
    budget = Headroom.of(state).launch_budget(state.spec.node_types)
    device_rule = DeviceNodeRule(state, state.spec, state.spec.node_types)
    problem = Problem(planned_nodes, budget, requests, device_rule=device_rule)
    return [each.assigned for each in assign_in_isolation(problem)]


def _free_soon(state: State) -> dict[str, FreeResources]:
    """Return, by node id, what will be free once revoked leases and ending bundles are gone."""
    revoked = (state.leases[id] for id in state.revoked)
    leases = (lease for lease in revoked if not lease.bundle)
    ending = [r for group in state.groups.live.values() for r in group.placed.values() if r.ending]
    return free_without(state, leases, ending)


def free_without(
    state: State, leases: Iterable[Lease], bundles: Iterable[Reservation]
) -> dict[str, FreeResources]:
    """Return what would be free without these leases and bundles, on the nodes that have any."""
    by_node: dict[str, FreeResources] = {}

    def resources_of(node_id: str) -> FreeResources:
        if node_id not in by_node:
            by_node[node_id] = state.nodes.live[node_id].resources.copy()
        return by_node[node_id]

    for lease in leases:
        lease.give_back(resources_of(lease.node_id))
    for reservation in bundles:
        resources_of(reservation.node_id).give(reservation.allocation)
    return by_node


def _demand_queues(
    state: State, earmarked: dict[str, list[EarmarkedNode]], within_caps: Mapping[str, int]
) -> list[DemandQueue]:
    """Return the queues to plan, in the order of planning."""
    earmarked_on: dict[str, dict[int, str]] = {}
    for node_id, on_node in earmarked.items():
        for group, position in on_node:
            earmarked_on.setdefault(group.id, {})[position] = node_id
    asks = (ask for ask in state.queues if not (isinstance(ask, Ask) and ask.bundle))
    waiting = [
        (ask, demand)
        for ask, demand in in_order(state.waiting, state.shares, asks)
        if demand.id not in earmarked_on and within_caps.get(demand.id, 1)
    ]
    queues = [
        DemandQueue(ask, demands, [within_caps.get(d.id, d.unmet) for d in demands], ask)
        for ask, demands in _runs(waiting) or _by_priority(waiting)
    ]
    # A group that has nodes already goes before all but more urgent work.
    groups = (state.groups.live[id] for id in earmarked_on)
    for group in sorted(groups, key=state.shares.position, reverse=True):
        behind = (at for at, x in enumerate(queues) if not is_more_urgent(x.demands[0], group))
        queues.insert(
            next(behind, len(queues)), _queue_for_earmarked(group, earmarked_on[group.id])
        )
    return queues


def _by_priority(waiting: _Waiting) -> list[_Run]:
    """Return one run for each ask and priority."""
    runs: dict[tuple[Ask | GroupAsk, int], list[Demand]] = {}
    for ask, demand in waiting:
        runs.setdefault((ask, urgency(demand)), []).append(demand)
    return [(ask, demands) for (ask, _), demands in runs.items()]


def _runs(waiting: _Waiting) -> list[_Run]:
    """Return runs of equal demands in the exact order of service, or none if there are too many."""
    runs: list[_Run] = []
    for (ask, _), run in groupby(waiting, lambda pair: (pair[0], urgency(pair[1]))):
        if len(runs) == MAX_QUEUES_IN_ORDER:
            return []
        runs.append((ask, [demand for _, demand in run]))
    return runs


def _queue_for_earmarked(group: Group, nodes: dict[int, str]) -> DemandQueue:
    """Return the queue of a group, given the ids of its earmarked nodes by bundle position."""
    ask = group.ask
    rest = tuple(group.bundles[position] for position in group.unplaced if position not in nodes)
    to_plan = GroupAsk(rest, ask.strategy, (*ask.kept, *nodes.values()))
    return DemandQueue(ask, [group], [1], to_plan, frozenset(nodes))
