"""Choose fillings and nodes that hold all the items at the least cost.

Column generation finds the fillings that matter, and a lower bound. An integer program then
chooses among them, with a few nodes of each type left open for it to fill as it likes: the last,
partly full nodes decide a small plan's price. Floats only choose; no allocation depends on them.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import mul
from typing import NamedTuple

from roost.core.plan.highs import LinearProgram
from roost.core.plan.items import Pattern
from roost.core.plan.knapsack import Rows, best_pattern

MAX_ROUNDS = 40
MAX_BRANCHES = 60
# A plan this close to the lower bound is good enough.
TOLERANCE = 0.002
_TRIES = 3
_OPEN_NODES = 2
_OPEN_COLUMNS = 160
_EPSILON = 1e-6
# Of an item left out, where the dearest node costs 1.
_PENALTY = 1000.0


class BinType(NamedTuple):
    """A node type to buy, or equal nodes that are there already. `cost` is for one node."""

    cost: float
    hosts: int
    replicas: int
    bought: bool
    devices: int
    rows: Rows
    most: Pattern
    confirm: Callable[[Pattern], Pattern]


class BinUse(NamedTuple):
    bin: int
    pattern: Pattern
    nodes: int


class Solver:
    def __init__(self, bins: Sequence[BinType], demand: Sequence[int], node_cap: int) -> None:
        self._scale = max(bin.cost for bin in bins)
        self._bins = [bin._replace(cost=bin.cost / self._scale) for bin in bins]
        self._demand, self._node_cap = demand, node_cap
        self._patterns: dict[tuple[int, Pattern], None] = {}
        self._in_use: set[int] = set()

    def relax(self) -> tuple[float, list[BinUse]] | None:
        """The cost if nodes could be cut, and its whole nodes. None if the caps leave items out."""
        model = LinearProgram(presolve="off")
        self._add_frame(model, whole=False)
        missing = [model.column(_PENALTY, {item: 1}) for item in range(len(self._demand))]
        for index, bin in enumerate(self._bins):
            for item, most in enumerate(bin.most):
                alone = tuple(most * (other == item) for other in range(len(bin.most)))
                self._offer(model, index, alone)
        pricing = _Pricing(self._bins)
        values = model.solve()
        for _ in range(MAX_ROUNDS):
            if values is None or not self._add_better_patterns(model, pricing):
                break
            values = model.solve()
        if values is None or any(values[column] > _EPSILON for column in missing):
            return None
        self._in_use = {index for index in range(len(self._bins)) if values[index] > _EPSILON}
        bins = zip(self._bins, values, strict=False)
        cost = sum(bin.cost * bin.hosts * replicas for bin, replicas in bins) * self._scale
        return cost, self._uses(values[missing[-1] + 1 :])

    def solve(self) -> Iterator[list[BinUse]]:
        """After `relax`, whose fillings it chooses among.

        The rows alone may let an open node take shares that its devices cannot. What does fit of
        them becomes one more filling, and the last try leaves no node open.
        """
        for tries_left in reversed(range(_TRIES)):
            if not (uses := self._choose(list(self._bins_to_open()) if tries_left else [])):
                return
            yield uses
            fitting = [(use.bin, self._bins[use.bin].confirm(use.pattern)) for use in uses]
            if fitting == [use[:2] for use in uses]:
                return
            self._patterns |= dict.fromkeys(fitting)

    def _choose(self, bins_to_open: Sequence[int]) -> list[BinUse] | None:
        model = LinearProgram(
            mip_rel_gap=TOLERANCE, mip_max_nodes=MAX_BRANCHES, mip_allow_restart=False
        )
        self._add_frame(model, whole=True)
        for index, pattern in self._patterns:
            model.column(0, self._entries(index, pattern), whole=True)
        open_nodes = [(index, self._open_node(model, index)) for index in bins_to_open]
        if (values := model.solve()) is None:
            return None
        uses = self._uses(values[len(self._bins) :])
        for index, columns in open_nodes:
            if any(pattern := tuple(round(values[column]) for column in columns)):
                uses.append(BinUse(index, pattern, 1))
        return uses

    def _add_frame(self, model: LinearProgram, whole: bool) -> None:
        """Rows for the items, the bins and the cap, and a column for each bin's replicas."""
        for count in self._demand:
            model.row(low=count)
        nodes = [model.row(high=0) for _ in self._bins]
        cap = model.row(high=self._node_cap)
        for bin, row in zip(self._bins, nodes, strict=True):
            entries = {row: -bin.hosts, cap: bin.hosts * bin.bought}
            model.column(bin.cost * bin.hosts, entries, min(bin.replicas, sum(self._demand)), whole)

    def _entries(self, index: int, pattern: Pattern) -> dict[int, float]:
        return {**dict(enumerate(pattern)), len(self._demand) + index: 1}

    def _offer(self, model: LinearProgram, index: int, pattern: Pattern) -> bool:
        if not any(pattern) or (index, pattern) in self._patterns:
            return False
        self._patterns[index, pattern] = None
        model.column(0, self._entries(index, pattern))
        return True

    def _add_better_patterns(self, model: LinearProgram, pricing: "_Pricing") -> bool:
        duals, items = model.duals(), len(self._demand)
        worth, added = duals[:items], False
        for index, (bin, relaxed) in enumerate(
            zip(self._bins, pricing.relaxed(worth), strict=True)
        ):
            to_beat = max(bin.cost - duals[-1] * bin.bought, -duals[items + index]) * (1 + 1e-4)
            if sum(map(mul, worth, relaxed)) > to_beat:
                for pattern in _good_patterns(bin, worth, relaxed):
                    if sum(map(mul, worth, pattern)) > to_beat:
                        added |= self._offer(model, index, pattern)
        return added

    def _bins_to_open(self) -> Iterator[int]:
        """Each costs a column for every item that it can take, so those in use go first."""
        order = sorted(range(len(self._bins)), key=lambda index: index not in self._in_use)
        columns = 0
        for nth in range(_OPEN_NODES):
            for index in order:
                bin = self._bins[index]
                if nth < bin.replicas * bin.hosts:
                    if (columns := columns + sum(map(bool, bin.most))) > _OPEN_COLUMNS:
                        return
                    yield index

    def _open_node(self, model: LinearProgram, index: int) -> list[int]:
        bin = self._bins[index]
        rows = [(model.row(high=0), weights, limit) for weights, limit in bin.rows if limit]
        each = [model.row(high=0) for _ in bin.most]
        in_use = {row: -1.0 for row, _, _ in rows} | dict(
            zip(each, (-m for m in bin.most), strict=True)
        )
        model.column(0, in_use | {len(self._demand) + index: 1}, 1, whole=True)
        return [
            model.column(
                0,
                {item: 1, each[item]: 1} | {row: w[item] / limit for row, w, limit in rows},
                most,
                whole=True,
            )
            for item, most in enumerate(bin.most)
        ]

    def _uses(self, counts: Sequence[float]) -> list[BinUse]:
        return [
            BinUse(index, pattern, nodes)
            for (index, pattern), count in zip(self._patterns, counts, strict=False)
            if (nodes := int(count + 1e-4))
        ]


