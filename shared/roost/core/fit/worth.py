"""Estimates a node's *worth*: how much of its free devices the usual shapes could use.

Work goes where it lowers that the least, an idea from Weng et al., "Beware of Fragmentation"
(USENIX ATC 2023). Worth is in a device's units. It only orders the nodes, and never decides what
fits, so it may be a float. All machines round arithmetic alike, but `sum` of floats differs between
versions of Python, so it is not used on them. `tests/bench/packing.py` measures a change here.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import fsum

from roost.core.fit.resources import FreeResources, copies
from roost.core.model.quantities import CPU, MEMORY, ONE
from roost.core.model.shapes import Shape

# Shares are looked at in steps of this many units.
STEP = ONE // 100
# A gap that only this part of the requests could use counts about half, as it may stay empty.
_RARE = 0.02
# What a device loses just by being split, so that a share joins others if all else is equal.
_SPLIT_COST = ONE // 200
# A device that lacks CPU or memory counts this much less. Lighter work may still come for it.
_SHORTAGE_WEIGHT = 0.5
# What a device gains by lying beside enough others for a shape, times that shape's part of demand.
_TOGETHER_WEIGHT = 0.1
# What it gains on a node whose devices are all free, whether or not a shape has needed that yet.
_UNTOUCHED_WEIGHT = 0.002
# A request counts for at most this many units, so that a mistaken one cannot outweigh the rest.
_HEAVIEST = 16 * ONE
# How many shapes of several devices, and how many selectors, are heeded: those most in demand.
_LARGE_SHAPES, _SELECTORS = 4, 16


class DeviceWorth:
    """The worth of nodes that have one device resource, given the counts of the usual shapes."""

    def __init__(self, name: str, counts: Mapping[Shape, int]) -> None:
        sizes = {shape: units for shape in counts if (units := shape.amount(name))}
        weights = {shape: counts[shape] * min(units, _HEAVIEST) for shape, units in sizes.items()}
        total = sum(weights.values())
        # Each shape with its units of the device, and its part of the demand for the device.
        demand = sorted(
            ((weights[shape] / total, units, shape) for shape, units in sizes.items()),
            reverse=True,
        )
        # By a device's free steps: the units that are worth counting.
        self.gaps = _gap_worths((units, counts[shape]) for shape, units in sizes.items())
        self._cpu, self._memory = _Needs(CPU, demand), _Needs(MEMORY, demand)
        self._large = [
            (units // ONE, shape.amount(CPU), shape.amount(MEMORY), _TOGETHER_WEIGHT * part * units)
            for part, units, shape in demand
            if units > ONE
        ][:_LARGE_SHAPES]
        picky: dict[Shape, float] = {}
        for part, _, shape in demand:
            others = tuple(
                (each, 1) for each, _ in shape.amounts if each not in (name, CPU, MEMORY)
            )
            if others or shape.selector:
                needs = Shape(others, shape.selector)
                picky[needs] = picky.get(needs, 0) + part
        self._picky = sorted(picky.items(), key=lambda pair: -pair[1])[:_SELECTORS]

    def appeal(self, empty: FreeResources) -> float:
        """Return the factor for a node's worth: less than 1 if some demand cannot go there.

        So work that could go anywhere leaves the models and labels that others insist on.
        """
        if not self._picky:
            return 1
        return 1 - fsum(part for needs, part in self._picky if not copies(empty, needs)) / 2

    def of(self, gaps: int, whole: int, untouched: bool, cpu: int, memory: int) -> float:
        """Return the worth of a node with this much CPU and memory free.

        `gaps` is the sum of its devices' worths, of which `whole` are wholly free. This is called
        some tens of times for a placement.
        """
        if gaps < 1:
            return 0
        cpus, memories = self._cpu, self._memory
        # For each shape: the devices that would be left over once the CPU or the memory ran out.
        heavier, devices_served = cpus.above_ratio[bisect_right(cpus.ratios, cpu / gaps)]
        short = gaps * heavier - cpu * devices_served
        heavier, devices_served = memories.above_ratio[bisect_right(memories.ratios, memory / gaps)]
        short += gaps * heavier - memory * devices_served
        # And all the devices, for the shapes of which not even one fits.
        no_cpu = cpus.above_amount[bisect_right(cpus.amounts, cpu)]
        no_memory = memories.above_amount[bisect_right(memories.amounts, memory)]
        short += gaps * (no_cpu if no_cpu > no_memory else no_memory)
        worth = gaps - _SHORTAGE_WEIGHT * short
        if whole > 1:
            worth += _UNTOUCHED_WEIGHT * ONE * whole * untouched
            for devices, needs_cpu, needs_memory, bonus in self._large:
                if devices <= whole and needs_cpu <= cpu and needs_memory <= memory:
                    times = whole // devices
                    while times * needs_cpu > cpu or times * needs_memory > memory:
                        times -= 1
                    worth += bonus * times
        return worth


class _Needs:
    """How much of a resource the usual shapes need beside their devices, as tables to bisect."""

    def __init__(self, name: str, demand: list[tuple[float, int, Shape]]) -> None:
        asking = [(amount, units, part) for part, units, x in demand if (amount := x.amount(name))]
        by_ratio = sorted((amount / units, part) for amount, units, part in asking)
        # The amounts for one unit of a device. From each on: the part of the demand that needs so
        # much, and the units of devices that one unit of the resource serves for that part.
        self.ratios = [ratio for ratio, _ in by_ratio]
        parts = _sums_from([part for _, part in by_ratio])
        served = _sums_from([part / ratio for ratio, part in by_ratio])
        self.above_ratio = list(zip(parts, served, strict=True))
        # The amounts for one request of at most one device, and the part of demand from each on.
        by_amount = sorted((amount, part) for amount, units, part in asking if units <= ONE)
        self.amounts = [amount for amount, _ in by_amount]
        self.above_amount = _sums_from([part for _, part in by_amount])


def _sums_from(values: list[float]) -> list[float]:
    """Return the sum of the values from each position on, and last a zero."""
    return [*accumulate(reversed(values), initial=0.0)][::-1]


def _gap_worths(requests: Iterable[tuple[int, int]]) -> list[int]:
    """Return a device's worth by its free steps, given the counts of requests by their units.

    A gap is worth the mean of its size and of what random shares would fill. By its size alone, a
    second share of 0.4 would rather split a new device than be charged for the last 0.2.
    """
    by_steps = Counter[int]()
    for units, count in requests:
        by_steps[max(units // STEP, 1)] += count
    sizes, total = sorted(by_steps.items()), by_steps.total()
    filled: list[float] = []
    worths: list[int] = []
    for free in range(ONE // STEP):
        fitting = [(size, count) for size, count in sizes if size <= free]
        chance, mean = 0.0, 0.0
        if fits := sum(count for _, count in fitting):
            chance = (1 + _RARE) * fits / (fits + _RARE * total)
            mean = fsum(count * (size + filled[free - size]) for size, count in fitting) / fits
        filled.append(chance * mean)
        worths.append(max(round(STEP * chance * (free + mean) / 2) - _SPLIT_COST, 0))
    return [*worths, ONE]
