"""Tests `GetCost` on logs and exports: its windows, its rows, and how little a poll reads."""

from collections import Counter
from pathlib import Path

import pytest

from roost.core.fold import apply_batch
from roost.core.model.errors import InvalidInput
from roost.core.snapshot import capture, restore
from roost.history.cost import CostReader
from roost.history.export_file import ExportFile
from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.v1.cost_pb2 import GetCostRequest
from tests.support.sample_history import START_MS, VirtualLog
from tests.unit.core.bill.sums import DOLLAR_A_SECOND, per_second, priced_cluster

EXPORTS = sorted((Path(__file__).parents[2] / "fixtures/export").iterdir())


class GrowingLog(VirtualLog):
    """A log with a snapshot after each job, which counts the batches that are read."""

    def __init__(self):
        node_type = {"resources": {"CPU": 4, "GPU": 2}, "max_workers": 1} | DOLLAR_A_SECOND
        super().__init__(priced_cluster(w=node_type))
        self.snapshots, self.read, self.seconds = [], 0, []

    def run_job(self):
        cluster, name = self.cluster, f"job{len(self.seconds)}"
        cluster.tasks(f"{name}-task", {"CPU": 1, "GPU": 0.5}, count=3, takes=7, job=name)
        for second in range(10):
            cluster.wait(0)
            self.seconds.append(per_second(cluster.state, cluster.log))
            cluster.wait(1)
            if second == 4:
                self.snapshots.append(capture(cluster.state))
        self.last_ms = cluster.now_ms

    def trim(self):
        self.base = self.snapshots.pop(0)
        self.first_ms = self.base.time_ms

    def start(self, by_ms):
        earlier = [each for each in self.snapshots if each.time_ms <= by_ms]
        return restore(earlier[-1]) if earlier else super().start(by_ms)

    def batches(self, after):
        assert after >= (self.base.sequence if self.base else 0)
        for batch in super().batches(after):
            self.read += 1
            yield batch

    def ask(self, reader, **fields):
        infos = [SnapshotInfo(sequence=s.sequence, time_ms=s.time_ms) for s in self.snapshots]
        self.read = 0
        return reader.answer(self, GetCostRequest(**fields), infos)


@pytest.fixture
def log():
    log = GrowingLog()
    for _ in range(8):
        log.run_job()
    return log


def at(second):
    return {"unix_ms": START_MS + 1000 * second}


def check(reply, seconds):
    """Check an answer by job against the sum of what each second adds."""
    expected, found = Counter(), {}
    for rates in seconds:
        expected.update(rates)
    idle = {"cost": reply.idle, "gpu_hours": reply.idle_gpu_hours}
    for measure, number in (idle | {"node_hours": reply.idle_node_hours}).items():
        found |= {(row.id or row.name, measure): getattr(row, measure) for row in reply.rows}
        found["idle", measure] = number
    assert {key: n for key, n in found.items() if n} == pytest.approx(expected, abs=1e-9)
    assert sum(row.cost for row in reply.rows) + reply.idle == pytest.approx(reply.total)


def test_any_window_is_the_sum_of_its_seconds_whatever_was_asked_before(log):
    reader = CostReader()
    for since, until in [(33, 38), (0, 80), (12, 61), (11, 13), (25, 25), (5, 70), (79, 80)]:
        check(log.ask(reader, since=at(since), until=at(until)), log.seconds[since:until])


@pytest.mark.parametrize("window", [{}, {"since": {"ago_ms": 42_000}}])
def test_a_poll_reads_little_as_the_log_grows_and_is_trimmed(log, window):
    reader = CostReader()
    log.ask(reader, **window)
    for _ in range(4):
        known = len(log.cluster.log)
        log.run_job()
        log.trim()
        reply = log.ask(reader, **window)
        # The new batches, and up to two stretches between snapshots for a window's start.
        assert log.read <= (len(log.cluster.log) - known) * (3 if window else 1) + 4
        check(reply, log.seconds[(reply.since_ms - START_MS) // 1000 :])
        assert reply == log.ask(CostReader(), **window)
        log.ask(reader, **window)
        assert log.read <= 2


def test_a_window_that_starts_before_the_history_says_so(log):
    log.trim()
    log.trim()
    early = log.ask(CostReader(), since=at(0))
    assert (early.starts_before_history, early.since_ms) == (True, log.first_ms)
    assert not log.ask(CostReader()).starts_before_history
    outside = log.ask(CostReader(), since=at(999))
    assert (outside.total, outside.since_ms) == (0, outside.until_ms)


def test_rows_past_the_limit_are_summed_and_types_have_their_own_idle(log):
    whole, short = log.ask(CostReader()), log.ask(CostReader(), limit=2)
    assert [row.name for row in short.rows] == [*(r.name for r in whole.rows[:2]), "(6 others)"]
    assert sum(row.cost for row in short.rows) + short.idle == pytest.approx(80)
    (queue,) = log.ask(CostReader(), by="queue").rows
    assert (queue.name, queue.cost) == ("default", pytest.approx(80 - whole.idle))
    by_type = log.ask(CostReader(), by="type")
    worker, head = by_type.rows
    assert (worker.name, worker.idle.cost) == ("w", whole.idle)
    assert worker.cost + worker.idle.cost == pytest.approx(80)
    assert (head.name, by_type.unpriced_types) == ("head", ["head"])


@pytest.mark.parametrize("fields", [{"by": "colour"}, {"since": at(2), "until": at(1)}])
def test_a_bad_question_is_refused(fields):
    with pytest.raises(InvalidInput, match=r"'colour'|after its until"):
        GrowingLog().ask(CostReader(), **fields)


def test_an_export_has_the_bill_of_its_log(log, tmp_path):
    log.trim()
    file = ExportFile(log.export(tmp_path / "log"))
    assert CostReader().answer(file, GetCostRequest()) == log.ask(CostReader())


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.name)
def test_a_stored_export_is_the_sum_of_its_seconds(path):
    file, seconds = ExportFile(path), []
    state = file.start(file.first_ms)
    log = list(file.batches(state.sequence))
    for time_ms in range(file.first_ms, file.last_ms, 1000):
        for batch in log:
            if batch.sequence > state.sequence and batch.time_ms <= time_ms:
                apply_batch(state, batch)
        seconds.append(per_second(state, log))
    reply = CostReader().answer(file, GetCostRequest())
    assert reply.rows
    check(reply, seconds)
