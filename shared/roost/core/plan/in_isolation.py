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
    assigned: int
    # The rest was not proved unseatable.
    gave_up: bool = False


def assign_in_isolation(problem: Problem) -> Iterator[InIsolation]:
    """It looks at all the lots once, and plans each want on just those that it could need."""
    planned_nodes, budget = problem.planned_nodes, problem.budget
    shapes = (shape for request_index in problem.requests for shape in request_index.ask.shapes)
    fit_index = FitIndex((planned.resources for planned in planned_nodes), shapes)
    for_sale = any(map(budget.replicas_of, range(len(budget.supplies))))
    for request_index in problem.requests:
        ask, times = request_index
        if isinstance(ask, Ask):
            usable = [
                planned_nodes[at]
                for at in islice(positions(fit_index.fitting(ask.to_place)), times)
            ]
            if times == 1 or not (usable or for_sale):
                fits = any(leases_that_fit(planned.resources, ask) for planned in usable)
                yield InIsolation(int(fits or (for_sale and _can_buy(problem, ask))))
                continue
        else:
            # With a lot for each bundle of each shape, one is always left over for it.
            most = times * len(ask.bundles) + len(ask.kept)
            enough = None if ask.strategy is Strategy.STRICT_PACK else most
            each = (
                islice(positions(fit_index.fitting(shape)), enough) for shape in set(ask.bundles)
            )
            usable = [planned_nodes[at] for at in sorted(set().union(*each))]
        plan = plan_greedily(
            Problem(usable, budget, [request_index], device_rule=problem.device_rule)
        )
        yield InIsolation(times - sum(plan.unassigned), bool(plan.gave_up))


def _can_buy(problem: Problem, ask: Ask) -> bool:
    chooser = GreedyChooser(problem.budget.supplies, ask, problem.waits_for(ask))
    return chooser.best_buy(problem.budget, 1) is not None
