"""The nodes of a plan while `packing` fills them, with an index of which shapes fit which.

A *bin* is the mutable form of a `PlannedNodes`: a number of equal nodes, which is split when they
stop being equal. Bins are named by their position in `Bins.all`.
"""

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

# The least length of a shortlist. A shorter one finds a placement too, but leaves PACK little
# choice.
_SHORTEST_LIST = 16


@dataclass(eq=False, slots=True)
class Bin:
    """Equal nodes that are being filled alike. `resources` is replaced, never changed in place."""

    origin: Origin
    node_type: str
    resources: FreeResources
    id: str
    nodes: int
    assignments: tuple[Assignment, ...]

    def take(self, allocation: Allocation) -> None:
        self.resources = self.resources.copy()
        self.resources.take(allocation)

    def split_off(self, nodes: int) -> "Bin":
        """Remove a number of nodes from this bin, and return them as a new one."""
        self.nodes -= nodes
        return Bin(self.origin, self.node_type, self.resources, self.id, nodes, self.assignments)


class Bins:
    """A plan's bins, in the order in which they are filled.

    The index is updated lazily, which costs less: it learns that a bin has less free only when that
    bin turns out to be too small. So each bin that it offers is checked again.
    """

    def __init__(self, planned_nodes: Sequence[PlannedNodes], requests: Iterable[Request]) -> None:
        self.all = [Bin(*planned) for planned in planned_nodes]
        shapes = [shape for ask, times in requests if times for shape in _indexed_shapes(ask)]
        self._fit_index = FitIndex((planned.resources for planned in planned_nodes), shapes)
        running = Origin.RUNNING
        self._running = mask_of(planned.origin is running for planned in planned_nodes)

    def fitting(self, shape: Shape, running_only: bool) -> Iterator[int]:
        """Yield the positions of the bins that a shape fits, including bins added meanwhile."""
        at, bin_count, mask = -1, None, 0
        while True:
            if bin_count != len(self.all):
                bin_count, mask = len(self.all), self._among(shape, running_only)
            if (found := first_from(mask, at + 1)) is None:
                return
            if copies(self.all[at := found].resources, shape):
                yield at
            else:
                self._fit_index.replace(at, self.all[at].resources)

    def fitting_any(self, shapes: Sequence[Shape]) -> list[Bin]:
        """Return the bins that one of the shapes fits, and perhaps some that have filled since."""
        return [self.all[at] for at in positions(self._fit_index.fitting_any(shapes))]

    def shortlists(self, ask: GroupAsk, running_only: bool) -> Iterator[list[Bin]]:
        """Yield, for each copy of a group in turn, the bins that are worth searching.

        A *part* is what must go on one node: the whole group under STRICT_PACK, and otherwise one
        bundle. If each part has as many bins as the group has bundles, the other bundles cannot
        take them all, so no placement is missed. Between yields, bins may be added only at the end.
        """
        together = ask.strategy is Strategy.STRICT_PACK
        parts = [Counter(ask.bundles)] if together else [Counter([s]) for s in set(ask.bundles)]
        enough = 1 if together else max(len(ask.bundles) + len(ask.kept), _SHORTEST_LIST)
        lists = [self._shortlist(part, enough, running_only) for part in parts]
        while True:
            yield [self.all[at] for at in sorted(set().union(*map(next, lists)))]

    def add(self, bin: Bin, at: int | None = None) -> Bin:
        """Insert a bin at a position, by default the end, and return it."""
        at = len(self.all) if at is None else at
        self.all.insert(at, bin)
        self._fit_index.insert(at, bin.resources)
        self._running = inserted(self._running, at, bin.origin is Origin.RUNNING)
        return bin

    def narrow(self, at: int, nodes: int) -> Bin:
        """Return the bin at a position, cut to at most `nodes`. The rest follow as a new bin."""
        bin = self.all[at]
        if bin.nodes > nodes:
            self.add(bin.split_off(bin.nodes - nodes), at + 1)
        return bin

    def single(self, bin: Bin) -> Bin:
        """Return a bin of one of this bin's nodes, splitting it off if there are several."""
        return bin if bin.nodes == 1 else self.add(bin.split_off(1))

    def give_back(self, bin: Bin, allocation: Allocation) -> None:
        """Undo an allocation in a bin, and tell the index that the bin has more free."""
        bin.resources = bin.resources.copy()
        bin.resources.give(allocation)
        self._fit_index.replace(self.all.index(bin), bin.resources)

    def _among(self, shape: Shape, running_only: bool) -> int:
        """Return the mask of the bins that the index offers for a shape."""
        return self._fit_index.fitting(shape) & (self._running if running_only else -1)

    def _shortlist(
        self, part: Counter[Shape], enough: int, running_only: bool
    ) -> Iterator[set[int]]:
        """Yield, again and again, the positions of the first `enough` bins that may fit a part."""
        least, seen = _combined_shape(part), 0
        # By position: the resources that each listed bin had when it was last checked.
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


def _indexed_shapes(ask: Ask | GroupAsk) -> set[Shape]:
    """Return the shapes that the index will be asked about for an ask."""
    if isinstance(ask, GroupAsk) and ask.strategy is Strategy.STRICT_PACK:
        return {*ask.bundles, _combined_shape(Counter(ask.bundles))}
    return set(ask.shapes)


def _combined_shape(part: Counter[Shape]) -> Shape:
    """Return one shape that fits wherever these shapes fit together.

    Device amounts are not summed, because several shares may lie on different devices.
    """
    amounts: dict[str, int] = {}
    for shape, count in part.items():
        for name, units in shape.amounts:
            had = amounts.get(name, 0)
            amounts[name] = max(had, units) if name in DEVICE_RESOURCES else had + units * count
    selector = {requirement for shape in part for requirement in shape.selector}
    return Shape(tuple(sorted(amounts.items())), tuple(sorted(selector)))


def _may_fit(free: FreeResources, part: Counter[Shape]) -> bool:
    """False only if the shapes are proved not to fit one node together."""
    if not all(copies(free, shape) >= count for shape, count in part.items()):
        return False
    if len(part) == 1:
        return True
    found = search(list(part.elements()), Strategy.STRICT_PACK, [Candidate(free)])
    return found is not Unplaced.NO_FIT
