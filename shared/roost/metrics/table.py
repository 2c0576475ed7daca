"""Keeps the series of programs' own metrics, within a bound on their size.

A process, its raylet and the GCS leader each have one table. The first two hold only what has
changed since they last passed it on, and the leader's has the totals.
"""

import heapq
from bisect import bisect_left
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

# About the size of the series in Prometheus' text format.
MAX_TABLE_BYTES = 2 * 2**20
_KEPT_BY_TRIM = 0.9
_BYTES_PER_LINE = 20
_BYTES_PER_LABEL = 4
# Each process has its own series of a gauge, under this label of Ray's.
WORKER_LABEL = "WorkerId"

Labels = tuple[tuple[str, str], ...]
_Key = tuple[str, Labels]


class MetricKind(StrEnum):
    """One of Prometheus' types of metric."""

    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class MetricFamily(Struct, frozen=True, array_like=True):
    """A metric, under the name that Prometheus reads."""

    name: str
    kind: MetricKind
    description: str
    # For a histogram: the buckets' upper bounds, in rising order.
    bounds: tuple[float, ...] = ()


class TableContents(Struct, array_like=True):
    """A table as it travels, with the series that changed longest ago first.

    A series has one number, or for a histogram the count of each bucket and then the sum.
    """

    families: dict[str, MetricFamily]
    series: list[tuple[str, Labels, list[float]]]


DROPPED = MetricFamily(
    "roost_series_dropped_total",
    MetricKind.COUNTER,
    "Series of programs' own metrics that were dropped, as there were too many.",
)


class MetricTable:
    """Series by metric and labels. Counters and histograms add up, and a gauge is replaced."""

    def __init__(self) -> None:
        self._families: dict[str, MetricFamily] = {}
        self._series: OrderedDict[_Key, list[float]] = OrderedDict()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._series)

    def record(self, family: MetricFamily, labels: Labels, value: float) -> None:
        """Count, set or observe one value."""
        numbers = self._numbers(family, labels)
        if family.kind is MetricKind.GAUGE:
            numbers[0] = value
        else:
            numbers[-1] += value
            if family.kind is MetricKind.HISTOGRAM:
                numbers[bisect_left(family.bounds, value)] += 1

    def merge(self, contents: TableContents, gauge_labels: Labels = ()) -> None:
        """Add the contents of another table, giving its gauges some more labels."""
        for name, labels, values in contents.series:
            family = contents.families[name]
            if family.kind is MetricKind.GAUGE:
                self._numbers(family, labels + gauge_labels)[0] = values[0]
            else:
                numbers = self._numbers(family, labels)
                numbers[:] = [old + new for old, new in zip(numbers, values, strict=True)]

    def contents(self) -> TableContents:
        """Return a copy of the table."""
        series = [(name, labels, each.copy()) for (name, labels), each in self._series.items()]
        return TableContents(self._families.copy(), series)

    def remove_where(self, condition: Callable[[str, Labels], bool]) -> None:
        """Remove the series whose name and labels meet a condition."""
        for key in [key for key in self._series if condition(*key)]:
            del self._series[key]
        self._families = {name: self._families[name] for name, _ in self._series}
        self._bytes = sum(map(self._size_bytes, self._series))
        self._bytes += sum(len(family.description) for family in self._families.values())

    def _numbers(self, family: MetricFamily, labels: Labels) -> list[float]:
        """Return a series' numbers, to be changed. A metric of a new kind or bounds starts over."""
        key, known = (family.name, labels), self._families.get(family.name)
        if (
            known is not family
            and known
            and (known.kind, known.bounds) != (family.kind, family.bounds)
        ):
            self.remove_where(lambda name, _: name == family.name)
        if numbers := self._series.get(key):
            self._series.move_to_end(key)
            return numbers
        if self._bytes > MAX_TABLE_BYTES:
            self._trim()
        if family.name not in self._families:
            self._families[family.name] = family
            self._bytes += len(family.description)
        size = len(family.bounds) + 2 if family.kind is MetricKind.HISTOGRAM else 1
        numbers = self._series.setdefault(key, [0.0] * size)
        self._bytes += self._size_bytes(key)
        return numbers

    def _trim(self) -> None:
        """Drop series until there is space, each time the stalest of the largest group.

        A group is the metrics whose names start with one word, such as all of Ray Data's. So
        neither a library nor a tag with endless values pushes out the rest.
        """
        groups: dict[str, deque[_Key]] = defaultdict(deque)
        for key in self._series:
            groups[key[0].removeprefix("ray_").partition("_")[0]].append(key)
        largest = [(-sum(map(self._size_bytes, keys)), word) for word, keys in groups.items()]
        heapq.heapify(largest)
        dropped, excess_bytes = set(), self._bytes - _KEPT_BY_TRIM * MAX_TABLE_BYTES
        while excess_bytes > 0 and largest:
            negated_bytes, word = heapq.heappop(largest)
            dropped.add(key := groups[word].popleft())
            excess_bytes -= (size_bytes := self._size_bytes(key))
            if groups[word]:
                heapq.heappush(largest, (negated_bytes + size_bytes, word))
        self.remove_where(lambda *key: key in dropped)
        self.record(DROPPED, (), len(dropped))

    def _size_bytes(self, key: _Key) -> int:
        name, labels = key
        labels_bytes = sum(len(label) + len(value) + _BYTES_PER_LABEL for label, value in labels)
        return len(self._series[key]) * (len(name) + labels_bytes + _BYTES_PER_LINE)
