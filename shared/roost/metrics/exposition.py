"""Writes the metrics in Prometheus' text format, and sets each one's name, help and labels."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric

from roost.core.model.quantities import CPU, GPU, MEMORY, to_number
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.model.states import InstanceState, NodeState
from roost.core.state.demands import Actor, Backlog, Group, Job
from roost.core.views.measured_use import IDLE_GPUS_AFTER_S
from roost.metrics.gauges import Gauges
from roost.metrics.series import (
    APPEND,
    FAILURES,
    JOB_RETRIES,
    LAUNCHES,
    PLACEMENT,
    PREEMPTIONS,
    Histogram,
)
from roost.metrics.table import DROPPED, Labels, MetricKind, TableContents
from roost.store.metric_totals import Totals
from roost.v1.status_pb2 import Queue, Service

MAX_RESOURCES = 50
_ROLES_THAT_FOLLOW_LOG = ("gcs", "autoscaler")
_KINDS = (Backlog.kind, Actor.kind, Job.kind, Group.kind)
_LIVE_NODES = (NodeState.ALIVE, NodeState.DRAINING)
_LIVE_INSTANCES = (InstanceState.LAUNCHING, InstanceState.RUNNING, InstanceState.STOPPING)
_REASONS = [
    *((code.value, code.outlook.value) for code in ReasonCode),
    *((ReasonCode.WAITING_FOR_GROUP.value, outlook.value) for outlook in Outlook),
    (ReasonCode.QUEUE_LIMIT.value, Outlook.NEVER.value),
]

_Values = Mapping[tuple[str, ...], float]


class MetricsCollector(NamedTuple):
    """The values for one scrape, as a collector of prometheus_client.

    Every series that can be foreseen is present from the start, at zero.
    """

    gauges: Gauges
    totals: Totals
    services: Sequence[Service]
    # If given, the only metrics to write, by their names without "roost_" and "_total".
    only: Collection[str] | None = None
    of_programs: TableContents | None = None

    def text(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        for metric in self._all():
            if self.only is None or metric.name.removeprefix("roost_") in self.only:
                yield metric

    def _all(self) -> Iterator[Metric]:
        yield from _demand_metrics(self.gauges, self.totals)
        yield from _resource_metrics(self.gauges)
        yield from _queue_metrics(self.gauges.queues)
        yield from _use_metrics(self.gauges)
        yield from _node_metrics(self.gauges, self.totals)
        yield from _service_metrics(self.services, self.totals)
        yield from _program_metrics(self.of_programs or TableContents({}, []))


def _demand_metrics(gauges: Gauges, totals: Totals) -> Iterator[Metric]:
    """Yield the metrics of waiting work, and of how long placement takes."""
    yield _gauge(
        "waiting",
        "Tasks, actors, jobs, groups and requests that wait.",
        ("reason", "outlook"),
        {key: gauges.waiting[key] for key in [*_REASONS, *gauges.waiting]},
    )
    yield _gauge(
        "oldest_waiting_seconds",
        "How long the oldest demand with this outlook has waited.",
        ("outlook",),
        {(outlook,): gauges.oldest_ms.get(outlook, 0) / 1000 for outlook in Outlook},
    )
    help_text = (
        "From the start of a demand's wait to each of its leases, or to a group's placement."
    )
    placement = HistogramMetricFamily("roost_placement_seconds", help_text, labels=("kind",))
    for kind in _KINDS:
        placement.add_metric((kind,), *_buckets(PLACEMENT, kind, totals))
    yield placement
    help_text = "Times that a submitted job's command was run again, after its node was lost."
    yield CounterMetricFamily(f"roost_{JOB_RETRIES}", help_text, totals.get((JOB_RETRIES, ""), 0))
    help_text = "Times that a task, actor, job or group was told to give way."
    yield CounterMetricFamily(f"roost_{PREEMPTIONS}", help_text, totals.get((PREEMPTIONS, ""), 0))


def _resource_metrics(gauges: Gauges) -> Iterator[Metric]:
    names = list(dict.fromkeys([CPU, GPU, MEMORY, *gauges.capacity]))
    for name, help_text, units in (
        ("resource_capacity", "What the live nodes have. Memory is in bytes.", gauges.capacity),
        ("resource_used", "What leases hold and groups reserve.", gauges.used),
    ):
        amounts: _Values = {(each,): to_number(units[each]) for each in names[:MAX_RESOURCES]}
        yield _gauge(name, help_text, ("resource",), amounts)
    help_text = f"Resources that have no series, as they come after the first {MAX_RESOURCES}."
    yield _gauge("resources_omitted", help_text, (), {(): len(names[MAX_RESOURCES:])})


def _queue_metrics(queues: Sequence[Queue]) -> Iterator[Metric]:
    help_text = "The largest part that a queue holds of any resource of the live nodes."
    yield _gauge("queue_share", help_text, ("queue",), {(q.name,): q.share for q in queues})
    help_text = "A queue's tasks, actors, groups and jobs that wait for resources."
    yield _gauge("queue_waiting", help_text, ("queue",), {(q.name,): q.waiting for q in queues})
    used: _Values = {
        (queue.name, name): queue.used.get(name, 0)
        for queue in queues
        for name in list(dict.fromkeys([CPU, GPU, MEMORY, *sorted(queue.used)]))[:MAX_RESOURCES]
    }
    help_text = "What a queue's leases hold and its groups reserve."
    yield _gauge("queue_resource_used", help_text, ("queue", "resource"), used)


def _use_metrics(gauges: Gauges) -> Iterator[Metric]:
    """Yield what nodes have measured. What no node of a type measures has no series, and not 0."""
    help_text = "What the nodes' processes use: cores, busy GPUs, and bytes of memory."
    yield _gauge("resource_measured", help_text, ("node_type", "resource"), gauges.measured)
    help_text = f"GPUs that their holders have left idle for {IDLE_GPUS_AFTER_S} s or more."
    labels = [*gauges.node_types, *gauges.idle_gpus]
    idle: _Values = {(label,): gauges.idle_gpus.get(label, 0) for label in labels}
    yield _gauge("idle_held_gpus", help_text, ("node_type",), idle)


def _node_metrics(gauges: Gauges, totals: Totals) -> Iterator[Metric]:
    """Yield the metrics of nodes, instances, their price and their launches."""
    for name, help_text, counts, states in (
        ("nodes", "Registered raylets.", gauges.nodes, _LIVE_NODES),
        ("instances", "Machines asked of the provider.", gauges.instances, _LIVE_INSTANCES),
    ):
        keys = [*product(gauges.node_types, states), *counts]
        yield _gauge(name, help_text, ("node_type", "state"), {key: counts[key] for key in keys})
    help_text = "The price of the head and of every instance that has not ended."
    yield _gauge("price_per_hour", help_text, (), {(): gauges.price_per_hour})
    for name, help_text in (
        (LAUNCHES, "Instances asked of the provider."),
        (FAILURES, "Failed launches. Those that were made together and fail together count once."),
    ):
        counter = CounterMetricFamily(f"roost_{name}", help_text, labels=("node_type",))
        for label in gauges.node_types:
            counter.add_metric((label,), totals.get((name, label), 0))
        yield counter


def _service_metrics(services: Sequence[Service], totals: Totals) -> Iterator[Metric]:
    """Yield the metrics of the services, their lag behind the log, and the time of appends."""
    running = Counter(service.role for service in services)
    counts: _Values = {(role,): running[role] for role in _ROLES_THAT_FOLLOW_LOG}
    yield _gauge("services", "Processes that announce themselves.", ("role",), counts)
    lags_s: dict[tuple[str, ...], float] = {}
    for role in _ROLES_THAT_FOLLOW_LOG:
        lags_s[(role,)] = max((each.lag_s for each in services if each.role == role), default=0)
    yield _gauge(
        "follower_lag_seconds",
        "The age of the oldest batch that the slowest follower has yet to apply.",
        ("role",),
        lags_s,
    )
    append = HistogramMetricFamily("roost_append_seconds", "How long Redis took to store a batch.")
    append.add_metric((), *_buckets(APPEND, "", totals))
    yield append


def _program_metrics(contents: TableContents) -> Iterator[Metric]:
    """Yield programs' own metrics. One whose name is that of a histogram's part is left out."""
    families = {DROPPED.name: DROPPED} | contents.families
    parts = {
        f"{name}_{part}"
        for name, family in families.items()
        if family.kind is MetricKind.HISTOGRAM
        for part in ("bucket", "count", "sum")
    }
    series: dict[str, dict[Labels, list[float]]] = {DROPPED.name: {(): [0]}}
    for name, labels, numbers in contents.series:
        series.setdefault(name, {})[labels] = numbers
    for name in sorted(series.keys() - parts):
        family = families[name]
        base = name.removesuffix("_total") if family.kind is MetricKind.COUNTER else name
        metric = Metric(base, family.description, family.kind.value)
        for labels, numbers in sorted(series[name].items()):
            if family.kind is not MetricKind.HISTOGRAM:
                metric.add_sample(name, dict(labels), numbers[0])
                continue
            counts = list(accumulate(numbers[:-1]))
            for bound, count in zip([*map(str, family.bounds), "+Inf"], counts, strict=True):
                metric.add_sample(f"{name}_bucket", dict(labels, le=bound), count)
            metric.add_sample(f"{name}_count", dict(labels), counts[-1])
            metric.add_sample(f"{name}_sum", dict(labels), numbers[-1])
        yield metric


def _gauge(name: str, help_text: str, labels: Sequence[str], values: _Values) -> Metric:
    gauge = GaugeMetricFamily(f"roost_{name}", help_text, labels=labels)
    for key, value in values.items():
        gauge.add_metric([str(each) for each in key], value)
    return gauge


def _buckets(
    histogram: Histogram, label: str, totals: Totals
) -> tuple[list[tuple[str, float]], float]:
    """Return a histogram's cumulative count at each bound, and the sum of its values."""
    keys = [histogram.bucket(label, index) for index in range(len(histogram.bounds_s) + 1)]
    counts = accumulate(totals.get(key, 0) for key in keys)
    buckets = [(key[-1], count) for key, count in zip(keys, counts, strict=True)]
    return buckets, totals.get(histogram.sum(label), 0)
