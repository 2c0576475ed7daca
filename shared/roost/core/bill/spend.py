"""The sums of a bill. They are integers, so the parts add up to the whole exactly."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from roost.core.bill.payers import Payer
from roost.core.model.quantities import ONE
from roost.core.model.spec import MICROS

# A share of a node is counted in these parts of it.
WHOLE_NODE = 10**12
_HOUR_MS = 3_600_000

K = TypeVar("K", bound=Hashable)


class Spend(NamedTuple):
    """What is spent in one millisecond, or the sum of that over some time."""

    # A share of a node times its price for an hour, in micros.
    money: int = 0
    gpu_units: int = 0
    # Shares of nodes, and those of them that are of nodes with no price.
    nodes: int = 0
    unpriced_nodes: int = 0

    def plus(self, other: "Spend", times: int = 1) -> "Spend":
        return Spend(
            self.money + other.money * times,
            self.gpu_units + other.gpu_units * times,
            self.nodes + other.nodes * times,
            self.unpriced_nodes + other.unpriced_nodes * times,
        )

    @property
    def cost(self) -> float:
        return self.money / (WHOLE_NODE * MICROS * _HOUR_MS)

    @property
    def gpu_hours(self) -> float:
        return self.gpu_units / (ONE * _HOUR_MS)

    @property
    def node_hours(self) -> float:
        return self.nodes / (WHOLE_NODE * _HOUR_MS)

    @property
    def unpriced_node_hours(self) -> float:
        return self.unpriced_nodes / (WHOLE_NODE * _HOUR_MS)


NOTHING = Spend()


class BillLine(NamedTuple):
    """Names one sum: what a payer spent in a queue on a type of node. Idle has neither."""

    payer: Payer | None
    queue: str
    node_type: str


@dataclass
class Bill:
    """What was spent in some stretch of time. Each of the `by_` sums leaves `idle` out."""

    lines: dict[BillLine, Spend] = field(default_factory=dict)

    def add(self, other: "Bill", times: int = 1) -> None:
        """Add another bill to this one, or with a `times` of -1 take it away."""
        for line, spend in other.lines.items():
            self.lines[line] = self.lines.get(line, NOTHING).plus(spend, times)

    @property
    def total(self) -> Spend:
        return self._sums(lambda _: True).get(True, NOTHING)

    @property
    def idle(self) -> Spend:
        return self._sums(lambda line: line.payer is None).get(True, NOTHING)

    def by_job(self) -> dict[Payer, Spend]:
        return self._sums(lambda line: line.payer)

    def by_queue(self) -> dict[str, Spend]:
        return self._sums(lambda line: line.queue or None)

    def by_type(self) -> dict[str, Spend]:
        return self._sums(lambda line: line.node_type if line.payer else None)

    def idle_by_type(self) -> dict[str, Spend]:
        return self._sums(lambda line: None if line.payer else line.node_type)

    def _sums(self, key_of: Callable[[BillLine], K | None]) -> dict[K, Spend]:
        """Return the sums by key, without the lines that have no key or are for nothing."""
        sums: dict[K, Spend] = {}
        for line, spend in self.lines.items():
            if spend != NOTHING and (key := key_of(line)) is not None:
                sums[key] = sums.get(key, NOTHING).plus(spend)
        return sums
