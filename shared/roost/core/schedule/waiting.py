"""A look at all that still waits: log the reasons that changed, and clear a way for it."""

from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from roost.core.explain.explainer import Reason, explain
from roost.core.fold.turn import Turn
from roost.core.model.reasons import Outlook
from roost.core.schedule.endings import yield_group
from roost.core.schedule.recalls import recalls
from roost.core.schedule.scheduler import schedule
from roost.core.schedule.starvation import hold_events, hold_times, passed_over
from roost.core.schedule.yields import next_yielding
from roost.core.state.cluster import State
from roost.core.state.demands import Demand
from roost.internal.events_pb2 import Event, ReasonChanged

# In one review, since every call waits behind it. The next takes up the rest.
MAX_RECALLS = 1000
_GIST = attrgetter("code", "outlook", "outside_queue", "task_name")


def review_waiting(turn: Turn) -> None:
    """It works everything out before its first event, so that a fault here changes nothing."""
    state, now_ms, turn.cause = turn.state, turn.now_ms, "review"
    reasons = explain(state, now_ms)
    starving, yielding = passed_over(state, reasons), next_yielding(state, reasons)
    holds = list(hold_events(state, reasons, starving, now_ms))
    times = hold_times(state, starving, now_ms) + ([yielding.due_ms] if yielding else [])
    recalled = list(islice(recalls(state, reasons, starving), MAX_RECALLS))
    for event in [*_changed_reasons(state, reasons), *recalled, *holds]:
        turn.emit(event)
    state.leader_local.review_ms = min((time for time in times if time > now_ms), default=None)
    due = yielding if yielding and yielding.due_ms <= now_ms else None
    if due:
        # One may end with a detached actor inside another.
        for group in (each for each in due.groups if each.unmet):
            yield_group(turn, group, f"it and {due.to.title} blocked each other")
    if holds or due:
        schedule(turn)
    if holds or due or len(recalled) == MAX_RECALLS:
        state.leader_local.review_ms = now_ms


def _changed_reasons(state: State, reasons: dict[str, list[Reason]]) -> Iterator[Event]:
    for id in [*reasons, *sorted(state.explained - reasons.keys())]:
        demand = state.demand(id)
        if demand and _differs(demand, reasons.get(id, [])):
            logged = [reason.logged() for reason in reasons.get(id, [])]
            yield Event(reason_changed=ReasonChanged(id=id, reasons=logged))


def _differs(demand: Demand, reasons: list[Reason]) -> bool:
    """Counts, holders and ages change all the time, so only a *never* is compared by its words."""
    if list(map(_GIST, reasons)) != list(map(_GIST, demand.reasons)):
        return True
    return any(
        reason.outlook is Outlook.NEVER and reason.wording() != (logged.detail, logged.fix)
        for reason, logged in zip(reasons, demand.reasons, strict=True)
    )
