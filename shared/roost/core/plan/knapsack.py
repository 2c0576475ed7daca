"""Finds a valuable pattern for one node: a bounded knapsack problem with several constraints.

This is the pricing step of the column generation in `solver`. Each item has a value and a weight in
each *row*, which is a constraint such as the node's CPU. The method is a heuristic: round down the
linear relaxation, then search the remainder by branch and bound, for a limited number of steps.
"""

from collections.abc import Sequence
from operator import mul

# Each row has a weight for every item, and a limit on their sum.
Rows = Sequence[tuple[Sequence[int], int]]

_MAX_STEPS = 150


def best_pattern(
    values: Sequence[float], rows: Rows, most: Sequence[int], relaxed: Sequence[float]
) -> tuple[int, ...]:
    """Return the most valuable pattern that it finds, with at most `most` of each item.

    `relaxed` is the best pattern if items could be cut. All but one of each of its whole items are
    kept, and the space that this leaves is searched.
    """
    base = [max(int(count + 1e-6) - 1, 0) for count in relaxed]
    free = [limit - sum(map(mul, weights, base)) for weights, limit in rows]
    search = _KnapsackSearch(
        values, rows, [top - taken for top, taken in zip(most, base, strict=True)], relaxed
    )
    search.extend(0, free, 0.0)
    pattern = [taken + more for taken, more in zip(base, search.best, strict=True)]
    return _topped_up(pattern, rows, most)


class _KnapsackSearch:
    """A depth-first branch and bound, which decides the count of one item at each depth.

    Items that the relaxed pattern uses come first, and larger counts before smaller ones.
    """

    def __init__(
        self, values: Sequence[float], rows: Rows, most: Sequence[int], relaxed: Sequence[float]
    ) -> None:
        self.values, self.most = values, most
        self.weights = [[weights[item] for weights, _ in rows] for item in range(len(values))]
        useful = (item for item, value in enumerate(values) if value > 0 and most[item] > 0)
        self.order = sorted(useful, key=lambda item: (relaxed[item] < 1e-6, -values[item]))
        self.counts = [0] * len(values)
        self.best, self.best_value, self.steps = list(self.counts), 0.0, 0
        # For each depth and row: the most value per unit of that row among the undecided items.
        self.best_ratios = [
            [self._best_ratio(self.order[depth:], row) for row in range(len(rows))]
            for depth in range(len(self.order))
        ]

    def _best_ratio(self, items: Sequence[int], row: int) -> float | None:
        """Return the items' best value per unit of a row, or None if one does not use it."""
        if not all(self.weights[item][row] for item in items):
            return None
        return max(self.values[item] / self.weights[item][row] for item in items)

    def extend(self, depth: int, free: Sequence[int], value: float) -> None:
        """Try each count of the item at this depth, unless some row proves that it cannot help."""
        if value > self.best_value:
            self.best, self.best_value = list(self.counts), value
        if depth == len(self.order):
            return
        for left, per_unit in zip(free, self.best_ratios[depth], strict=True):
            if per_unit is not None and value + left * per_unit <= self.best_value + 1e-9:
                return
        item = self.order[depth]
        weights = self.weights[item]
        top = min([self.most[item], *(f // w for f, w in zip(free, weights, strict=True) if w)])
        # Nothing follows the last item, so only its largest count is worth trying.
        least = 0 if depth + 1 < len(self.order) else top
        for count in range(top, least - 1, -1):
            self.counts[item] = count
            rest = [f - w * count for f, w in zip(free, weights, strict=True)]
            self.extend(depth + 1, rest, value + self.values[item] * count)
            self.steps += 1
            if self.steps > _MAX_STEPS:
                break
        self.counts[item] = 0


def _topped_up(pattern: list[int], rows: Rows, most: Sequence[int]) -> tuple[int, ...]:
    """Add whatever else fits. An item that has no value now may have some in the final plan."""
    free = [limit - sum(map(mul, weights, pattern)) for weights, limit in rows]
    for item, top in enumerate(most):
        fits = (left // w[item] for left, (w, _) in zip(free, rows, strict=True) if w[item])
        more = min([top - pattern[item], *fits])
        pattern[item] += more
        free = [left - w[item] * more for left, (w, _) in zip(free, rows, strict=True)]
    return tuple(pattern)
