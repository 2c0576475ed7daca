"""Breaks deadlocks between half-placed groups: the younger give up their bundles to the older.

A review asks for the next yield, and carries it out once it is due.
"""

from typing import NamedTuple

from roost.core.feasibility.deadlocks import DeadlockDetector, half_placed
from roost.core.feasibility.evidence import ReasonsById
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.state.cluster import State
from roost.core.state.demands import Group

# A yield ends the work in a group's bundles, so a lost node first gets this long to come back.
_YIELD_DELAY_MS = {ReasonCode.DEADLOCK: 5_000, ReasonCode.LAUNCH_FAILING: 60_000}


class Yielding(NamedTuple):
    """Groups that must give up their bundles at `due_ms`, so that `to` can be placed."""

    groups: list[Group]
    to: Group
    due_ms: int


def next_yielding(state: State, reasons: ReasonsById) -> Yielding | None:
    """Find the oldest group that younger ones block, and the youngest that suffice to free it."""
    codes = {group.id: reasons[group.id][0].code for group in half_placed(state)}
    if len(codes) < 2 or not _YIELD_DELAY_MS.keys() & codes.values():
        return None
    asks = [
        ask
        for ask, queue in state.queues.items()
        if reasons[queue[0].id][0].outlook in (Outlook.STUCK, Outlook.QUEUED)
    ]
    # A group that can never be whole again is in the way like any other, so all are included.
    detector = DeadlockDetector(
        state, [*asks, *(group.ask for group in half_placed(state))], state.back_offs
    )
    stuck = [group for group in half_placed(state) if detector.is_stuck(group)]
    for index, group in enumerate(stuck):
        younger = {each.id: each for each in stuck[index + 1 :]}
        if (
            codes[group.id] in _YIELD_DELAY_MS
            and younger
            and detector.could_run(group.ask, younger)
        ):
            # Leave out each group that need not yield, trying the oldest first.
            for id in list(younger):
                if detector.could_run(group.ask, younger.keys() - {id}):
                    del younger[id]
            since_ms = max(each.waiting_since_ms for each in (group, *younger.values()))
            return Yielding(
                list(younger.values()), group, since_ms + _YIELD_DELAY_MS[codes[group.id]]
            )
    return None
