"""Tests how the budgets follow Redis' memory."""

from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.store.memory import Memory
from roost.store.output.scripts import MIN_OUTPUT_BYTES
from roost.store.task_records import MIN_TASK_RECORDS_BYTES
from roost_gcs.memory.budgets import Usage, largest_budgets, next_budgets, oldest_within

MIB = 2**20
LARGEST = largest_budgets(256 * MIB)


def budgets(memory, history_bytes=0, output_bytes=0, last=LARGEST):
    return next_budgets(LARGEST, last, memory, Usage(history_bytes, output_bytes))


def test_the_budgets_fit_the_limit_and_return_when_it_is_lifted():
    limited = budgets(Memory(False, 64 * MIB, 2 * MIB))
    assert 32 * MIB < sum(limited) < 54 * MIB
    assert budgets(Memory(False), last=limited) == LARGEST
    assert budgets(Memory(False, 2**40, 2 * MIB), last=limited) == LARGEST


def test_output_and_history_grow_only_into_what_other_keys_leave():
    limited = budgets(Memory(False, 64 * MIB, 58 * MIB), MIB, MIB)
    assert (limited.history_bytes, limited.output_bytes) == (2 * MIB, 2 * MIB)


def test_a_full_redis_costs_output_first_then_history_and_never_backups():
    last, full = budgets(Memory(False, 64 * MIB, 2 * MIB)), Memory(True, 64 * MIB, 65 * MIB)
    last = last._replace(tasks_bytes=MIN_TASK_RECORDS_BYTES)
    assert budgets(full, 8 * MIB, 8 * MIB, last) == last._replace(output_bytes=3 * MIB)
    assert budgets(full, 8 * MIB, MIN_OUTPUT_BYTES, last) == last._replace(history_bytes=3 * MIB)


def test_a_full_redis_costs_task_records_too():
    usage = Usage(8 * MIB, 8 * MIB, 2 * MIB)
    cut = next_budgets(LARGEST, LARGEST, Memory(True, 64 * MIB, 64 * MIB), usage)
    assert cut.tasks_bytes == MIB


def test_nothing_is_cut_in_vain():
    kept = budgets(Memory(True, 64 * MIB, 128 * MIB), 8 * MIB, 8 * MIB)
    assert kept == LARGEST._replace(history_bytes=8 * MIB)


def test_the_history_is_cut_back_as_far_as_the_last_snapshot():
    snapshots = [SnapshotInfo(sequence=n, log_bytes=100 * n, stored_bytes=10) for n in (1, 2, 3)]
    bases = [oldest_within(snapshots, 350, budget).sequence for budget in (280, 279, 0)]
    assert bases == [1, 2, 3]
