"""Names the leases and groups that hold what a demand needs, for the words of several reasons."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from roost.core.fit.index import masks_by, positions
from roost.core.fit.resources import Allocation, FreeResources, copies
from roost.core.model.memo import memoized
from roost.core.model.phrases import MAX_LISTED, listed
from roost.core.model.quantities import DEVICE_RESOURCES, ONE, format_units
from roost.core.model.shapes import Shape
from roost.core.model.states import GroupState, LeaseState
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Group
from roost.core.state.nodes import Lease

# In a cluster with more leases and groups, actors and tasks are counted by class and not by name.
MAX_HOLDERS_NAMED = 1000

# The names of some resources. None stands for any.
ResourceNames = frozenset[str] | None


class Holders:
    """Names the holders on sets of nodes. Valid until the state next changes."""

    def __init__(self, state: State) -> None:
        self._state, self.nodes = state, list(state.nodes.live.values())

    @memoized
    def on(self, mask: int, resources: ResourceNames) -> str:
        """Name the holders of any of these resources, on those of `nodes` that the mask has."""
        # If the mask has all the nodes of a signature, `holder_counts` saves reading their leases.
        counted = set()
        if len(self._state.leases) + len(self._state.groups.live) > MAX_HOLDERS_NAMED:
            for signature, with_signature in self.by_signature.items():
                if mask & with_signature == with_signature:
                    counted.add(signature)
                    mask ^= with_signature
        titles, group_ids = self._count(counted, resources)
        state = self._state
        for node in (self.nodes[at] for at in positions(mask)):
            leases = (state.leases[id] for id in sorted(node.leases))
            titles.update(lease_title(state, x) for x in leases if _takes_from_node(x, resources))
            bundles = (b for b in node.bundles if _has(state.reservation(b).allocation, resources))
            group_ids.update(bundle.group_id for bundle in bundles)
        titles.update(self._group_titles[id] for id in sorted(group_ids))
        return tally(titles)

    def _count(
        self, signatures: set[str], resources: ResourceNames
    ) -> tuple[Counter[str], set[str]]:
        """Return the leases' titles and the groups' ids on such nodes, from `holder_counts`."""
        state, titles, group_ids = self._state, Counter[str](), set[str]()
        if not signatures:
            return titles, group_ids
        for holder_kind, holders in state.holder_counts.counts.items():
            if holder_kind.signature in signatures and _overlap(holder_kind.resources, resources):
                for (kind, key), count in holders.items():
                    if kind == Group.kind:
                        group_ids.add(key)
                    else:
                        demand = None if kind == Actor.kind else state.lease_demand(key)
                        titles[demand.title if demand else f"{kind} {key}"] += count
        for (signature, amounts, kind), count in self._revoked.items():
            if signature in signatures and _overlap(dict(amounts), resources):
                titles[_ending(kind)] += count
        # `holder_counts` is in the order of its history, which must not show in the words.
        return Counter(dict(sorted(titles.items()))), group_ids

    @cached_property
    def by_signature(self) -> dict[str, int]:
        """The bitmask of the `nodes` with each signature."""
        return masks_by(node.signature for node in self.nodes)

    @cached_property
    def _revoked(self) -> Counter[tuple[str, tuple[tuple[str, int], ...], str]]:
        """The revoked leases, which `holder_counts` omits, by signature, amounts and kind."""
        nodes, leases = self._state.nodes.live, map(self._state.leases.get, self._state.revoked)
        outside = (lease for lease in leases if lease and not lease.bundle)
        return Counter((nodes[x.node_id].signature, x.allocation.amounts, x.kind) for x in outside)

    @cached_property
    def _group_titles(self) -> dict[str, str]:
        return {
            id: _ending(group.title) if group.state is GroupState.REMOVED else group.title
            for id, group in self._state.groups.live.items()
        }


def _takes_from_node(lease: Lease, resources: ResourceNames) -> bool:
    return not lease.bundle and _has(lease.allocation, resources)


def _has(allocation: Allocation, resources: ResourceNames) -> bool:
    return _overlap((name for name, _ in allocation.amounts), resources)


def _overlap(names: Iterable[str], resources: ResourceNames) -> bool:
    return resources is None or not resources.isdisjoint(names)


def lease_title(state: State, lease: Lease) -> str:
    """Name what runs on a lease, such as `task train` or `actor (ending)`."""
    demand = state.lease_demand(lease.demand_id)
    if demand is None or lease.state is LeaseState.REVOKED:
        return _ending(lease.kind)
    name = state.leader_local.of(lease).task_name
    return f"{lease.kind} {name}" if name and isinstance(demand, Backlog) else demand.title


def _ending(title: str) -> str:
    return f"{title} (ending)"


def tally(titles: Iterable[str] | Counter[str]) -> str:
    """List titles with their counts, the most frequent first."""
    counts = Counter(titles)
    most = counts.most_common(MAX_LISTED)
    return listed([x if count == 1 else f"{count:,} x {x}" for x, count in most], of=len(counts))


def largest_share(shapes: Iterable[Shape], free_on: Sequence[FreeResources]) -> str:
    """Name the largest free share of one device if a shape needs more, and else say nothing.

    Users need this because leftovers on separate devices look like enough when they are added up.
    """
    shares = {
        (name, units)
        for shape in shapes
        for name, units in shape.amounts
        if name in DEVICE_RESOURCES
    }
    for name, units in sorted(shares):
        rows = (free.devices[name] for free in free_on if name in free.devices)
        largest = max((max(row.values()) for row in rows), default=0)
        one_share = Shape(((name, min(units, ONE)),))
        if largest and not copies(FreeResources.of({name: largest}, {}), one_share):
            return f"The largest free share of one {name} is {format_units(largest)}."
    return ""
