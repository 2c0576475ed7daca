"""Free resources, and the one function that says whether a shape fits them.

Scheduling, planning and explaining all ask here, so they cannot disagree. Most resources are plain
sums. A device resource, such as GPU, is also counted device by device: a request for less than 1 is
a *share* of a single device, and one for 1 or more takes whole devices. A shape may also limit
how many leases with its key share a node.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from operator import countOf
from typing import NamedTuple, Self

from roost.core.model.errors import InvalidInput, InvariantError
from roost.core.model.labels import AnyOf, Requirement
from roost.core.model.quantities import DEVICE_RESOURCES, ONE
from roost.core.model.shapes import ANY_BUNDLE, Shape

# Larger than any real count.
UNLIMITED = 2**62


class Share(NamedTuple):
    """All or part of one device."""

    resource: str
    device: int
    units: int


class Allocation(NamedTuple):
    """What a lease or a bundle takes: its amounts, and which devices they come from."""

    amounts: tuple[tuple[str, int], ...]
    shares: tuple[Share, ...] = ()
    # As `Shape.counts` gives them.
    counts: tuple[tuple[str, int], ...] = ()


class Shortfall(NamedTuple):
    """A resource of which a node has too little.

    `usable` is what one request could get, which for devices may be less than the sum that is free.
    """

    resource: str
    needed: int
    usable: int


class Misfit(NamedTuple):
    """Why a shape does not fit. Both parts are empty if only its limit for each node is met."""

    shortfalls: tuple[Shortfall, ...]
    unmatched: tuple[Requirement | AnyOf, ...]


@dataclass(slots=True)
class FreeResources:
    """What is free on a node, in a bundle, or under a job's cap, with the labels that it has.

    Only CPU is ever negative: see `lend`.
    """

    amounts: dict[str, int]
    # By resource and then by device: the units that are free. They are in `amounts` as well.
    devices: dict[str, dict[int, int]]
    labels: Mapping[str, str]
    # By limit key: how many leases are here. It is replaced and not changed, so copies share it.
    counts: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, amounts: Mapping[str, int], labels: Mapping[str, str]) -> Self:
        """Return the resources of an empty node."""
        devices = {
            name: {index: min(ONE, units - index * ONE) for index in range(-(-units // ONE))}
            for name, units in amounts.items()
            if name in DEVICE_RESOURCES
        }
        return cls(dict(amounts), devices, labels)

    @classmethod
    def within(cls, allocation: Allocation, labels: Mapping[str, str]) -> Self:
        """Return the resources of an empty bundle, which has only the devices allocated to it."""
        free = cls(dict(allocation.amounts), {}, labels)
        for share in allocation.shares:
            free.devices.setdefault(share.resource, {})[share.device] = share.units
        return free

    def copy(self) -> "FreeResources":
        devices = {name: dict(row) for name, row in self.devices.items()}
        return FreeResources(dict(self.amounts), devices, self.labels, self.counts)

    def take(self, allocation: Allocation) -> None:
        """Subtract an allocation. If it is not free, that is a bug, and raises `InvariantError`."""
        for name, units in allocation.amounts:
            if self.amounts.get(name, 0) < units:
                raise InvariantError(f"{name} allocated twice: {allocation} from {self}")
            self.amounts[name] -= units
        for name, device, units in allocation.shares:
            if self.devices[name][device] < units:
                raise InvariantError(f"{name} {device} allocated twice: {allocation} from {self}")
            self.devices[name][device] -= units
        if allocation.counts:
            self._count(allocation, 1)

    def take_what_is_free(self, allocation: Allocation) -> set[str]:
        """Take as much of an allocation as is free, and return the resources that fell short."""
        short = set()
        for name, device, units in allocation.shares:
            taken = min(self.devices[name][device], units)
            self.devices[name][device] -= taken
            self.amounts[name] -= taken
            if taken < units:
                short.add(name)
        for name, units in allocation.amounts:
            if name not in self.devices:
                taken = min(max(self.amounts[name], 0), units)
                self.amounts[name] -= taken
                if taken < units:
                    short.add(name)
        self._count(allocation, 1)
        return short

    def give(self, allocation: Allocation, times: int = 1) -> None:
        """Add an allocation. With -1, undo that, even on a node whose CPU is overdrawn."""
        for name, units in allocation.amounts:
            self.amounts[name] += units * times
        for name, device, units in allocation.shares:
            self.devices[name][device] += units * times
        if allocation.counts:
            self._count(allocation, -times)

    def _count(self, allocation: Allocation, times: int) -> None:
        for key, leases in allocation.counts:
            counts = {**self.counts, key: self.counts.get(key, 0) + leases * times}
            self.counts = {key: count for key, count in counts.items() if count}

    def lend(self, name: str, units: int) -> None:
        """Free units for a while, as a blocked task does with its CPU.

        A negative number takes them back even if they are not free, which can leave a negative
        amount.
        """
        if units:
            self.amounts[name] += units


def fit(free: FreeResources, shape: Shape) -> Allocation | Misfit:
    """Return the preferred allocation for a shape, or why there is none. Nothing is taken."""
    if copies(free, shape):
        return Allocation(shape.amounts, _preferred_shares(free, shape, 1), shape.counts())
    unmatched = tuple(r for r in shape.selector if not r.matches(free.labels))
    shortfalls = tuple(
        Shortfall(name, units, _usable(free, name, units))
        for name, units in shape.amounts
        if not _times(free, name, units)
    )
    return Misfit(shortfalls, unmatched)


def choices(free: FreeResources, shape: Shape) -> Iterator[Allocation]:
    """Yield each allocation for a shape that leaves a different remainder, the preferred first."""
    return _allocations(free, shape) if copies(free, shape) else iter(())


def copies(free: FreeResources, shape: Shape) -> int:
    """Return how many copies of a shape fit at once. It is `UNLIMITED` if nothing bounds it."""
    count = left_under_limit(free, shape) if shape.per_node else UNLIMITED
    for name, units in shape.amounts:
        if not (times := _times(free, name, units)):
            return 0
        if times < count:
            count = times
    for requirement in shape.selector:
        if not requirement.matches(free.labels):
            return 0
    return count


def left_under_limit(free: FreeResources, shape: Shape) -> int:
    """Return how many more leases a node may take of a shape that has a limit."""
    return max(shape.per_node - free.counts.get(shape.limit_key, 0), 0)


def largest_request(free: FreeResources, name: str) -> int:
    """Return the most of one resource that a shape can ask for and fit. Any less fits too."""
    if name not in free.devices:
        return free.amounts.get(name, 0)
    share = _usable(free, name, 1)
    return share if share < ONE else _usable(free, name, ONE)


def fill(free: FreeResources, shape: Shape, count: int) -> Allocation:
    """Take `count` copies of a shape as one allocation, in time independent of `count`."""
    amounts = tuple((name, units * count) for name, units in shape.amounts)
    allocation = Allocation(amounts, _preferred_shares(free, shape, count), shape.counts(count))
    free.take(allocation)
    return allocation


def check_fits_group(shape: Shape, bundles: Sequence[Shape], index: int) -> None:
    """Raise `InvalidInput` if a shape can never fit the bundle that `index` names."""
    if not ANY_BUNDLE <= index < len(bundles):
        raise InvalidInput(
            f"bundle index {index} is out of range: the group has bundles 0 to "
            f"{len(bundles) - 1}, and -1 means any"
        )
    named: Iterable[Shape] = set(bundles) if index == ANY_BUNDLE else [bundles[index]]
    if not any(copies(FreeResources.of(dict(b.amounts), {}), Shape(shape.amounts)) for b in named):
        where = "any bundle of its group"
        if index != ANY_BUNDLE:
            where = f"bundle {index} of its group, which has {Shape(bundles[index].amounts)}"
        raise InvalidInput(f"a request for {Shape(shape.amounts)} can never fit {where}")


def _times(free: FreeResources, name: str, units: int) -> int:
    """Return how many requests for `units` of one resource fit, by the rule for devices."""
    devices_free = free.devices.get(name)
    if devices_free is None:
        units_free = free.amounts.get(name, 0)
        return units_free // units if units_free > 0 else 0
    if units < ONE:
        return sum([each // units for each in devices_free.values()])
    return _usable(free, name, units) // units


def _usable(free: FreeResources, name: str, units: int) -> int:
    """Return how much of a resource is open to one request, which depends on its size."""
    devices_free = free.devices.get(name)
    if devices_free is None:
        return max(free.amounts.get(name, 0), 0)
    if units < ONE:
        return max(devices_free.values())
    return ONE * countOf(devices_free.values(), ONE)


def _preferred_shares(free: FreeResources, shape: Shape, count: int) -> tuple[Share, ...]:
    """Return the devices for `count` copies of a shape that are known to fit."""
    shares: list[Share] = []
    for name, units in shape.amounts:
        if name in DEVICE_RESOURCES:
            piece, pieces = (units, count) if units < ONE else (ONE, count * units // ONE)
            for units_free, device in _fullest_first(free, name, piece):
                if not pieces:
                    break
                taken = min(pieces, units_free // piece)
                shares.append(Share(name, device, taken * piece))
                pieces -= taken
    return tuple(shares)


def _allocations(free: FreeResources, shape: Shape) -> Iterator[Allocation]:
    """Return the distinct allocations for a shape that is known to fit."""
    counts = shape.counts()
    if not free.devices:
        return iter([Allocation(shape.amounts, (), counts)])
    options = [_shares(free, n, u) for n, u in shape.amounts if n in DEVICE_RESOURCES]
    return (Allocation(shape.amounts, sum(picked, ()), counts) for picked in product(*options))


def _shares(free: FreeResources, name: str, units: int) -> list[tuple[Share, ...]]:
    """Return the distinct ways to take `units` from the devices of one resource."""
    devices = _fullest_first(free, name, min(units, ONE))
    if units >= ONE:
        return [tuple([Share(name, device, ONE) for _, device in devices[: units // ONE]])]
    # Devices with as much free are interchangeable, so the first of each stands for all.
    distinct: dict[int, int] = {}
    for units_free, device in devices:
        distinct.setdefault(units_free, device)
    return [(Share(name, device, units),) for device in distinct.values()]


def _fullest_first(free: FreeResources, name: str, units: int) -> list[tuple[int, int]]:
    """Return (units free, device) for the devices with at least `units` free, fullest first.

    Packing shares tightly keeps whole devices free.
    """
    devices_free = free.devices.get(name, {})
    return sorted([(left, device) for device, left in devices_free.items() if left >= units])
