"""Chooses how many nodes to fill with which patterns, to pack all the items at the least cost.

This is the cutting-stock problem with several types of bin, solved by column generation:

1. The *master* program has a column for each known pattern, and may use fractions of nodes. Its
   dual values say what one more of each item is worth.
2. *Pricing* looks for patterns whose items are worth more than the node costs (`knapsack`). They
   become new columns, and this repeats until none is found, or for `MAX_ROUNDS`. The master's cost
   then serves as the lower bound, though it is a true one only if pricing missed no pattern.
3. An integer program chooses among the known patterns. A few *open* nodes of each type have no
   pattern, and it fills those as it likes: the last, partly full nodes decide a small plan's price.

Floats only choose. `packing` confirms every choice, so no allocation depends on them.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import mul
from typing import NamedTuple

from roost.core.plan.highs import LinearProgram
from roost.core.plan.items import Pattern
from roost.core.plan.knapsack import Rows, best_pattern

MAX_ROUNDS = 40
# The most branch-and-bound nodes of one integer program.
MAX_BRANCHES = 60
# A plan this close to the lower bound is good enough.
TOLERANCE = 0.002
_INTEGER_OPTIONS = {
    "mip_rel_gap": TOLERANCE,
    "mip_max_nodes": MAX_BRANCHES,
    "mip_allow_restart": False,
    # Strong branching and cuts serve a proof, for which there are too few branches anyway.
    "mip_pscost_minreliable": 0,
    "mip_allow_cut_separation_at_nodes": False,
    "mip_pool_soft_limit": 1,
    # Each of these solves a program of its own. RINS, which stays, finds plans that are as cheap.
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
}
# How many integer programs one call of `solve` may run.
_TRIES = 3
# The most open nodes of one type of bin, and the most columns for all open nodes together.
_OPEN_NODES = 2
_OPEN_COLUMNS = 160
_EPSILON = 1e-6
# The cost of leaving one item out, on a scale where the dearest node costs 1.
_MISSING_ITEM_COST = 1000.0


class BinType(NamedTuple):
    """A node type to buy, or equal nodes that are there already. `cost` is for one node."""

    cost: float
    hosts: int
    replicas: int
    # True if its nodes would be launched, and so count against the cluster-wide cap.
    bought: bool
    # How many devices a node has, of the kind that it has most of.
    devices: int
    rows: Rows
    # The most of each item that a node could take, if it took nothing else.
    most: Pattern
    # Returns as much of a pattern as really fits a node.
    confirm: Callable[[Pattern], Pattern]


class BinUse(NamedTuple):
    """Part of a solution: some nodes of the bin type at index `bin`, all with one pattern."""

    bin: int
    pattern: Pattern
    nodes: int


class Solver:
    """Solves one problem: call `relax`, and then `solve` if rounding is not good enough.

    `demand` has the count of each item, and `node_cap` the most nodes that may be bought. In both
    programs the rows are the items, the bin types and the cap, in that order. The columns begin
    with the number of replicas of each bin type.
    """

    def __init__(self, bins: Sequence[BinType], demand: Sequence[int], node_cap: int) -> None:
        self._scale = max(bin.cost for bin in bins)
        self._bins = [bin._replace(cost=bin.cost / self._scale) for bin in bins]
        self._demand, self._node_cap = demand, node_cap
        # The known (bin type, pattern) pairs, in the order of their columns.
        self._patterns: dict[tuple[int, Pattern], None] = {}
        self._in_use: set[int] = set()

    def relax(self) -> tuple[float, list[BinUse]] | None:
        """Generate columns. Return the cost in fractions of nodes, and the whole nodes of that.

        Return None if the caps leave items out.
        """
        model = LinearProgram(presolve="off")
        self._add_common_rows(model, integer=False)
        missing = [model.column(_MISSING_ITEM_COST, {item: 1}) for item in range(len(self._demand))]
        for index, bin in enumerate(self._bins):
            for item, most in enumerate(bin.most):
                alone = tuple(most if other == item else 0 for other in range(len(bin.most)))
                self._add_pattern(model, index, alone)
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
        """Yield solutions in whole nodes, from the patterns that `relax` found.

        The rows alone may let an open node take shares that its devices cannot. What does fit of
        them becomes one more pattern for the next try, and the last try leaves no node open.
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
        """Solve the integer program, with an open node for each entry of `bins_to_open`."""
        model = LinearProgram(**_INTEGER_OPTIONS)
        self._add_common_rows(model, integer=True)
        for index, pattern in self._patterns:
            model.column(0, self._entries(index, pattern), integer=True)
        open_nodes = [(index, self._open_node(model, index)) for index in bins_to_open]
        if (values := model.solve()) is None:
            return None
        uses = self._uses(values[len(self._bins) :])
        for index, columns in open_nodes:
            if any(pattern := tuple(round(values[column]) for column in columns)):
                uses.append(BinUse(index, pattern, 1))
        return uses

    def _add_common_rows(self, model: LinearProgram, integer: bool) -> None:
        """Add rows for the items, the bins and the cap, and a column for each bin's replicas."""
        for count in self._demand:
            model.row(low=count)
        nodes = [model.row(high=0) for _ in self._bins]
        cap = model.row(high=self._node_cap)
        for bin, row in zip(self._bins, nodes, strict=True):
            entries = {row: -bin.hosts, cap: bin.hosts if bin.bought else 0}
            model.column(
                bin.cost * bin.hosts, entries, min(bin.replicas, sum(self._demand)), integer
            )

    def _entries(self, index: int, pattern: Pattern) -> dict[int, float]:
        """Return a pattern's column: it supplies its items, and uses one node of its bin type."""
        return {**dict(enumerate(pattern)), len(self._demand) + index: 1}

    def _add_pattern(self, model: LinearProgram, index: int, pattern: Pattern) -> bool:
        """Add a pattern's column, and return True, unless it is empty or known already."""
        if not any(pattern) or (index, pattern) in self._patterns:
            return False
        self._patterns[index, pattern] = None
        model.column(0, self._entries(index, pattern))
        return True

    def _add_better_patterns(self, model: LinearProgram, pricing: "_Pricing") -> bool:
        """Run one round of pricing. True if it added a column."""
        duals, items = model.duals(), len(self._demand)
        item_values, added = duals[:items], False
        for index, (bin, relaxed) in enumerate(
            zip(self._bins, pricing.relaxed(item_values), strict=True)
        ):
            # A node's cost includes its place under the cap, and rises if its type is scarce.
            cost = bin.cost - duals[-1] if bin.bought else bin.cost
            to_beat = max(cost, -duals[items + index]) * (1 + 1e-4)
            if sum(map(mul, item_values, relaxed)) > to_beat:
                for pattern in _good_patterns(bin, item_values, relaxed):
                    if sum(map(mul, item_values, pattern)) > to_beat:
                        added |= self._add_pattern(model, index, pattern)
        return added

    def _bins_to_open(self) -> Iterator[int]:
        """Yield a bin type's index for each node to leave open.

        Each costs a column for every item that it can take, so the types that `relax` used go
        first.
        """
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
        """Add one open node to the program, and return the columns of its counts of items.

        One more column, of 0 or 1, says whether the node is used. If it is 0, the rows allow no
        item.
        """
        bin = self._bins[index]
        rows = [(model.row(high=0), weights, limit) for weights, limit in bin.rows if limit]
        each = [model.row(high=0) for _ in bin.most]
        in_use = {row: -1.0 for row, _, _ in rows} | dict(
            zip(each, (-m for m in bin.most), strict=True)
        )
        model.column(0, in_use | {len(self._demand) + index: 1}, 1, integer=True)
        return [
            model.column(
                0,
                {item: 1, each[item]: 1} | {row: w[item] / limit for row, w, limit in rows},
                most,
                integer=True,
            )
            for item, most in enumerate(bin.most)
        ]

    def _uses(self, counts: Sequence[float]) -> list[BinUse]:
        """Return the patterns in use, given the values of their columns, which it rounds down."""
        return [
            BinUse(index, pattern, nodes)
            for (index, pattern), count in zip(self._patterns, counts, strict=False)
            if (nodes := int(count + 1e-4))
        ]


