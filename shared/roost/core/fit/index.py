"""Which of many rooms and shapes are worth putting to the fit function, without trying each pair.

A set of rooms or shapes is a *mask*: an integer with a bit for each, by its position.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

from roost.core.fit.resources import FreeResources, largest_request
from roost.core.model.labels import NODE_ID_LABEL, Requirement
from roost.core.model.shapes import Shape

K = TypeVar("K")


def positions(mask: int) -> Iterator[int]:
    digits, at = f"{mask:b}"[::-1], -1
    while (at := digits.find("1", at + 1)) >= 0:
        yield at


def mask_of(chosen: Iterable[bool]) -> int:
    return int("".join(["1" if each else "0" for each in chosen])[::-1] or "0", 2)


def first_from(mask: int, start: int) -> int | None:
    rest = mask >> start
    return start + (rest & -rest).bit_length() - 1 if rest else None


def inserted(mask: int, at: int, chosen: bool) -> int:
    """With one more bit, which moves up those from `at` on."""
    return mask + (mask >> at << at) + (chosen << at)


def ids_in(shapes: Iterable[Shape]) -> set[str]:
    """The node ids in their selectors. To these shapes, other nodes of one signature are equal."""
    selectors = (requirement for shape in shapes for requirement in shape.selector)
    return {id for each in selectors if each.key == NODE_ID_LABEL for id in each.values}


def masks_by(keys: Iterable[K]) -> dict[K, int]:
    masks: dict[K, int] = {}
    for at, key in enumerate(keys):
        masks[key] = masks.get(key, 0) | 1 << at
    return masks


class FitIndex:
    """For each of the given shapes, the rooms that it fits. No room may change in place.

    `equal` may divide the rooms into masks of those with the same amounts, which saves time.
    """

    def __init__(
        self,
        frees: Iterable[FreeResources],
        shapes: Iterable[Shape],
        equal: Iterable[int] | None = None,
    ) -> None:
        self._frees, shapes = list(frees), list(shapes)
        self._steps = _steps(shapes)
        # By resource, and then by how many of its steps they reach.
        self._reaching = {name: [0] * (len(steps) + 1) for name, steps in self._steps.items()}
        if equal is None:
            self._toggle((1 << at, free) for at, free in enumerate(self._frees))
        else:
            self._toggle((mask, self._frees[mask.bit_length() - 1]) for mask in equal)
        self._matching = _matching(self._frees, {r for shape in shapes for r in shape.selector})

    def fitting(self, shape: Shape) -> int:
        mask = (1 << len(self._frees)) - 1
        for name, units in shape.amounts:
            if mask:
                mask &= sum(self._reaching[name][bisect_left(self._steps[name], units) + 1 :])
        for requirement in shape.selector:
            mask &= self._matching[requirement]
        return mask

    def fitting_any(self, shapes: Iterable[Shape]) -> int:
        mask = 0
        for shape in set(shapes):
            mask |= self.fitting(shape)
        return mask

    def replace(self, at: int, free: FreeResources) -> None:
        """With a room that has the same labels."""
        self._toggle([(1 << at, self._frees[at]), (1 << at, free)])
        self._frees[at] = free

    def insert(self, at: int, free: FreeResources) -> None:
        if at < len(self._frees):
            above = -1 << at
            for masks in self._reaching.values():
                masks[:] = [mask and mask + (mask & above) for mask in masks]
        for requirement, mask in self._matching.items():
            self._matching[requirement] = inserted(mask, at, requirement.matches(free.labels))
        self._frees.insert(at, free)
        self._toggle([(1 << at, free)])

    def _toggle(self, frees: Iterable[tuple[int, FreeResources]]) -> None:
        all_steps, reaching = self._steps, self._reaching
        for mask, free in frees:
            for name, units_free in free.amounts.items():
                if units_free > 0 and (steps := all_steps.get(name)):
                    reaching[name][bisect_right(steps, largest_request(free, name))] ^= mask


class ShapeIndex:
    """For any room, the given shapes that fit it, and some whose selectors rule it out."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._all, self._steps = (1 << len(shapes)) - 1, _steps(shapes)
        asking = {name: [0] * len(steps) for name, steps in self._steps.items()}
        for at, shape in enumerate(shapes):
            for name, units in shape.amounts:
                asking[name][bisect_left(self._steps[name], units)] |= 1 << at
        # The shapes that need some value of a label, and those that accept each value.
        self._selecting: dict[str, int] = {}
        self._accepting: dict[tuple[str, str | None], int] = {}
        for at, shape in enumerate(shapes):
            for key, values, _ in (each for each in shape.selector if not each.negated):
                self._selecting[key] = self._selecting.get(key, 0) | 1 << at
                for value in values:
                    self._accepting[key, value] = self._accepting.get((key, value), 0) | 1 << at
        # By resource, and then by how many of its steps a room reaches.
        self._too_large = {
            name: [*accumulate(reversed(masks), initial=0)][::-1] for name, masks in asking.items()
        }

    def fitting(self, free: FreeResources) -> int:
        mask = self._all
        for name, steps in self._steps.items():
            mask &= ~self._too_large[name][bisect_right(steps, largest_request(free, name))]
        for key, selecting in self._selecting.items():
            mask &= ~selecting | self._accepting.get((key, free.labels.get(key)), 0)
        return mask


def _steps(shapes: Iterable[Shape]) -> dict[str, list[int]]:
    """The different amounts that are asked of each resource, in order."""
    steps: dict[str, list[int]] = {}
    for name, units in sorted({amount for shape in shapes for amount in shape.amounts}):
        steps.setdefault(name, []).append(units)
    return steps


def _matching(
    frees: Sequence[FreeResources], requirements: set[Requirement]
) -> dict[Requirement, int]:
    """To a requirement, a value that it does not name is the same as no value."""
    keys = {requirement.key for requirement in requirements}
    having = {key: masks_by(free.labels.get(key) for free in frees) for key in keys}
    matching = {}
    for requirement in requirements:
        named = sum(having[requirement.key].get(value, 0) for value in requirement.values)
        others = (1 << len(frees)) - 1 - named
        matching[requirement] = others if requirement.matches({}) else named
    return matching
