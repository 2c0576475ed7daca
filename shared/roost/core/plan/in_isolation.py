"""How much of each want could be seated if there were no other."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from roost.core.fit.index import FitIndex, positions
from roost.core.model.shapes import Strategy
from roost.core.plan.greedy import GreedyChooser, leases_that_fit
from roost.core.plan.packing import plan_greedily
from roost.core.plan.problem import Problem
from roost.core.state.demands import Ask


class InIsolation(NamedTuple):
    seated: int
    # The rest was not proved unseatable.
    gave_up: bool = False


def seats_alone(problem: Problem) -> Iterator[InIsolation]:
    """It looks at all the lots once, and plans each want on just those that it could need."""
    lots, stock = problem.lots, problem.stock
    shapes = (shape for want in problem.wants for shape in want.ask.shapes)
    sieve = FitIndex((lot.room for lot in lots), shapes)
    for_sale = any(map(stock.replicas_of, range(len(stock.supplies))))
    for want in problem.wants:
        ask, times = want
        if isinstance(ask, Ask):
            usable = [lots[at] for at in islice(positions(sieve.fitting(ask.place)), times)]
            if times == 1 or not (usable or for_sale):
                fits = any(leases_that_fit(lot.room, ask) for lot in usable)
                yield InIsolation(int(fits or (for_sale and _can_buy(problem, ask))))
                continue
        else:
            # With a lot for each bundle of each shape, one is always left over for it.
            most = times * len(ask.bundles) + len(ask.kept)
            enough = None if ask.strategy is Strategy.STRICT_PACK else most
            each = (islice(positions(sieve.fitting(shape)), enough) for shape in set(ask.bundles))
            usable = [lots[at] for at in sorted(set().union(*each))]
        plan = plan_greedily(Problem(usable, stock, [want], thrift=problem.thrift))
        yield InIsolation(times - sum(plan.unseated), bool(plan.gave_up))


def _can_buy(problem: Problem, ask: Ask) -> bool:
    shopper = GreedyChooser(problem.stock.supplies, ask, problem.waits_for(ask))
    return shopper.best_buy(problem.stock, 1) is not None
