"""A look at all that still waits: log the reasons that changed, and ask leases back."""

from collections.abc import Iterator

from roost.core import views
from roost.core.decide.turn import Turn
from roost.core.demands import Ask, Backlog, Demand, GroupAsk
from roost.core.fit import UNLIMITED, copies
from roost.core.nodes import Lease, LeaseState
from roost.core.reasons import Outlook
from roost.core.shapes import ANY_BUNDLE
from roost.core.state import State
from roost.core.why.explain import Reason, explain
from roost.internal.events_pb2 import Event, LeaseChanged, ReasonChanged


def review_waiting(turn: Turn) -> None:
    """It works everything out before its first event, so that a fault here changes nothing."""
    state, turn.cause = turn.state, "review"
    reasons = explain(state, turn.now_ms)
    for event in [*_changed_reasons(state, reasons), *_recalls(state, reasons)]:
        turn.emit(event)


def _changed_reasons(state: State, reasons: dict[str, list[Reason]]) -> Iterator[Event]:
    for id in [*reasons, *sorted(state.explained - reasons.keys())]:
        demand = state.demand(id)
        if demand and _differs(demand, reasons.get(id, [])):
            logged = [views.logged(reason) for reason in reasons.get(id, [])]
            yield Event(reason_changed=ReasonChanged(id=id, reasons=logged))


def _recalls(state: State, reasons: dict[str, list[Reason]]) -> Iterator[Event]:
    queued = {
        ask: queue[0]
        for ask, queue in state.queues.items()
        if any(reason.outlook is not Outlook.NEVER for reason in reasons[queue[0].id])
    }
    for backlog in state.backlogs.values():
        for lease in (state.leases[id] for id in sorted(backlog.leases)):
            if lease.state is LeaseState.GRANTED and (why := _claim(state, backlog, lease, queued)):
                yield Event(lease_recalled=LeaseChanged(id=lease.id, detail=why))


def _differs(demand: Demand, reasons: list[Reason]) -> bool:
    """Counts, holders and ages change all the time, so only a *never* is compared by its words."""
    if [(r.code, r.outlook) for r in reasons] != [(r.code, r.outlook) for r in demand.reasons]:
        return True
    return any(
        reason.outlook is Outlook.NEVER and reason.wording() != (logged.detail, logged.fix)
        for reason, logged in zip(reasons, demand.reasons, strict=True)
    )


def _claim(
    state: State, backlog: Backlog, lease: Lease, queued: dict[Ask | GroupAsk, Demand]
) -> str:
    """Why a home should stop reusing a lease, if it should."""
    if state.nodes.live[lease.node_id].drain and not lease.bundle:
        return "its node is draining"
    if lease.lent:
        return ""
    for ask, demand in queued.items():
        if demand is backlog or not _shares_room(ask, lease):
            continue
        if not backlog.wanted or (_is_ahead(demand, backlog) and _would_fit(state, ask, lease)):
            return f"{demand.title} waits for it"
    return ""


def _shares_room(ask: Ask | GroupAsk, lease: Lease) -> bool:
    wanted = ask.bundle if isinstance(ask, Ask) else None
    if wanted is None or lease.bundle is None:
        return wanted is lease.bundle
    return wanted.group_id == lease.bundle.group_id and wanted.position in (
        ANY_BUNDLE,
        lease.bundle.position,
    )


def _is_ahead(demand: Demand, backlog: Backlog) -> bool:
    # A backlog with nothing queued would reuse its lease for a task that is younger than any.
    return demand.rank < (backlog.rank if backlog.queued else backlog.rank._replace(age=UNLIMITED))


def _would_fit(state: State, ask: Ask | GroupAsk, lease: Lease) -> bool:
    """If this one lease were not enough, it would only be granted straight back."""
    room = state.room_of(lease).copy()
    lease.give_back(room)
    if isinstance(ask, Ask):
        return copies(room, ask.place) > 0
    return len(ask.bundles) == 1 and copies(room, ask.bundles[0]) > 0
