"""The planner: the best of the last plan, the greedy plan, and what the solver finds."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from roost.core.fit.group_search import Supply
from roost.core.plan.in_isolation import assign_in_isolation
from roost.core.plan.items import Item, ItemAssigner, Pattern, confirmed, items_of, limits
from roost.core.plan.packing import Packing
from roost.core.plan.problem import Origin, Plan, PlannedNodes, Problem, new_nodes
from roost.core.state.demands import GroupAsk

if TYPE_CHECKING:
    from roost.core.plan.solver import BinType, BinUse

# Past these, the solver gets the most numerous items and the first nodes, and the rest is greedy.
MAX_ITEMS = 32
MAX_KINDS_AT_HAND = 24
MAX_SUPPLIES = 48
MAX_BUNDLES_SOLVED = 20_000
# Of the cheapest node, so that no free type is bought without need, and no starting node kept.
_NOMINAL_COST = 1e-3
_MAX_BISECTIONS = 12


class _Score(NamedTuple):
    """Lowest is best."""

    unassigned: list[int]
    penalised_nodes: int
    cost: int
    starting_nodes: int


class _Source(NamedTuple):
    """What a solver's bin stands for: a type to buy, or equal lots that are at hand."""

    planned_nodes: list[PlannedNodes]
    supply: Supply | None = None


