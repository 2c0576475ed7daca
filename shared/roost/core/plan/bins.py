"""The lots of a plan while they are being filled, and how to find those that have room."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from roost.core.fit.group_search import Candidate, Unplaced, search
from roost.core.fit.index import FitIndex, first_from, inserted, mask_of, positions
from roost.core.fit.resources import Allocation, FreeResources, copies
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.core.model.shapes import Shape, Strategy
from roost.core.plan.problem import Assignment, Origin, PlannedNodes, Request
from roost.core.state.demands import Ask, GroupAsk

# Fewer would find a placement as surely, but would leave PACK little choice.
_SHORTEST_LIST = 16


@dataclass(eq=False, slots=True)
class Bin:
    """A lot that is being filled."""

    origin: Origin
    node_type: str
    resources: FreeResources
    id: str
    nodes: int
    assignments: tuple[Assignment, ...]

    def take(self, allocation: Allocation) -> None:
        self.resources = self.resources.copy()
        self.resources.take(allocation)

    def part(self, nodes: int) -> "Bin":
        """Take so many of its nodes away."""
        self.nodes -= nodes
        return Bin(self.origin, self.node_type, self.resources, self.id, nodes, self.assignments)


class Bins:
    """In the order in which they are filled.

    The sieve hears that a room has shrunk only when it turns out too small, which costs less.
    """

    def __init__(self, planned_nodes: Sequence[PlannedNodes], requests: Iterable[Request]) -> None:
        self.all = [Bin(*planned) for planned in planned_nodes]
        shapes = [shape for ask, times in requests if times for shape in _sought(ask)]
        self._fit_index = FitIndex((planned.resources for planned in planned_nodes), shapes)
        running = Origin.RUNNING
        self._running = mask_of(planned.origin is running for planned in planned_nodes)

    def fitting(self, shape: Shape, running_only: bool) -> Iterator[int]:
        """The positions of the bins that it fits, those that are added meanwhile included."""
        at, known, mask = -1, None, 0
        while True:
            if known != len(self.all):
                known, mask = len(self.all), self._among(shape, running_only)
            if (found := first_from(mask, at + 1)) is None:
                return
            if copies(self.all[at := found].resources, shape):
                yield at
            else:
                self._fit_index.replace(at, self.all[at].resources)

    def fitting_any(self, shapes: Sequence[Shape]) -> list[Bin]:
        """There may be some without."""
        return [self.all[at] for at in positions(self._fit_index.fitting_any(shapes))]

    def shortlists(self, ask: GroupAsk, running_only: bool) -> Iterator[list[Bin]]:
        """The bins worth searching for each copy in turn. Bins may only be added at the end.

        With as many bins for each part as the group has bundles, one is always left over for it.
        """
        together = ask.strategy is Strategy.STRICT_PACK
        parts = [Counter(ask.bundles)] if together else [Counter([s]) for s in set(ask.bundles)]
        enough = 1 if together else max(len(ask.bundles) + len(ask.kept), _SHORTEST_LIST)
        lists = [self._shortlist(part, enough, running_only) for part in parts]
        while True:
            yield [self.all[at] for at in sorted(set().union(*map(next, lists)))]

    def add(self, bin: Bin, at: int | None = None) -> Bin:
        at = len(self.all) if at is None else at
        self.all.insert(at, bin)
        self._fit_index.insert(at, bin.resources)
        self._running = inserted(self._running, at, bin.origin is Origin.RUNNING)
        return bin

    def narrow(self, at: int, nodes: int) -> Bin:
        """Leave a bin with at most so many nodes. The others follow it in a bin of their own."""
        bin = self.all[at]
        if bin.nodes > nodes:
            self.add(bin.part(bin.nodes - nodes), at + 1)
        return bin

    def single(self, bin: Bin) -> Bin:
        return bin if bin.nodes == 1 else self.add(bin.part(1))

    def give_back(self, bin: Bin, allocation: Allocation) -> None:
        bin.resources = bin.resources.copy()
        bin.resources.give(allocation)
        self._fit_index.replace(self.all.index(bin), bin.resources)

    def _among(self, shape: Shape, running_only: bool) -> int:
        return self._fit_index.fitting(shape) & (self._running if running_only else -1)

    def _shortlist(
        self, part: Counter[Shape], enough: int, running_only: bool
    ) -> Iterator[set[int]]:
        """The first bins that may hold all of a part."""
        least, seen = _least_for(part), 0
        # With the room that each had when it was last checked.
        found: dict[int, FreeResources] = {}
        while True:
            for at, checked in list(found.items()):
                if (free := self.all[at].resources) is not checked:
                    found[at] = free
                    if not _may_fit(free, part):
                        del found[at]
            mask = self._among(least, running_only) if seen < len(self.all) else 0
            while len(found) < enough and (first := first_from(mask, seen)) is not None:
                free, seen = self.all[first].resources, first + 1
                if _may_fit(free, part):
                    found[first] = free
                else:
                    self._fit_index.replace(first, free)
            yield set(found)


def _sought(ask: Ask | GroupAsk) -> set[Shape]:
    if isinstance(ask, GroupAsk) and ask.strategy is Strategy.STRICT_PACK:
        return {*ask.bundles, _least_for(Counter(ask.bundles))}
    return set(ask.shapes)


def _least_for(part: Counter[Shape]) -> Shape:
    """One shape that fits wherever these do together. Shares of a device do not add up."""
    amounts: dict[str, int] = {}
    for shape, count in part.items():
        for name, units in shape.amounts:
            had = amounts.get(name, 0)
            amounts[name] = max(had, units) if name in DEVICE_RESOURCES else had + units * count
    selector = {requirement for shape in part for requirement in shape.selector}
    return Shape(tuple(sorted(amounts.items())), tuple(sorted(selector)))


def _may_fit(free: FreeResources, part: Counter[Shape]) -> bool:
    return all(copies(free, shape) >= count for shape, count in part.items()) and (
        len(part) == 1
        or search(list(part.elements()), Strategy.STRICT_PACK, [Candidate(free)])
        is not Unplaced.NO_FIT
    )
