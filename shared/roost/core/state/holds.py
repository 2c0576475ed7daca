"""Tells what the hold leaves for other work.

The hold keeps what becomes free on some nodes, and under some jobs' caps, for one demand that other
work kept passing: its claimant. There is at most one hold, and `schedule.starvation` starts and
ends it. Nominations keep places in the same way, but from all work, and `schedule.reclaims` makes
them.
"""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from roost.core.fit.resources import Allocation, FreeResources
from roost.core.state.awaited import all_awaited
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Demand, GroupAsk
from roost.core.state.job_limits import allowances, charge, times_allowed
from roost.core.state.nodes import Lease
from roost.core.state.order import makes_way_for
from roost.core.state.usage import cost_of


class HeldCapacity:
    """A view of the hold, which is empty if there is none.

    It is valid until a hold starts, or until the leases in the claimant's way wait for something
    else.
    """

    def __init__(self, state: State) -> None:
        self._state, hold = state, state.busy_hold
        self.claimant = state.demand(hold.demand_id) if hold else None
        self.accounts = set(hold.accounts if hold else ())

    @property
    def allocations(self) -> Mapping[str, list[Allocation]]:
        """What is held, by node id. It shrinks as the claimant gets its leases."""
        return self._state.busy_hold.allocations if self._state.busy_hold else {}

    @cached_property
    def exempt(self) -> dict[str, Demand]:
        """The claimant, and the work without which the leases in its way would never end."""
        if self.claimant is None:
            return {}
        leases = (id for id in self._state.awaited if self._is_in_the_way(self._state.leases[id]))
        return {self.claimant.id: self.claimant} | all_awaited(self._state, leases)

    @cached_property
    def nominated(self) -> dict[str, list[tuple[str, Allocation]]]:
        """By node id: each allocation that is nominated there, after its demand's id."""
        by_node: dict[str, list[tuple[str, Allocation]]] = {}
        for id, nominations in self._state.nominations.items():
            for node_id, allocation in (place for each in nominations for place in each.places):
                by_node.setdefault(node_id, []).append((id, allocation))
        return by_node

    def left_of_nominated(self, free: FreeResources, node_id: str) -> FreeResources:
        """Return what the nominations leave of a node's free resources."""
        if nominated := self.nominated.get(node_id):
            free = free.copy()
            for _, allocation in nominated:
                free.take_what_is_free(allocation)
        return free

    def charge_nominated(self, remaining: dict[str, FreeResources]) -> None:
        """Replace each of these allowances with what the nominations leave of it."""
        for ask, times in self._capped_nominations:
            shared = {id: remaining[id].copy() for id in ask.accounts if id in remaining}
            charge(shared, cost_of(ask), times)
            remaining |= shared

    @cached_property
    def _capped_nominations(self) -> list[tuple[Ask | GroupAsk, int]]:
        counts = Counter[Ask | GroupAsk]()
        for id, nominations in self._state.nominations.items():
            if (demand := self._state.demand(id)) and demand.ask.accounts:
                counts[demand.ask] += len(nominations)
        return list(counts.items())

    def binds(self, demand: Demand) -> bool:
        """True if a demand must keep off what is held."""
        claimant = self.claimant if self._state.busy_hold else None
        return (
            claimant is not None
            and makes_way_for(demand, claimant)
            and demand.id not in self.exempt
            and not self._state.shares.passes_hold(demand, claimant)
        )

    def left_of(self, free: FreeResources, node_id: str) -> FreeResources:
        """Return what other work may take of a node's free resources."""
        if allocations := self.allocations.get(node_id):
            free = free.copy()
            for allocation in allocations:
                free.take_what_is_free(allocation)
        return free

    def allows(self, demand: Demand) -> bool:
        """True if a demand fits under its jobs' caps, beside what is held under them."""
        if not (ask := demand.ask).accounts:
            return True
        remaining = allowances(self._state, ask.accounts)
        self.charge_nominated(remaining)
        if self.claimant and self.binds(demand):
            shared = {id: remaining[id].copy() for id in self.accounts & remaining.keys()}
            charge(shared, cost_of(self.claimant.ask))
            remaining |= shared
        return times_allowed(remaining, ask) > 0

    def _is_in_the_way(self, lease: Lease) -> bool:
        """True if a lease is on a held node, or counts against a held cap."""
        charged = self._state.groups.live[lease.bundle.group_id] if lease.bundle else lease
        return lease.node_id in self.allocations or not self.accounts.isdisjoint(charged.accounts)
