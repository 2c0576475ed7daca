"""Plans each request of a problem as if no other waited.

Callers use this to tell work that cannot get a node at all from work that only loses to others.
"""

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
    """How many leases or copies of one request could be assigned."""

    assigned: int
    # True if a search ended without proof that the rest does not fit.
    gave_up: bool = False


def assign_in_isolation(problem: Problem) -> Iterator[InIsolation]:
    """Yield the result for each request in turn.

    The nodes are indexed once, and each request is planned greedily on just those that it could
    need.
    """
    planned_nodes, budget = problem.planned_nodes, problem.budget
    shapes = (shape for request in problem.requests for shape in request.ask.shapes)
    fit_index = FitIndex((planned.resources for planned in planned_nodes), shapes)
    may_launch = any(map(budget.replicas_of, range(len(budget.supplies))))
    for request in problem.requests:
        ask, times = request
        if isinstance(ask, Ask):
            usable = [
                planned_nodes[at]
                for at in islice(positions(fit_index.fitting(ask.to_place)), times)
            ]
            if times == 1 or not (usable or may_launch):
                fits = any(leases_that_fit(planned.resources, ask) for planned in usable)
                if not fits and may_launch:
                    fits = _can_buy(problem, ask)
                yield InIsolation(1 if fits else 0)
                continue
        else:
            # If each shape has a node for every bundle, the other bundles cannot take them all.
            most = times * len(ask.bundles) + len(ask.kept)
            enough = None if ask.strategy is Strategy.STRICT_PACK else most
            each = (
                islice(positions(fit_index.fitting(shape)), enough) for shape in set(ask.bundles)
            )
            usable = [planned_nodes[at] for at in sorted(set().union(*each))]
        plan = plan_greedily(Problem(usable, budget, [request], device_rule=problem.device_rule))
        yield InIsolation(times - sum(plan.unassigned), bool(plan.gave_up))


def _can_buy(problem: Problem, ask: Ask) -> bool:
    chooser = GreedyChooser(problem.budget.supplies, ask, problem.waits_for(ask))
    return chooser.best_buy(problem.budget, 1) is not None
