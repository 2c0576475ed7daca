"""The entry to the words: hands the evidence of a reason to the module that words its kind.

The GCS leader calls it for the reasons that it logs, and the views for those that they show.
"""

from functools import cached_property
from typing import assert_never

from roost.core.explain import growth, inside_group, starting
from roost.core.explain.blocked import call_cycle, with_blocker
from roost.core.explain.busy import BusyWords, being_freed, held_for_others
from roost.core.explain.cause_words import cause_words
from roost.core.explain.crash_loop import crash_loop
from roost.core.explain.deadlock import deadlock
from roost.core.explain.drains import DrainWords
from roost.core.explain.impossible import impossible
from roost.core.explain.limits import LimitWords, behind_other_queues
from roost.core.explain.preemption import after_giving_way, guarantee_blocked, victims_leaving
from roost.core.feasibility.evidence import (
    BehindOtherQueues,
    BehindRunningCall,
    BlockedGuarantee,
    BuildingEnvironment,
    BundleInUse,
    BundleLacksLabels,
    CrashingActor,
    Evidence,
    Foreseen,
    GaveWay,
    GroupNotPlaced,
    HeldForOthers,
    InCallCycle,
    InConstructor,
    InDeadlock,
    InputNotReady,
    OverJobLimit,
    OverQueueLimit,
    ProvedImpossible,
    StoreIsFull,
    VictimsLeaving,
    WaitReason,
)
from roost.core.model.memo import memoized
from roost.core.model.reasons import ReasonCode, Wording
from roost.core.plan.forecast import Forecast
from roost.core.state.cluster import State
from roost.internal.events_pb2 import LoggedReason


class Explainer:
    """Words reasons, and each piece of evidence only once. Valid until the state next changes."""

    def __init__(self, state: State, now_ms: int) -> None:
        self._state, self._now_ms = state, now_ms

    def wording(self, reason: WaitReason) -> Wording:
        return self._wording(reason.code, reason.evidence)

    def explain(self, reason: WaitReason) -> LoggedReason:
        """Return the reason with its words, as the log and the API have it."""
        logged = reason.logged(self.wording(reason))
        if isinstance(reason.evidence, BuildingEnvironment):
            logged.free_text = starting.preparing_step(self._state, reason.evidence.leases)
        return logged

    @memoized
    def _wording(self, code: ReasonCode, evidence: Evidence) -> Wording:
        """Hand the evidence to the module that words its kind."""
        state, now_ms = self._state, self._now_ms
        match evidence:
            case Foreseen():
                return self._foreseen(code, evidence)
            case ProvedImpossible():
                return impossible(state, evidence)
            case StoreIsFull(words):
                return words
            case HeldForOthers():
                return held_for_others(evidence, now_ms)
            case OverJobLimit(ask):
                return self._limits.of_job(ask)
            case OverQueueLimit():
                return self._limits.of_queue(evidence)
            case BehindOtherQueues(busy):
                return behind_other_queues(state, evidence, self._foreseen(ReasonCode.BUSY, busy))
            case GaveWay(cause, now):
                return after_giving_way(cause, self.wording(now) if now else None)
            case VictimsLeaving(demand):
                return victims_leaving(state, demand, now_ms)
            case BlockedGuarantee(plain):
                return guarantee_blocked(state, evidence, self.wording(plain))
            case InDeadlock(detector, demand):
                return deadlock(detector, demand)
            case InCallCycle(cycles, lease_id):
                return call_cycle(state, cycles, lease_id)
            case GroupNotPlaced(group, reason):
                return inside_group.waiting_for_group(group, reason.code, self.wording(reason))
            case BundleInUse(ask, group, position):
                return inside_group.bundle_full(state, ask, group, position)
            case BundleLacksLabels(ask, group):
                return inside_group.bundle_lacks_labels(ask, group)
            case BuildingEnvironment(leases):
                return starting.preparing_env(state, leases, now_ms)
            case CrashingActor(actor):
                pause_ms = None if actor.restart_at_ms is None else actor.restart_at_ms - now_ms
                return crash_loop(actor.early_crashes, cause_words(actor.cause), pause_ms)
            case InputNotReady():
                return starting.INPUT_NOT_READY
            case InConstructor(actor, blocker):
                return with_blocker(state, starting.in_constructor(state, actor), blocker)
            case BehindRunningCall(reported, blocker):
                return with_blocker(state, Wording(reported.detail, reported.fix), blocker)
            case _:
                assert_never(evidence)

    def _foreseen(self, code: ReasonCode, evidence: Foreseen) -> Wording:
        """Word a code of the forecast, and name a drain if the demand waits for nodes in use."""
        forecast, index, planned = evidence.forecast, evidence.queue_index, evidence.planned
        ask = forecast.queues[index].ask
        if code is not ReasonCode.BUSY:
            words = growth.WORDINGS[code](forecast, ask, planned)
            if code is not ReasonCode.PLANNING or all(map(forecast.is_planned_now, planned)):
                return words
        elif planned and not forecast.after_back_off.plan.unassigned[index]:
            words = being_freed(ask)
        else:
            words = self._busy(forecast).wording(index)
        return self._drains.added_to(words, set(ask.shapes))

    @memoized
    def _busy(self, forecast: Forecast) -> BusyWords:
        return BusyWords(forecast)

    @cached_property
    def _drains(self) -> DrainWords:
        return DrainWords(self._state)

    @cached_property
    def _limits(self) -> LimitWords:
        return LimitWords(self._state)
