"""What each queue and each job holds, and what the nodes have in all. The fold keeps these sums.

A lease counts without a CPU that it has lent out, a bundle counts whole, and work inside a bundle
does not count again.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from roost.core.model.quantities import ONE
from roost.core.state.demands import Ask, GroupAsk, ShareKey

# The share of a job or queue that holds all of a resource. Integers make ties exact.
WHOLE = 10**12

Amounts = Iterable[tuple[str, int]]
Key = TypeVar("Key")


@dataclass
class ResourceUsage:
    """Sums of amounts by resource. A sum that falls to zero is dropped."""

    capacity: dict[str, int] = field(default_factory=dict)
    by_queue: dict[str, dict[str, int]] = field(default_factory=dict)
    by_job: dict[ShareKey, dict[str, int]] = field(default_factory=dict)

    def add(self, key: ShareKey, amounts: Amounts, times: int = 1) -> None:
        """Count amounts as held by a job and its queue. A negative `times` gives them back."""
        _add_to(self.by_queue, key.queue, amounts, times)
        _add_to(self.by_job, key, amounts, times)

    def add_capacity(self, amounts: Amounts, times: int = 1) -> None:
        _add(self.capacity, amounts, times)

    def copy(self) -> "ResourceUsage":
        return ResourceUsage(self.capacity, dict(self.by_queue), dict(self.by_job))

    def dominant_share(self, held: Mapping[str, int], weight: int = ONE) -> int:
        """Return the largest part that is held of any resource, divided by the weight."""
        share = 0
        for name, units in held.items():
            if total := self.capacity.get(name):
                share = max(share, units * WHOLE * ONE // (total * weight))
        return share

    def job_share(self, key: ShareKey) -> int:
        held = self.by_job.get(key)
        return self.dominant_share(held) if held else 0


def cost_of(ask: Ask | GroupAsk) -> tuple[tuple[str, int], ...]:
    """Return what one lease, or all of a group's unplaced bundles, count against a cap."""
    if isinstance(ask, Ask):
        return ask.to_run.amounts
    total: Counter[str] = Counter()
    for shape, count in Counter(ask.bundles).items():
        total.update({name: units * count for name, units in shape.amounts})
    return tuple(sorted(total.items()))


def counted_cost(ask: Ask | GroupAsk) -> tuple[tuple[str, int], ...]:
    """Return what serving an ask once adds to the sums, which is nothing inside a bundle."""
    return () if isinstance(ask, Ask) and ask.bundle else cost_of(ask)


def _add_to(sums: dict[Key, dict[str, int]], key: Key, amounts: Amounts, times: int) -> None:
    # The sum is replaced and not changed, so that a shallow copy is enough.
    held = sums[key] = dict(sums.get(key, ()))
    _add(held, amounts, times)
    if not held:
        del sums[key]


def _add(held: dict[str, int], amounts: Amounts, times: int) -> None:
    for name, units in amounts:
        held[name] = held.get(name, 0) + units * times
        if not held[name]:
            del held[name]
