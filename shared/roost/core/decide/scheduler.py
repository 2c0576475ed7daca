"""The scheduler: serve waiting demand by rank, looking only at what changed since the last pass."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from roost.core.decide.turn import Turn
from roost.core.demands import Ask, BundleKey, Demand, Group, GroupAsk, Leasing
from roost.core.fit import Allocation, Room, copies, fit
from roost.core.holds import current_holds, set_aside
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
    state, turn.cause = turn.state, "scheduler"
    for node in _open_nodes(state, state.agenda.arrivals):
        _Placer(turn).honour_earmarks(node)
    # Placing a group opens its bundles and ends its holds, which calls for another round.
    while True:
        agenda, placer = state.agenda, _Placer(turn)
        held = {(id, hold.group.id) for id, holds in placer.holds.items() for hold in holds}
        agenda.nodes.update(id for id, _ in agenda.held - held if id in state.nodes.live)
        state.agenda = Agenda(held=held)
        if not (agenda.asks or agenda.nodes or agenda.groups):
            return
        _Round(placer, agenda).run()


class _Placer:
    """Grants and places on the nodes that it is given, and keeps off what is held for others."""

    def __init__(self, turn: Turn) -> None:
        self.turn, self.state = turn, turn.state
        self.holds = current_holds(self.state)

    def honour_earmarks(self, node: Node) -> None:
        """A new node first serves what it was bought for. That beats age, but not priority."""
        for earmark in self.state.instances.live[node.info.instance_id].earmarks:
            demand = self.state.demand(earmark.demand_id)
            if demand is None or not demand.unmet or _outranked(self.state, demand, node):
                continue
            if isinstance(demand, Group):
                self.place_group(demand)
            elif isinstance(demand, Leasing) and not demand.ask.bundle:
                for _ in range(min(earmark.count, demand.unmet)):
                    if not self.grant(demand, _Place(node.id, node.room)):
                        break

    def grant(self, demand: Leasing, place: _Place) -> bool:
        node_id, room, bundle = place
        # What it holds differs from this only in CPU, so the devices are the same.
        allocation = fit(room if bundle else self._room_for(demand, node_id), demand.ask.place)
        if not isinstance(allocation, Allocation):
            return False
        granted = events.LeaseGranted(
            id=self.state.last_lease + 1,
            demand_id=demand.id,
            node_id=node_id,
            devices=device_shares(allocation),
            bundle=BundleRef(group_id=bundle.group_id, index=bundle.position) if bundle else None,
        )
        self.turn.emit(Event(lease_granted=granted))
        return True

    def place_group(self, group: Group) -> bool:
        ask, nodes = group.ask, _open_nodes(self.state, self.state.nodes.live)
        nodes.sort(key=lambda node: node.preference(ask.bundles[0]))
        kept = Counter(ask.kept)
        candidates = [Candidate(self._room_for(group, node.id), kept[node.id]) for node in nodes]
        found = search(ask.bundles, ask.strategy, candidates)
        if not isinstance(found, Placed):
            return False
        bundles = [
            events.BundlePlaced(
                index=index, node_id=nodes[spot.node].id, devices=device_shares(spot.allocation)
            )
            for index, spot in zip(group.unplaced, found.spots, strict=True)
        ]
        self.turn.emit(Event(group_placed=events.GroupPlaced(id=group.id, bundles=bundles)))
        return True

    def _room_for(self, demand: Demand, node_id: str) -> Room:
        room = self.state.nodes.live[node_id].room
        if binding := [
            hold
            for hold in self.holds.get(node_id, ())
            if hold.group is not demand and hold.group.unmet
            if hold.group.priority >= demand.priority
        ]:
            room = room.copy()
            set_aside(room, binding)
        return room


class _Round:
    """Capacity only shrinks during a round, so a place that has refused an ask is dropped."""

    def __init__(self, placer: _Placer, agenda: Agenda) -> None:
        self.placer, self.state, self.agenda = placer, placer.state, agenda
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
        if isinstance(ask, Ask) and ask.bundle:
            return ask.bundle.group_id in self.agenda.groups
        return any(_has_use_for(ask, node) for node in self.freed)

    def _serve(self, demand: Demand) -> bool:
        if not isinstance(demand, Leasing):
            return isinstance(demand, Group) and self.placer.place_group(demand)
        if demand.ask not in self.places:
            self.places[demand.ask] = deque(self._places_for(demand.ask))
        places = self.places[demand.ask]
        while places:
            if self.placer.grant(demand, places[0]):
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


def _outranked(state: State, demand: Demand, node: Node) -> bool:
    return any(
        queue[0].priority > demand.priority and _has_use_for(ask, node)
        for ask, queue in state.queues.items()
    )


def _has_use_for(ask: Ask | GroupAsk, node: Node) -> bool:
    if isinstance(ask, GroupAsk):
        return any(copies(node.room, shape) for shape in set(ask.bundles))
    return not ask.bundle and copies(node.room, ask.place) > 0


def device_shares(allocation: Allocation) -> Sequence[DeviceShare]:
    return [DeviceShare(resource=r, index=d, units=u) for r, d, u in allocation.shares]


def _open_nodes(state: State, ids: Iterable[str]) -> list[Node]:
    nodes = (state.nodes.live[id] for id in ids)
    return sorted((n for n in nodes if n.state is NodeState.ALIVE), key=lambda node: node.order)
