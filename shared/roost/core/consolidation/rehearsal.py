"""Asks the what-if where the work of some nodes would go."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from roost.core.consolidation.work import live_demand, work_on
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.core.schedule.what_if import Trial, what_if
from roost.core.state.cluster import State
from roost.core.state.demands import Demand, Group, LeaseDemand
from roost.core.state.nodes import Node
from roost.internal.events_pb2 import Move
from roost.internal.types_pb2 import Destination


class Rehearsal(NamedTuple):
    """Where the work would go."""

    # By a demand's id and a target's: how many leases or bundles.
    placed: Counter[tuple[str, str]]
    # What has no place: a group, or a demand for each lease.
    left: list[Demand]

    def destinations(self) -> list[Destination]:
        return [
            Destination(demand_id=demand_id, target_id=target_id, count=count)
            for (demand_id, target_id), count in self.placed.items()
        ]


def rehearse(
    trial: Trial, nodes: Sequence[Node], planned: Iterable[Destination] = (), in_full: bool = True
) -> Rehearsal:
    """Take nodes out of a trial, and place their work on the others, the largest first.

    Work tries its `planned` destination first. One that has yet to join is taken on trust.
    Unless `in_full`, it stops at the first work that has no place.
    """
    state, result = trial.state, Rehearsal(Counter(), [])
    demands = [live_demand(state, each) for each in work_on(state, nodes)]
    targets: dict[str, list[str]] = defaultdict(list)
    for each in planned:
        targets[each.demand_id] += [each.target_id] * min(each.count, len(demands))
    for node in nodes:
        trial.remove(node)
    # Work with no plan comes last, so that it takes nothing that was planned for other work.
    for demand in sorted(demands, key=lambda each: (not targets[each.id], _by_size(each))):
        plan = targets[demand.id]
        if isinstance(demand, Group):
            trial.remove(demand)
        elif plan:
            plan = [plan.pop()]
        first = state.target_node(plan[0]) if plan else None
        if not all(map(state.target_node, plan)):
            result.placed.update((demand.id, id) for id in plan)
        elif places := trial.place(_preferring(demand, first)):
            result.placed.update((demand.id, place.node_id) for place in places)
        else:
            result.left.append(demand)
            if not in_full:
                break
    return result


@contextmanager
def after_moves(state: State, but: Move | None = None) -> Iterator[Trial]:
    """Yield a trial in which the moves that are under way, `but` one, have been carried out."""
    with what_if(state) as trial:
        for move in state.moves.values():
            if move is not but:
                rehearse(trial, nodes_of(state, move.node_ids), move.destinations)
        yield trial


def nodes_of(state: State, ids: Iterable[str]) -> list[Node]:
    """Return those of these nodes that are live."""
    return [state.nodes.live[id] for id in ids if id in state.nodes.live]


def _by_size(demand: Demand) -> tuple[bool, int, list[int]]:
    """Return a sort key that has large leases first.

    Groups go last, as the room that they leave on other nodes comes free only after the leases
    have gone.
    """
    amounts = demand.ask.shapes[0].amounts if isinstance(demand, LeaseDemand) else ()
    devices = sum(units for name, units in amounts if name in DEVICE_RESOURCES)
    return isinstance(demand, Group), -devices, [-units for _, units in amounts] or [0]


def _preferring(demand: Demand, node: Node | None) -> Demand:
    if node is None or not isinstance(demand, LeaseDemand):
        return demand
    return replace(demand, lease_ask=demand.ask._replace(preferred_node_id=node.id))
