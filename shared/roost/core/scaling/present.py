"""Where planning starts: the demand that waits, and the nodes that run or are starting."""

from itertools import groupby
from typing import NamedTuple

from roost.core.demands import Ask, Demand, Group, GroupAsk, GroupState
from roost.core.fit import Room
from roost.core.holds import Hold, current_holds, set_aside
from roost.core.nodes import InstanceState, LeaseState, Node, NodeState
from roost.core.scaling.caps import empty_room
from roost.core.scaling.plans import Lot, Origin
from roost.core.shapes import Shape
from roost.core.state import State


class Line(NamedTuple):
    """Waiting demands with one ask and one priority, oldest first.

    A group for which nodes are held is a line of its own, and only its other bundles are planned.
    """

    ask: Ask | GroupAsk
    demands: list[Demand]
    to_plan: Ask | GroupAsk
    held: frozenset[int] = frozenset()


class Present(NamedTuple):
    # In the order in which they are served. Demand inside a group needs no node, and is left out.
    lines: list[Line]
    lots: list[Lot]
    # By node id. They are already taken out of the lots' rooms.
    held: dict[str, list[Hold]]


def present(state: State) -> Present:
    alive = (node for node in state.nodes.live.values() if node.state is NodeState.ALIVE)
    holds, held, lots = current_holds(state), {}, []
    for node in sorted(alive, key=lambda node: node.preference(Shape())):
        room = _room_soon(state, node)
        if kept := set_aside(room, holds.get(node.id, ())):
            held[node.id] = kept
        lots.append(Lot(Origin.RUNNING, node.info.node_type, room, node.id))
    lots += [
        Lot(Origin.STARTING, instance.node_type.name, empty_room(instance.node_type), instance.id)
        for instance in state.instances.live.values()
        if instance.state is InstanceState.LAUNCHING
    ]
    return Present(_lines(state, held), lots, held)


def _room_soon(state: State, node: Node) -> Room:
    """A node's room, counting as free what is on its way back."""
    room = node.room.copy()
    for lease in (state.leases[id] for id in node.leases):
        if lease.state is LeaseState.REVOKED and not lease.bundle:
            lease.give_back(room)
    for bundle in node.bundles:
        if state.groups.live[bundle.group_id].state is GroupState.REMOVED:
            room.give(state.reservation(bundle).allocation)
    return room


def _lines(state: State, held: dict[str, list[Hold]]) -> list[Line]:
    held_on: dict[str, dict[int, str]] = {}
    for node_id, holds in held.items():
        for group, position in holds:
            held_on.setdefault(group.id, {})[position] = node_id
    lines = [_gathering(state.groups.live[id], nodes) for id, nodes in held_on.items()]
    for ask, queue in state.queues.items():
        if isinstance(ask, GroupAsk) or not ask.bundle:
            others = (demand for demand in queue if demand.id not in held_on)
            runs = groupby(others, key=lambda demand: demand.priority)
            lines += [Line(ask, list(demands), ask) for _, demands in runs]
    return sorted(lines, key=lambda x: (-x.demands[0].priority, not x.held, x.demands[0].rank))


def _gathering(group: Group, nodes: dict[int, str]) -> Line:
    ask = group.ask
    rest = tuple(group.bundles[position] for position in group.unplaced if position not in nodes)
    to_plan = GroupAsk(rest, ask.strategy, (*ask.kept, *nodes.values()))
    return Line(ask, [group], to_plan, frozenset(nodes))
