"""Finds where a demand would fit once the work that has passed it had ended.

`starvation` asks this before it starts a hold, and holds the nodes that it finds. It changes
nothing.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import islice, takewhile

from roost.core.fit.group_search import Placed
from roost.core.fit.index import FitIndex, positions
from roost.core.fit.resources import Allocation, FreeResources, fit
from roost.core.plan.inputs import free_without
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Ask, Backlog, Demand, Group, Reservation
from roost.core.state.holds import HeldCapacity
from roost.core.state.job_limits import allowances, allowances_after, times_allowed
from roost.core.state.nodes import Lease, Node
from roost.core.state.order import is_more_urgent
from roost.core.state.placement import device_shares, open_nodes, search_on
from roost.core.state.usage import counted_cost
from roost.internal.events_pb2 import BundlePlaced

# These bound the time that it takes to size one hold. The next hold takes up the rest.
_MAX_LEASES_HELD = 256
_MAX_HOLDERS = 16


class Clearing:
    """Answers for any of the given demands, until the state next changes.

    It reads only the leases that were granted since the first of them was passed.
    """

    def __init__(self, state: State, demands: Sequence[Demand]) -> None:
        self.state, self._demands, self._shares = state, demands, state.shares
        self._since = min((demand.passed_since.sequence for demand in demands), default=0)

    def placement(self, demand: Demand) -> list[BundlePlaced]:
        """Return a node for each unplaced bundle, or for each lease that it is owed.

        The list is empty if the group, or even one lease, would fit nowhere.
        """
        ask = demand.ask
        if not (possible := self._at_best.fitting_any(ask.shapes)):
            return []
        bundles = (reservation for _, reservation in self._bundles_making_way(demand))
        cleared = free_without(self.state, self._leases_making_way(demand), bundles)
        nodes = [self._nodes[at] for at in positions(possible)]
        held = HeldCapacity(self.state)
        free = (held.left_of_nominated(cleared.get(n.id, n.resources), n.id) for n in nodes)
        if isinstance(ask, Ask):
            places = (p for n, left in zip(nodes, free, strict=True) for p in _places(ask, n, left))
            return list(islice(places, self._leases_to_hold(demand)))
        found = search_on(ask, nodes, list(free))
        if not isinstance(found, Placed):
            return []
        indexes = self.state.groups.live[demand.id].unplaced
        return [
            BundlePlaced(index=index, node_id=nodes[node].id, devices=device_shares(allocation))
            for index, (node, allocation) in zip(indexes, found.locations, strict=True)
        ]

    def is_under_caps(self, demand: Demand) -> bool:
        """True if its caps would allow it once the work that has passed it had ended."""
        ended = [
            (x.accounts, x.amounts_in_use) for x in self._leases_making_way(demand) if x.accounts
        ]
        ended += [(g.accounts, r.allocation.amounts) for g, r in self._bundles_making_way(demand)]
        left = allowances_after(self.state, demand.ask.accounts, ended)
        return times_allowed(left, demand.ask) > 0

    def _leases_to_hold(self, demand: Demand) -> int:
        """Return 1, or for tasks that lack several leases of their share, how many."""
        if not isinstance(demand, Backlog) or demand.unmet == 1:
            return 1
        allowed = times_allowed(allowances(self.state, demand.ask.accounts), demand.ask)
        by_job = {
            holder.share_key: holder
            for holder, _ in self._recent_leases
            if isinstance(holder, Backlog) and self._shares.is_owed_by(demand, holder)
        }
        holders = nlargest(_MAX_HOLDERS, by_job.values(), key=self._shares.position)
        most = min(demand.unmet, allowed, _MAX_LEASES_HELD)
        return max(self._shares.leases_owed(demand, holders, most), 1)

    def _leases_making_way(self, demand: Demand) -> Iterator[Lease]:
        """Yield the revoked leases, and those that have passed the demand and must make way."""
        cost = counted_cost(demand.ask)
        for lease in self._revoked:
            # A guarantee that waits for another lease gets what this one frees.
            own = self.state.lease_demand(lease.demand_id)
            if not (own and own.unmet and self._shares.would_break_guarantee(demand, own, cost)):
                yield lease
        since = demand.passed_since.sequence
        for holder, leases in self._recent_leases:
            if leases[0].sequence < since or not self._shares.may_hold_against(demand, holder):
                continue
            if not (isinstance(holder, Backlog) and has_earlier_tasks(self.state, holder, demand)):
                yield from (lease for lease in leases if lease.sequence >= since)

    def _bundles_making_way(self, demand: Demand) -> Iterator[tuple[Group, Reservation]]:
        since = demand.passed_since.sequence
        for group, each in self._recent_bundles:
            if each.ending or (
                each.sequence >= since and self._shares.may_hold_against(demand, group)
            ):
                yield group, each

    @cached_property
    def _nodes(self) -> list[Node]:
        """The open nodes. Those with the least work to wait for come first."""
        nodes = open_nodes(self.state, self.state.nodes.live)
        return sorted(nodes, key=lambda node: len(node.leases) + len(node.bundles))

    @cached_property
    def _at_best(self) -> FitIndex:
        """An index of what would be free on `_nodes` if all recent work made way."""
        leases = [*self._revoked, *(x for _, recent in self._recent_leases for x in recent)]
        free = free_without(self.state, leases, (each for _, each in self._recent_bundles))
        shapes = (shape for demand in self._demands for shape in demand.ask.shapes)
        return FitIndex((free.get(node.id, node.resources) for node in self._nodes), shapes)

    @cached_property
    def _revoked(self) -> list[Lease]:
        return [lease for id in self.state.revoked if not (lease := self.state.leases[id]).bundle]

    @cached_property
    def _recent_leases(self) -> list[tuple[Demand, list[Lease]]]:
        """Each demand that has recent leases outside bundles, and those, the newest first."""
        state, by_demand = self.state, dict[str, list[Lease]]()
        for lease in takewhile(
            lambda x: x.sequence >= self._since, reversed(state.leases.values())
        ):
            if not lease.bundle and lease.id not in state.revoked:
                by_demand.setdefault(lease.demand_id, []).append(lease)
        return [
            (holder, leases)
            for id, leases in by_demand.items()
            if (holder := state.lease_demand(id))
        ]

    @cached_property
    def _recent_bundles(self) -> list[tuple[Group, Reservation]]:
        return [
            (group, each)
            for group in self.state.groups.live.values()
            for each in group.placed.values()
            if each.ending or each.sequence >= self._since
        ]


def _places(ask: Ask, node: Node, free: FreeResources) -> Iterator[BundlePlaced]:
    """Yield a place for one lease after another, for as long as they fit what is free."""
    free = free.copy()
    while isinstance(allocation := fit(free, ask.to_place), Allocation):
        yield BundlePlaced(node_id=node.id, devices=device_shares(allocation))
        free.take(allocation)


def has_earlier_tasks(state: State, backlog: Backlog, demand: Demand) -> bool:
    """True if a backlog of the demand's own job, no less urgent, has tasks older than the demand.

    A job may wait for what it submitted first, and so would hang if a later demand shut that out.
    """
    if backlog.job_id != demand.creator_id or is_more_urgent(demand, backlog):
        return False
    oldest_us = state.leader_local.oldest_us(backlog) if backlog.leases else None
    return oldest_us is not None and oldest_us < _submitted_us(state, demand)


def _submitted_us(state: State, demand: Demand) -> int:
    """Return when a demand was submitted, by its home's clock where that is known."""
    by_its_home = demand.spec.submitted_us if isinstance(demand, Actor | Group) else None
    if isinstance(demand, Backlog):
        by_its_home = state.leader_local.oldest_us(demand)
    return by_its_home or demand.waiting_since_ms * 1000
