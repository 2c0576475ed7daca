"""The most valuable filling of one node, found fast rather than proved."""

from collections.abc import Sequence
from operator import mul

Rows = Sequence[tuple[Sequence[int], int]]

_STEPS = 150


def best_pattern(
    values: Sequence[float], rows: Rows, most: Sequence[int], relaxed: Sequence[float]
) -> tuple[int, ...]:
    """`relaxed` is the best if items could be cut. Its bulk is kept, and the rest searched."""
    base = [max(int(count + 1e-6) - 1, 0) for count in relaxed]
    free = [limit - sum(map(mul, weights, base)) for weights, limit in rows]
    search = _KnapsackSearch(
        values, rows, [top - taken for top, taken in zip(most, base, strict=True)], relaxed
    )
    search.extend(0, free, 0.0)
    pattern = [taken + more for taken, more in zip(base, search.best, strict=True)]
    return _topped_up(pattern, rows, most)


class _KnapsackSearch:
    """Depth first, from the items that the relaxed filling uses, within a budget of steps."""

    def __init__(
        self, values: Sequence[float], rows: Rows, most: Sequence[int], relaxed: Sequence[float]
    ) -> None:
        self.values, self.most = values, most
        self.weights = [[weights[item] for weights, _ in rows] for item in range(len(values))]
        useful = (item for item, value in enumerate(values) if value > 0 and most[item] > 0)
        self.order = sorted(useful, key=lambda item: (relaxed[item] < 1e-6, -values[item]))
        self.counts = [0] * len(values)
        self.best, self.best_value, self.steps = list(self.counts), 0.0, 0
        # For each depth and row: the most value that a unit of it can still bring.
        self.yields = [
            [self._yield(self.order[depth:], row) for row in range(len(rows))]
            for depth in range(len(self.order))
        ]

    def _yield(self, items: Sequence[int], row: int) -> float | None:
        if not all(self.weights[item][row] for item in items):
            return None
        return max(self.values[item] / self.weights[item][row] for item in items)

    def extend(self, depth: int, free: Sequence[int], value: float) -> None:
        if value > self.best_value:
            self.best, self.best_value = list(self.counts), value
        if depth == len(self.order):
            return
        for left, per_unit in zip(free, self.yields[depth], strict=True):
            if per_unit is not None and value + left * per_unit <= self.best_value + 1e-9:
                return
        item = self.order[depth]
        weights = self.weights[item]
        top = min([self.most[item], *(f // w for f, w in zip(free, weights, strict=True) if w)])
        for count in range(top, -1 if depth + 1 < len(self.order) else top - 1, -1):
            self.counts[item] = count
            rest = [f - w * count for f, w in zip(free, weights, strict=True)]
            self.extend(depth + 1, rest, value + self.values[item] * count)
            self.steps += 1
            if self.steps > _STEPS:
                break
        self.counts[item] = 0


def _topped_up(pattern: list[int], rows: Rows, most: Sequence[int]) -> tuple[int, ...]:
    """Items that are worth nothing now may be worth something in the final plan."""
    free = [limit - sum(map(mul, weights, pattern)) for weights, limit in rows]
    for item, top in enumerate(most):
        fits = (left // w[item] for left, (w, _) in zip(free, rows, strict=True) if w[item])
        more = min([top - pattern[item], *fits])
        pattern[item] += more
        free = [left - w[item] * more for left, (w, _) in zip(free, rows, strict=True)]
    return tuple(pattern)
