"""Indexes that match many nodes with many shapes, without calling the fit function on each pair.

A set of nodes or shapes is a *mask*: an integer with a bit for each, by its position in a list. For
each resource, the distinct amounts that the shapes ask for are sorted into *thresholds*. A node is
filed by how many thresholds it reaches, so a query is a bisection and an AND for each resource.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeGuard, TypeVar

from roost.core.fit.resources import FreeResources, largest_request, left_under_limit
from roost.core.model.labels import NODE_ID_LABEL, AnyOf, Requirement
from roost.core.model.shapes import Shape

K = TypeVar("K")


def positions(mask: int) -> Iterator[int]:
    """Yield the positions of a mask's bits, lowest first."""
    digits, at = f"{mask:b}"[::-1], -1
    while (at := digits.find("1", at + 1)) >= 0:
        yield at


def mask_of(chosen: Iterable[bool]) -> int:
    """Return the mask that has a bit for each true value."""
    return int("".join(["1" if each else "0" for each in chosen])[::-1] or "0", 2)


def first_from(mask: int, start: int) -> int | None:
    """Return the position of a mask's first bit at or after `start`, or None."""
    rest = mask >> start
    return start + (rest & -rest).bit_length() - 1 if rest else None


def inserted(mask: int, at: int, chosen: bool) -> int:
    """Return a mask with one more position, at `at`. The bits from there on move up by one."""
    return mask + (mask >> at << at) + (chosen << at)


def ids_in(shapes: Iterable[Shape]) -> set[str]:
    """Return the node ids that the shapes' selectors name.

    These shapes cannot tell apart any other nodes that have the same signature.
    """
    requirements = (each for shape in shapes if shape.selector for each in shape.requirements())
    return {id for each in requirements if each.key == NODE_ID_LABEL for id in each.values}


def masks_by(keys: Iterable[K]) -> dict[K, int]:
    """Return, for each distinct key, the mask of the positions that have it."""
    masks: dict[K, int] = {}
    for at, key in enumerate(keys):
        masks[key] = masks.get(key, 0) | 1 << at
    return masks


class FitIndex:
    """Tells which of some nodes a shape fits, for the shapes that it was built with.

    A node is given by its free resources, which must not change in place: use `replace`. To save
    time, `equal` may divide the nodes into masks of those that have the same amounts.
    """

    def __init__(
        self,
        nodes: Iterable[FreeResources],
        shapes: Iterable[Shape],
        equal: Iterable[int] | None = None,
    ) -> None:
        self._nodes, shapes = list(nodes), list(shapes)
        self._thresholds = _thresholds(shapes)
        # By resource, and then by a number of thresholds: the nodes that reach exactly that many.
        self._reaching = {
            name: [0] * (len(thresholds) + 1) for name, thresholds in self._thresholds.items()
        }
        # By limit key, and then by each shape with that key: the nodes that are at its limit.
        self._at_limit: dict[str, dict[Shape, int]] = {}
        for shape in (shape for shape in shapes if shape.per_node):
            self._at_limit.setdefault(shape.limit_key, {})[shape] = 0
        if equal is None:
            self._toggle((1 << at, free) for at, free in enumerate(self._nodes))
        else:
            self._toggle((mask, self._nodes[mask.bit_length() - 1]) for mask in equal)
        self._matching = _matching(self._nodes, {r for shape in shapes for r in shape.selector})

    def fitting(self, shape: Shape) -> int:
        """Return the mask of the nodes that a shape fits."""
        mask = (1 << len(self._nodes)) - 1
        for name, units in shape.amounts:
            if mask:
                # The masks are disjoint, so their sum is their union.
                mask &= sum(self._reaching[name][bisect_left(self._thresholds[name], units) + 1 :])
        for requirement in shape.selector:
            mask &= self._matching[requirement]
        return mask & ~self._at_limit[shape.limit_key][shape] if shape.per_node else mask

    def fitting_any(self, shapes: Iterable[Shape]) -> int:
        mask = 0
        for shape in set(shapes):
            mask |= self.fitting(shape)
        return mask

    def replace(self, at: int, free: FreeResources) -> None:
        """Change the resources of the node at a position. Its labels must stay the same."""
        self._toggle([(1 << at, self._nodes[at]), (1 << at, free)])
        self._nodes[at] = free

    def insert(self, at: int, free: FreeResources) -> None:
        """Add a node at a position. The nodes from there on move up by one."""
        if at < len(self._nodes):
            above = -1 << at
            for masks in self._reaching.values():
                # Adding the upper bits to themselves shifts them. Most masks are 0, and are
                # skipped.
                masks[:] = [mask and mask + (mask & above) for mask in masks]
            for by_shape in self._at_limit.values():
                for shape, mask in by_shape.items():
                    by_shape[shape] = inserted(mask, at, False)
        for requirement, mask in self._matching.items():
            self._matching[requirement] = inserted(mask, at, requirement.matches(free.labels))
        self._nodes.insert(at, free)
        self._toggle([(1 << at, free)])

    def _toggle(self, nodes: Iterable[tuple[int, FreeResources]]) -> None:
        """File each mask of nodes under its resources, or remove it if it is filed there."""
        all_thresholds, reaching = self._thresholds, self._reaching
        for mask, free in nodes:
            for name, units_free in free.amounts.items():
                if units_free > 0 and (thresholds := all_thresholds.get(name)):
                    reaching[name][bisect_right(thresholds, largest_request(free, name))] ^= mask
            for key in free.counts:
                for shape in self._at_limit.get(key, ()):
                    if not left_under_limit(free, shape):
                        self._at_limit[key][shape] ^= mask


