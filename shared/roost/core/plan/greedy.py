"""Chooses which node type to buy next for one request, without regard to the other requests.

For leases that is the type with the lowest price per lease served, among those that meet their best
choice of labels. For a group, the group search chooses. Both keep to the rule in `device_nodes`.
`packing` calls this to make the greedy plan.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from roost.core.fit.group_search import LaunchBudget, Placed, Supply, Unplaced
from roost.core.fit.resources import UNLIMITED, FreeResources, copies
from roost.core.plan.device_nodes import wastes_devices
from roost.core.state.demands import Ask, GroupAsk


def leases_that_fit(free: FreeResources, ask: Ask) -> int:
    """Return how many leases of an ask fit into these resources."""
    if ask.to_place == ask.to_run or copies(free, ask.to_place):
        return copies(free, ask.to_run)
    return 0


def _price(supply: Supply, per_node: int, leases: int) -> float:
    """Return the cost of one replica, divided by the number of leases that it would serve."""
    return supply.cost * supply.hosts / min(per_node * supply.hosts, leases)


class GreedyChooser:
    """Picks supplies to buy for the leases of one ask, as the budget shrinks.

    A type with devices that the ask would not use is bought only if it is no dearer than the types
    that the ask `waits_for`, whether or not any of those is left to buy.
    """

    def __init__(self, supplies: Sequence[Supply], ask: Ask, waits_for: Collection[str]) -> None:
        # By the index of a supply: how many leases one of its nodes takes.
        self._per_node = {
            index: count
            for index, supply in enumerate(supplies)
            if supply.replicas or supply.node_type in waits_for
            if (count := leases_that_fit(supply.resources, ask))
        }
        self._plain = [index for index in self._per_node if supplies[index].node_type in waits_for]
        self._wastes_devices = [wastes_devices(supply.resources, ask.shapes) for supply in supplies]
        # By index too: which to buy first, whatever the price. One that has failed lately is last.
        any_of = ask.to_place.any_of
        self._standing = [
            (supply.penalty, any_of.rank(supply.resources.labels) if any_of else 0)
            for supply in supplies
        ]

    def best_buy(
        self, budget: LaunchBudget, leases: int, later: int | None = None
    ) -> tuple[int, int] | None:
        """Return the index of the supply to buy next and a number of replicas, or None.

        The number is that of the replicas which the leases would fill, and at least one. If they
        are only a portion, `later` says how many follow, and size counts before price.
        """
        now, leases = leases, leases + (later or 0)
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
                prices[index] = self._standing[index], price, -min(count * supply.hosts, leases)
        if not per_node:
            return None
        # Where the cluster's cap would leave work over, larger nodes beat cheaper ones; but that
        # is no reason to buy GPUs for work that uses none.
        cheapest = min(prices, key=prices.__getitem__)
        # How many leases each node must take, rounded up, for all of them to fit under that cap.
        enough = -(-leases // budget.nodes) if later is None else leases
        *_, best = min(
            (-min(per_node[index], enough), price, index)
            for index, price in prices.items()
            if self._standing[index] == self._standing[cheapest]
            and self._wastes_devices[index] <= self._wastes_devices[cheapest]
        )
        filled = now // (per_node[best] * supplies[best].hosts)
        return best, min(max(filled, 1), budget.replicas_of(best))


def search_under_device_rule(
    search: Callable[[LaunchBudget], Placed | Unplaced],
    budget: LaunchBudget,
    ask: Ask | GroupAsk,
    waits_for: Callable[[Ask | GroupAsk], Collection[str]],
) -> Placed | Unplaced:
    """Search for a group's placement, without buying devices that only a cap would call for.

    If the placement buys devices that the group would waste, it is compared with one for which the
    plain types have no caps. Such devices are then allowed only as far as that one buys them too.
    """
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
