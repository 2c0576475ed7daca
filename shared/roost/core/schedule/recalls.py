"""Decides which task leases to recall, because other demand has a better claim to them.

A home raylet reuses a lease for task after task, and would keep it for as long as it has any. A
recall makes it stop. The task that runs on the lease always finishes. A review calls this, and
emits the events that it yields.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from roost.core.feasibility.evidence import ReasonsById
from roost.core.fit.group_search import NO_LAUNCHES
from roost.core.fit.index import ShapeIndex, ids_in, positions
from roost.core.fit.resources import Allocation, FreeResources, copies
from roost.core.model.memo import memoized
from roost.core.model.reasons import Outlook
from roost.core.model.shapes import ANY_BUNDLE
from roost.core.model.states import LeaseState
from roost.core.plan.in_isolation import assign_in_isolation
from roost.core.plan.problem import Origin, PlannedNodes, Problem, Request
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Backlog, BundleKey, Demand, GroupAsk, ShareKey
from roost.core.state.holds import HeldCapacity
from roost.core.state.job_limits import (
    allowances,
    allowances_after,
    allows,
    queue_of,
    times_allowed,
)
from roost.core.state.nodes import Lease, Node
from roost.core.state.order import ServicePosition, is_ordered_by_share, rank_of_next_task
from roost.core.state.placement import open_nodes
from roost.core.state.usage import cost_of
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Event, LeaseChanged

_Amounts = tuple[tuple[str, int], ...]
# What a queue asks for, and its first demand.
_Rival = tuple[Ask | GroupAsk, Demand]
# Why a lease is wanted back; None if it is not.
_Claim = Callable[[Lease], Cause | None]

_NODE_DRAINING = Cause(code=Cause.NODE_DRAINING)
_OVER_QUEUE_LIMIT = Cause(code=Cause.OVER_QUEUE_LIMIT)
# For a demand's share, a review recalls this many leases for each that it lacks, as some may run
# long tasks. That doubles with each pause for which the demand has got none.
_RECALLS_PER_LEASE = 4
RECALL_PAUSE_MS = 250


def recalls(
    state: State, reasons: ReasonsById, passed_over: list[Demand], now_ms: int
) -> Iterator[Event]:
    """Yield an event for each lease to recall.

    The oldest leases come first, so that none is left out for ever when a review takes only some.
    """
    claims = _Claims(state, reasons, passed_over, now_ms)
    draining = {id for id, node in state.nodes.live.items() if node.drain}
    granted = LeaseState.GRANTED
    holders = {lease.demand_id for lease in state.leases.values() if lease.state is granted}
    claimed = {id: claims.on(backlog) for id, backlog in state.backlogs.items() if id in holders}
    suspect = (state.backlogs[id] for id, of_backlog in claimed.items() if of_backlog or draining)
    for id in sorted(id for backlog in suspect for id in backlog.leases):
        if (lease := state.leases[id]).state is not granted:
            continue
        why = _NODE_DRAINING if lease.node_id in draining and not lease.bundle else None
        for claim in () if lease.lent else claimed[lease.demand_id]:
            why = why or claim(lease)
        if why:
            yield Event(lease_recalled=LeaseChanged(id=id, cause=why))


class _Rivals:
    """Some waiting asks, indexed to find those that one returned lease would serve."""

    def __init__(self, state: State, waiting: list[_Rival]) -> None:
        self._state, self.waiting = state, waiting
        # Groups of several bundles are left out. One lease is not enough for them, so it would only
        # be granted straight back.
        singles = (pair for pair in waiting if len(pair[0].shapes) == 1)
        position = state.shares.position
        ordered = sorted((position(demand), ask, demand) for ask, demand in singles)
        self._singles = [(ask, demand) for _, ask, demand in ordered]
        self._positions = [each for each, _, _ in ordered]
        self._index = ShapeIndex([ask.shapes[0] for ask, _ in self._singles])
        self._fitting: dict[tuple[str | BundleKey, Allocation], int] = {}
        # A job's backlogs with one ask and priority differ only in their ranks.
        self._positions_of_alike: dict[tuple[ShareKey, Ask, int], ServicePosition] = {}

    def ahead_of(self, backlog: Backlog) -> int:
        """Return a bitmask of the rivals that may outrank this backlog.

        It can over-include, so callers check again.
        """
        key = backlog.share_key, backlog.ask, backlog.priority
        if (alike := self._positions_of_alike.get(key)) is None:
            alike = self._positions_of_alike[key] = self._state.shares.position(backlog)
        position = *alike[:-1], rank_of_next_task(backlog)
        return (1 << bisect_left(self._positions, position)) - 1

    def with_use_for(self, lease: Lease, among: int) -> list[_Rival]:
        """Return the rivals in the bitmask `among` that may fit if the lease were given back."""
        key = lease.bundle or lease.node_id, lease.allocation
        if (mask := self._fitting.get(key)) is None:
            mask = self._fitting[key] = self._index.fitting(_free_without(self._state, lease))
        return [self._singles[at] for at in positions(mask & among)] if mask & among else []


class _Claims:
    """The claims that waiting demand has on task leases, worked out for one review."""

    def __init__(
        self, state: State, reasons: ReasonsById, passed_over: list[Demand], now_ms: int
    ) -> None:
        self.state, self.passed_over, self.held = state, passed_over, HeldCapacity(state)
        self._shares, self._now_ms = state.shares, now_ms
        # By demand id: how many leases this review has recalled for its share.
        self._recalled_for = Counter[str]()
        capped: list[_Rival] = []
        by_group: dict[str, list[_Rival]] = {}
        for ask, first in state.waiting.firsts(state.usage):
            if all(reason.outlook is Outlook.NEVER for reason in reasons[first.id]):
                continue
            if allows(state, ask):
                by_group.setdefault(_group_of(ask), []).append((ask, first))
            else:
                capped.append((ask, first))
        self._rivals = {id: _Rivals(state, waiting) for id, waiting in by_group.items()}
        self._capped = _Rivals(state, capped)
        self._last_passed = max((each.passed_since.sequence for each in passed_over), default=0)
        self._named_node_ids = ids_in(s for demand in passed_over for s in demand.ask.shapes)
        self._equal_nodes: dict[str, Node] = {}

    def on(self, backlog: Backlog) -> list[_Claim]:
        """Return only the claims that could apply to a backlog's leases, which is often none."""
        group_id = _group_of(backlog.ask)
        rivals, claimant = self._rivals.get(group_id), self.held.claimant
        claims: list[_Claim] = []
        if self._is_over_its_limit(backlog):
            claims.append(lambda _: _OVER_QUEUE_LIMIT)
        if claimant and not group_id and self.held.binds(backlog):
            claims.append(partial(self._for_the_hold, claimant))
        if rivals and not backlog.wanted:
            claims.append(partial(_for_an_idle_lease, rivals))
        elif rivals and (ahead := rivals.ahead_of(backlog)):
            claims.append(partial(self._for_resources, rivals, ahead, backlog))
        if backlog.ask.accounts and self._capped.waiting:
            claims.append(partial(self._for_cap, self._capped.ahead_of(backlog), backlog))
        if not group_id and self.passed_over:
            claims.append(partial(self._to_probe, backlog))
        return claims

    def _is_over_its_limit(self, backlog: Backlog) -> bool:
        """True if its queue holds more than its limit, as when that has been lowered."""
        limits = allowances(self.state, filter(queue_of, backlog.ask.accounts)).values()
        amounts = backlog.ask.to_run.amounts
        return any(left.amounts.get(name, 0) < 0 for left in limits for name, _ in amounts)

    @memoized
    def _goes_before(self, demand_id: str, backlog_id: str) -> bool:
        demand, backlog = self.state.demand(demand_id), self.state.backlogs[backlog_id]
        return demand is not None and self._shares.may_recall_from(demand, backlog)

    def _claim(self, demand: Demand, backlog: Backlog) -> Cause | None:
        """Claim a lease for a demand, unless enough have been for its share.

        Otherwise each task of a small job would cost a large one all of its leases.
        """
        if is_ordered_by_share(demand, backlog):
            pauses = min((self._now_ms - demand.passed_since.time_ms) // RECALL_PAUSE_MS, 20)
            if self._recalled_for[demand.id] >= demand.unmet * _RECALLS_PER_LEASE << pauses:
                return None
            self._recalled_for[demand.id] += 1
        return _wanted_by(demand)

    def _for_the_hold(self, claimant: Demand, lease: Lease) -> Cause | None:
        if not self._is_held(claimant, lease):
            return None
        return Cause(code=Cause.HELD_FOR_OTHER, subject=claimant.as_subject())

    def _is_held(self, claimant: Demand, lease: Lease) -> bool:
        """True if the lease has some of what the hold lacks, on its node or under its caps."""
        held, lacking = self.held, set()
        if lease.node_id not in held.allocations and not lease.accounts:
            return False
        if allocations := held.allocations.get(lease.node_id):
            free = self.state.nodes.live[lease.node_id].resources.copy()
            lacking = {name for each in allocations for name in free.take_what_is_free(each)}
        for left in allowances(self.state, held.accounts.intersection(lease.accounts)).values():
            cost = cost_of(claimant.ask)
            lacking |= {name for name, units in cost if left.amounts.get(name, units) < units}
        return any(name in lacking for name, _ in lease.amounts_in_use)

    def _for_resources(
        self, rivals: _Rivals, ahead: int, backlog: Backlog, lease: Lease
    ) -> Cause | None:
        """Claim a lease for a rival that goes first, and would fit in its place."""
        for ask, demand in rivals.with_use_for(lease, ahead):
            goes_first = _draws_on_same(ask, lease) and self._goes_before(demand.id, backlog.id)
            if goes_first and self._would_fit(ask, lease) and (why := self._claim(demand, backlog)):
                return why
        return None

    def _would_fit(self, ask: Ask | GroupAsk, lease: Lease) -> bool:
        return len(ask.shapes) == 1 and copies(_free_without(self.state, lease), ask.shapes[0]) > 0

    def _for_cap(self, ahead: int, backlog: Backlog, lease: Lease) -> Cause | None:
        """Claim a lease for a rival that goes first, and that it keeps over a cap."""
        if not (freed := self._freed_by(lease.accounts, lease.amounts_in_use)):
            return None
        if demand := self._first_that_fits(backlog.id):
            return self._claim(demand, backlog)
        for ask, demand in self._capped.with_use_for(lease, ahead):
            goes_first = ask in freed and self._goes_before(demand.id, backlog.id)
            if goes_first and self._would_fit(ask, lease):
                return self._claim(demand, backlog)
        return None

    @memoized
    def _freed_by(self, accounts: tuple[str, ...], held: _Amounts) -> dict[Ask | GroupAsk, Demand]:
        """Return the capped asks that one such lease alone keeps over their caps."""
        return {
            ask: demand
            for ask, demand in self._capped.waiting
            if times_allowed(allowances_after(self.state, ask.accounts, [(accounts, held)]), ask)
        }

    @memoized
    def _first_that_fits(self, backlog_id: str) -> Demand | None:
        """Return a demand that goes first, and lacks only a lease's worth of the backlog's cap."""
        backlog = self.state.backlogs[backlog_id]
        freed = self._freed_by(backlog.ask.accounts, backlog.ask.to_run.amounts)
        fitting = (demand for ask, demand in freed.items() if ask in self._capped_that_fit)
        return next(
            (demand for demand in fitting if self._goes_before(demand.id, backlog_id)), None
        )

    @cached_property
    def _capped_that_fit(self) -> set[Ask | GroupAsk]:
        """The capped asks that would fit on the running nodes as they are."""
        nodes = open_nodes(self.state, self.state.nodes.live)
        planned = [PlannedNodes(Origin.RUNNING, "", node.resources, node.id) for node in nodes]
        requests = [Request(ask, 1) for ask, _ in self._capped.waiting]
        results = assign_in_isolation(Problem(planned, NO_LAUNCHES, requests))
        return {
            request.ask for request, alone in zip(requests, results, strict=True) if alone.assigned
        }

    def _to_probe(self, backlog: Backlog, lease: Lease) -> Cause | None:
        """Claim a lease from before a passed demand's wait, to learn whether a hold could help.

        The lease may run one long task, which rules out a hold, or many short ones, which calls for
        one. Asking for it back shows which.
        """
        if lease.sequence >= self._last_passed:
            return None
        node = self.state.nodes.live[lease.node_id]
        if node.id not in self._named_node_ids:
            node = self._equal_nodes.setdefault(node.signature, node)
        for demand in self._passed_by(backlog.id, node.id):
            if lease.sequence < demand.passed_since.sequence:
                return _wanted_by(demand)
        return None

    @memoized
    def _passed_by(self, backlog_id: str, node_id: str) -> list[Demand]:
        """Return the demands that a backlog has passed, and that could use its lease there."""
        backlog = self.state.backlogs[backlog_id]
        suited = self._suited_to(backlog.ask.to_run.amounts, backlog.ask.accounts, node_id)
        return [demand for demand in suited if self._shares.may_hold_against(demand, backlog)]

    @memoized
    def _suited_to(self, held: _Amounts, accounts: tuple[str, ...], node_id: str) -> list[Demand]:
        """Return the passed demands that could use some of these amounts, on a node or cap."""
        empty, suited = self.state.nodes.live[node_id].empty, []
        for demand in self.passed_over:
            ask = demand.ask
            same_cap = any(id in ask.accounts for id in accounts)
            shapes = (shape for shape in set(ask.shapes) if same_cap or copies(empty, shape))
            if any(shape.amount(name) for shape in shapes for name, _ in held):
                suited.append(demand)
        return suited


def _for_an_idle_lease(rivals: _Rivals, lease: Lease) -> Cause | None:
    """Claim a lease whose backlog has no tasks, for any rival."""
    waiting = (demand for ask, demand in rivals.waiting if _draws_on_same(ask, lease))
    return _wanted_by(demand) if (demand := next(waiting, None)) else None


def _wanted_by(demand: Demand) -> Cause:
    return Cause(code=Cause.WANTED_BY_OTHER, subject=demand.as_subject())


def _group_of(ask: Ask | GroupAsk) -> str:
    """Return the id of the group whose bundle the ask names, or "" if it names none."""
    return ask.bundle.group_id if isinstance(ask, Ask) and ask.bundle else ""


def _free_without(state: State, lease: Lease) -> FreeResources:
    """Return what would be free on a lease's node or bundle if it were given back."""
    free = state.resources_of(lease).copy()
    lease.give_back(free)
    return free


def _draws_on_same(ask: Ask | GroupAsk, lease: Lease) -> bool:
    """True if both are outside groups, or if the ask may use the lease's bundle."""
    wanted = ask.bundle if isinstance(ask, Ask) else None
    if wanted is None or lease.bundle is None:
        return wanted is lease.bundle
    return wanted.group_id == lease.bundle.group_id and wanted.position in (
        ANY_BUNDLE,
        lease.bundle.position,
    )
