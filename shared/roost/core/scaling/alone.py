"""How much of each want could be seated if there were no other."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from roost.core.demands import Ask
from roost.core.fit import Room
from roost.core.scaling.packing import plan_greedily
from roost.core.scaling.plans import Problem
from roost.core.scaling.shopping import leases_that_fit
from roost.core.shapes import Strategy
from roost.core.sieve import RoomSieve, positions


class Alone(NamedTuple):
    seated: int
    # The rest was not proved unseatable.
    gave_up: bool = False


def seats_alone(problem: Problem) -> Iterator[Alone]:
    """It looks at all the lots once, and plans each want on just those that it could need."""
    lots, stock = problem.lots, problem.stock
    shapes = (shape for want in problem.wants for shape in want.ask.shapes)
    sieve = RoomSieve((lot.room for lot in lots), shapes)
    for_sale = [supply.room for at, supply in enumerate(stock.supplies) if stock.replicas_of(at)]
    for want in problem.wants:
        ask, times = want
        if isinstance(ask, Ask):
            usable = [lots[at] for at in islice(positions(sieve.fitting(ask.place)), times)]
            if times == 1 or not (usable or for_sale):
                rooms: list[Room] = [*(lot.room for lot in usable), *for_sale]
                yield Alone(int(any(leases_that_fit(room, ask) for room in rooms)))
                continue
        else:
            # With a lot for each bundle of each shape, one is always left over for it.
            most = times * len(ask.bundles) + len(ask.kept)
            enough = None if ask.strategy is Strategy.STRICT_PACK else most
            each = (islice(positions(sieve.fitting(shape)), enough) for shape in set(ask.bundles))
            usable = [lots[at] for at in sorted(set().union(*each))]
        plan = plan_greedily(Problem(usable, stock, [want]))
        yield Alone(times - sum(plan.unseated), bool(plan.gave_up))
