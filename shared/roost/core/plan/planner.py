"""The planner: the best of the last plan, the greedy plan, and what the solver finds."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from roost.core.fit.group_search import Supply
from roost.core.plan.in_isolation import seats_alone
from roost.core.plan.items import Dealer, Filling, Item, confirmed, items_of, limits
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


class _Merit(NamedTuple):
    """Lowest is best."""

    unseated: list[int]
    reluctant_nodes: int
    cost: int
    starting_nodes: int


class _Source(NamedTuple):
    """What a solver's bin stands for: a type to buy, or equal lots that are at hand."""

    lots: list[PlannedNodes]
    supply: Supply | None = None


def plan_cheapest(problem: Problem) -> Plan:
    """Equal merit goes to the last plan, so that the cluster launches what was planned at first."""
    merit = partial(_merit, problem)
    start = Packing(problem)
    lots, left = start.lots, list(start.left)
    best, settled = start.finish(), False
    if problem.earmarked:
        packing = Packing(problem).follow(problem.earmarked)
        followed, last = list(packing.left), packing.finish()
        if not _buys_devices_for_room(problem, last, best):
            settled = packing.followed_all and followed == packing.left
            best = min(last, best, key=merit)
    if settled or not any(left):
        return best
    if not any(possible := _possible(problem, left, best)):
        return best
    best = _improved(problem, lots, left, possible, best)
    if _run_seated(left, possible, best) == sum(possible):
        return best
    # The caps cannot hold it all: seat the longest run of the oldest work, then cut the cost.
    too_long, run = sum(possible), _run_seated(left, possible, best) + 1
    for _ in range(_MAX_BISECTIONS):
        if run >= too_long:
            break
        best = _improved(problem, lots, left, _oldest(possible, run), best, at_any_cost=True)
        if (seated := _run_seated(left, possible, best)) < run:
            too_long = run
        run = min(2 * seated + 1, max((seated + too_long) // 2, seated + 1))
    return _improved(problem, lots, left, _seated(left, best), best)


def _merit(problem: Problem, plan: Plan) -> _Merit:
    bought = new_nodes(plan.lots) - new_nodes(problem.lots)
    supplies = problem.stock.supplies
    return _Merit(
        plan.unseated,
        sum(bought[supply.node_type] for supply in supplies if supply.penalty),
        sum(bought[supply.node_type] * supply.cost for supply in supplies),
        sum(bool(lot.seats) for lot in plan.lots if lot.origin is Origin.STARTING),
    )


def _avoided(problem: Problem, plan: Plan) -> list[set[str]]:
    """For each want, the types with devices that must not be bought to seat what the plan left."""
    thrift, pairs = problem.thrift, zip(problem.wants, plan.unseated, strict=True)
    return [thrift.avoids(ask) if thrift and unseated else set() for (ask, _), unseated in pairs]


def _buys_devices_for_room(problem: Problem, plan: Plan, other: Plan) -> bool:
    """Whether a plan spends more on devices than the other, and gains only work that uses none."""
    avoided = _avoided(problem, other)
    names = set().union(*avoided)

    def spent(each: Plan) -> int:
        bought = new_nodes(each.lots)
        return sum(
            bought[s.node_type] * s.cost for s in problem.stock.supplies if s.node_type in names
        )

    def the_rest(each: Plan) -> list[int]:
        return [count for count, avoids in zip(each.unseated, avoided, strict=True) if not avoids]

    return (
        spent(plan) > spent(other)
        and _merit(problem, plan).cost > _merit(problem, other).cost
        and the_rest(plan) >= the_rest(other)
    )


def _better(problem: Problem, best: Plan, plan: Plan) -> Plan:
    if _buys_devices_for_room(problem, plan, best):
        return best
    return min(best, plan, key=partial(_merit, problem))


def _seated(left: list[int], plan: Plan) -> list[int]:
    return [count - unseated for count, unseated in zip(left, plan.unseated, strict=True)]


def _possible(problem: Problem, left: list[int], greedy: Plan) -> list[int]:
    """How many of each want are left, but none of those that could not be seated even alone."""
    doubtful = [want for want, done in enumerate(_seated(left, greedy)) if left[want] and not done]
    singly = [problem.wants[want]._replace(times=1) for want in doubtful]
    seats = seats_alone(Problem(problem.lots, problem.stock, singly, thrift=problem.thrift))
    hopeless = {want for want, alone in zip(doubtful, seats, strict=True) if not alone.seated}
    return [0 if want in hopeless else count for want, count in enumerate(left)]


def _oldest(counts: list[int], run: int) -> list[int]:
    before = accumulate(counts, initial=0)
    return [min(count, max(run - ahead, 0)) for count, ahead in zip(counts, before, strict=False)]


def _run_seated(left: list[int], goal: list[int], plan: Plan) -> int:
    """How much of the goal, oldest first, comes before the first that the plan leaves out."""
    run = 0
    for wanted, seated in zip(goal, _seated(left, plan), strict=True):
        if seated < wanted:
            return run + seated
        run += wanted
    return run


def _improved(
    problem: Problem,
    lots: list[PlannedNodes],
    left: list[int],
    goal: list[int],
    best: Plan,
    at_any_cost: bool = False,
) -> Plan:
    """`best`, unless the solver does better when it aims to seat so many of each want."""
    for plan in _solved(problem, lots, left, goal, best):
        best = _better(problem, best, plan)
        if at_any_cost and _run_seated(left, goal, best) == sum(goal):
            break
    return best


def _solved(
    problem: Problem, lots: list[PlannedNodes], left: list[int], counts: list[int], best: Plan
) -> Iterator[Plan]:
    """Better and better plans, until one is as good as the lower bound allows."""
    pairs = zip(problem.wants, counts, strict=True)
    bundles = sum(len(ask.bundles) * n for (ask, _), n in pairs if isinstance(ask, GroupAsk))
    if bundles > MAX_BUNDLES_SOLVED or not (items := _chosen(items_of(problem.wants, counts))):
        return
    met = _run_seated(left, counts, best) == sum(counts)
    sources = _sources(problem, lots, items, best, met)
    if _is_simple(problem, items, sources, best, met):
        return
    # Loading HiGHS takes a tenth of a second, which simple cases are spared.
    from roost.core.plan.solver import TOLERANCE, Solver

    bins = _bins(items, sources)
    solver = Solver(bins, [item.count for item in items], problem.stock.nodes)
    if (relaxed := solver.relax()) is None:
        return
    bound, bulk = relaxed
    rounded = Packing(problem).follow(_earmarked(items, sources, bulk)).finish()
    yield rounded
    best = _better(problem, best, rounded)
    met = _run_seated(left, counts, best) == sum(counts)
    if not met or _merit(problem, best).cost > bound * (1 + TOLERANCE):
        for uses in solver.solve():
            yield Packing(problem).follow(_earmarked(items, sources, uses)).finish()


def _chosen(items: list[Item]) -> list[Item]:
    numerous = sorted(range(len(items)), key=lambda index: -items[index].count)[:MAX_ITEMS]
    return [items[index] for index in sorted(numerous)]


def _most(items: Sequence[Item], lot: PlannedNodes) -> Filling:
    """How many of each item the lot's room could take by itself."""
    counts = []
    for item in items:
        most = item.count
        if item.family:
            most = 0 if lot.id in item.family.barred else min(most, item.family.per_node)
        counts.append(item.put(lot.room, most)[1])
    return tuple(counts)


def _sources(
    problem: Problem, lots: list[PlannedNodes], items: list[Item], best: Plan, met: bool
) -> list[_Source]:
    stock, sources = problem.stock, []
    bought = new_nodes(best.lots) - new_nodes(problem.lots)
    avoided = set() if met else set().union(*_avoided(problem, best))
    for index, supply in enumerate(stock.supplies):
        replicas = stock.replicas_of(index)
        # A type that fails, or idle GPUs just to get more under a cap, only as far as greed went.
        if supply.penalty or supply.node_type in avoided:
            replicas = min(replicas, bought[supply.node_type] // supply.hosts)
        lot = PlannedNodes(Origin.NEW, supply.node_type, supply.room)
        if replicas and any(_most(items, lot)):
            sources.append(_Source([lot], supply._replace(replicas=replicas)))
    sources.sort(key=lambda source: not bought[source.lots[0].node_type])
    at_hand: dict[Hashable, list[PlannedNodes]] = {}
    # Whatever would fit a running node by itself is seated there, but a bundle may not be.
    bundles = any(seat.bundles for item in items for seat in item.takers[:1] + item.takers[-1:])
    for lot in sorted(lots, key=lambda lot: -lot.origin):
        if (bundles or lot.origin is not Origin.RUNNING) and any(most := _most(items, lot)):
            devices = tuple(tuple(sorted(row.values())) for row in lot.room.devices.values())
            key = lot.origin, lot.node_type, most, tuple(lot.room.free.values()), devices
            at_hand.setdefault(key, []).append(lot)
    return sources[:MAX_SUPPLIES] + [_Source(e) for e in list(at_hand.values())[:MAX_KINDS_AT_HAND]]


def _is_simple(
    problem: Problem, items: list[Item], sources: list[_Source], best: Plan, met: bool
) -> bool:
    """Whether the plan so far is plainly the best."""
    if not sources or len(items) == len(sources) == 1:
        return True
    if not met:
        return False
    bought = new_nodes(best.lots) - new_nodes(problem.lots)
    supplies = [source.supply for source in sources if source.supply]
    if not bought or len(supplies) < len(sources):
        return not bought
    return _merit(problem, best).cost <= min(supply.cost * supply.hosts for supply in supplies)


def _bins(items: list[Item], sources: list[_Source]) -> list["BinType"]:
    from roost.core.plan.solver import BinType

    costs = [source.supply.cost for source in sources if source.supply and source.supply.cost]
    nominal = min(costs, default=1) * _NOMINAL_COST
    return [
        BinType(
            cost=max(supply.cost if supply else 0, nominal),
            hosts=supply.hosts if supply else 1,
            replicas=supply.replicas if supply else sum(lot.nodes for lot in lots),
            bought=supply is not None,
            devices=max(map(len, lots[0].room.devices.values()), default=0),
            rows=limits(items, lots[0].room),
            most=_most(items, lots[0]),
            confirm=partial(confirmed, items, lots[0].room),
        )
        for lots, supply in sources
    ]


def _earmarked(
    items: list[Item], sources: list[_Source], uses: list["BinUse"]
) -> Iterator[PlannedNodes]:
    dealer = Dealer(items)
    unused = [iter(source.lots) for source in sources]
    # The nodes at hand first, so that a node that turns out to be spare is one not yet bought.
    for index, filling, count in sorted(uses, key=lambda use: sources[use.bin].supply is not None):
        lot = sources[index].lots[0]
        for nodes, seats in dealer.deal(filling, count):
            if lot.id:
                yield from (next(unused[index])._replace(seats=seats) for _ in range(nodes))
            else:
                yield lot._replace(nodes=nodes, seats=seats)
