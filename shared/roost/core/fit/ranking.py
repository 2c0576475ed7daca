"""Ranks the nodes that have devices by a shape's *loss* there: the worth that it would take away.

Nodes with the same free devices, CPU and memory are one *class*, which is scored once for each
shape. A placement makes at most one new class, so its cost depends on how many shapes are in use,
and not on the number of nodes. Sets of nodes are masks. The ranking may include nodes that a shape
does not fit, so callers check again.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from roost.core.fit.resources import FreeResources, largest_request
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
# Equal nodes pass through the same few classes. So many of those are kept while they have no node.
_RECURRING_KEPT = 128


class _Key(NamedTuple):
    """All that a loss depends on. Between equal losses, the lower key goes first."""

    cpu: int
    memory: int
    # The units that are free on each device, fewest first.
    devices: tuple[int, ...]
    name: str
    appeal: float


class _Class:
    """The nodes that have one key, with what scoring needs of them.

    It ends with its last node, unless it `recurs`.
    """

    __slots__ = ("gaps", "key", "largest", "nodes", "recurs", "serial", "table", "whole", "worth")

    def __init__(self, key: _Key, serial: int, table: DeviceWorth, largest: int) -> None:
        self.key, self.serial, self.table, self.largest = key, serial, table, largest
        self.nodes, self.recurs = 0, False
        self.whole = key.devices.count(ONE)
        self.gaps = sum([table.gaps[units // STEP] for units in key.devices])
        untouched = self.whole == len(key.devices)
        self.worth = table.of(self.gaps, self.whole, untouched, key.cpu, key.memory)

    @property
    def has_ended(self) -> bool:
        return not (self.nodes or self.recurs)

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

    amounts: dict[str, int]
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
        self._classes: dict[tuple[object, ...], _Class] = {}
        self._class_of: dict[int, _Class] = {}
        self._serial = 0
        self._rankings: dict[tuple[tuple[str, int], ...], _Ranking] = {}
        # The keys of some classes that ended lately, and how many classes have come back.
        self._ended: set[_Key] = set()
        self._recurring = 0

    def file(self, at: int, free: FreeResources, empty: FreeResources) -> None:
        """Put the node at a position in its class. Only its first kind of device is looked at."""
        if old := self._class_of.get(at):
            name, appeal = old.key.name, old.key.appeal
        else:
            if (name := min(free.devices)) not in self._tables:
                self._tables[name] = DeviceWorth(name, self.counts)
            appeal = self._tables[name].appeal(empty)
        cpu, memory = max(free.amounts.get(CPU, 0), 0), free.amounts.get(MEMORY, 0)
        key = cpu, memory, tuple(sorted(free.devices[name].values())), name, appeal
        if (new := self._classes.get(key) or self._new_class(_Key(*key), free)) is old:
            return
        if old:
            old.nodes ^= 1 << at
            if old.has_ended:
                del self._classes[old.key]
                if len(self._ended) >= 2 * _RECURRING_KEPT:
                    self._ended.clear()
                self._ended.add(old.key)
        new.nodes |= 1 << at
        self._class_of[at] = new

    def best(self, shape: Shape, among: int, most: int) -> list[int]:
        """Return the nodes of the `most` best classes for a shape, as a mask for each.

        Only the nodes in `among` count. The list is empty only if none of them is large enough.
        """
        ranking = self._rankings.get(shape.amounts)
        if ranking is None or ranking.seen < self._serial:
            ranking = self._updated_ranking(shape)
        while True:
            if ranking.unscored:
                self._score(ranking)
            found: list[int] = []
            ended: list[int] = []
            left = among
            for at, (_, _, _, each) in enumerate(ranking.scored):
                if not each.nodes:
                    if not each.recurs:
                        ended.append(at)
                elif nodes := each.nodes & left:
                    found.append(nodes)
                    left ^= nodes
                    if not left or len(found) == most:
                        break
            while ended:
                del ranking.scored[ended.pop()]
            if found or not ranking.unscored:
                return found

    def _new_class(self, key: _Key, free: FreeResources) -> _Class:
        self._serial += 1
        largest = largest_request(free, key.name)
        new = self._classes[key] = _Class(key, self._serial, self._tables[key.name], largest)
        if self._recurring < _RECURRING_KEPT and key in self._ended:
            new.recurs = True
            self._recurring += 1
        return new

    def _updated_ranking(self, shape: Shape) -> _Ranking:
        """Return a shape's ranking, once it has been told of the classes that are new to it."""
        ranking = self._rankings.pop(shape.amounts, None) or _Ranking(dict(shape.amounts))
        self._rankings[shape.amounts] = ranking
        if len(self._rankings) > _RANKINGS_KEPT:
            del self._rankings[next(iter(self._rankings))]
        new = []
        for each in reversed(self._classes.values()):
            if each.serial <= ranking.seen:
                break
            new.append(each)
        new.reverse()
        ranking.seen = self._serial
        if len(new) > SCORED_AT_ONCE:
            # Those with the most nodes, such as each type's empty ones, must not be missed.
            new.sort(key=lambda each: each.nodes.bit_count())
        ranking.unscored += new
        if len(ranking.scored) + len(ranking.unscored) > 2 * len(self._classes):
            ranking.scored = [entry for entry in ranking.scored if not entry[3].has_ended]
            ranking.unscored = [each for each in ranking.unscored if not each.has_ended]
        return ranking

    def _score(self, ranking: _Ranking) -> None:
        """Score the next classes that are large enough for a ranking's shape."""
        amounts = ranking.amounts
        cpu, memory, left = amounts.get(CPU, 0), amounts.get(MEMORY, 0), SCORED_AT_ONCE
        scored, unscored = ranking.scored, ranking.unscored
        while unscored and left:
            each = unscored.pop()
            key = each.key
            units = amounts.get(key.name, 0)
            is_enough = units <= each.largest and cpu <= key.cpu and memory <= key.memory
            if is_enough and (each.nodes or each.recurs):
                insort(scored, (each.loss(units, cpu, memory), key, each.serial, each))
                left -= bool(each.nodes)
