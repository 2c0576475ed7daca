"""The greedy choice of node types, for equal leases or for a group."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from roost.core.fit.group_search import LaunchBudget, Placed, Supply, Unplaced
from roost.core.fit.resources import UNLIMITED, FreeResources, copies
from roost.core.plan.device_nodes import wastes_devices
from roost.core.state.demands import Ask, GroupAsk


def leases_that_fit(room: FreeResources, ask: Ask) -> int:
    return copies(room, ask.hold) if ask.place == ask.hold or copies(room, ask.place) else 0


def _price(supply: Supply, holds: int, leases: int) -> float:
    """The cost of one replica, for each of the leases that it would serve."""
    return supply.cost * supply.hosts / min(holds * supply.hosts, leases)


class GreedyChooser:
    """For one ask, and a stock of these supplies that may shrink.

    Devices that the ask would not use are bought only if they are no dearer than the types that it
    `waits_for`, whether or not any of those is left to buy.
    """

    def __init__(self, supplies: Sequence[Supply], ask: Ask, waits_for: Collection[str]) -> None:
        self._holds = {
            index: count
            for index, supply in enumerate(supplies)
            if supply.replicas or supply.node_type in waits_for
            if (count := leases_that_fit(supply.room, ask))
        }
        self._plain = [index for index in self._holds if supplies[index].node_type in waits_for]
        self._wastes_devices = [wastes_devices(supply.room, ask.shapes) for supply in supplies]

    def best_buy(self, stock: LaunchBudget, leases: int) -> tuple[int, int] | None:
        """The supply to buy next, and how many replicas: as many as will be full, or else one."""
        supplies, holds, prices = stock.supplies, {}, {}
        plain_price = min(
            (_price(supplies[index], self._holds[index], leases) for index in self._plain),
            default=math.inf,
        )
        for index, count in self._holds.items():
            supply = supplies[index]
            price = _price(supply, count, leases)
            if stock.replicas_of(index) and (
                price <= plain_price or not self._wastes_devices[index]
            ):
                holds[index] = min(count, leases)
                prices[index] = supply.penalty, price, -min(count * supply.hosts, leases)
        if not holds:
            return None
        # Where the cluster's cap would leave work over, larger nodes beat cheaper ones; but that
        # is no reason to buy GPUs for work that uses none.
        cheapest, enough = min(prices, key=prices.__getitem__), -(-leases // stock.nodes)
        *_, best = min(
            (-min(holds[index], enough), price, index)
            for index, price in prices.items()
            if supplies[index].penalty == supplies[cheapest].penalty
            and self._wastes_devices[index] <= self._wastes_devices[cheapest]
        )
        filled = leases // (holds[best] * supplies[best].hosts)
        return best, min(max(filled, 1), stock.replicas_of(best))


def search_thriftily(
    search: Callable[[LaunchBudget], Placed | Unplaced],
    stock: LaunchBudget,
    ask: Ask | GroupAsk,
    waits_for: Callable[[Ask | GroupAsk], Collection[str]],
) -> Placed | Unplaced:
    """Search for a group's placement, without the devices that only a cap would make it buy."""
    found = search(stock)
    if not (isinstance(found, Placed) and found.bought):
        return found
    shapes = list(set(ask.shapes))
    wasteful = {at for at, each in enumerate(stock.supplies) if wastes_devices(each.room, shapes)}
    if wasteful.isdisjoint(found.bought) or not (plain := waits_for(ask)):
        return found
    lifted = (s._replace(replicas=UNLIMITED) if s.node_type in plain else s for s in stock.supplies)
    uncapped = search(LaunchBudget(tuple(lifted), UNLIMITED))
    chosen = uncapped.bought if isinstance(uncapped, Placed) else []
    if Counter(at for at in found.bought if at in wasteful) <= Counter(chosen):
        return found
    supplies = (
        each._replace(replicas=min(each.replicas, chosen.count(at))) if at in wasteful else each
        for at, each in enumerate(stock.supplies)
    )
    return search(stock._replace(supplies=tuple(supplies)))
