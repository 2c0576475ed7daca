"""Turns a fit into a granted lease, and a search into a placed group, by emitting their events.

The scheduler chooses which demand to try, and for a lease where. This keeps that demand off what
is earmarked or held for others.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from roost.core.fit.group_search import Candidate, Placed, search
from roost.core.fit.resources import Allocation, FreeResources, copies, fit
from roost.core.fold.turn import Turn
from roost.core.model.shapes import Strategy
from roost.core.state.cluster import Nomination, Place, State
from roost.core.state.demands import BundleKey, Demand, Group, LeaseDemand
from roost.core.state.earmarked_nodes import EarmarkedNode, subtract_earmarks
from roost.core.state.holds import HeldCapacity
from roost.core.state.job_limits import allows
from roost.core.state.nodes import Node
from roost.core.state.order import (
    is_more_urgent,
)
from roost.core.state.placement import device_shares
from roost.internal.events_pb2 import Event


class Target(NamedTuple):
    """A node, or a bundle on it, that a lease could be taken from."""

    node_id: str
    resources: FreeResources
    bundle: BundleKey | None = None


class Placer:
    """Grants leases and places groups. `earmarked` has the earmarks in force, by node id."""

    def __init__(self, turn: Turn, earmarked: dict[str, list[EarmarkedNode]]) -> None:
        self.turn, self.state, self.earmarked = turn, turn.state, earmarked
        self.held = HeldCapacity(turn.state)

    def grant(self, demand: LeaseDemand, target: Target) -> bool:
        """Grant a demand one lease on the target if it fits. True if it did."""
        free = target.resources if target.bundle else self._free_for(demand, target.node_id)
        # What it takes to run differs from this only in CPU, so the devices are the same.
        allocation = fit(free, demand.ask.to_place)
        if isinstance(allocation, Allocation):
            self._grant(demand, target, allocation)
        return isinstance(allocation, Allocation)

    def grant_together(self, demands: Sequence[LeaseDemand], node: Node) -> None:
        """Grant one lease for each entry of `demands` on a node, as far as they fit.

        They are packed in one search. One by one, device shares could leave the last no space.
        """
        earmarked_shapes = [
            earmark.group.bundles[earmark.position] for earmark in self.earmarked.get(node.id, ())
        ]
        shapes, target = [demand.ask.to_run for demand in demands], Target(node.id, node.resources)
        found = search(shapes + earmarked_shapes, Strategy.STRICT_PACK, [Candidate(node.resources)])
        for index, demand in enumerate(demands):
            if not demand.unmet or not self.held.allows(demand):
                continue
            if isinstance(found, Placed):
                self._grant(demand, target, found.locations[index].allocation)
            else:
                self.grant(demand, target)

    def serve_nominated(self, demand: Demand, nomination: Nomination) -> bool:
        """Give a demand just its nominated places, if they are free. True if it got them."""
        places = nomination.places
        if not (allows(self.state, demand.ask) and are_free(self.state, places)):
            return False
        if isinstance(demand, LeaseDemand):
            ((node_id, allocation),) = places
            free = self.state.nodes.live[node_id].resources
            # The shape may have a limit for each node, which no place keeps.
            if not copies(free, demand.ask.to_place):
                return False
            self._grant(demand, Target(node_id, free), allocation)
        elif isinstance(demand, Group):
            self._reserve(demand, places)
        return True

    def _grant(self, demand: LeaseDemand, target: Target, allocation: Allocation) -> None:
        event = Event()
        granted = event.lease_granted
        granted.id = self.state.last_lease + 1
        granted.demand_id, granted.node_id = demand.id, target.node_id
        if allocation.shares:
            granted.devices.extend(device_shares(allocation))
        if target.bundle:
            granted.bundle.group_id, granted.bundle.index = target.bundle
        self.turn.emit(event)

    def place_group(self, group: Group) -> bool:
        """Place all of a group's unplaced bundles, or none. True if they were placed."""
        if group.has_ending_bundles or not self.held.allows(group):
            return False
        ask, state = group.ask, self.state
        kept = Counter(ask.kept) if ask.kept else {}
        # These nodes cannot stand in for others with the same free resources.
        distinct = *kept, *self.earmarked, *self.held.allocations, *self.held.nominated
        samples = state.node_index.samples(state, ask.bundles, distinct)
        candidates = [
            Candidate(self._free_for(group, n.id), kept.get(n.id, 0), k) for n, k in samples
        ]
        found = search(ask.bundles, ask.strategy, candidates)
        if not isinstance(found, Placed):
            return False
        self._reserve(group, (Place(samples[at][0].id, taken) for at, taken in found.locations))
        return True

    def _reserve(self, group: Group, places: Iterable[Place]) -> None:
        event = Event()
        event.group_placed.id = group.id
        for index, (node_id, allocation) in zip(group.unplaced, places, strict=True):
            placed = event.group_placed.bundles.add()
            placed.index, placed.node_id = index, node_id
            if allocation.shares:
                placed.devices.extend(device_shares(allocation))
        self.turn.emit(event)

    def _free_for(self, demand: Demand, node_id: str) -> FreeResources:
        """Return a node's free resources, less what is earmarked or held against this demand."""
        free = self.state.nodes.live[node_id].resources
        if node_id in self.earmarked:
            binding = [
                earmark
                for earmark in self.earmarked[node_id]
                if earmark.group is not demand and earmark.group.unmet
                if not is_more_urgent(demand, earmark.group)
            ]
            if binding:
                free = free.copy()
                subtract_earmarks(free, binding)
        if node_id in self.held.allocations and self.held.binds(demand):
            free = self.held.left_of(free, node_id)
        return self.held.left_of_nominated(free, node_id) if self.state.nominations else free


def are_free(state: State, places: Iterable[Place]) -> bool:
    """True if all of these places are free at once."""
    left: dict[str, FreeResources] = {}
    for node_id, allocation in places:
        if node_id not in left:
            left[node_id] = state.nodes.live[node_id].resources.copy()
        if left[node_id].take_what_is_free(allocation):
            return False
    return True
