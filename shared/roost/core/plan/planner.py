"""The cost-minimising planner, which picks the best of the last, greedy and solver's plans.

Throughout, `left` has the count of each request that does not fit on the running nodes, and a
*goal* has the counts that the solver is asked to assign. A *prefix* of a goal is its first so many
leases and groups, in the order of the requests. Work *can wait* if it has plain types to wait for,
as `device_nodes` defines them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, compress
from typing import NamedTuple

from roost.core.fit.group_search import NO_LAUNCHES
from roost.core.plan.in_isolation import assign_in_isolation
from roost.core.plan.items import Item, items_of
from roost.core.plan.packing import Packing, plan_greedily
from roost.core.plan.problem import Origin, Plan, PlannedNodes, Problem, Request, new_nodes
from roost.core.plan.sources import Source, bin_types, most_numerous, proposed_nodes, sources_for
from roost.core.state.demands import GroupAsk

# With more bundles than this to assign, the solver is not run.
MAX_BUNDLES_SOLVED = 20_000
_MAX_BISECTIONS = 12


class _Score(NamedTuple):
    """How good a plan is. The fields are compared in order, and the lowest is best."""

    unassigned: list[int]
    penalised_nodes: int
    cost: int
    starting_nodes: int


def plan_cheapest(problem: Problem, may_solve: Callable[[int], bool] = lambda _: True) -> Plan:
    """Return the plan that serves the most of the oldest work, at the least cost that it finds.

    A tie goes to the last plan, so that the cluster launches what was planned at first. If the last
    plan still fits and the greedy pass adds nothing to it, the solver does not run. Nor does it if
    `may_solve` refuses the number of requests, by which a large simulation bounds its effort.
    """
    score = partial(_score, problem)
    start = Packing(problem)
    planned_nodes, left = start.planned_nodes, list(start.left)
    best, settled = start.finish(), False
    reaches_a_cap = not all(map(start.budget.replicas_of, range(len(start.budget.supplies))))
    if reaches_a_cap:
        best = _without_surplus_devices(problem, best)
    if problem.earmarked:
        packing = Packing(problem).follow(problem.earmarked)
        followed, last = list(packing.left), packing.finish()
        if not _buys_unused_devices(problem, last, best):
            settled = packing.followed_all and followed == packing.left
            best = min(last, best, key=score)
    if settled or not any(left):
        return best
    if not any(possible := _possible(problem, left, best)):
        return best
    if not may_solve(sum(map(bool, possible))):
        return best
    best = _improved(problem, planned_nodes, left, possible, best)
    if _prefix_assigned(left, possible, best) == sum(possible):
        return best
    # The caps cannot hold everything. Bisect for the longest prefix that fits, and then cut its
    # cost.
    too_long, prefix = sum(possible), _prefix_assigned(left, possible, best) + 1
    for _ in range(_MAX_BISECTIONS):
        if prefix >= too_long:
            break
        best = _improved(
            problem, planned_nodes, left, _oldest(possible, prefix), best, at_any_cost=True
        )
        if (assigned := _prefix_assigned(left, possible, best)) < prefix:
            too_long = prefix
        prefix = min(2 * assigned + 1, max((assigned + too_long) // 2, assigned + 1))
    return _improved(problem, planned_nodes, left, _assigned(left, best), best)


def _score(problem: Problem, plan: Plan) -> _Score:
    """Return the figures by which this plan is compared with others."""
    bought = new_nodes(plan.planned_nodes) - new_nodes(problem.planned_nodes)
    supplies = problem.budget.supplies
    return _Score(
        plan.unassigned,
        sum(bought[supply.node_type] for supply in supplies if supply.penalty),
        sum(bought[supply.node_type] * supply.cost for supply in supplies),
        sum(
            bool(planned.assignments)
            for planned in plan.planned_nodes
            if planned.origin is Origin.STARTING
        ),
    )


def _avoided(problem: Problem, plan: Plan) -> list[set[str]]:
    """Return, for each request, the types with devices not to buy for what a plan left of it."""
    device_rule, pairs = problem.device_rule, zip(problem.requests, plan.unassigned, strict=True)
    return [
        device_rule.avoids(ask) if device_rule and unassigned else set()
        for (ask, _), unassigned in pairs
    ]


def _spent_on(problem: Problem, node_types: set[str], planned_nodes: list[PlannedNodes]) -> int:
    """Return the cost of the new nodes that have one of these types."""
    bought, supplies = new_nodes(planned_nodes), problem.budget.supplies
    return sum(bought[s.node_type] * s.cost for s in supplies if s.node_type in node_types)


def _buys_unused_devices(problem: Problem, plan: Plan, other: Plan) -> bool:
    """True if a plan spends more on devices than the other, and gains only work that uses none."""
    avoided = _avoided(problem, other)
    names = set().union(*avoided)

    def other_work_unassigned(each: Plan) -> list[int]:
        return [count for count, avoids in zip(each.unassigned, avoided, strict=True) if not avoids]

    return (
        _spent_on(problem, names, plan.planned_nodes)
        > _spent_on(problem, names, other.planned_nodes)
        and _score(problem, plan).cost > _score(problem, other).cost
        and other_work_unassigned(plan) >= other_work_unassigned(other)
    )


def _without_surplus_devices(problem: Problem, plan: Plan) -> Plan:
    """Return the plan, or one without the device nodes that it buys only for work that can wait.

    If the other work needs fewer of the plan's device nodes, the plan is made again around it.
    """
    bought = new_nodes(plan.planned_nodes) - new_nodes(problem.planned_nodes)
    names = {s.node_type for s in problem.budget.supplies if s.resources.devices} & bought.keys()
    can_wait = [bool(problem.waits_for(ask)) for ask, _ in problem.requests] if names else []
    if not any(can_wait):
        return plan
    start, spent = Packing(problem), partial(_spent_on, problem, names)
    needed = min(_needed_nodes(problem, start, plan, can_wait), key=spent)
    if spent(needed) >= spent(plan.planned_nodes):
        return plan
    for planned in plan.planned_nodes:
        all_can_wait = all(can_wait[each.request_index] for each in planned.assignments)
        if planned.origin is Origin.NEW and all_can_wait and not planned.resources.devices:
            needed.append(planned)
    trimmed = start.follow(needed).finish()
    if trimmed.unassigned <= plan.unassigned:
        return min(plan, trimmed, key=partial(_score, problem))
    # The plan serves more of the older work, but may not take device nodes from their users for it.
    outcomes = zip(plan.unassigned, trimmed.unassigned, can_wait, strict=True)
    displaces = any(before > after for before, after, waits in outcomes if not waits)
    return trimmed if displaces or _buys_unused_devices(problem, plan, trimmed) else plan


def _needed_nodes(
    problem: Problem, start: Packing, plan: Plan, can_wait: list[bool]
) -> Iterator[list[PlannedNodes]]:
    """Yield ways to put just the work of a plan that cannot wait on that plan's nodes.

    The first leaves it where it is. The second packs it afresh, as the solver may have spread it.
    """
    in_place = []
    for planned in plan.planned_nodes:
        kept = tuple(each for each in planned.assignments if not can_wait[each.request_index])
        if kept and planned.origin is not Origin.RUNNING:
            in_place.append(planned._replace(assignments=kept))
    yield in_place
    counts = zip(problem.requests, _assigned(start.left, plan), can_wait, strict=True)
    requests = [Request(ask, 0 if waits else count) for (ask, _), count, waits in counts]
    nodes = [planned._replace(assignments=()) for planned in start.planned_nodes]
    bought = new_nodes(plan.planned_nodes) - new_nodes(problem.planned_nodes)
    for supply in sorted(problem.budget.supplies, key=lambda supply: -supply.cost):
        if count := bought[supply.node_type]:
            nodes.append(PlannedNodes(Origin.NEW, supply.node_type, supply.resources, nodes=count))
    packed = plan_greedily(Problem(nodes, NO_LAUNCHES, requests))
    if not any(packed.unassigned):
        yield [planned for planned in packed.planned_nodes if planned.assignments]


def _better(problem: Problem, best: Plan, plan: Plan) -> Plan:
    """Return the better of two plans. A tie goes to `best`."""
    if plan.unassigned < best.unassigned:
        plan = _without_surplus_devices(problem, plan)
    if _buys_unused_devices(problem, plan, best):
        return best
    return min(best, plan, key=partial(_score, problem))


def _assigned(left: list[int], plan: Plan) -> list[int]:
    """Return how much of what was `left` of each request a plan assigns."""
    return [count - unassigned for count, unassigned in zip(left, plan.unassigned, strict=True)]


def _possible(problem: Problem, left: list[int], greedy: Plan) -> list[int]:
    """Return `left`, with 0 for each request that could not be assigned even if it were alone."""
    doubtful = [
        index for index, done in enumerate(_assigned(left, greedy)) if left[index] and not done
    ]
    singly = [problem.requests[index]._replace(times=1) for index in doubtful]
    results = assign_in_isolation(
        Problem(problem.planned_nodes, problem.budget, singly, device_rule=problem.device_rule)
    )
    hopeless = {index for index, alone in zip(doubtful, results, strict=True) if not alone.assigned}
    return [0 if index in hopeless else count for index, count in enumerate(left)]


def _oldest(counts: list[int], length: int) -> list[int]:
    """Return the counts of the prefix of this length."""
    before = accumulate(counts, initial=0)
    return [
        min(count, max(length - ahead, 0)) for count, ahead in zip(counts, before, strict=False)
    ]


def _prefix_assigned(left: list[int], goal: list[int], plan: Plan) -> int:
    """Return the length of the longest prefix of a goal that a plan assigns in full."""
    length = 0
    for wanted, assigned in zip(goal, _assigned(left, plan), strict=True):
        if assigned < wanted:
            return length + assigned
        length += wanted
    return length


def _improved(
    problem: Problem,
    planned_nodes: list[PlannedNodes],
    left: list[int],
    goal: list[int],
    best: Plan,
    at_any_cost: bool = False,
) -> Plan:
    """Return `best`, or a better plan that the solver finds for a goal.

    With `at_any_cost`, it stops at the first plan that meets the goal.
    """
    for plan in _solved(problem, planned_nodes, left, goal, best):
        best = _better(problem, best, plan)
        if at_any_cost and _prefix_assigned(left, goal, best) == sum(goal):
            break
    return best


def _solved(
    problem: Problem,
    planned_nodes: list[PlannedNodes],
    left: list[int],
    goal: list[int],
    best: Plan,
) -> Iterator[Plan]:
    """Yield the solver's plans for a goal: the rounded relaxation, then integer solutions.

    It stops early if the best plan meets the goal at close to the lower bound.
    """
    pairs = zip(problem.requests, goal, strict=True)
    bundles = sum(len(ask.bundles) * n for (ask, _), n in pairs if isinstance(ask, GroupAsk))
    if bundles > MAX_BUNDLES_SOLVED or not (
        items := most_numerous(items_of(problem.requests, goal))
    ):
        return
    met = _prefix_assigned(left, goal, best) == sum(goal)
    # Where some work cannot wait for plain types, `_better` judges the devices that were bought.
    all_can_wait = all(problem.waits_for(r.ask) for r in compress(problem.requests, left))
    avoided = set().union(*_avoided(problem, best)) if all_can_wait and not met else set()
    sources = sources_for(problem, planned_nodes, items, best, avoided)
    if _is_simple(problem, items, sources, best, met):
        return
    # Loading HiGHS takes a tenth of a second, so simple cases return before this.
    from roost.core.plan.solver import TOLERANCE, Solver

    bins = bin_types(items, sources)
    solver = Solver(bins, [item.count for item in items], problem.budget.nodes)
    if (relaxed := solver.relax()) is None:
        return
    bound, rounded_down = relaxed
    rounded = Packing(problem).follow(proposed_nodes(items, sources, rounded_down)).finish()
    yield rounded
    best = _better(problem, best, rounded)
    met = _prefix_assigned(left, goal, best) == sum(goal)
    if not met or _score(problem, best).cost > bound * (1 + TOLERANCE):
        for uses in solver.solve():
            yield Packing(problem).follow(proposed_nodes(items, sources, uses)).finish()


def _is_simple(
    problem: Problem, items: list[Item], sources: list[Source], best: Plan, met: bool
) -> bool:
    """True if the solver is not worth running, because the plan so far is plainly the best."""
    if not sources or len(items) == len(sources) == 1:
        return True
    if not met:
        return False
    bought = new_nodes(best.planned_nodes) - new_nodes(problem.planned_nodes)
    supplies = [source.supply for source in sources if source.supply]
    if not bought or len(supplies) < len(sources):
        return not bought
    return _score(problem, best).cost <= min(supply.cost * supply.hosts for supply in supplies)
