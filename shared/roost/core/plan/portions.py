"""Divides what the cluster-wide cap leaves among queues and jobs, when it cannot hold all work.

A plan serves each request whole, so the first long backlog would choose the type of every node.
Here the requests are served a *portion* at a time, in the order of service, to learn how much of
each is due. The planner then finds the cheapest nodes for that. `forecast` calls this.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from roost.core.fit.resources import UNLIMITED
from roost.core.plan.caps import most_of
from roost.core.plan.packing import Packing, plan_greedily
from roost.core.plan.problem import DemandQueue, Origin, Plan, Planner, Problem, Request, new_nodes
from roost.core.state.cluster import State
from roost.core.state.demands import Demand
from roost.core.state.order import Shares
from roost.core.state.usage import counted_cost
from roost.core.state.waiting import rehearse

# The largest cluster is cut into this many portions, and into a few more for each waiting job.
_PORTIONS = 32
_PORTIONS_PER_JOB = 4


def plan_fairly(
    state: State, queues: Sequence[DemandQueue], planner: Planner, problem: Problem
) -> Plan:
    """Return the planner's plan, unless jobs that ask for different things compete for the cap."""
    has_rivals = len(queues) > 1 and len(state.waiting.by_job) > 1
    if not (has_rivals and problem.budget.nodes and _is_cut_short(problem)):
        return planner(problem)
    fair = Packing(problem).take_portions(_portions(state, queues)).finish()
    outcomes = zip(problem.requests, fair.unassigned, strict=True)
    due = [Request(ask, times - unassigned) for (ask, times), unassigned in outcomes]
    cheapest = planner(problem._replace(requests=due))
    if any(cheapest.unassigned):
        return fair
    chosen = (x for x in cheapest.planned_nodes if x.assignments and x.origin is not Origin.RUNNING)
    # Cheaper nodes may leave room, in themselves or under the cap, which other work can still use.
    return Packing(problem).follow(chosen).finish()


def _is_cut_short(problem: Problem) -> bool:
    """True if the greedy plan leaves work over, and the cluster-wide cap refuses it more nodes."""
    plan = plan_greedily(problem)
    bought = new_nodes(plan.planned_nodes) - new_nodes(problem.planned_nodes)
    nodes_left = problem.budget.nodes - bought.total()
    return any(plan.unassigned) and any(
        supply.hosts > nodes_left and supply.replicas * supply.hosts > bought[supply.node_type]
        for supply in problem.budget.supplies
    )


def _portions(state: State, queues: Sequence[DemandQueue]) -> Iterator[tuple[int, int]]:
    """Yield the index of a demand queue, and how much more of it to serve.

    Shares are measured against the largest cluster that the caps allow. The present one may lack
    the resources altogether.
    """
    indexes, left = dict[str, int](), Counter[str]()
    for index, queue in enumerate(queues):
        if queue.earmarked_positions:
            yield index, 1
            continue
        for demand, count in zip(queue.demands, queue.counts, strict=True):
            indexes[demand.id], left[demand.id] = index, count
    asks = dict.fromkeys(queue.ask for queue in queues)
    names = {*state.usage.capacity, *(name for ask in asks for name, _ in counted_cost(ask))}
    largest = {n: max(most_of(state.spec, n), state.usage.capacity.get(n, 0)) for n in names}
    parts = _PORTIONS + _PORTIONS_PER_JOB * len(state.waiting.by_job)
    served = Counter[str]()

    def portion(demand: Demand, shares: Shares) -> int:
        cost = counted_cost(demand.ask)
        if not left[demand.id] or any(served[name] > largest[name] for name, _ in cost):
            return UNLIMITED
        sizes = [largest[name] // (parts * units) for name, units in cost]
        return max(min([*sizes, shares.leases_guaranteed(demand) or UNLIMITED]), 1)

    shares = Shares(state.spec, replace(state.usage, capacity=largest))
    for ask, demand, times in rehearse(state.waiting, shares, asks, portion):
        if times := min(times, left[demand.id]):
            left[demand.id] -= times
            served.update({name: units * times for name, units in counted_cost(ask)})
            yield indexes[demand.id], times
