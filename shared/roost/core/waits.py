"""How much of a demand waits for which reason, by what the log says. It plans nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from roost.core.demands import Demand, Floor
from roost.core.reasons import Code
from roost.core.state import State
from roost.core.why.explain import outside_the_queues


class Wait(NamedTuple):
    code: str
    outlook: str
    times: int


def waits(state: State, demand: Demand) -> Iterator[Wait]:
    """A new count alone is not logged, so the last reason takes up the difference.

    Work that is placed before the next review gets no reason, and so is not counted.
    """
    left = 1 if isinstance(demand, Floor) else demand.unmet
    found = False
    for place, reason in enumerate(demand.reasons, start=1):
        if reason.code == Code.PREPARING_ENV:
            times = reason.count
        else:
            times = left if place == len(demand.reasons) else min(reason.count, left)
            left -= times
        if times:
            found = True
            yield Wait(reason.code, reason.outlook, times)
    if not found:
        for outside in outside_the_queues(state, demand):
            yield Wait(outside.code, outside.outlook, outside.times)
