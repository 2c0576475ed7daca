"""Ranks the nodes that have devices by a shape's *loss* there: the worth that it would take away.

Nodes with the same free devices, CPU and memory are one *class*, which is scored once for each
shape. A placement makes at most one new class, so its cost depends on how many shapes are in use,
and not on the number of nodes. Sets of nodes are masks. The ranking may include nodes that a shape
does not fit, so callers check again.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from roost.core.fit.resources import FreeResources, fill, largest_request
from roost.core.fit.worth import STEP, DeviceWorth
from roost.core.model.quantities import CPU, MEMORY, ONE
from roost.core.model.shapes import Shape

# How many shapes' rankings are remembered.
_RANKINGS_KEPT = 256
# The most classes that are scored before an answer. A shape that is new to a large cluster gets
# the best of these, and its later placements score the rest.
SCORED_AT_ONCE = 128
# Each free unit of a device adds this to a loss, so that work gathers where losses are near equal.
_GATHERING = 0.001


class _Key(NamedTuple):
    """All that a loss depends on. Between equal losses, the lower key goes first."""

    cpu: int
    memory: int
    # The units that are free on each device, fewest first.
    devices: tuple[int, ...]
    name: str
    appeal: float


def _key_of(free: FreeResources, name: str, appeal: float) -> _Key:
    cpu, memory = max(free.amounts.get(CPU, 0), 0), free.amounts.get(MEMORY, 0)
    return _Key(cpu, memory, tuple(sorted(free.devices[name].values())), name, appeal)


class _Class:
    """The nodes that have one key, with what scoring needs of them. It ends with its last node."""

    __slots__ = ("gaps", "key", "largest", "nodes", "runs", "serial", "table", "whole", "worth")

    def __init__(self, key: _Key, serial: int, table: DeviceWorth, largest: int) -> None:
        self.key, self.serial, self.table, self.largest = key, serial, table, largest
        self.nodes = 0
        # The last question to `LossRanking.run_length` about it, with the answer.
        self.runs: dict[tuple[Shape, int], int] = {}
        self.whole = key.devices.count(ONE)
        self.gaps = sum([table.gaps[units // STEP] for units in key.devices])
        untouched = self.whole == len(key.devices)
        self.worth = table.of(self.gaps, self.whole, untouched, key.cpu, key.memory)

    def loss(self, units: int, cpu: int, memory: int) -> int:
        """Return the loss if these amounts were taken, from the devices that `fit` would choose."""
        has_cpu, has_memory, devices, _, appeal = self.key
        table, gaps, whole = self.table, self.gaps, self.whole
        if units >= ONE:
            gaps, whole = gaps - units, whole - units // ONE
        elif units:
            gap = devices[bisect_left(devices, units)]
            gaps += table.gaps[(gap - units) // STEP] - table.gaps[gap // STEP]
            whole -= gap == ONE
        left = table.of(gaps, whole, whole == len(devices), has_cpu - cpu, has_memory - memory)
        return round(appeal * (self.worth - left) + _GATHERING * sum(devices))


@dataclass(slots=True)
class _Ranking:
    """One shape's classes. Those that have ended are dropped when they are next met."""

    # The classes that are large enough, with their losses, keys and serial numbers, best first.
    scored: list[tuple[int, _Key, int, _Class]] = field(default_factory=list)
    # The next to be scored is last.
    unscored: list[_Class] = field(default_factory=list)
    # The serial number of the newest class that it knows of.
    seen: int = 0