class ShapeIndex:
    """Tells which of some shapes fit a node.

    It heeds only the requirements that list what they accept, so it can over-include, and callers
    check again.
    """

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._all, self._thresholds = (1 << len(shapes)) - 1, _thresholds(shapes)
        asking = {name: [0] * len(thresholds) for name, thresholds in self._thresholds.items()}
        for at, shape in enumerate(shapes):
            for name, units in shape.amounts:
                asking[name][bisect_left(self._thresholds[name], units)] |= 1 << at
        # The shapes that need some value of a label, and those that accept each value.
        self._selecting: dict[str, int] = {}
        self._accepting: dict[tuple[str, str | None], int] = {}
        for at, shape in enumerate(shapes):
            listing = (each for each in shape.selector if _lists_values(each))
            for key, values, _ in (each for each in listing if not each.negated):
                self._selecting[key] = self._selecting.get(key, 0) | 1 << at
                for value in values:
                    self._accepting[key, value] = self._accepting.get((key, value), 0) | 1 << at
        # By resource, and then by how many thresholds a node reaches: the shapes that ask for more.
        self._too_large = {
            name: [*accumulate(reversed(masks), initial=0)][::-1] for name, masks in asking.items()
        }

    def fitting(self, free: FreeResources) -> int:
        """Return the mask of the shapes that may fit these resources."""
        mask = self._all
        for name, thresholds in self._thresholds.items():
            mask &= ~self._too_large[name][bisect_right(thresholds, largest_request(free, name))]
        for key, selecting in self._selecting.items():
            mask &= ~selecting | self._accepting.get((key, free.labels.get(key)), 0)
        return mask


def _lists_values(requirement: Requirement | AnyOf) -> TypeGuard[Requirement]:
    return isinstance(requirement, Requirement) and bool(requirement.values)


def _thresholds(shapes: Iterable[Shape]) -> dict[str, list[int]]:
    """Return the distinct amounts that the shapes ask of each resource, smallest first."""
    thresholds: dict[str, list[int]] = {}
    for name, units in sorted({amount for shape in shapes for amount in shape.amounts}):
        thresholds.setdefault(name, []).append(units)
    return thresholds


def _matching(
    nodes: Sequence[FreeResources], requirements: set[Requirement | AnyOf]
) -> dict[Requirement | AnyOf, int]:
    """Return the mask of the nodes that meet each requirement.

    A label value that a requirement does not name is the same to it as no value, so only the named
    values need be looked at.
    """
    keys = {requirement.key for requirement in requirements}
    having = {key: masks_by(free.labels.get(key) for free in nodes) for key in keys}
    matching: dict[Requirement | AnyOf, int] = {}
    for requirement in requirements:
        if not _lists_values(requirement):
            matching[requirement] = mask_of(requirement.matches(free.labels) for free in nodes)
            continue
        named = sum(having[requirement.key].get(value, 0) for value in requirement.values)
        others = (1 << len(nodes)) - 1 - named
        matching[requirement] = others if requirement.matches({}) else named
    return matching
