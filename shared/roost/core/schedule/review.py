"""The policy half of a review: clears a way for what still waits after the scheduler's pass.

It recalls leases, starts and ends the hold, preempts, and has groups that block each other yield,
all by the codes of the reasons. Planning changes nothing, so a fault in it leaves the state whole.
"""

from itertools import islice
from typing import NamedTuple

from roost.core.feasibility.evidence import ReasonsById
from roost.core.fold.turn import Turn
from roost.core.schedule.endings import yield_group
from roost.core.schedule.guarantee_drains import (
    GuaranteeDrains,
    carry_out_drains,
    plan_guarantee_drains,
)
from roost.core.schedule.recalls import RECALL_PAUSE_MS, recalls
from roost.core.schedule.reclaims import Reclaims, carry_out_reclaims, plan_reclaims
from roost.core.schedule.scheduler import schedule
from roost.core.schedule.starvation import PassedOver, hold_events, hold_times
from roost.core.schedule.yields import Yielding, next_yielding
from roost.core.state.cluster import State
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Event

# The most in one review, since every call waits behind it. The next review takes up the rest.
MAX_RECALLS = 1000


class ReviewActions(NamedTuple):
    """What one review is to do."""

    recalls: list[Event]
    holds: list[Event]
    reclaims: Reclaims
    # The groups that must give up their bundles at once, if any.
    yielding: Yielding | None
    # When the next review is due, even if no event comes.
    next_review_ms: int | None
    drains: GuaranteeDrains = GuaranteeDrains()


def plan_actions(state: State, reasons: ReasonsById, now_ms: int) -> ReviewActions:
    """Work out the recalls, holds and yielding that the reasons call for, and the next review."""
    if state.leader_local.withholds_grants(now_ms):
        return ReviewActions([], [], Reclaims(), None, None)
    starving = PassedOver(state, reasons)
    holds = list(hold_events(state, reasons, starving, now_ms))
    recalled = list(islice(recalls(state, reasons, starving.demands, now_ms), MAX_RECALLS))
    times_ms = hold_times(state, starving, now_ms)
    if recalled and state.has_rival_jobs:
        # The leases may run long tasks, and then more must be recalled for a share.
        times_ms.append(now_ms + RECALL_PAUSE_MS)
    reclaims = plan_reclaims(state, reasons, now_ms)
    times_ms += reclaims.times_ms
    drains = plan_guarantee_drains(state, reasons, now_ms)
    if drains.start and reclaims.changes_anything:
        drains = GuaranteeDrains()
    times_ms += filter(None, (drains.lapse_ms, drains.warn_ms))
    # A preemption may serve or stop the very groups that block each other.
    yielding = None if reclaims.changes_anything else next_yielding(state, reasons)
    if yielding and yielding.due_ms > now_ms:
        times_ms.append(yielding.due_ms)
        yielding = None
    # Each of these changes the reasons, and a full batch may have left recalls out.
    if (
        holds
        or yielding
        or drains.cause
        or drains.spared
        or reclaims.changes_anything
        or len(recalled) == MAX_RECALLS
    ):
        return ReviewActions(recalled, holds, reclaims, yielding, now_ms, drains)
    next_review_ms = min((time_ms for time_ms in times_ms if time_ms > now_ms), default=None)
    return ReviewActions(recalled, holds, reclaims, None, next_review_ms, drains)


def carry_out(turn: Turn, actions: ReviewActions) -> None:
    """Emit the actions' events, and schedule again if they may have freed resources."""
    for event in (*actions.recalls, *actions.holds):
        turn.emit(event)
    carry_out_reclaims(turn, actions.reclaims)
    carry_out_drains(turn, actions.drains)
    if yielding := actions.yielding:
        for group in yielding.groups:
            # An earlier group's yield may have ended a detached actor that owned this one.
            if group.unmet:
                cause = Cause(code=Cause.BLOCKED_EACH_OTHER, subject=yielding.to.as_subject())
                yield_group(turn, group, cause)
    reopened = actions.drains.call_off or actions.drains.spared
    if actions.holds or yielding or reopened or actions.reclaims.changes_anything:
        schedule(turn)
    turn.state.leader_local.review_ms = actions.next_review_ms
