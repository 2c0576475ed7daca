"""Of half-placed groups that block each other, the younger lets go."""

from typing import NamedTuple

from roost.core.feasibility.deadlocks import DeadlockDetector, half_placed
from roost.core.feasibility.evidence import ReasonsById
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.state.cluster import State
from roost.core.state.demands import Group

# Letting go ends the work in a group's bundles, so a lost node gets this long to come back.
_PATIENCE_MS = {ReasonCode.DEADLOCK: 5_000, ReasonCode.LAUNCH_FAILING: 60_000}


class Yielding(NamedTuple):
    groups: list[Group]
    to: Group
    due_ms: int


def next_yielding(state: State, reasons: ReasonsById) -> Yielding | None:
    """The oldest group that younger ones stop, and the fewest and youngest that must let go."""
    codes = {group.id: reasons[group.id][0].code for group in half_placed(state)}
    if len(codes) < 2 or not _PATIENCE_MS.keys() & codes.values():
        return None
    asks = [
        ask
        for ask, queue in state.queues.items()
        if reasons[queue[0].id][0].outlook in (Outlook.STUCK, Outlook.QUEUED)
    ]
    # One that can never be whole again is in the way like any other.
    knot = DeadlockDetector(
        state, [*asks, *(group.ask for group in half_placed(state))], state.back_offs
    )
    stuck = [group for group in half_placed(state) if knot.is_stuck(group)]
    for place, group in enumerate(stuck):
        younger = {each.id: each for each in stuck[place + 1 :]}
        if codes[group.id] in _PATIENCE_MS and younger and knot.could_run(group.ask, younger):
            for id in list(younger):
                if knot.could_run(group.ask, younger.keys() - {id}):
                    del younger[id]
            since_ms = max(each.waiting_since_ms for each in (group, *younger.values()))
            return Yielding(list(younger.values()), group, since_ms + _PATIENCE_MS[codes[group.id]])
    return None
