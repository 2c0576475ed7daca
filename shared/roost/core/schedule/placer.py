"""Turns a fit into a lease, or a search into a placed group."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from roost.core.fit.group_search import Candidate, Placed, search
from roost.core.fit.resources import Allocation, FreeResources, fit
from roost.core.fold.turn import Turn
from roost.core.model.shapes import Strategy
from roost.core.state.demands import BundleKey, Demand, Group, LeaseDemand
from roost.core.state.earmarked_nodes import EarmarkedNode, set_aside
from roost.core.state.holds import HeldCapacity
from roost.core.state.nodes import Node
from roost.core.state.order import (
    is_more_urgent,
)
from roost.core.state.placement import device_shares
from roost.internal.events_pb2 import Event


class Place(NamedTuple):
    """A room that a lease could be taken from."""

    node_id: str
    room: FreeResources
    bundle: BundleKey | None = None


class Placer:
    """Grants and places on the nodes that it is given, and keeps off what is held for others."""

    def __init__(self, turn: Turn, holds: dict[str, list[EarmarkedNode]]) -> None:
        self.turn, self.state, self.holds = turn, turn.state, holds
        self.held = HeldCapacity(turn.state)

    def grant(self, demand: LeaseDemand, place: Place) -> bool:
        room = place.room if place.bundle else self._room_for(demand, place.node_id)
        # What it holds differs from this only in CPU, so the devices are the same.
        allocation = fit(room, demand.ask.place)
        if isinstance(allocation, Allocation):
            self._grant(demand, place, allocation)
        return isinstance(allocation, Allocation)

    def grant_together(self, demands: Sequence[LeaseDemand], node: Node) -> None:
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

    def _grant(self, demand: LeaseDemand, place: Place, allocation: Allocation) -> None:
        event = Event()
        granted = event.lease_granted
        granted.id = self.state.last_lease + 1
        granted.demand_id, granted.node_id = demand.id, place.node_id
        if allocation.shares:
            granted.devices.extend(device_shares(allocation))
        if place.bundle:
            granted.bundle.group_id, granted.bundle.index = place.bundle
        self.turn.emit(event)

    def place_group(self, group: Group) -> bool:
        if group.is_letting_go or not self.held.allows(group):
            return False
        ask, state = group.ask, self.state
        kept = Counter(ask.kept) if ask.kept else {}
        special = *kept, *self.holds, *self.held.allocations
        samples = state.node_index.samples(state.nodes.live, ask.bundles, len(ask.bundles), special)
        samples.sort(key=lambda sample: sample[0].preference(ask.bundles[0]))
        candidates = [
            Candidate(self._room_for(group, n.id), kept.get(n.id, 0), k) for n, k in samples
        ]
        found = search(ask.bundles, ask.strategy, candidates)
        if not isinstance(found, Placed):
            return False
        event = Event()
        event.group_placed.id = group.id
        for index, spot in zip(group.unplaced, found.spots, strict=True):
            placed = event.group_placed.bundles.add()
            placed.index, placed.node_id = index, samples[spot.node][0].id
            if spot.allocation.shares:
                placed.devices.extend(device_shares(spot.allocation))
        self.turn.emit(event)
        return True

    def _room_for(self, demand: Demand, node_id: str) -> FreeResources:
        room = self.state.nodes.live[node_id].room
        if node_id in self.holds and (
            binding := [
                hold
                for hold in self.holds[node_id]
                if hold.group is not demand and hold.group.unmet
                if not is_more_urgent(demand, hold.group)
            ]
        ):
            room = room.copy()
            set_aside(room, binding)
        if node_id in self.held.allocations and self.held.binds(demand):
            room = self.held.left_of(room, node_id)
        return room
