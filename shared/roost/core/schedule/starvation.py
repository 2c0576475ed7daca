"""Starts and ends the hold, which keeps a stream of other work from starving a demand.

Other work may pass a demand for a time. After that, what frees on the nodes of one placement, and
under its job's caps, is held for it. A review calls this, and emits the events that it returns.

There is at most one hold, as two could each keep part of what the other needs. Work that was ahead
of the demand is expected to stay, so nothing is held while such work is in the way: the resources
would only idle. Nor is anything held inside a bundle, where the group's owner decides what runs.
"""

from collections.abc import Iterator
from heapq import nsmallest

from roost.core.feasibility.evidence import ReasonsById, WaitReason
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.plan.inputs import assignable, running_and_starting
from roost.core.plan.problem import Request
from roost.core.schedule.clearing import Clearing, has_earlier_tasks
from roost.core.state.cluster import BusyHold, State
from roost.core.state.demands import Backlog, Demand
from roost.core.state.job_limits import allows
from roost.core.state.order import (
    hold_order,
    is_more_urgent,
    urgency,
)
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Event, HoldEnded, HoldStarted

# How long other work may pass a demand before a hold starts for it.
MAY_BE_PASSED_MS = 5_000
# The same for a demand whose share smaller tasks have, as no one recalled lease would serve it.
OWED_MAY_BE_PASSED_MS = 250
# A hold lapses if nothing in its way ends for this long, or for as long as the demand had waited
# if that is longer. Repeated holds thus outlast work of any length in the end.
MIN_HOLD_TIMEOUT_MS = 20_000
# The most demands that one review considers for the hold, as each costs a search.
MAX_CANDIDATES = 64
_LOOK_AGAIN_MS = 1000


class PassedOver:
    """The demands that a hold might help, in `hold_order`. Valid until the state next changes."""

    def __init__(self, state: State, reasons: ReasonsById) -> None:
        self._shares = state.shares
        running = [backlog for backlog in state.backlogs.values() if backlog.leases]
        self._last_served = self._last_of(running) if state.has_rival_jobs else []
        least_urgency: dict[str, int] = {}
        for backlog in running:
            least = least_urgency.get(backlog.queue, urgency(backlog))
            least_urgency[backlog.queue] = min(least, urgency(backlog))
        found = []
        for demands in (each for asks in state.waiting.by_job.values() for each in asks.values()):
            first, reason = demands[0], reasons[demands[0].id][0]
            if _task_leases(first) and (_is_busy(reason) or _is_capped(reason)):
                is_urgent = _is_busy(reason) and urgency(first) > least_urgency[first.queue]
                found += [first] if is_urgent or self._is_owed(first) else []
            if unserved := next((each for each in demands if not _task_leases(each)), None):
                reason = reasons[unserved.id][0]
                found += [unserved] if _is_busy(reason) or _is_capped(reason) else []
        self.demands: list[Demand] = nsmallest(MAX_CANDIDATES, found, key=hold_order)

    def due_ms(self, demand: Demand) -> int:
        """Return when a hold may start for one of the demands."""
        delay_ms = OWED_MAY_BE_PASSED_MS if self._is_owed(demand) else MAY_BE_PASSED_MS
        return demand.passed_since.time_ms + delay_ms

    def _is_owed(self, demand: Demand) -> bool:
        """True if the tasks of another job or queue have some of this demand's share."""
        return any(self._shares.is_owed_by(demand, backlog) for backlog in self._last_served)

    def _last_of(self, running: list[Backlog]) -> list[Backlog]:
        """Return the backlog that is last in the order, for each queue and set of resources."""
        last = {}
        for backlog in sorted(running, key=self._shares.position):
            if not backlog.ask.bundle:
                last[backlog.queue, *dict(backlog.ask.to_run.amounts)] = backlog
        return list(last.values())


