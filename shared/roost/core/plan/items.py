"""What is left to seat, as counts of interchangeable items; and the way back from items to seats.

A lease is an item, and so is a bundle of a PACK or SPREAD group. A STRICT_PACK group is one item.
The bundles of a STRICT_SPREAD group are a family, of which a node takes only so many.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from roost.core.fit.resources import FreeResources, copies, fill
from roost.core.model.quantities import ONE
from roost.core.model.shapes import Shape, Strategy
from roost.core.plan.device_layouts import lay_out
from roost.core.plan.greedy import leases_that_fit
from roost.core.plan.packing import filling_order
from roost.core.plan.problem import Assignment, Request
from roost.core.state.demands import Ask, GroupAsk

# How many of each item sit on one node.
Filling = tuple[int, ...]


class Family(NamedTuple):
    key: Hashable
    per_node: int
    # The nodes that hold the group's other bundles.
    barred: frozenset[str]


@dataclass
class Item:
    parts: tuple[tuple[Ask, int], ...]
    family: Family | None
    # Whom it is for, in turn. A seat for leases stands for as many items as it has leases.
    takers: list[Assignment] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(seat.leases or 1 for seat in self.takers)

    def amount(self, name: str) -> int:
        return sum(ask.hold.amount(name) * times for ask, times in self.parts)

    def put(self, room: FreeResources, most: int) -> tuple[FreeResources, int]:
        """The room after as many as fit, and how many that is."""
        if len(self.parts) == 1:
            ((ask, times),) = self.parts
            if count := min(leases_that_fit(room, ask) // times, most):
                room = room.copy()
                fill(room, ask.hold, count * times)
            return room, count
        for count in range(most):
            trial = room.copy()
            for ask, times in self.parts:
                if leases_that_fit(trial, ask) < times:
                    return room, count
                fill(trial, ask.hold, times)
            room = trial
        return room, most


def items_of(wants: Sequence[Request], counts: Sequence[int]) -> list[Item]:
    """For so many of each want, in the order in which a node is best filled."""
    items: dict[Hashable, Item] = {}

    def add(asks: Sequence[Ask], family: Family | None, taker: Assignment) -> None:
        parts = tuple(sorted(Counter(asks).items(), key=lambda p: (filling_order(p[0]), p[0].hold)))
        items.setdefault((parts, family), Item(parts, family)).takers.append(taker)

    groups: dict[GroupAsk, list[Assignment]] = {}
    for want, ((ask, _), count) in enumerate(zip(wants, counts, strict=True)):
        if isinstance(ask, GroupAsk):
            groups.setdefault(ask, []).extend(Assignment(want, copy=copy) for copy in range(count))
        elif count:
            add([ask], None, Assignment(want, count))
    for ask, seats in groups.items():
        for seat, family in _pieces(ask, seats):
            add([Ask(ask.bundles[i], ask.bundles[i]) for i in seat.bundles], family, seat)
    return sorted(items.values(), key=lambda item: filling_order(item.parts[0][0]))


def _pieces(ask: GroupAsk, groups: list[Assignment]) -> Iterator[tuple[Assignment, Family | None]]:
    indexes, barred = range(len(ask.bundles)), frozenset(ask.kept)
    if ask.strategy is Strategy.STRICT_PACK:
        yield from ((copy._replace(bundles=tuple(indexes)), None) for copy in groups)
    elif ask.strategy is Strategy.STRICT_SPREAD and len(set(ask.bundles)) == 1:
        # Dealt round the copies in turn, no more of these than there are copies share a group.
        family = Family(ask, len(groups), barred)
        yield from ((copy._replace(bundles=(i,)), family) for i in indexes for copy in groups)
    else:
        for copy in groups:
            own = Family(copy, 1, barred) if ask.strategy is Strategy.STRICT_SPREAD else None
            yield from ((copy._replace(bundles=(i,)), own) for i in indexes)


def limits(items: Sequence[Item], room: FreeResources) -> list[tuple[list[int], int]]:
    """Rows of (weight of each item, most in all) that every filling of the room obeys.

    They let a solver propose fillings. Only `confirmed` says whether one fits.
    """
    names = sorted(
        {name for item in items for ask, _ in item.parts for name, _ in ask.hold.amounts}
    )
    rows = [([item.amount(name) for item in items], room.free.get(name, 0)) for name in names]
    for name in sorted(room.devices):
        amounts = [[(ask.hold.amount(name), n) for ask, n in item.parts] for item in items]
        # Counted in slots of one share's size, leftovers on separate devices do not add up.
        for share in sorted({units for parts in amounts for units, _ in parts if 0 < units < ONE}):
            slots = partial(_slots, name, share, set(room.devices[name].values()) <= {0, ONE})
            weights = [sum(slots(units) * n for units, n in each) for each in amounts]
            rows.append((weights, copies(room, Shape(((name, share),)))))
    for family in dict.fromkeys(item.family for item in items if item.family):
        rows.append(([int(item.family == family) for item in items], family.per_node))
    return [(weights, max(most, 0)) for weights, most in rows if any(weights)]


def _slots(name: str, share: int, whole_devices: bool, units: int) -> int:
    def within(free: int) -> int:
        return copies(FreeResources.of({name: free}, {}), Shape(((name, share),))) if free else 0

    # A device takes one share above a half, so all that does not fit beside it is its doing.
    if whole_devices and ONE // 2 < units < ONE:
        return within(ONE) - within(ONE - units)
    return within(units)


def confirmed(items: Sequence[Item], room: FreeResources, filling: Filling) -> Filling:
    """As much of a filling as the fit function accepts."""
    counts, left = [], room
    shapes: Counter[Shape] = Counter()
    for item, most in zip(items, filling, strict=True):
        left, count = item.put(left, most) if most else (left, 0)
        counts.append(count)
        for ask, times in item.parts:
            shapes[ask.hold] += times * most
    return filling if tuple(counts) == filling or lay_out(room, +shapes) else tuple(counts)


class Dealer:
    """Hands items out to their takers. What a solution has too much of is left out."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._takers = [deque(item.takers) for item in items]

    def deal(self, filling: Filling, nodes: int) -> Iterator[tuple[int, tuple[Assignment, ...]]]:
        """Runs of nodes with equal seats."""
        while nodes:
            due = [
                (q, count) for q, count in zip(self._takers, filling, strict=True) if q and count
            ]
            if not due:
                return
            run = max(min(nodes, *(takers[0].leases // count for takers, count in due)), 1)
            seats: dict[tuple[int, int], Assignment] = {}
            for takers, count in due:
                for seat in _take(takers, count, run):
                    had = seats.get((seat.want, seat.copy), Assignment(seat.want, copy=seat.copy))
                    seats[seat.want, seat.copy] = had._replace(
                        leases=had.leases + seat.leases, bundles=had.bundles + seat.bundles
                    )
            yield run, tuple(seats.values())
            nodes -= run


def _take(takers: deque[Assignment], count: int, nodes: int) -> Iterator[Assignment]:
    while count and takers:
        taker = takers.popleft()
        leases = min(taker.leases, count)
        if rest := taker.leases - leases * nodes:
            takers.appendleft(taker._replace(leases=rest))
        count -= leases or 1
        yield taker._replace(leases=leases)
