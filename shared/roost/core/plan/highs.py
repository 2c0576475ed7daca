"""A thin wrapper of HiGHS, the solver of linear and integer programs.

It runs on one thread, and its callers limit its work and never its time, so answers repeat.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import highspy

INFINITY = float(highspy.kHighsInf)


class LinearProgram:
    """A program that minimises cost. Changed and solved again, it starts from its last answer."""

    def __init__(self, **options: bool | int | float | str) -> None:
        self._highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        for name, value in ({"output_flag": False, "threads": 1} | options).items():
            self._highs.setOptionValue(name, value)

    def row(self, low: float = -INFINITY, high: float = INFINITY) -> int:
        """Add a constraint with these bounds, and return its index."""
        self._highs.addRow(low, high, 0, [], [])
        return int(self._highs.getNumRow()) - 1

    def column(
        self, cost: float, rows: Mapping[int, float], high: float = INFINITY, integer: bool = False
    ) -> int:
        """Add a variable from 0 to `high`, with its weights by row, and return its index."""
        entries = {row: weight for row, weight in rows.items() if weight}
        self._highs.addCol(cost, 0, high, len(entries), list(entries), list(entries.values()))
        index = int(self._highs.getNumCol()) - 1
        if integer:
            self._highs.changeColIntegrality(index, highspy.HighsVarType.kInteger)
        return index

    def set_costs(self, costs: Sequence[float]) -> None:
        self._highs.changeColsCost(len(costs), list(range(len(costs))), costs)

    def solve(self) -> list[float] | None:
        """Return the columns' values, or None if no answer was found within the limits."""
        self._highs.run()
        found = self._highs.getInfo().primal_solution_status
        feasible = found == highspy.SolutionStatus.kSolutionStatusFeasible
        return list(self._highs.getSolution().col_value) if feasible else None

    def duals(self) -> list[float]:
        """Return the dual value of each row: how the cost would change with its bound."""
        return list(self._highs.getSolution().row_dual)