def plan_cheapest(problem: Problem) -> Plan:
    """Equal merit goes to the last plan, so that the cluster launches what was planned at first."""
    score = partial(_score, problem)
    start = Packing(problem)
    planned_nodes, left = start.planned_nodes, list(start.left)
    best, settled = start.finish(), False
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
    best = _improved(problem, planned_nodes, left, possible, best)
    if _prefix_assigned(left, possible, best) == sum(possible):
        return best
    # The caps cannot hold it all: seat the longest run of the oldest work, then cut the cost.
    too_long, run = sum(possible), _prefix_assigned(left, possible, best) + 1
    for _ in range(_MAX_BISECTIONS):
        if run >= too_long:
            break
        best = _improved(
            problem, planned_nodes, left, _oldest(possible, run), best, at_any_cost=True
        )
        if (assigned := _prefix_assigned(left, possible, best)) < run:
            too_long = run
        run = min(2 * assigned + 1, max((assigned + too_long) // 2, assigned + 1))
    return _improved(problem, planned_nodes, left, _assigned(left, best), best)


def _score(problem: Problem, plan: Plan) -> _Score:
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
    """For each want, the types with devices that must not be bought to seat what the plan left."""
    device_rule, pairs = problem.device_rule, zip(problem.requests, plan.unassigned, strict=True)
    return [
        device_rule.avoids(ask) if device_rule and unassigned else set()
        for (ask, _), unassigned in pairs
    ]


def _buys_unused_devices(problem: Problem, plan: Plan, other: Plan) -> bool:
    """Whether a plan spends more on devices than the other, and gains only work that uses none."""
    avoided = _avoided(problem, other)
    names = set().union(*avoided)

    def spent(each: Plan) -> int:
        bought = new_nodes(each.planned_nodes)
        return sum(
            bought[s.node_type] * s.cost for s in problem.budget.supplies if s.node_type in names
        )

    def the_rest(each: Plan) -> list[int]:
        return [count for count, avoids in zip(each.unassigned, avoided, strict=True) if not avoids]

    return (
        spent(plan) > spent(other)
        and _score(problem, plan).cost > _score(problem, other).cost
        and the_rest(plan) >= the_rest(other)
    )


def _better(problem: Problem, best: Plan, plan: Plan) -> Plan:
    if _buys_unused_devices(problem, plan, best):
        return best
    return min(best, plan, key=partial(_score, problem))


def _assigned(left: list[int], plan: Plan) -> list[int]:
    return [count - unassigned for count, unassigned in zip(left, plan.unassigned, strict=True)]


def _possible(problem: Problem, left: list[int], greedy: Plan) -> list[int]:
    """How many of each want are left, but none of those that could not be seated even alone."""
    doubtful = [
        request_index
        for request_index, done in enumerate(_assigned(left, greedy))
        if left[request_index] and not done
    ]
    singly = [problem.requests[request_index]._replace(times=1) for request_index in doubtful]
    assignments = assign_in_isolation(
        Problem(problem.planned_nodes, problem.budget, singly, device_rule=problem.device_rule)
    )
    hopeless = {
        request_index
        for request_index, alone in zip(doubtful, assignments, strict=True)
        if not alone.assigned
    }
    return [0 if request_index in hopeless else count for request_index, count in enumerate(left)]


def _oldest(counts: list[int], run: int) -> list[int]:
    before = accumulate(counts, initial=0)
    return [min(count, max(run - ahead, 0)) for count, ahead in zip(counts, before, strict=False)]


def _prefix_assigned(left: list[int], goal: list[int], plan: Plan) -> int:
    """How much of the goal, oldest first, comes before the first that the plan leaves out."""
    run = 0
    for wanted, assigned in zip(goal, _assigned(left, plan), strict=True):
        if assigned < wanted:
            return run + assigned
        run += wanted
    return run


def _improved(
    problem: Problem,
    planned_nodes: list[PlannedNodes],
    left: list[int],
    goal: list[int],
    best: Plan,
    at_any_cost: bool = False,
) -> Plan:
    """`best`, unless the solver does better when it aims to seat so many of each want."""
    for plan in _solved(problem, planned_nodes, left, goal, best):
        best = _better(problem, best, plan)
        if at_any_cost and _prefix_assigned(left, goal, best) == sum(goal):
            break
    return best


def _solved(
    problem: Problem,
    planned_nodes: list[PlannedNodes],
    left: list[int],
    counts: list[int],
    best: Plan,
) -> Iterator[Plan]:
    """Better and better plans, until one is as good as the lower bound allows."""
    pairs = zip(problem.requests, counts, strict=True)
    bundles = sum(len(ask.bundles) * n for (ask, _), n in pairs if isinstance(ask, GroupAsk))
    if bundles > MAX_BUNDLES_SOLVED or not (items := _chosen(items_of(problem.requests, counts))):
        return
    met = _prefix_assigned(left, counts, best) == sum(counts)
    sources = _sources(problem, planned_nodes, items, best, met)
    if _is_simple(problem, items, sources, best, met):
        return
    # Loading HiGHS takes a tenth of a second, which simple cases are spared.
    from roost.core.plan.solver import TOLERANCE, Solver

    bins = _bins(items, sources)
    solver = Solver(bins, [item.count for item in items], problem.budget.nodes)
    if (relaxed := solver.relax()) is None:
        return
    bound, bulk = relaxed
    rounded = Packing(problem).follow(_earmarked(items, sources, bulk)).finish()
    yield rounded
    best = _better(problem, best, rounded)
    met = _prefix_assigned(left, counts, best) == sum(counts)
    if not met or _score(problem, best).cost > bound * (1 + TOLERANCE):
        for uses in solver.solve():
            yield Packing(problem).follow(_earmarked(items, sources, uses)).finish()


def _chosen(items: list[Item]) -> list[Item]:
    numerous = sorted(range(len(items)), key=lambda index: -items[index].count)[:MAX_ITEMS]
    return [items[index] for index in sorted(numerous)]


def _most(items: Sequence[Item], planned: PlannedNodes) -> Pattern:
    """How many of each item the lot's room could take by itself."""
    counts = []
    for item in items:
        most = item.count
        if item.family:
            most = 0 if planned.id in item.family.barred else min(most, item.family.per_node)
        counts.append(item.put(planned.resources, most)[1])
    return tuple(counts)


def _sources(
    problem: Problem, planned_nodes: list[PlannedNodes], items: list[Item], best: Plan, met: bool
) -> list[_Source]:
    budget, sources = problem.budget, []
    bought = new_nodes(best.planned_nodes) - new_nodes(problem.planned_nodes)
    avoided = set() if met else set().union(*_avoided(problem, best))
    for index, supply in enumerate(budget.supplies):
        replicas = budget.replicas_of(index)
        # A type that fails, or idle GPUs just to get more under a cap, only as far as greed went.
        if supply.penalty or supply.node_type in avoided:
            replicas = min(replicas, bought[supply.node_type] // supply.hosts)
        planned = PlannedNodes(Origin.NEW, supply.node_type, supply.resources)
        if replicas and any(_most(items, planned)):
            sources.append(_Source([planned], supply._replace(replicas=replicas)))
    sources.sort(key=lambda source: not bought[source.planned_nodes[0].node_type])
    at_hand: dict[Hashable, list[PlannedNodes]] = {}
    # Whatever would fit a running node by itself is seated there, but a bundle may not be.
    bundles = any(
        assignment.bundles for item in items for assignment in item.takers[:1] + item.takers[-1:]
    )
    for planned in sorted(planned_nodes, key=lambda planned: -planned.origin):
        if (bundles or planned.origin is not Origin.RUNNING) and any(most := _most(items, planned)):
            devices = tuple(
                tuple(sorted(row.values())) for row in planned.resources.devices.values()
            )
            key = (
                planned.origin,
                planned.node_type,
                most,
                tuple(planned.resources.amounts.values()),
                devices,
            )
            at_hand.setdefault(key, []).append(planned)
    return sources[:MAX_SUPPLIES] + [_Source(e) for e in list(at_hand.values())[:MAX_KINDS_AT_HAND]]


def _is_simple(
    problem: Problem, items: list[Item], sources: list[_Source], best: Plan, met: bool
) -> bool:
    """Whether the plan so far is plainly the best."""
    if not sources or len(items) == len(sources) == 1:
        return True
    if not met:
        return False
    bought = new_nodes(best.planned_nodes) - new_nodes(problem.planned_nodes)
    supplies = [source.supply for source in sources if source.supply]
    if not bought or len(supplies) < len(sources):
        return not bought
    return _score(problem, best).cost <= min(supply.cost * supply.hosts for supply in supplies)


def _bins(items: list[Item], sources: list[_Source]) -> list["BinType"]:
    from roost.core.plan.solver import BinType

    costs = [source.supply.cost for source in sources if source.supply and source.supply.cost]
    nominal = min(costs, default=1) * _NOMINAL_COST
    return [
        BinType(
            cost=max(supply.cost if supply else 0, nominal),
            hosts=supply.hosts if supply else 1,
            replicas=supply.replicas if supply else sum(planned.nodes for planned in planned_nodes),
            bought=supply is not None,
            devices=max(map(len, planned_nodes[0].resources.devices.values()), default=0),
            rows=limits(items, planned_nodes[0].resources),
            most=_most(items, planned_nodes[0]),
            confirm=partial(confirmed, items, planned_nodes[0].resources),
        )
        for planned_nodes, supply in sources
    ]


def _earmarked(
    items: list[Item], sources: list[_Source], uses: list["BinUse"]
) -> Iterator[PlannedNodes]:
    assigner = ItemAssigner(items)
    unused = [iter(source.planned_nodes) for source in sources]
    # The nodes at hand first, so that a node that turns out to be spare is one not yet bought.
    for index, pattern, count in sorted(uses, key=lambda use: sources[use.bin].supply is not None):
        planned = sources[index].planned_nodes[0]
        for nodes, assignments in assigner.assign(pattern, count):
            if planned.id:
                yield from (
                    next(unused[index])._replace(assignments=assignments) for _ in range(nodes)
                )
            else:
                yield planned._replace(nodes=nodes, assignments=assignments)