def _good_patterns(
    bin: BinType, item_values: list[float], relaxed: list[float]
) -> Iterator[Pattern]:
    """Yield valuable patterns that really fit a bin type."""
    proposed = best_pattern(item_values, bin.rows, bin.most, relaxed)
    yield (fitting := bin.confirm(proposed))
    if fitting != proposed and bin.devices > 1:
        # The rows are exact for one device, so fill one with its part of the node, and repeat it.
        rows = [(weights, limit // bin.devices) for weights, limit in bin.rows]
        most = [count // bin.devices for count in bin.most]
        one = best_pattern(item_values, rows, most, [0.0] * len(most))
        yield bin.confirm(tuple(count * bin.devices for count in one))


class _Pricing:
    """A linear program that finds each bin type's most valuable pattern if items could be cut.

    That bounds what the knapsack search can find, and gives it a start.
    """

    def __init__(self, bins: Sequence[BinType]) -> None:
        self._model, self._bins = LinearProgram(presolve="off"), len(bins)
        for bin in bins:
            rows = [(self._model.row(high=1), w, limit) for w, limit in bin.rows if limit]
            for item, most in enumerate(bin.most):
                self._model.column(0, {row: w[item] / limit for row, w, limit in rows}, most)

    def relaxed(self, item_values: Sequence[float]) -> list[list[float]]:
        self._model.set_costs([-value for value in item_values] * self._bins)
        counts = self._model.solve() or [0.0] * (len(item_values) * self._bins)
        return [
            counts[start : start + len(item_values)]
            for start in range(0, len(counts), len(item_values))
        ]
