"""Chooses the items and the nodes that the solver is given, and reads its solutions back.

A *source* is somewhere that items can go: a node type to buy, or equal nodes that run or start.
Each becomes one of the solver's bin types. `planner` calls this, and HiGHS is not loaded until
`bin_types` is called.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from roost.core.fit.group_search import Supply
from roost.core.plan.items import Item, ItemAssigner, Pattern, confirmed, limits
from roost.core.plan.problem import Origin, Plan, PlannedNodes, Problem, new_nodes

if TYPE_CHECKING:
    from roost.core.plan.solver import BinType, BinUse

# Past these limits the solver gets the most numerous items and the first sources, and the rest is
# planned greedily.
MAX_ITEMS = 32
MAX_EXISTING_KINDS = 24
MAX_SUPPLIES = 48
# What a free or existing node costs the solver, as a fraction of the cheapest priced node. It keeps
# the solver from using one without need.
_NOMINAL_COST = 1e-3


class Source(NamedTuple):
    """What one of the solver's bin types stands for: a type to buy, or equal nodes that exist."""

    planned_nodes: list[PlannedNodes]
    supply: Supply | None = None


def most_numerous(items: list[Item]) -> list[Item]:
    """Return the `MAX_ITEMS` most numerous items, in their order."""
    numerous = sorted(range(len(items)), key=lambda index: -items[index].count)[:MAX_ITEMS]
    return [items[index] for index in sorted(numerous)]


def _most(items: Sequence[Item], planned: PlannedNodes) -> Pattern:
    """Return how many of each item one of these nodes could take, if it took nothing else."""
    counts = []
    for item in items:
        most = item.count
        if item.family:
            most = 0 if planned.id in item.family.barred else min(most, item.family.per_node)
        counts.append(item.put(planned.resources, most)[1])
    return tuple(counts)


def sources_for(
    problem: Problem,
    planned_nodes: list[PlannedNodes],
    items: list[Item],
    best: Plan,
    avoided: set[str],
) -> list[Source]:
    """Return the node types and the existing nodes that the solver may put items on.

    `best` is the best plan so far, and `avoided` names the types whose devices would sit idle.
    """
    budget, sources = problem.budget, []
    bought = new_nodes(best.planned_nodes) - new_nodes(problem.planned_nodes)
    for index, supply in enumerate(budget.supplies):
        replicas = budget.replicas_of(index)
        # A type that fails, or one whose devices would sit idle, may be bought only as far as the
        # best plan buys it.
        if supply.penalty or supply.node_type in avoided:
            replicas = min(replicas, bought[supply.node_type] // supply.hosts)
        planned = PlannedNodes(Origin.NEW, supply.node_type, supply.resources)
        if replicas and any(_most(items, planned)):
            sources.append(Source([planned], supply._replace(replicas=replicas)))
    sources.sort(key=lambda source: not bought[source.planned_nodes[0].node_type])
    existing: dict[Hashable, list[PlannedNodes]] = {}
    # A lease that fits a running node is there already. A bundle may not be, as it needs its group.
    has_bundles = any(item.assignments[0].bundles or item.assignments[-1].bundles for item in items)
    for planned in sorted(planned_nodes, key=lambda planned: -planned.origin):
        if planned.origin is Origin.RUNNING and not has_bundles:
            continue
        if any(most := _most(items, planned)):
            free = planned.resources
            devices = tuple(tuple(sorted(row.values())) for row in free.devices.values())
            key = planned.origin, planned.node_type, most, tuple(free.amounts.values()), devices
            existing.setdefault(key, []).append(planned)
    kinds = list(existing.values())[:MAX_EXISTING_KINDS]
    return sources[:MAX_SUPPLIES] + [Source(equal) for equal in kinds]


def bin_types(items: list[Item], sources: list[Source]) -> list["BinType"]:
    """Return the solver's bin type for each source."""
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


def proposed_nodes(
    items: list[Item], sources: list[Source], uses: list["BinUse"]
) -> Iterator[PlannedNodes]:
    """Turn a solution into proposed assignments, for `Packing.follow`."""
    assigner = ItemAssigner(items)
    unused = [iter(source.planned_nodes) for source in sources]
    # Existing nodes go first, so that a node that turns out to be unneeded is one not yet bought.
    for index, pattern, count in sorted(uses, key=lambda use: sources[use.bin].supply is not None):
        planned = sources[index].planned_nodes[0]
        for nodes, assignments in assigner.assign(pattern, count):
            if planned.id:
                yield from (
                    next(unused[index])._replace(assignments=assignments) for _ in range(nodes)
                )
            else:
                yield planned._replace(nodes=nodes, assignments=assignments)
