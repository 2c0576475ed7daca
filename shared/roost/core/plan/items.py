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
Pattern = tuple[int, ...]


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
        return sum(assignment.leases or 1 for assignment in self.takers)

    def amount(self, name: str) -> int:
        return sum(ask.to_run.amount(name) * times for ask, times in self.parts)

    def put(self, free: FreeResources, most: int) -> tuple[FreeResources, int]:
        """The room after as many as fit, and how many that is."""
        if len(self.parts) == 1:
            ((ask, times),) = self.parts
            if count := min(leases_that_fit(free, ask) // times, most):
                free = free.copy()
                fill(free, ask.to_run, count * times)
            return free, count
        for count in range(most):
            trial = free.copy()
            for ask, times in self.parts:
                if leases_that_fit(trial, ask) < times:
                    return free, count
                fill(trial, ask.to_run, times)
            free = trial
        return free, most


def items_of(requests: Sequence[Request], counts: Sequence[int]) -> list[Item]:
    """For so many of each want, in the order in which a node is best filled."""
    items: dict[Hashable, Item] = {}

    def add(asks: Sequence[Ask], family: Family | None, taker: Assignment) -> None:
        parts = tuple(
            sorted(Counter(asks).items(), key=lambda p: (filling_order(p[0]), p[0].to_run))
        )
        items.setdefault((parts, family), Item(parts, family)).takers.append(taker)

    groups: dict[GroupAsk, list[Assignment]] = {}
    for request_index, ((ask, _), count) in enumerate(zip(requests, counts, strict=True)):
        if isinstance(ask, GroupAsk):
            groups.setdefault(ask, []).extend(
                Assignment(request_index, copy=copy) for copy in range(count)
            )
        elif count:
            add([ask], None, Assignment(request_index, count))
    for ask, assignments in groups.items():
        for assignment, family in _pieces(ask, assignments):
            add(
                [Ask(ask.bundles[i], ask.bundles[i]) for i in assignment.bundles],
                family,
                assignment,
            )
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


def limits(items: Sequence[Item], free: FreeResources) -> list[tuple[list[int], int]]:
    """Rows of (weight of each item, most in all) that every filling of the room obeys.

    They let a solver propose fillings. Only `confirmed` says whether one fits.
    """
    names = sorted(
        {name for item in items for ask, _ in item.parts for name, _ in ask.to_run.amounts}
    )
    rows = [([item.amount(name) for item in items], free.amounts.get(name, 0)) for name in names]
    for name in sorted(free.devices):
        amounts = [[(ask.to_run.amount(name), n) for ask, n in item.parts] for item in items]
        # Counted in slots of one share's size, leftovers on separate devices do not add up.
        for share in sorted({units for parts in amounts for units, _ in parts if 0 < units < ONE}):
            slots = partial(_slots, name, share, set(free.devices[name].values()) <= {0, ONE})
            weights = [sum(slots(units) * n for units, n in each) for each in amounts]
            rows.append((weights, copies(free, Shape(((name, share),)))))
    for family in dict.fromkeys(item.family for item in items if item.family):
        rows.append(([int(item.family == family) for item in items], family.per_node))
    return [(weights, max(most, 0)) for weights, most in rows if any(weights)]


def _slots(name: str, share: int, whole_devices: bool, units: int) -> int:
    def within(units_free: int) -> int:
        return (
            copies(FreeResources.of({name: units_free}, {}), Shape(((name, share),)))
            if units_free
            else 0
        )

    # A device takes one share above a half, so all that does not fit beside it is its doing.
    if whole_devices and ONE // 2 < units < ONE:
        return within(ONE) - within(ONE - units)
    return within(units)


def confirmed(items: Sequence[Item], free: FreeResources, pattern: Pattern) -> Pattern:
    """As much of a filling as the fit function accepts."""
    counts, left = [], free
    shapes: Counter[Shape] = Counter()
    for item, most in zip(items, pattern, strict=True):
        left, count = item.put(left, most) if most else (left, 0)
        counts.append(count)
        for ask, times in item.parts:
            shapes[ask.to_run] += times * most
    return pattern if tuple(counts) == pattern or lay_out(free, +shapes) else tuple(counts)


class ItemAssigner:
    """Hands items out to their takers. What a solution has too much of is left out."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._takers = [deque(item.takers) for item in items]

    def assign(self, pattern: Pattern, nodes: int) -> Iterator[tuple[int, tuple[Assignment, ...]]]:
        """Runs of nodes with equal seats."""
        while nodes:
            due = [
                (q, count) for q, count in zip(self._takers, pattern, strict=True) if q and count
            ]
            if not due:
                return
            run = max(min(nodes, *(takers[0].leases // count for takers, count in due)), 1)
            assignments: dict[tuple[int, int], Assignment] = {}
            for takers, count in due:
                for assignment in _take(takers, count, run):
                    had = assignments.get(
                        (assignment.request_index, assignment.copy),
                        Assignment(assignment.request_index, copy=assignment.copy),
                    )
                    assignments[assignment.request_index, assignment.copy] = had._replace(
                        leases=had.leases + assignment.leases,
                        bundles=had.bundles + assignment.bundles,
                    )
            yield run, tuple(assignments.values())
            nodes -= run


def _take(takers: deque[Assignment], count: int, nodes: int) -> Iterator[Assignment]:
    while count and takers:
        taker = takers.popleft()
        leases = min(taker.leases, count)
        if rest := taker.leases - leases * nodes:
            takers.appendleft(taker._replace(leases=rest))
        count -= leases or 1
        yield taker._replace(leases=leases)
