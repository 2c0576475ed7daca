"""The scheduler: serve waiting demand by rank, looking only at what changed since the last pass."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from roost.core.decide.turn import Turn
from roost.core.demands import Ask, BundleKey, Demand, Group, GroupAsk, Leasing
from roost.core.fit import Allocation, Room, copies, fit
from roost.core.nodes import Node, NodeState
from roost.core.search import Candidate, Placed, search
from roost.core.state import Agenda, State
from roost.internal import events_pb2 as events
from roost.internal.events_pb2 import Event
from roost.internal.types_pb2 import BundleRef, DeviceShare


class _Place(NamedTuple):
    """A room that a lease could be taken from."""

    node_id: str
    room: Room
    bundle: BundleKey | None = None


def schedule(turn: Turn) -> None:
    state, agenda, turn.cause = turn.state, turn.state.agenda, "scheduler"
    for node in _open_nodes(state, agenda.arrivals):
        _honour_earmarks(turn, node)
    # Placing a group opens its bundles, so the demand inside it has its turn in a second round.
    while agenda.asks or agenda.nodes or agenda.groups:
        state.agenda = Agenda()
        _Round(turn, agenda).run()
        agenda = state.agenda


class _Round:
    """Capacity only shrinks during a round, so a place that has refused an ask is dropped."""

    def __init__(self, turn: Turn, agenda: Agenda) -> None:
        self.turn, self.state, self.agenda = turn, turn.state, agenda
        self.freed = _open_nodes(self.state, agenda.nodes)
        self.places: dict[Ask, deque[_Place]] = {}

    def run(self) -> None:
        queues, agenda = self.state.queues, self.agenda
        asks = queues if self.freed or agenda.groups else agenda.asks
        # No two demands have the same rank, so the asks are never compared.
        heads = [(queues[ask][0].rank, ask) for ask in asks if self._worth_trying(ask)]
        heapq.heapify(heads)
        while heads:
            _, ask = heapq.heappop(heads)
            if self._serve(queues[ask][0]) and ask in queues:
                heapq.heappush(heads, (queues[ask][0].rank, ask))

    def _worth_trying(self, ask: Ask | GroupAsk) -> bool:
        if ask in self.agenda.asks:
            return True
        if isinstance(ask, GroupAsk):
            return any(copies(n.room, shape) for shape in set(ask.bundles) for n in self.freed)
        return ask.bundle.group_id in self.agenda.groups if ask.bundle else bool(self.freed)

    def _serve(self, demand: Demand) -> bool:
        if not isinstance(demand, Leasing):
            return isinstance(demand, Group) and _place_group(self.turn, demand)
        if demand.ask not in self.places:
            self.places[demand.ask] = deque(self._places_for(demand.ask))
        places = self.places[demand.ask]
        while places:
            if _grant(self.turn, demand, places[0]):
                return True
            places.popleft()
        return False

    def _places_for(self, ask: Ask) -> list[_Place]:
        if ask.bundle:
            group = self.state.groups.live[ask.bundle.group_id]
            return [
                _Place(placed.node_id, placed.room, BundleKey(group.id, position))
                for position in group.named(ask.bundle.position)
                if (placed := group.placed.get(position))
            ]
        new = ask in self.agenda.asks
        nodes = _open_nodes(self.state, self.state.nodes.live) if new else self.freed
        nodes = sorted(nodes, key=lambda node: node.preference(ask.place))
        return [_Place(node.id, node.room) for node in nodes]


def _honour_earmarks(turn: Turn, node: Node) -> None:
    """A new node first serves what it was bought for. That beats age, but not priority."""
    state = turn.state
    for earmark in state.instances.live[node.info.instance_id].earmarks:
        demand = state.demand(earmark.demand_id)
        if demand is None or not demand.unmet or _outranked(state, demand, node):
            continue
        if isinstance(demand, Group):
            _place_group(turn, demand)
        elif isinstance(demand, Leasing) and not demand.ask.bundle:
            for _ in range(min(earmark.count, demand.unmet)):
                if not _grant(turn, demand, _Place(node.id, node.room)):
                    break


def _outranked(state: State, demand: Demand, node: Node) -> bool:
    for ask, queue in state.queues.items():
        if queue[0].priority > demand.priority:
            shapes = ask.bundles if isinstance(ask, GroupAsk) else [ask.place] * (not ask.bundle)
            if any(copies(node.room, shape) for shape in set(shapes)):
                return True
    return False


def _grant(turn: Turn, demand: Leasing, place: _Place) -> bool:
    # What it holds differs from this only in CPU, so the devices are the same.
    allocation = fit(place.room, demand.ask.place)
    if not isinstance(allocation, Allocation):
        return False
    bundle = place.bundle
    granted = events.LeaseGranted(
        id=turn.state.last_lease + 1,
        demand_id=demand.id,
        node_id=place.node_id,
        devices=device_shares(allocation),
        bundle=BundleRef(group_id=bundle.group_id, index=bundle.position) if bundle else None,
    )
    turn.emit(Event(lease_granted=granted))
    return True


def _place_group(turn: Turn, group: Group) -> bool:
    ask, nodes = group.ask, _open_nodes(turn.state, turn.state.nodes.live)
    nodes.sort(key=lambda node: node.preference(ask.bundles[0]))
    kept = Counter(ask.kept)
    found = search(ask.bundles, ask.strategy, [Candidate(n.room, kept[n.id]) for n in nodes])
    if not isinstance(found, Placed):
        return False
    bundles = [
        events.BundlePlaced(
            index=index, node_id=nodes[spot.node].id, devices=device_shares(spot.allocation)
        )
        for index, spot in zip(group.unplaced, found.spots, strict=True)
    ]
    turn.emit(Event(group_placed=events.GroupPlaced(id=group.id, bundles=bundles)))
    return True


def device_shares(allocation: Allocation) -> Sequence[DeviceShare]:
    return [DeviceShare(resource=r, index=d, units=u) for r, d, u in allocation.shares]


def _open_nodes(state: State, ids: Iterable[str]) -> list[Node]:
    nodes = (state.nodes.live[id] for id in ids)
    return sorted((n for n in nodes if n.state is NodeState.ALIVE), key=lambda node: node.order)
