"""Tests timelines and cached states, against a plain fold of the same log."""

from collections import Counter
from functools import cache

import pytest

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import ONE
from roost.core.snapshot import capture
from roost.core.state.cluster import State
from roost.core.views import status as views
from roost.history import timeline
from roost.history.log_source import fold_until
from roost.history.running_sums import MAX_RESOURCES, RunningSums
from roost.history.state_cache import StateCache
from roost.history.timeline import MAX_POINTS, Timeline
from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.v1.control_plane_pb2 import GetTimelineRequest
from tests.simulator.run import simulated_log
from tests.support.sample_history import START_MS, VirtualLog, cluster_of, night

HOUR_MS = 3_600_000


class CountedLog(VirtualLog):
    read = 0

    def __init__(self, cluster):
        super().__init__(cluster)
        # The first batches are from before the virtual clock was set.
        self.first_ms = max(self.first_ms, START_MS)

    def batches(self, after):
        for batch in super().batches(after):
            self.read += 1
            yield batch

    def starts(self):
        return [
            SnapshotInfo(sequence=self.base.sequence if self.base else 0, time_ms=self.first_ms)
        ]


def ask(line, log, **fields):
    return line.answer(log, GetTimelineRequest(**fields))


def with_a_node(**resources):
    cluster = cluster_of(w={"resources": {"CPU": 1}, "max_workers": 0})
    cluster.join("n", {name: amount * ONE for name, amount in resources.items()})
    cluster.settle()
    return cluster


def burst(cluster, name, count):
    """Run tasks that come and go within 10 ms."""
    cluster.job(name)
    cluster.tasks(f"{name}-task", {"CPU": 1}, count=count, job=name)
    cluster.settle()
    cluster.now_ms += 10
    cluster.exit(name)
    cluster.settle()


@pytest.mark.parametrize("seed", range(12))
def test_the_running_sums_and_the_holders_agree_with_the_state_after_every_batch(seed):
    running = RunningSums(State())
    for batch in simulated_log(seed):
        running.apply(batch)
        assert running.sums == RunningSums(running.state).sums
        status = views.status(running.state, batch.time_ms)
        assert running.sums.get(("price", ""), 0) / 1e6 == status.price_per_hour
        for node in (each for each in status.nodes if each.state != "DEAD"):
            for name, total in node.total.items():
                held = sum(holder.resources.get(name, 0) for holder in node.holders)
                assert min(held, total) == pytest.approx(total - node.available[name])
            for device in node.devices:
                place = device.resource, device.index
                shares = (share for holder in node.holders for share in holder.devices)
                held = sum(each.amount for each in shares if (each.resource, each.index) == place)
                assert held == pytest.approx(device.total - device.available)


def test_the_last_point_is_what_the_status_shows():
    log = night()
    log.last_ms += 1000
    point, status = ask(Timeline(), log).points[-1], views.status(log.cluster.state, log.last_ms)
    waiting = Counter()
    for entry in status.waiting:
        waiting[entry.outlook] += entry.count
    assert point.waiting == waiting == {"never": 1, "stuck": 2}
    assert (point.nodes, point.used["CPU"], point.capacity["CPU"]) == (2, 2, 2)
    # `huge`, and the bundle that was lost. The actor inside that bundle adds nothing.
    assert point.wanted == {"CPU": 66}


@pytest.mark.parametrize("max_points", [1, 2, 7, 0, 10**6])
def test_a_short_peak_shows_in_just_its_own_point(max_points):
    cluster = with_a_node(CPU=2)
    cluster.now_ms = at_ms = START_MS + 5 * HOUR_MS + 1
    burst(cluster, "spike", 50)
    cluster.now_ms += 50 * HOUR_MS
    reply = ask(Timeline(), CountedLog(cluster), max_points=max_points)
    assert 0 < len(reply.points) <= min(max_points or 300, MAX_POINTS)
    (peak,) = [point for point in reply.points if point.used]
    assert peak.time_ms <= at_ms < peak.time_ms + reply.step_ms
    assert (peak.used, peak.wanted, peak.waiting) == ({"CPU": 2}, {"CPU": 48}, {"queued": 48})
    assert all(point.capacity["CPU"] == 2 for point in reply.points)
    assert (peak.peak_ms["waiting.queued"], peak.peak_ms["used.CPU"]) == (at_ms, at_ms)


def test_a_poll_reads_only_new_batches_and_answers_as_a_fresh_process_would():
    cluster, line = with_a_node(CPU=2), Timeline()
    for count in range(1, 6):
        known = len(cluster.log) * (count > 1)
        cluster.now_ms += 7000
        burst(cluster, f"job{count}", count)
        log = CountedLog(cluster)
        reply = ask(line, log)
        assert log.read == len(cluster.log) - known
        assert reply == ask(Timeline(), log)


