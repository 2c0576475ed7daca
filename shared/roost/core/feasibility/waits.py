"""Counts how much of a demand waits for which reason, from the reasons in the log.

It plans nothing, so the metrics and the history can afford to ask about every demand.
"""

from collections.abc import Iterator
from typing import NamedTuple

from roost.core.feasibility.reasons import unqueued_reasons
from roost.core.state.cluster import State
from roost.core.state.demands import Demand, Floor


class Wait(NamedTuple):
    """The number of leases of one demand, or 1 for a group or floor, that wait for one reason."""

    code: str
    outlook: str
    times: int


def waits(state: State, demand: Demand) -> Iterator[Wait]:
    """Yield a demand's logged reasons with their counts brought up to date.

    A change in the count alone is not logged, so the last reason takes up the difference. Work
    that is placed before the next review gets no reason, and so is not counted.
    """
    left = 1 if isinstance(demand, Floor) else demand.unmet
    found = False
    queued = [reason for reason in demand.reasons if not reason.outside_queue]
    for reason in demand.reasons:
        if reason.outside_queue:
            times = reason.count
        else:
            times = left if reason is queued[-1] else min(reason.count, left)
            left -= times
        if times:
            found = True
            yield Wait(reason.code, reason.outlook, times)
    if not found:
        for outside in unqueued_reasons(state, demand):
            yield Wait(outside.code, outside.outlook, outside.times)