def hold_events(
    state: State, reasons: ReasonsById, candidates: PassedOver, now_ms: int
) -> Iterator[Event]:
    """Yield the events that end, extend, start or replace the hold, if any is due."""
    hold = state.busy_hold
    claimant = state.demand(hold.demand_id) if hold else None
    if (
        hold
        and claimant
        and (events := _update_hold(state, hold, claimant, reasons[claimant.id][0], now_ms))
    ):
        yield from events
        return
    due = [demand for demand in candidates.demands if now_ms >= candidates.due_ms(demand)]
    clearing = Clearing(state, due)
    for demand in due:
        if claimant and not is_more_urgent(demand, claimant):
            continue
        if started := _hold_for(clearing, demand, reasons[demand.id][0]):
            if claimant:
                cause = Cause(code=Cause.OTHER_MORE_URGENT, subject=demand.as_subject())
                yield Event(hold_ended=HoldEnded(id=claimant.id, cause=cause))
            yield Event(hold_started=started)
            return


def hold_times(state: State, candidates: PassedOver, now_ms: int) -> list[int]:
    """Return the times at which a hold could start or lapse with no event to show it."""
    hold = state.busy_hold
    claimant = state.demand(hold.demand_id) if hold else None
    times = [candidates.due_ms(demand) for demand in candidates.demands]
    if hold and claimant:
        times.append(_lapse_ms(hold, claimant))
    # A steady stream gets through its earlier tasks with no change in its count, and so no event.
    running = [
        b
        for b in state.backlogs.values()
        if b.leases and state.leader_local.oldest_us(b) is not None
    ]
    if any(has_earlier_tasks(state, b, d) for d in candidates.demands for b in running):
        times.append(now_ms + _LOOK_AGAIN_MS)
    return times


def _task_leases(demand: Demand) -> int:
    return len(demand.leases) if isinstance(demand, Backlog) else 0


def _is_busy(reason: WaitReason) -> bool:
    return reason.plain.code in (ReasonCode.BUSY, ReasonCode.QUEUE_SHARE)


def _is_capped(reason: WaitReason) -> bool:
    is_cap = reason.plain.code in (ReasonCode.JOB_LIMIT, ReasonCode.QUEUE_LIMIT)
    return is_cap and reason.outlook is Outlook.QUEUED


def _lapse_ms(hold: BusyHold, claimant: Demand) -> int:
    return hold.progress_ms + max(
        hold.started.time_ms - claimant.waiting_since_ms, MIN_HOLD_TIMEOUT_MS
    )


def _update_hold(
    state: State, hold: BusyHold, claimant: Demand, reason: WaitReason, now_ms: int
) -> list[Event]:
    """End the hold that there is, or extend it from a cap to nodes. Empty if it stays as it is."""
    # A hold under a cap stays while the demand's node starts, or the cap would fill again.
    if not hold.allocations and reason.outlook is Outlook.COMING:
        return []
    if now_ms >= (lapse_ms := _lapse_ms(hold, claimant)):
        cause = Cause(code=Cause.HOLD_LAPSED, duration_ms=lapse_ms - hold.progress_ms)
        return [Event(hold_ended=HoldEnded(id=claimant.id, cause=cause, lapsed=True))]
    if _is_capped(reason) or (hold.allocations and _is_busy(reason)):
        return []
    ended = HoldEnded(
        id=claimant.id, cause=Cause(code=Cause.REASON_CHANGED, reason_code=reason.code)
    )
    if _is_busy(reason) and (extended := _hold_for(Clearing(state, [claimant]), claimant, reason)):
        return [Event(hold_ended=ended), Event(hold_started=extended)]
    # The hold itself may be what changed the reason. Ending it as lapsed restarts the time for
    # which the demand may be passed, so that the next hold does not start at once.
    ended.lapsed = bool(hold.accounts) or now_ms < hold.started.time_ms + MAY_BE_PASSED_MS
    return [Event(hold_ended=ended)]


def _hold_for(clearing: Clearing, demand: Demand, reason: WaitReason) -> HoldStarted | None:
    """Return a hold for a demand, or None if it would not run even once that had cleared a way."""
    state = clearing.state
    if not allows(state, demand.ask) and not clearing.is_under_caps(demand):
        return None
    if _is_capped(reason) and assignable(
        state, Request(demand.ask, 1), running_and_starting(state)
    ):
        return HoldStarted(id=demand.id)
    places = clearing.placement(demand)
    return HoldStarted(id=demand.id, places=places) if places else None
