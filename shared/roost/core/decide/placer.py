"""Turns a fit into a lease, or a search into a placed group."""

from collections.abc import Sequence
from typing import NamedTuple

from roost.core.busy_hold import Held
from roost.core.decide.turn import Turn
from roost.core.demands import BundleKey, Demand, Group, Leasing
from roost.core.fit import Allocation, Room, fit
from roost.core.holds import Hold, set_aside
from roost.core.nodes import Node
from roost.core.placement import device_shares, open_nodes, search_on
from roost.core.search import Candidate, Placed, search
from roost.core.shapes import Strategy
from roost.internal import events_pb2 as events
from roost.internal.events_pb2 import Event
from roost.internal.types_pb2 import BundleRef


class Place(NamedTuple):
    """A room that a lease could be taken from."""

    node_id: str
    room: Room
    bundle: BundleKey | None = None


class Placer:
    """Grants and places on the nodes that it is given, and keeps off what is held for others."""

    def __init__(self, turn: Turn, holds: dict[str, list[Hold]]) -> None:
        self.turn, self.state, self.holds = turn, turn.state, holds
        self.held = Held(turn.state)

    def grant(self, demand: Leasing, place: Place) -> bool:
        room = place.room if place.bundle else self._room_for(demand, place.node_id)
        # What it holds differs from this only in CPU, so the devices are the same.
        allocation = fit(room, demand.ask.place)
        if isinstance(allocation, Allocation):
            self._grant(demand, place, allocation)
        return isinstance(allocation, Allocation)

    def grant_together(self, demands: Sequence[Leasing], node: Node) -> None:
        """One lease each. Granted one by one, shares could land so that the last do not fit."""
        held = [hold.group.bundles[hold.position] for hold in self.holds.get(node.id, ())]
        shapes, place = [demand.ask.hold for demand in demands], Place(node.id, node.room)
        found = search(shapes + held, Strategy.STRICT_PACK, [Candidate(node.room)])
        for index, demand in enumerate(demands):
            if not demand.unmet or not self.held.allows(demand):
                continue
            if isinstance(found, Placed):
                self._grant(demand, place, found.spots[index].allocation)
            else:
                self.grant(demand, place)

    def _grant(self, demand: Leasing, place: Place, allocation: Allocation) -> None:
        bundle = place.bundle
        granted = events.LeaseGranted(
            id=self.state.last_lease + 1,
            demand_id=demand.id,
            node_id=place.node_id,
            devices=device_shares(allocation),
            bundle=BundleRef(group_id=bundle.group_id, index=bundle.position) if bundle else None,
        )
        self.turn.emit(Event(lease_granted=granted))

    def place_group(self, group: Group) -> bool:
        ask, nodes = group.ask, open_nodes(self.state, self.state.nodes.live)
        if group.is_letting_go or not self.held.allows(group):
            return False
        nodes.sort(key=lambda node: node.preference(ask.bundles[0]))
        found = search_on(ask, nodes, [self._room_for(group, node.id) for node in nodes])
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
        if node_id in self.held.allocations and self.held.binds(demand):
            room = self.held.left_of(room, node_id)
        return room
