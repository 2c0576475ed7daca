"""Helpers for placing work on running nodes, and for writing an allocation's devices to the log."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from roost.core.fit.group_search import Candidate, Placed, Unplaced, search
from roost.core.fit.resources import Allocation, FreeResources, Share
from roost.core.model.shapes import Strategy
from roost.core.model.states import NodeState
from roost.core.state.cluster import Nomination, Place, State
from roost.core.state.demands import Ask, GroupAsk
from roost.core.state.nodes import Node
from roost.internal.events_pb2 import NominatedPlaces, NominationsSet
from roost.internal.types_pb2 import DeviceShare

# Few shares are distinct, so all the leases that have one can use the same object.
_share = lru_cache(maxsize=1024)(Share)


def open_nodes(state: State, ids: Iterable[str]) -> list[Node]:
    """Return those of these nodes that take new work, in the order of joining."""
    nodes = (state.nodes.live[id] for id in ids)
    return sorted((n for n in nodes if n.state is NodeState.ALIVE), key=lambda node: node.order)


def search_on(
    ask: Ask | GroupAsk, nodes: Sequence[Node], free_resources: Sequence[FreeResources]
) -> Placed | Unplaced:
    """Search for an ask's placement on these nodes, given what may be used of each."""
    kept = Counter(ask.kept if isinstance(ask, GroupAsk) else ())
    candidates = [
        Candidate(free, kept[node.id]) for node, free in zip(nodes, free_resources, strict=True)
    ]
    return search(
        ask.shapes, ask.strategy if isinstance(ask, GroupAsk) else Strategy.PACK, candidates
    )


def device_shares(allocation: Allocation) -> Sequence[DeviceShare]:
    """Return an allocation's shares as the log stores them."""
    return list(map(_device_share, allocation.shares))


@lru_cache(maxsize=1024)
def _device_share(share: Share) -> DeviceShare:
    """Return a share's message. Few are distinct, and whatever takes one in copies it."""
    return DeviceShare(resource=share.resource, index=share.device, units=share.units)


def allocation_of(
    amounts: Iterable[tuple[str, int]],
    devices: Sequence[DeviceShare],
    counts: Iterable[tuple[str, int]] = (),
) -> Allocation:
    """Return the allocation that the log stored as amounts and device shares."""
    shares = tuple([_share(d.resource, d.index, d.units) for d in devices]) if devices else ()
    return Allocation(tuple(amounts), shares, tuple(counts))


def nominations_set(demand_id: str, nominations: Iterable[Nomination]) -> NominationsSet:
    """Return a demand's nominations as the log stores them."""
    stored = NominationsSet(id=demand_id)
    for each in nominations:
        places = stored.nominations.add(for_guarantee=each.for_guarantee).places
        for node_id, allocation in each.places:
            places.add(node_id=node_id, devices=device_shares(allocation))
    return stored


def nomination_of(ask: Ask | GroupAsk, stored: NominatedPlaces) -> Nomination:
    """Return the nomination that the log stored for a demand with this ask."""
    places = (
        Place(place.node_id, allocation_of(shape.amounts, place.devices, shape.counts()))
        for place, shape in zip(stored.places, ask.shapes, strict=True)
    )
    return Nomination(tuple(places), stored.for_guarantee)
