"""Tests programs' own metrics: what is refused, the bounds, and their way through Redis."""

import pickle
import time

import pytest
from msgspec import msgpack

from roost.metrics import stream
from roost.metrics.exposition import MetricsCollector
from roost.metrics.gauges import Gauges
from roost.metrics.table import DROPPED, MAX_TABLE_BYTES, MetricFamily, MetricKind, MetricTable
from roost.sdk.inspection.metric_buffer import metric_buffer
from roost.store.cluster_store import ClusterStore
from roost.store.log_errors import Fenced
from roost.util.metrics import Counter, Gauge, Histogram
from roost_gcs.metrics.programs import GAUGE_KEPT_S, ProgramMetrics
from roost_raylet.gcs.metrics_sender import MetricsSender
from tests.support.metrics import samples

ROWS = MetricFamily("ray_rows_total", MetricKind.COUNTER, "")
DEPTH = MetricFamily("ray_depth", MetricKind.GAUGE, "")


@pytest.fixture
def recorded(monkeypatch):
    """Give the table in which this process's metrics land."""
    monkeypatch.setattr(metric_buffer, "_changes", table := MetricTable())
    monkeypatch.setattr(metric_buffer, "_has_timer", True)
    return table


def text_of(contents):
    return MetricsCollector(Gauges([], 0), {}, [], of_programs=contents).text()


def values(contents):
    found = samples(text_of(contents))
    return {(s.name, *s.labels.values()): s.value for s in found if s.name.startswith("ray_")}


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda: Counter(""), ValueError, "needs a name"),
        (lambda: Counter("n", tag_keys=["a"]), TypeError, "tuple of strings"),
        (lambda: Counter("n").inc(0), ValueError, "above 0"),
        (lambda: Gauge("n").set("1"), TypeError, "int or a float"),
        (lambda: Gauge("n", tag_keys=("a",)).set(1), ValueError, "its tag 'a'"),
        (lambda: Gauge("n", tag_keys=("a",)).set(1, {"a": None}), TypeError, "must be a str"),
        (lambda: Gauge("n").set_default_tags({"a": "b"}), ValueError, "not among"),
        (lambda: Histogram("n"), ValueError, "needs boundaries"),
        (lambda: Histogram("n", boundaries=[0, 1]), ValueError, "needs boundaries"),
    ],
)
def test_bad_input_is_refused(use, error, words):
    with pytest.raises(error, match=words):
        use()


def test_odd_names_tags_and_values_leave_the_text_well_formed(recorded):
    with pytest.warns(UserWarning, match="is dropped"):
        Counter("no spaces").inc()
    odd = Histogram("a:b", boundaries=[2, 1, float("inf")], tag_keys=("le", "x y"))
    odd = pickle.loads(pickle.dumps(odd.set_default_tags({"le": "\udc80"})))
    for value in (1, float("nan"), 5):
        odd.observe(value, {"x y": "z" * 1000, "unknown": "tag"})
    Gauge("a_b_count").set(7)
    Counter("n").inc()
    Counter("n_total", tag_keys=("empty",)).inc(2, {"empty": ""})
    labels = "\\udc80", "z" * 200
    assert values(recorded.contents()) == {
        ("ray_a_b_bucket", "1.0", *labels): 1,
        ("ray_a_b_bucket", "2.0", *labels): 1,
        ("ray_a_b_bucket", "+Inf", *labels): 2,
        ("ray_a_b_count", *labels): 2,
        ("ray_a_b_sum", *labels): 6,
        ("ray_n_total",): 3,
    }


def test_a_histogram_with_other_boundaries_starts_over(recorded):
    Histogram("h", boundaries=[1, 2]).observe(1)
    Histogram("h", boundaries=[5]).observe(3)
    assert recorded.contents().series == [("ray_h", (), [1, 0, 3])]


def test_a_library_with_endless_series_loses_its_stalest_and_spares_the_others():
    table = MetricTable()
    table.record(ROWS, (), 5)
    for number in range(20_000):
        family = MetricFamily(f"ray_data_metric_{number % 100}", MetricKind.GAUGE, "")
        table.record(family, (("dataset", f"{number:0200}"),), number)
    contents = table.contents()
    assert len(text_of(contents)) < 1.1 * MAX_TABLE_BYTES
    kept = {name: numbers[0] for name, _, numbers in contents.series}
    assert (kept[ROWS.name], kept["ray_data_metric_99"]) == (5, 19_999)
    assert kept[DROPPED.name] + len(contents.series) - 2 == 20_000


def changes(*records):
    table = MetricTable()
    for family, value in records:
        table.record(family, (), value)
    return table.contents()


async def test_totals_survive_repeats_and_leaders_and_a_gauge_follows_its_process(redis_url):
    store, sender = ClusterStore(redis_url, "test"), MetricsSender()
    await store.redis.command("SET", store.key("epoch"), 1)
    first = ProgramMetrics(store, 1)
    for process, depth in (("ends", 3), ("lives", 4)):
        sender.add(process, msgpack.encode(changes((ROWS, 1), (DEPTH, depth))))
    await sender.flush(store, "a")
    assert values(await first.totals())["ray_rows_total",] == 2
    await first.store(time.monotonic() + GAUGE_KEPT_S - 10)
    for _ in range(2):
        await stream.send_batch(store, "b", 1, stream.MetricsBatch(changes((ROWS, 10)), []))
    await store.redis.command("XADD", store.key("metrics"), "*", "b", b"not a batch")
    shown = values(await first.totals())
    assert shown == {("ray_rows_total",): 12, ("ray_depth", "ends"): 3, ("ray_depth", "lives"): 4}

    await store.redis.command("SET", store.key("epoch"), 2)
    with pytest.raises(Fenced):
        await first.store(time.monotonic())
    second = ProgramMetrics(store, 2)
    assert values(await second.totals()) == shown
    await second.store(time.monotonic() - GAUGE_KEPT_S - 1)
    sender.on_process_ended("ends")
    sender.add("lives", msgpack.encode(changes((DEPTH, 5))))
    await sender.flush(store, "a")
    await second.totals()
    await second.store(time.monotonic())
    assert values(await second.totals()) == {("ray_rows_total",): 12, ("ray_depth", "lives"): 5}
    assert await store.redis.command("XLEN", store.key("metrics")) == 1
    await store.close()


async def test_unsent_changes_are_known_until_redis_has_taken_or_refused_them(redis_url):
    store, sender = ClusterStore(redis_url, "unsent"), MetricsSender()
    sender.add("worker", msgpack.encode(changes((ROWS, 1))))
    assert sender.has_unsent
    await sender.flush(store, "a")
    assert not sender.has_unsent
    await store.redis.command("SET", store.key("metrics:waiting_bytes"), 2**30)
    sender.add("worker", msgpack.encode(changes((ROWS, 1))))
    assert sender.has_unsent
    await sender.flush(store, "a")
    assert not sender.has_unsent
