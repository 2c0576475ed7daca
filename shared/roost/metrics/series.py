"""Names the counters and histograms, whose values are kept as `Totals`, and bounds their labels."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from roost.store.metric_totals import Totals

LAUNCHES = "launches"
FAILURES = "launch_failures"
JOB_RETRIES = "job_retries"
PREEMPTIONS = "preemptions"
MAX_NODE_TYPES = 50
OTHER_TYPES = "(other)"


class Histogram(NamedTuple):
    """A histogram's name and upper bounds, which give the keys of its totals."""

    name: str
    bounds_s: tuple[float, ...]

    def bucket(self, label: str, index: int) -> tuple[str, ...]:
        """Return the key of a bucket's count.

        The key has the bound and not the index, so that a release with other bounds does not
        misread old totals.
        """
        bound = str(self.bounds_s[index]) if index < len(self.bounds_s) else "+Inf"
        return self.name, label, bound

    def sum(self, label: str) -> tuple[str, ...]:
        """Return the key of the sum of the observed values."""
        return self.name, label, "sum"

    def observe(self, totals: Totals, label: str, seconds: float, times: int = 1) -> None:
        """Add `times` equal observations to the totals."""
        bucket, sum_key = self.bucket(label, bisect_left(self.bounds_s, seconds)), self.sum(label)
        totals[bucket] = totals.get(bucket, 0) + times
        totals[sum_key] = totals.get(sum_key, 0) + seconds * times


PLACEMENT = Histogram("placement", (0.01, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 180.0, 600.0, 3600.0))
APPEND = Histogram("append", (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0))


def type_labels(names: Iterable[str]) -> dict[str, str]:
    """Return each node type's label: its name, or `OTHER_TYPES` beyond `MAX_NODE_TYPES`."""
    return {name: name if i < MAX_NODE_TYPES else OTHER_TYPES for i, name in enumerate(names)}