def test_old_spans_are_joined_and_keep_their_peaks(monkeypatch):
    cluster = with_a_node(CPU=2)
    for number in range(60):
        cluster.now_ms += 1000
        burst(cluster, f"job{number}", 3 + number % 7)
    cluster.now_ms += 1000
    log = CountedLog(cluster)
    exact = ask(Timeline(), log, max_points=4)
    monkeypatch.setattr(timeline, "_SPANS_BETWEEN_MERGES", 5)
    monkeypatch.setattr(timeline, "_AGE_PER_LENGTH", 4)
    line = Timeline()
    assert ask(line, log, max_points=4) == exact
    assert ask(line, log).step_ms >= 8000
    assert ask(line, log, since={"ago_ms": 1500}).step_ms <= 500


def test_an_old_stretch_is_folded_again_in_detail_and_only_once(monkeypatch):
    log = CountedLog(busy_minute())
    window = {"since": {"unix_ms": START_MS + 10_500}, "until": {"unix_ms": START_MS + 20_500}}
    exact = ask(Timeline(), log, **window)
    monkeypatch.setattr(timeline, "_SPANS_BETWEEN_MERGES", 5)
    monkeypatch.setattr(timeline, "_AGE_PER_LENGTH", 4)
    line = Timeline()
    assert ask(line, log).step_ms >= 8000
    assert (ask(line, log, **window), exact.step_ms) == (exact, 125)
    log.read = 0
    assert (ask(line, log, **window), log.read) == (exact, 0)


def test_a_timeline_goes_on_when_the_log_is_trimmed_past_what_it_has_read():
    cluster, line = with_a_node(CPU=2), Timeline()
    ask(line, CountedLog(cluster))
    cluster.now_ms += 1000
    cluster.tasks("long", {"CPU": 1})
    cluster.settle()
    cluster.snapshot = capture(cluster.state)
    cluster.log[:] = [None] * len(cluster.log)
    cluster.now_ms += 1000
    reply = ask(line, CountedLog(cluster), since={"unix_ms": 0}, until={"unix_ms": 2**62})
    assert (reply.kept_since_ms, reply.now_ms) == (START_MS + 1000, START_MS + 2000)
    assert all(point.used == {"CPU": 1} for point in reply.points)


def test_a_range_that_runs_backwards_is_refused():
    with pytest.raises(InvalidInput, match="since must not be after"):
        ask(Timeline(), night(), since={"ago_ms": 1}, until={"ago_ms": 2})


def test_resources_past_the_limit_do_not_crowd_out_the_usual_ones():
    cluster = with_a_node(**{f"A{number}": 1 for number in range(100)}, CPU=1, GPU=1, memory=1)
    capacity = ask(Timeline(), CountedLog(cluster)).points[-1].capacity
    assert len(capacity) == MAX_RESOURCES
    assert {"CPU", "GPU", "memory"} <= set(capacity)


def test_misspelt_resources_do_not_crowd_out_one_that_a_node_brings_later():
    cluster = with_a_node(CPU=1)
    for number in range(MAX_RESOURCES):
        cluster.tasks(f"typo{number}", {f"TPU{number}": 1})
    cluster.settle()
    cluster.join("late", {"TPU": 4 * ONE})
    cluster.settle()
    point = ask(Timeline(), CountedLog(cluster)).points[-1]
    assert (point.capacity.get("TPU"), point.wanted.get("TPU0")) == (4, 1)


@cache
def busy_minute():
    cluster = with_a_node(CPU=2)
    for number in range(60):
        cluster.now_ms += 990
        burst(cluster, f"job{number}", 3)
    return cluster


@pytest.mark.parametrize("max_bytes", [10**6, 2000])
def test_a_moment_is_the_same_from_whichever_side_the_slider_comes(max_bytes):
    log, cache = CountedLog(busy_minute()), StateCache(max_bytes, spacing=20)
    for offset_ms in (50_995, 10_995, 11_000, 30_000, 0, 59_995, 29_995, 29_995):
        plain = log.start(START_MS + offset_ms)
        fold_until(log, plain, START_MS + offset_ms)
        assert cache.state_at(log, START_MS + offset_ms) == plain
        assert 0 < cache.size_bytes <= max_bytes


def test_once_prepared_any_moment_takes_a_few_batches():
    log, cache = CountedLog(busy_minute()), StateCache(spacing=20)
    for _ in cache.prepare(log):
        pass
    for offset_ms in range(60_000, 0, -7000):
        log.read = 0
        assert cache.state_at(log, START_MS + offset_ms).time_ms == START_MS + offset_ms
        assert log.read < len(log.cluster.log) / 5
