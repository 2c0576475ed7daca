"""Tests a home's records of its tasks, from their bounds there to their budget in a real Redis."""

from unittest import mock

import pytest

from roost import protocol as p
from roost.store import task_records as stored
from roost.store.cluster_store import ClusterStore
from roost.task_records.rows import OTHER_FUNCTIONS, TaskBatch, unpack_levels, unpack_rows
from roost_raylet.home.task_records import MAX_COUNTS, MAX_FIRST_ALIKE, TaskRecords
from roost_raylet.home.task_state import PendingTask

JOB = p.JobInfo("job", "", "me@here", p.JobOptions())


@pytest.fixture
async def store(redis_url):
    store = await ClusterStore.connect(redis_url, "c")
    yield store
    await store.close()


@pytest.fixture
def records():
    return TaskRecords("me", mock.Mock(now_us=int))


def run(records, name, failure=None):
    pending = PendingTask(p.Task("me@here/1", name, b"", 1, b"", (), ()), JOB, "", 0)
    records.on_admitted(pending)
    records.on_ran(pending, p.Finished(pending.task.id, [failure or p.Value()], 0.5))


def test_a_rare_failure_is_kept_apart_from_a_common_one(records):
    for _ in range(5000):
        run(records, "f", p.failed(p.Failure.OBJECT_LOST, "common"))
    run(records, "f", p.failed(p.Failure.OUT_OF_MEMORY, "rare"))
    (batch,) = records.take([], [])
    errors = [row.error for row in unpack_rows(batch.ended[0])]
    assert errors == ["common"] * MAX_FIRST_ALIKE + ["rare"]
    assert unpack_levels(batch.levels).counts[0].failed == 5001
    assert not records.take([], [])


def test_a_job_with_endless_names_has_exact_totals(records):
    for number in range(MAX_COUNTS + 7):
        run(records, f"f{number}")
    counts = unpack_levels(records.take([], [])[0].levels).counts
    assert len(counts) == MAX_COUNTS + 1
    assert (counts[-1].name, counts[-1].finished, counts[-1].total_s) == (OTHER_FUNCTIONS, 7, 3.5)


async def test_a_repeated_or_late_batch_changes_nothing_and_a_late_task_adds_up(records, store):
    batches = []
    for _ in range(3):
        run(records, "f")
        batches += records.take([], [])
        if len(batches) == 2:
            records.end_job(JOB.id)
            batches += records.take([], [])
    for batch in (*batches, *reversed(batches)):
        await stored.write_batch(store, batch)
    (job,) = await stored.read_levels(store, [JOB.id])
    assert sorted(unpack_levels(each).counts[0].finished for each in job.packed) == [1, 2]
    assert len(await stored.read_list(store, JOB.id, "latest")) == 3


async def test_the_budget_costs_finished_tasks_first_and_counts_last(store):
    async def kept(job):
        return [bool(await stored.read_list(store, job, name)) for name in ("first", "latest")]

    for job in "abc":
        batch = TaskBatch(job, "w", 1, b"levels", (bytes(1000), b"", bytes(10_000)))
        await stored.write_batch(store, batch, budget_bytes=20_000)
    assert [await kept(job) for job in "abc"] == [[True, False], [True, False], [True, True]]
    await stored.fit_task_records(store, 2500)
    assert await stored.recorded_jobs(store, 9) == ["c"]
    assert [each.was_cut for each in await stored.read_levels(store, "abc")] == [True, True, False]
    await stored.delete_task_records(store, "c")
    assert await stored.task_records_bytes(store) == 0


async def test_a_list_keeps_its_newest_rows_but_the_first_failures_stay(store):
    for number in range(1, 9):
        rows = bytes([number]) * (stored.MAX_LIST_BYTES // 4)
        await stored.write_batch(store, TaskBatch("a", "w", number, b"", (rows, b"", rows)))
    lists = [await stored.read_list(store, "a", name) for name in ("first", "failed", "latest")]
    assert [[rows[0] for rows in each] for each in lists] == [[1, 2, 3, 4], [6, 7, 8], [6, 7, 8]]
