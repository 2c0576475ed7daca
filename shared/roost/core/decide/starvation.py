"""Other work may pass a demand for a time. Then the capacity that frees is held for it.

Work that was ahead of the demand is expected to stay, so nothing is held while such work is in the
way: the capacity would only idle. The hold clears what has passed the demand, from the nodes of
one placement and from under its job's caps.
"""

from collections.abc import Iterator, Mapping
from heapq import nsmallest

from roost.core.allowances import allowances_after, allows, times_allowed
from roost.core.busy_hold import comes_after
from roost.core.demands import Actor, Ask, Backlog, BundleKey, Demand, Group
from roost.core.fit import Room, copies
from roost.core.nodes import Lease, LeaseState, Node
from roost.core.placement import device_shares, open_nodes, search_on
from roost.core.reasons import Code, Outlook
from roost.core.scaling.plans import Want
from roost.core.scaling.present import running_and_starting, seatable
from roost.core.search import Placed
from roost.core.state import BusyHold, State
from roost.core.why.explain import Reason
from roost.core.why.phrases import duration
from roost.internal.events_pb2 import BundlePlaced, Event, HoldEnded, HoldStarted

MAY_BE_PASSED_MS = 5_000
# Or as long as the demand had waited, so that it outlasts work of any length in the end.
LEAST_PATIENCE_MS = 20_000
# Each costs a search.
MAX_CANDIDATES = 64
_LOOK_AGAIN_MS = 1000


def passed_over(state: State, reasons: Mapping[str, list[Reason]]) -> list[Demand]:
    """The demands that a hold might help: the most urgent, then the longest passed, first."""
    running = (backlog.priority for backlog in state.backlogs.values() if backlog.leases)
    least_priority, found = min(running, default=0), []
    for queue in state.queues.values():
        first = queue[0]
        urgent = _leases(first) and first.priority > least_priority
        if urgent and reasons[first.id][0].code is Code.BUSY:
            found.append(first)
        unserved = next((demand for demand in queue if not _leases(demand)), None)
        if unserved and reasons[unserved.id][0].code in (Code.BUSY, Code.JOB_LIMIT):
            found.append(unserved)
    # Not by age, or old classes of tasks could hand the one hold round among themselves.
    return nsmallest(MAX_CANDIDATES, found, key=lambda d: (-d.priority, d.passed_since, d.rank))


def hold_events(
    state: State, reasons: Mapping[str, list[Reason]], candidates: list[Demand], now_ms: int
) -> Iterator[Event]:
    hold = state.busy_hold
    holder = state.demand(hold.demand_id) if hold else None
    if hold and holder and (events := _follow(state, hold, holder, reasons[holder.id][0], now_ms)):
        yield from events
        return
    for demand in candidates:
        if holder and demand.priority <= holder.priority:
            return
        reason = reasons[demand.id][0]
        if now_ms >= _due_ms(demand) and (started := _hold_for(state, demand, reason)):
            if holder:
                detail = f"{demand.title} is more urgent"
                yield Event(hold_ended=HoldEnded(id=holder.id, detail=detail))
            yield Event(hold_started=started)
            return


def hold_times(state: State, candidates: list[Demand], now_ms: int) -> list[int]:
    """When a hold could start or lapse, with no event to show it."""
    hold = state.busy_hold
    holder = state.demand(hold.demand_id) if hold else None
    times = [*map(_due_ms, candidates), *([_lapse_ms(hold, holder)] if hold and holder else ())]
    # A steady stream gets through its earlier tasks with no change in its count.
    running = [
        b for b in state.backlogs.values() if b.leases and state.pulse.oldest_us(b) is not None
    ]
    if any(_has_earlier_tasks(state, b, d) for d in candidates for b in running):
        times.append(now_ms + _LOOK_AGAIN_MS)
    return times


def _leases(demand: Demand) -> int:
    return len(demand.leases) if isinstance(demand, Backlog) else 0


def _due_ms(demand: Demand) -> int:
    return demand.passed_since.time_ms + MAY_BE_PASSED_MS


def _lapse_ms(hold: BusyHold, holder: Demand) -> int:
    return hold.progress_ms + max(hold.started.time_ms - holder.waiting_since_ms, LEAST_PATIENCE_MS)


