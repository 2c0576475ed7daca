"""Where planning starts: the demand that waits, and the nodes that run or are starting."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby, repeat
from typing import NamedTuple

from roost.core.fit.resources import FreeResources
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
from roost.core.state.job_limits import allowances, charge, cost_of, times_allowed
from roost.core.state.nodes import Lease
from roost.core.state.order import (
    job_limit_order,
    planning_order,
    rank,
    urgency,
)

# Past this, equal demands are planned together at the place of their oldest.
MAX_QUEUES_IN_ORDER = 128
_NOTHING = Shape()

_Queues = Mapping[Ask | GroupAsk, list[Demand]]
_Run = tuple[Ask | GroupAsk, list[Demand]]


class PlanningInputs(NamedTuple):
    # In the order in which they are served. Demand inside a group needs no node, and is left out.
    queues: list[DemandQueue]
    planned_nodes: list[PlannedNodes]
    # By node id. They are already taken out of the lots' rooms.
    earmarked: dict[str, list[EarmarkedNode]]
    # The same goes for what this holds for a BUSY demand.
    held: HeldCapacity


def admitted(state: State, possible: Callable[[Ask | GroupAsk], bool]) -> dict[str, int]:
    """For each waiting demand under a cap: how much of it the cap leaves room for, in turn."""
    asks = [ask for ask in state.queues if ask.accounts and possible(ask)]
    accounts = {id for ask in asks for id in ask.accounts}
    left = {id: free.copy() for id, free in allowances(state, accounts).items()}
    waiting = [(demand, ask) for ask in asks for demand in state.queues[ask]]
    held, counts, assignments = HeldCapacity(state), {}, _assignable_under_caps(state, asks)
    waiting.sort(
        key=lambda pair: job_limit_order(pair[0], held.binds(pair[0]), pair[0] is held.holder)
    )
    for demand, ask in waiting:
        frees = {id: left[id] for id in ask.accounts if id in left}
        counts[demand.id] = min(demand.unmet, times_allowed(frees, ask))
        # What no node can take uses none of the cap, so it must not stop a launch for the rest.
        assigned = min(counts[demand.id], assignments[ask])
        assignments[ask] -= assigned
        charge(frees, cost_of(ask), max(assigned, demand is held.holder))
    return counts


def _assignable_under_caps(state: State, asks: list[Ask | GroupAsk]) -> dict[Ask | GroupAsk, int]:
    """How many of each could have a node, as if nothing else waited."""
    requests = []
    for ask in asks:
        wanted = sum(demand.unmet for demand in state.queues[ask])
        requests.append(
            Request(ask, min(wanted, times_allowed(allowances(state, ask.accounts), ask)))
        )
    assignments = _assignable(state, requests, running_and_starting(state)) if asks else []
    return dict(zip(asks, assignments, strict=True))


def planning_inputs(state: State, admitted: Mapping[str, int]) -> PlanningInputs:
    """`admitted` says how much of each capped demand to plan."""
    on_nodes, held, planned_nodes = current_earmarks(state), {}, running_and_starting(state)
    # A group with all of its bundles held has nothing left to plan, yet waits: plan it whole.
    counts = Counter(each_one.group.id for each in on_nodes.values() for each_one in each)
    whole = {id for id, count in counts.items() if count == len(state.groups.live[id].unplaced)}
    whole |= {id for id in counts if not admitted.get(id, 1)}
    for at, planned in enumerate(planned_nodes if on_nodes else ()):
        if planned.id in on_nodes:
            planned_nodes[at] = planned = planned._replace(resources=planned.resources.copy())
            if kept := subtract_earmarks(
                planned.resources, (h for h in on_nodes[planned.id] if h.group.id not in whole)
            ):
                held[planned.id] = kept
    busy = HeldCapacity(state)
    # If a launch could serve the holder, it is planned like any other demand, and its hold ends.
    if busy.holder and not assignable(state, Request(busy.holder.ask, 1), planned_nodes):
        for at, planned in enumerate(planned_nodes):
            if planned.id in busy.allocations:
                planned_nodes[at] = planned._replace(
                    resources=busy.left_of(planned.resources, planned.id)
                )
    return PlanningInputs(_demand_queues(state, held, admitted), planned_nodes, held, busy)


def running_and_starting(state: State) -> list[PlannedNodes]:
    """Most of their rooms are the state's own, so they are good only until it next changes."""
    alive, running, soon = NodeState.ALIVE, Origin.RUNNING, _free_soon(state)
    nodes = [node for node in state.nodes.live.values() if node.state is alive]
    nodes.sort(key=lambda node: node.preference(_NOTHING))
    planned_nodes = [
        PlannedNodes(running, node.info.node_type, soon.get(id := node.id, node.resources), id)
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


def assignable(state: State, request_index: Request, planned_nodes: list[PlannedNodes]) -> int:
    """How much of it fits on these, and whatever may still be launched."""
    return _assignable(state, [request_index], planned_nodes)[0]


def _assignable(
    state: State, requests: list[Request], planned_nodes: list[PlannedNodes]
) -> list[int]:
    budget = Headroom.of(state).launch_budget(state.spec.node_types)
    device_rule = DeviceNodeRule(state, state.spec, state.spec.node_types)
    return [
        each.assigned
        for each in assign_in_isolation(
            Problem(planned_nodes, budget, requests, device_rule=device_rule)
        )
    ]


def _free_soon(state: State) -> dict[str, FreeResources]:
    """What is on its way back counts as free."""
    leases = (lease for id in state.revoked if not (lease := state.leases[id]).bundle)
    ending = [r for group in state.groups.live.values() for r in group.placed.values() if r.ending]
    return free_without(state, leases, ending)


def free_without(
    state: State, leases: Iterable[Lease], bundles: Iterable[Reservation]
) -> dict[str, FreeResources]:
    """By id, of the nodes that have any of these."""
    frees: dict[str, FreeResources] = {}

    def resources_of(node_id: str) -> FreeResources:
        if node_id not in frees:
            frees[node_id] = state.nodes.live[node_id].resources.copy()
        return frees[node_id]

    for lease in leases:
        lease.give_back(resources_of(lease.node_id))
    for reservation in bundles:
        resources_of(reservation.node_id).give(reservation.allocation)
    return frees


def _demand_queues(
    state: State, held: dict[str, list[EarmarkedNode]], admitted: Mapping[str, int]
) -> list[DemandQueue]:
    earmarked_on: dict[str, dict[int, str]] = {}
    for node_id, on_nodes in held.items():
        for group, position in on_nodes:
            earmarked_on.setdefault(group.id, {})[position] = node_id
    planned_queues = [
        _queue_for_earmarked(state.groups.live[id], nodes) for id, nodes in earmarked_on.items()
    ]
    queues = {
        ask: demands
        for ask, queue in state.queues.items()
        if isinstance(ask, GroupAsk) or not ask.bundle
        if (demands := [d for d in queue if d.id not in earmarked_on and admitted.get(d.id, 1)])
    }
    for ask, demands in _in_order(queues) or _by_priority(queues):
        planned_queues.append(
            DemandQueue(ask, demands, [admitted.get(d.id, d.unmet) for d in demands], ask)
        )
    return sorted(
        planned_queues, key=lambda x: planning_order(x.demands[0], bool(x.earmarked_positions))
    )


def _by_priority(queues: _Queues) -> Iterator[_Run]:
    for ask, queue in queues.items():
        yield from ((ask, list(run)) for _, run in groupby(queue, urgency))


def _in_order(queues: _Queues) -> list[_Run]:
    """Runs of equal demands, just as they will be served. Empty if there are too many."""
    if len(queues) > MAX_QUEUES_IN_ORDER:
        return []
    asks, runs = list(queues), list[_Run]()
    numbered = [zip(queue, repeat(number)) for number, queue in enumerate(queues.values())]
    served = heapq.merge(*numbered, key=lambda entry: rank(entry[0]))
    for (number, _), run in groupby(served, lambda entry: (entry[1], urgency(entry[0]))):
        if len(runs) == MAX_QUEUES_IN_ORDER:
            return []
        runs.append((asks[number], [demand for demand, _ in run]))
    return runs


def _queue_for_earmarked(group: Group, nodes: dict[int, str]) -> DemandQueue:
    ask = group.ask
    rest = tuple(group.bundles[position] for position in group.unplaced if position not in nodes)
    to_plan = GroupAsk(rest, ask.strategy, (*ask.kept, *nodes.values()))
    return DemandQueue(ask, [group], [1], to_plan, frozenset(nodes))