def _good_patterns(bin: BinType, worth: list[float], relaxed: list[float]) -> Iterator[Pattern]:
    proposed = best_pattern(worth, bin.rows, bin.most, relaxed)
    yield (fitting := bin.confirm(proposed))
    if fitting != proposed and bin.devices > 1:
        # The rows are exact for one device, so fill one with its part of the node, and repeat it.
        rows = [(weights, limit // bin.devices) for weights, limit in bin.rows]
        most = [count // bin.devices for count in bin.most]
        one = best_pattern(worth, rows, most, [0.0] * len(most))
        yield bin.confirm(tuple(count * bin.devices for count in one))


class _Pricing:
    """For every bin at once, the most valuable filling if items could be cut."""

    def __init__(self, bins: Sequence[BinType]) -> None:
        self._model, self._bins = LinearProgram(presolve="off"), len(bins)
        for bin in bins:
            rows = [(self._model.row(high=1), w, limit) for w, limit in bin.rows if limit]
            for item, most in enumerate(bin.most):
                self._model.column(0, {row: w[item] / limit for row, w, limit in rows}, most)

    def relaxed(self, worth: Sequence[float]) -> list[list[float]]:
        self._model.set_costs([-value for value in worth] * self._bins)
        counts = self._model.solve() or [0.0] * (len(worth) * self._bins)
        return [counts[start : start + len(worth)] for start in range(0, len(counts), len(worth))]