def _follow(
    state: State, hold: BusyHold, holder: Demand, reason: Reason, now_ms: int
) -> list[Event]:
    """End the hold that there is, or extend it from a cap to nodes. Empty if it stays as it is."""
    # Otherwise the cap would fill again while the node that was bought for the demand starts.
    if not hold.allocations and reason.outlook is Outlook.COMING:
        return []
    if now_ms >= (lapse_ms := _lapse_ms(hold, holder)):
        detail = f"nothing ended there for {duration(lapse_ms - hold.progress_ms)}"
        return [Event(hold_ended=HoldEnded(id=holder.id, detail=detail, lapsed=True))]
    if reason.code is Code.JOB_LIMIT or (hold.allocations and reason.code is Code.BUSY):
        return []
    ended = HoldEnded(id=holder.id, detail=f"its reason is now {reason.code}")
    if reason.code is Code.BUSY and (extended := _hold_for(state, holder, reason)):
        return [Event(hold_ended=ended), Event(hold_started=extended)]
    # The hold itself may be what changed the reason, and then the next would start at once.
    ended.lapsed = bool(hold.accounts) or now_ms < hold.started.time_ms + MAY_BE_PASSED_MS
    return [Event(hold_ended=ended)]


def _hold_for(state: State, demand: Demand, reason: Reason) -> HoldStarted | None:
    """None if the demand would not run even once all that has passed it had ended."""
    if not allows(state, demand.ask) and not _is_under_cleared_caps(state, demand):
        return None
    capped = reason.code is Code.JOB_LIMIT
    if capped and seatable(state, Want(demand.ask, 1), running_and_starting(state)):
        return HoldStarted(id=demand.id)
    places = _placement(state, demand)
    return HoldStarted(id=demand.id, places=places) if places else None


def _placement(state: State, demand: Demand) -> list[BundlePlaced]:
    ask, shapes = demand.ask, set(demand.ask.shapes)
    nodes = open_nodes(state, state.nodes.live)
    nodes = [node for node in nodes if any(copies(node.empty, shape) for shape in shapes)]
    # Those with the least to wait for come first.
    nodes.sort(key=lambda node: len(node.leases) + len(node.bundles))
    found = search_on(ask, nodes, [_cleared(state, node, demand) for node in nodes])
    if not isinstance(found, Placed):
        return []
    positions = [0] if isinstance(ask, Ask) else state.groups.live[demand.id].unplaced
    return [
        BundlePlaced(index=i, node_id=nodes[spot.node].id, devices=device_shares(spot.allocation))
        for i, spot in zip(positions, found.spots, strict=True)
    ]


def _cleared(state: State, node: Node, demand: Demand) -> Room:
    """A node's room without the work that makes way for a demand."""
    room = node.room.copy()
    for lease in (state.leases[id] for id in node.leases):
        if _lease_makes_way(state, lease, demand):
            lease.give_back(room)
    for bundle in node.bundles:
        if _bundle_makes_way(state, bundle, demand):
            room.give(state.reservation(bundle).allocation)
    return room


def _is_under_cleared_caps(state: State, demand: Demand) -> bool:
    leases = (lease for lease in state.leases.values() if lease.accounts)
    ended = [(x.accounts, x.held) for x in leases if _lease_makes_way(state, x, demand)]
    ended += [
        (group.accounts, reservation.allocation.amounts)
        for group in state.groups.live.values()
        for position, reservation in group.placed.items()
        if group.accounts and _bundle_makes_way(state, BundleKey(group.id, position), demand)
    ]
    return times_allowed(allowances_after(state, demand.ask.accounts, ended), demand.ask) > 0


def _lease_makes_way(state: State, lease: Lease, demand: Demand) -> bool:
    holder = state.leasing(lease.demand_id) if lease.state is not LeaseState.REVOKED else None
    if lease.bundle or (isinstance(holder, Backlog) and _has_earlier_tasks(state, holder, demand)):
        return False
    return holder is None or _has_passed(holder, lease.sequence, demand)


def _has_earlier_tasks(state: State, backlog: Backlog, demand: Demand) -> bool:
    """A job may wait for what it submitted first, and so hang if a later demand shuts that out."""
    if backlog.job_id != demand.creator_id or backlog.priority < demand.priority:
        return False
    oldest_us = state.pulse.oldest_us(backlog) if backlog.leases else None
    return oldest_us is not None and oldest_us < _submitted_us(state, demand)


def _submitted_us(state: State, demand: Demand) -> int:
    by_its_home = demand.spec.submitted_us if isinstance(demand, Actor | Group) else None
    if isinstance(demand, Backlog):
        by_its_home = state.pulse.oldest_us(demand)
    return by_its_home or demand.waiting_since_ms * 1000


def _bundle_makes_way(state: State, bundle: BundleKey, demand: Demand) -> bool:
    group, reservation = state.groups.live[bundle.group_id], state.reservation(bundle)
    return reservation.ending or _has_passed(group, reservation.sequence, demand)


def _has_passed(holder: Demand, since_sequence: int, demand: Demand) -> bool:
    return since_sequence >= demand.passed_since.sequence and comes_after(holder, demand)