class LossRanking:
    """The classes of some nodes and each shape's ranking of them, for one set of usual shapes."""

    def __init__(self, counts: Mapping[Shape, int]) -> None:
        self.counts = counts
        self._tables: dict[str, DeviceWorth] = {}
        # Oldest first.
        self._classes: dict[_Key, _Class] = {}
        self._class_of: dict[int, _Class] = {}
        self._serial = 0
        self._rankings: dict[tuple[tuple[str, int], ...], _Ranking] = {}

    def file(self, at: int, free: FreeResources, empty: FreeResources) -> None:
        """Put the node at a position in its class. Only its first kind of device is looked at."""
        name = min(free.devices)
        if (table := self._tables.get(name)) is None:
            table = self._tables[name] = DeviceWorth(name, self.counts)
        key = _key_of(free, name, table.appeal(empty))
        if old := self._class_of.get(at):
            if old.key == key:
                return
            old.nodes ^= 1 << at
            if not old.nodes:
                del self._classes[old.key]
        if (new := self._classes.get(key)) is None:
            self._serial += 1
            new = self._classes[key] = _Class(key, self._serial, table, largest_request(free, name))
        new.nodes |= 1 << at
        self._class_of[at] = new

    def best(self, shape: Shape, among: int, most: int) -> list[int]:
        """Return the nodes of the `most` best classes for a shape, as a mask for each.

        Only the nodes in `among` count. The list is empty only if none of them is large enough.
        """
        ranking = self._ranking(shape)
        while True:
            self._score(ranking, dict(shape.amounts))
            found: list[int] = []
            scored, at, left = ranking.scored, 0, among
            while left and at < len(scored) and len(found) < most:
                if not (nodes := scored[at][3].nodes):
                    del scored[at]
                    continue
                if nodes := nodes & left:
                    found.append(nodes)
                    left ^= nodes
                at += 1
            if found or not ranking.unscored:
                return found

    def run_length(self, at: int, free: FreeResources, shape: Shape, most: int) -> int:
        """Return how many copies in a row, of `most` that fit, lose no more there than the first.

        If the node at this position is the best for the first, it is the best for all of those.
        """
        filed = self._class_of[at]
        if (shape, most) not in filed.runs:
            amounts = shape.amount(filed.key.name), shape.amount(CPU), shape.amount(MEMORY)
            first, length, free = filed.loss(*amounts), 1, free.copy()
            while length < most:
                fill(free, shape, 1)
                key = _key_of(free, filed.key.name, filed.key.appeal)
                if _Class(key, 0, filed.table, 0).loss(*amounts) > first:
                    break
                length += 1
            filed.runs = {(shape, most): length}
        return filed.runs[shape, most]

    def _ranking(self, shape: Shape) -> _Ranking:
        """Return a shape's ranking, once it has been told of the classes that are new to it."""
        ranking = self._rankings.pop(shape.amounts, None) or _Ranking()
        self._rankings[shape.amounts] = ranking
        if len(self._rankings) > _RANKINGS_KEPT:
            del self._rankings[next(iter(self._rankings))]
        seen, ranking.seen = ranking.seen, self._serial
        new = [*takewhile(lambda each: each.serial > seen, reversed(self._classes.values()))][::-1]
        if len(new) > SCORED_AT_ONCE:
            # Those with the most nodes, such as each type's empty ones, must not be missed.
            new.sort(key=lambda each: each.nodes.bit_count())
        ranking.unscored += new
        if len(ranking.scored) + len(ranking.unscored) > 2 * len(self._classes):
            ranking.scored = [entry for entry in ranking.scored if entry[3].nodes]
            ranking.unscored = [each for each in ranking.unscored if each.nodes]
        return ranking

    def _score(self, ranking: _Ranking, amounts: dict[str, int]) -> None:
        """Score the next classes that are large enough for these amounts."""
        cpu, memory, left = amounts.get(CPU, 0), amounts.get(MEMORY, 0), SCORED_AT_ONCE
        scored, unscored = ranking.scored, ranking.unscored
        while unscored and left:
            each = unscored.pop()
            key = each.key
            units = amounts.get(key.name, 0)
            if units <= each.largest and cpu <= key.cpu and memory <= key.memory and each.nodes:
                insort(scored, (each.loss(units, cpu, memory), key, each.serial, each))
                left -= 1
