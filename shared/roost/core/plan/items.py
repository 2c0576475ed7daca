"""Restates requests as counts of interchangeable *items* for the solver, and turns items back.

A lease is an item, and so is a bundle of a PACK or SPREAD group. A STRICT_PACK group is one item.
The bundles of a STRICT_SPREAD group are a *family*, of which a node takes only so many. A *pattern*
is one way to fill a node: a count for each item.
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

# How many of each item one node takes.
Pattern = tuple[int, ...]


class Family(NamedTuple):
    """Items of which one node may take only `per_node` in all, so that STRICT_SPREAD is met.

    Copies of a group with equal bundles share one family. With unequal bundles each copy has its
    own, so its bundles count as items of their own.
    """

    key: Hashable
    per_node: int
    # The ids of the nodes that have the group's other bundles, and so may take none.
    barred: frozenset[str]


@dataclass
class Item:
    """One kind of thing to pack. `parts` has the asks, with counts, that go on a node together."""

    parts: tuple[tuple[Ask, int], ...]
    family: Family | None
    # The assignments that the items become, in turn. One for leases stands for an item per lease.
    assignments: list[Assignment] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(assignment.leases or 1 for assignment in self.assignments)

    def amount(self, name: str) -> int:
        return sum(ask.to_run.amount(name) * times for ask, times in self.parts)

    def put(self, free: FreeResources, most: int) -> tuple[FreeResources, int]:
        """Take up to `most` items from a copy of `free`. Return what is left, and how many fit."""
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
    """Return the items for `counts` of each request, in the order in which to fill a node."""
    items: dict[Hashable, Item] = {}

    def add(asks: Sequence[Ask], family: Family | None, assignment: Assignment) -> None:
        parts = tuple(
            sorted(Counter(asks).items(), key=lambda p: (filling_order(p[0]), p[0].to_run))
        )
        items.setdefault((parts, family), Item(parts, family)).assignments.append(assignment)

    groups: dict[GroupAsk, list[Assignment]] = {}
    for request_index, ((ask, _), count) in enumerate(zip(requests, counts, strict=True)):
        if isinstance(ask, GroupAsk):
            groups.setdefault(ask, []).extend(
                Assignment(request_index, copy=copy) for copy in range(count)
            )
        elif count and not ask.to_place.any_of:
            # Work with choices of labels is left to the greedy pass, which puts them before cost.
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
    """Split copies of a group into an assignment for each item, with that item's family."""
    indexes, barred = range(len(ask.bundles)), frozenset(ask.kept)
    if ask.strategy is Strategy.STRICT_PACK:
        yield from ((copy._replace(bundles=tuple(indexes)), None) for copy in groups)
    elif ask.strategy is Strategy.STRICT_SPREAD and len(set(ask.bundles)) == 1:
        # Bundles are handed to the copies in rotation, so any run of up to `len(groups)` of them
        # belongs to different groups.
        family = Family(ask, len(groups), barred)
        yield from ((copy._replace(bundles=(i,)), family) for i in indexes for copy in groups)
    else:
        for copy in groups:
            own = Family(copy, 1, barred) if ask.strategy is Strategy.STRICT_SPREAD else None
            yield from ((copy._replace(bundles=(i,)), own) for i in indexes)


def limits(items: Sequence[Item], free: FreeResources) -> list[tuple[list[int], int]]:
    """Return linear constraints that every pattern for a node obeys, as (item weights, limit).

    They are necessary and not sufficient, so they only let the solver propose patterns. `confirmed`
    says whether one fits.
    """
    names = sorted(
        {name for item in items for ask, _ in item.parts for name, _ in ask.to_run.amounts}
    )
    rows = [([item.amount(name) for item in items], free.amounts.get(name, 0)) for name in names]
    for name in sorted(free.devices):
        amounts = [[(ask.to_run.amount(name), n) for ask, n in item.parts] for item in items]
        # One more constraint for each size of share, counted in slots of that size, so that the
        # leftovers of separate devices do not add up.
        for share in sorted({units for parts in amounts for units, _ in parts if 0 < units < ONE}):
            slots = partial(_slots, name, share, set(free.devices[name].values()) <= {0, ONE})
            weights = [sum(slots(units) * n for units, n in each) for each in amounts]
            rows.append((weights, copies(free, Shape(((name, share),)))))
    for family in dict.fromkeys(item.family for item in items if item.family):
        rows.append(([int(item.family == family) for item in items], family.per_node))
    return [(weights, max(most, 0)) for weights, most in rows if any(weights)]


def _slots(name: str, share: int, whole_devices: bool, units: int) -> int:
    """Return how many slots of the size `share` are lost when `units` of a device are taken."""

    def within(units_free: int) -> int:
        if not units_free:
            return 0
        return copies(FreeResources.of({name: units_free}, {}), Shape(((name, share),)))

    # A whole device takes only one share above a half, so that share can be charged for every slot
    # that does not fit beside it.
    if whole_devices and ONE // 2 < units < ONE:
        return within(ONE) - within(ONE - units)
    return within(units)


def confirmed(items: Sequence[Item], free: FreeResources, pattern: Pattern) -> Pattern:
    """Return as much of a pattern as the fit function accepts on a node."""
    counts, left = [], free
    shapes: Counter[Shape] = Counter()
    for item, most in zip(items, pattern, strict=True):
        left, count = item.put(left, most) if most else (left, 0)
        counts.append(count)
        for ask, times in item.parts:
            shapes[ask.to_run] += times * most
    return pattern if tuple(counts) == pattern or lay_out(free, +shapes) else tuple(counts)


class ItemAssigner:
    """Turns a solution's patterns into assignments. Items beyond the demand are left out."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._pending = [deque(item.assignments) for item in items]

    def assign(self, pattern: Pattern, nodes: int) -> Iterator[tuple[int, tuple[Assignment, ...]]]:
        """Fill nodes with a pattern. Yield the length and assignments of each equal run."""
        while nodes:
            pairs = zip(self._pending, pattern, strict=True)
            due = [(pending, count) for pending, count in pairs if pending and count]
            if not due:
                return
            run = max(min(nodes, *(pending[0].leases // count for pending, count in due)), 1)
            assignments: dict[tuple[int, int], Assignment] = {}
            for pending, count in due:
                for assignment in _take(pending, count, run):
                    key = assignment.request_index, assignment.copy
                    had = assignments.get(key, Assignment(key[0], copy=key[1]))
                    assignments[key] = had._replace(
                        leases=had.leases + assignment.leases,
                        bundles=had.bundles + assignment.bundles,
                    )
            yield run, tuple(assignments.values())
            nodes -= run


def _take(assignments: deque[Assignment], count: int, nodes: int) -> Iterator[Assignment]:
    """Yield one node's `count` items as assignments, and use them up for `nodes` such nodes."""
    while count and assignments:
        assignment = assignments.popleft()
        leases = min(assignment.leases, count)
        if rest := assignment.leases - leases * nodes:
            assignments.appendleft(assignment._replace(leases=rest))
        count -= leases or 1
        yield assignment._replace(leases=leases)
