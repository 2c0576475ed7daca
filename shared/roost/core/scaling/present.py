"""Where planning starts: the demand that waits, and the nodes that run or are starting."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import NamedTuple

from roost.core.allowances import allowances, charge, cost_of, times_allowed
from roost.core.busy_hold import Held
from roost.core.demands import Ask, Demand, Group, GroupAsk
from roost.core.fit import Room
from roost.core.holds import Hold, current_holds, set_aside
from roost.core.nodes import InstanceState, LeaseState, Node, NodeState
from roost.core.scaling.caps import Headroom, empty_room
from roost.core.scaling.packing import plan_greedily
from roost.core.scaling.plans import Line, Lot, Origin, Problem, Want
from roost.core.shapes import Shape
from roost.core.state import State

# Past this, equal demands are planned together at the place of their oldest.
MAX_LINES_IN_ORDER = 128


class Present(NamedTuple):
    # In the order in which they are served. Demand inside a group needs no node, and is left out.
    lines: list[Line]
    lots: list[Lot]
    # By node id. They are already taken out of the lots' rooms.
    held: dict[str, list[Hold]]
    # The same goes for what this holds for a BUSY demand.
    busy: Held


def admitted(state: State, possible: Callable[[Ask | GroupAsk], bool]) -> dict[str, int]:
    """For each waiting demand under a cap: how much of it the cap leaves room for, in turn."""
    asks = [ask for ask in state.queues if ask.accounts and possible(ask)]
    accounts = {id for ask in asks for id in ask.accounts}
    left = {id: room.copy() for id, room in allowances(state, accounts).items()}
    waiting = [(demand, ask) for ask in asks for demand in state.queues[ask]]
    held, counts, seats = Held(state), {}, _seats_under_caps(state, asks)
    waiting.sort(key=lambda pair: (held.binds(pair[0]), pair[0] is held.holder, pair[0].rank))
    for demand, ask in waiting:
        rooms = {id: left[id] for id in ask.accounts if id in left}
        counts[demand.id] = min(demand.unmet, times_allowed(rooms, ask))
        # What no node can take uses none of the cap, so it must not stop a launch for the rest.
        seated = min(counts[demand.id], seats[ask])
        seats[ask] -= seated
        charge(rooms, cost_of(ask), max(seated, demand is held.holder))
    return counts


def _seats_under_caps(state: State, asks: list[Ask | GroupAsk]) -> dict[Ask | GroupAsk, int]:
    """How many of each could have a node, as if nothing else waited."""
    lots, seats = running_and_starting(state) if asks else [], {}
    for ask in asks:
        wanted = sum(demand.unmet for demand in state.queues[ask])
        count = min(wanted, times_allowed(allowances(state, ask.accounts), ask))
        seats[ask] = count and seatable(state, Want(ask, count), lots)
    return seats


def present(state: State, admitted: Mapping[str, int]) -> Present:
    """`admitted` says how much of each capped demand to plan."""
    holds, held, lots = current_holds(state), {}, running_and_starting(state)
    # A group with all of its bundles held has nothing left to plan, yet waits: plan it whole.
    counts = Counter(hold.group.id for each in holds.values() for hold in each)
    whole = {id for id, count in counts.items() if count == len(state.groups.live[id].unplaced)}
    whole |= {id for id in counts if not admitted.get(id, 1)}
    for lot in (each for each in lots if each.id in holds):
        if kept := set_aside(lot.room, (h for h in holds[lot.id] if h.group.id not in whole)):
            held[lot.id] = kept
    busy = Held(state)
    # If a launch could serve the holder, it is planned like any other demand, and its hold ends.
    if busy.holder and not seatable(state, Want(busy.holder.ask, 1), lots):
        lots = [lot._replace(room=busy.left_of(lot.room, lot.id)) for lot in lots]
    return Present(_lines(state, held, admitted), lots, held, busy)


def running_and_starting(state: State) -> list[Lot]:
    alive = (node for node in state.nodes.live.values() if node.state is NodeState.ALIVE)
    running = [
        Lot(Origin.RUNNING, node.info.node_type, _room_soon(state, node), node.id)
        for node in sorted(alive, key=lambda node: node.preference(Shape()))
    ]
    return running + [
        Lot(Origin.STARTING, instance.node_type.name, empty_room(instance.node_type), instance.id)
        for instance in state.instances.live.values()
        if instance.state is InstanceState.LAUNCHING
    ]


def seatable(state: State, want: Want, lots: list[Lot]) -> int:
    """How much of it fits on these, and whatever may still be launched."""
    stock = Headroom.of(state).stock(state.spec.node_types)
    return want.times - sum(plan_greedily(Problem(lots, stock, [want])).unseated)


def _room_soon(state: State, node: Node) -> Room:
    """A node's room, counting as free what is on its way back."""
    room = node.room.copy()
    for lease in (state.leases[id] for id in node.leases):
        if lease.state is LeaseState.REVOKED and not lease.bundle:
            lease.give_back(room)
    for reservation in map(state.reservation, node.bundles):
        if reservation.ending:
            room.give(reservation.allocation)
    return room


def _lines(state: State, held: dict[str, list[Hold]], admitted: Mapping[str, int]) -> list[Line]:
    held_on: dict[str, dict[int, str]] = {}
    for node_id, holds in held.items():
        for group, position in holds:
            held_on.setdefault(group.id, {})[position] = node_id
    lines = [_gathering(state.groups.live[id], nodes) for id, nodes in held_on.items()]
    waiting = [
        (number, ask, demand)
        for number, (ask, queue) in enumerate(state.queues.items())
        if isinstance(ask, GroupAsk) or not ask.bundle
        for demand in queue
        if demand.id not in held_on and admitted.get(demand.id, 1)
    ]
    exact = _runs(sorted(waiting, key=lambda entry: entry[2].rank), admitted)
    lines += exact if len(exact) <= MAX_LINES_IN_ORDER else _runs(waiting, admitted)
    return sorted(lines, key=lambda x: (-x.demands[0].priority, not x.held, x.demands[0].rank))


def _runs(
    waiting: list[tuple[int, Ask | GroupAsk, Demand]], admitted: Mapping[str, int]
) -> list[Line]:
    lines = []
    for _, entries in groupby(waiting, key=lambda entry: (entry[0], entry[2].priority)):
        run = list(entries)
        ask, demands = run[0][1], [demand for _, _, demand in run]
        lines.append(Line(ask, demands, [admitted.get(d.id, d.unmet) for d in demands], ask))
    return lines


def _gathering(group: Group, nodes: dict[int, str]) -> Line:
    ask = group.ask
    rest = tuple(group.bundles[position] for position in group.unplaced if position not in nodes)
    to_plan = GroupAsk(rest, ask.strategy, (*ask.kept, *nodes.values()))
    return Line(ask, [group], [1], to_plan, frozenset(nodes))
