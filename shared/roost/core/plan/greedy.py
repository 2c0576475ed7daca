"""The greedy choice of node types, for equal leases or for a group."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from roost.core.fit.group_search import LaunchBudget, Placed, Supply, Unplaced
from roost.core.fit.resources import UNLIMITED, FreeResources, copies
from roost.core.plan.device_nodes import wastes_devices
from roost.core.state.demands import Ask, GroupAsk


def leases_that_fit(free: FreeResources, ask: Ask) -> int:
    return (
        copies(free, ask.to_run) if ask.to_place == ask.to_run or copies(free, ask.to_place) else 0
    )


def _price(supply: Supply, per_node: int, leases: int) -> float:
    """The cost of one replica, for each of the leases that it would serve."""
    return supply.cost * supply.hosts / min(per_node * supply.hosts, leases)


class GreedyChooser:
    """For one ask, and a stock of these supplies that may shrink.

    Devices that the ask would not use are bought only if they are no dearer than the types that it
    `waits_for`, whether or not any of those is left to buy.
    """

    def __init__(self, supplies: Sequence[Supply], ask: Ask, waits_for: Collection[str]) -> None:
        self._per_node = {
            index: count
            for index, supply in enumerate(supplies)
            if supply.replicas or supply.node_type in waits_for
            if (count := leases_that_fit(supply.resources, ask))
        }
        self._plain = [index for index in self._per_node if supplies[index].node_type in waits_for]
        self._wastes_devices = [wastes_devices(supply.resources, ask.shapes) for supply in supplies]

    def best_buy(self, budget: LaunchBudget, leases: int) -> tuple[int, int] | None:
        """The supply to buy next, and how many replicas: as many as will be full, or else one."""
        supplies, per_node, prices = budget.supplies, {}, {}
        plain_price = min(
            (_price(supplies[index], self._per_node[index], leases) for index in self._plain),
            default=math.inf,
        )
        for index, count in self._per_node.items():
            supply = supplies[index]
            price = _price(supply, count, leases)
            if budget.replicas_of(index) and (
                price <= plain_price or not self._wastes_devices[index]
            ):
                per_node[index] = min(count, leases)
                prices[index] = supply.penalty, price, -min(count * supply.hosts, leases)
        if not per_node:
            return None
        # Where the cluster's cap would leave work over, larger nodes beat cheaper ones; but that
        # is no reason to buy GPUs for work that uses none.
        cheapest, enough = min(prices, key=prices.__getitem__), -(-leases // budget.nodes)
        *_, best = min(
            (-min(per_node[index], enough), price, index)
            for index, price in prices.items()
            if supplies[index].penalty == supplies[cheapest].penalty
            and self._wastes_devices[index] <= self._wastes_devices[cheapest]
        )
        filled = leases // (per_node[best] * supplies[best].hosts)
        return best, min(max(filled, 1), budget.replicas_of(best))


def search_under_device_rule(
    search: Callable[[LaunchBudget], Placed | Unplaced],
    budget: LaunchBudget,
    ask: Ask | GroupAsk,
    waits_for: Callable[[Ask | GroupAsk], Collection[str]],
) -> Placed | Unplaced:
    """Search for a group's placement, without the devices that only a cap would make it buy."""
    found = search(budget)
    if not (isinstance(found, Placed) and found.bought):
        return found
    shapes = list(set(ask.shapes))
    wasteful = {
        at for at, each in enumerate(budget.supplies) if wastes_devices(each.resources, shapes)
    }
    if wasteful.isdisjoint(found.bought) or not (plain := waits_for(ask)):
        return found
    lifted = (
        s._replace(replicas=UNLIMITED) if s.node_type in plain else s for s in budget.supplies
    )
    uncapped = search(LaunchBudget(tuple(lifted), UNLIMITED))
    chosen = uncapped.bought if isinstance(uncapped, Placed) else []
    if Counter(at for at in found.bought if at in wasteful) <= Counter(chosen):
        return found
    supplies = (
        each._replace(replicas=min(each.replicas, chosen.count(at))) if at in wasteful else each
        for at, each in enumerate(budget.supplies)
    )
    return search(budget._replace(supplies=tuple(supplies)))
