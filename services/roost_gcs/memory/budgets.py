"""Decides how much of Redis' memory each kind of data may take. `keeper` acts on that.

Each kind has a share of `maxmemory`. The history, the output and the records of tasks, which Roost
can afford to lose, also give way to whatever else needs the room, such as other programs' keys.
"""

from collections.abc import Sequence
from typing import NamedTuple

from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.store.actor_backups import ALL_BACKUPS_BYTES
from roost.store.jobs.uploads import ALL_UPLOADS_BYTES
from roost.store.memory import Budgets, Memory
from roost.store.output.logs import ALL_OUTPUT_BYTES
from roost.store.output.scripts import MIN_OUTPUT_BYTES
from roost.store.task_records import MIN_TASK_RECORDS_BYTES

MIN_HISTORY_BYTES = 64 * 1024
_ALL_REPORTS_BYTES = 512 * 2**20
# The shares, in percent. They leave room for what Redis adds to the size of the data.
_SHARES = Budgets(
    history_bytes=15,
    output_bytes=17,
    backups_bytes=35,
    reports_bytes=5,
    uploads_bytes=10,
    tasks_bytes=3,
)
# About what an empty Redis takes, with a small cluster's connections.
_EMPTY_REDIS_BYTES = 2 * 2**20
# The history and the output leave one part in this many of the limit free.
_MARGIN_PARTS = 16
# Deleting data frees at most this many times its size.
_MAX_OVERHEAD = 2


class Usage(NamedTuple):
    """The sizes of the data that may be cut."""

    history_bytes: int
    output_bytes: int
    tasks_bytes: int = 0


def largest_budgets(history_bytes: int) -> Budgets:
    """Return the budgets in a Redis that has no limit, given the one set for the history."""
    return Budgets(
        history_bytes, ALL_OUTPUT_BYTES, ALL_BACKUPS_BYTES, _ALL_REPORTS_BYTES, ALL_UPLOADS_BYTES
    )


def next_budgets(largest: Budgets, last: Budgets, memory: Memory, usage: Usage) -> Budgets:
    """Return the budgets that follow `last`. One below its usage means that data must be cut."""
    if memory.limit_bytes:
        wanted = _within_limit(last, memory, usage)
    elif memory.is_full:
        # Redis does not say by how much, so the output is halved each time, and then the history.
        wanted = last._replace(
            output_bytes=usage.output_bytes // 2, tasks_bytes=usage.tasks_bytes // 2
        )
        if usage.output_bytes <= MIN_OUTPUT_BYTES:
            wanted = wanted._replace(history_bytes=usage.history_bytes // 2)
    else:
        return largest
    least = Budgets(MIN_HISTORY_BYTES, MIN_OUTPUT_BYTES, 0, 0, 0, MIN_TASK_RECORDS_BYTES)
    bounds = zip(wanted, least, largest, strict=True)
    return Budgets(*(min(max(size, low), high) for size, low, high in bounds))


def oldest_within(
    snapshots: Sequence[SnapshotInfo], log_bytes: int, budget_bytes: int
) -> SnapshotInfo:
    """Return the oldest snapshot from which the history fits a budget, or else the last.

    Unlike ordinary retention it may leave a slow follower nothing to read but that last snapshot.
    """
    stored_bytes = sum(each.stored_bytes for each in snapshots)
    for each in snapshots:
        if log_bytes - each.log_bytes + stored_bytes <= budget_bytes:
            return each
        stored_bytes -= each.stored_bytes
    return snapshots[-1]


def _within_limit(last: Budgets, memory: Memory, usage: Usage) -> Budgets:
    """Return the budgets for a Redis that tells its limit."""
    history_bytes, output_bytes = last.history_bytes, last.output_bytes
    over_bytes = memory.used_bytes - memory.limit_bytes
    if memory.is_full and over_bytes > _MAX_OVERHEAD * sum(usage):
        # Cutting everything would not be enough, so it is kept, and only stops growing.
        return last._replace(history_bytes=min(history_bytes, usage.history_bytes))
    missing_bytes = over_bytes + memory.limit_bytes // _MARGIN_PARTS
    if missing_bytes < 0:
        history_bytes = usage.history_bytes - missing_bytes // 2
        output_bytes = usage.output_bytes - missing_bytes // 2
    elif memory.is_full and usage.output_bytes > MIN_OUTPUT_BYTES:
        output_bytes = usage.output_bytes - missing_bytes
    elif memory.is_full:
        history_bytes = usage.history_bytes - missing_bytes
    tasks_bytes = last.tasks_bytes
    if missing_bytes < 0 or memory.is_full:
        tasks_bytes = usage.tasks_bytes - missing_bytes // 4
    room_bytes = max(memory.limit_bytes - _EMPTY_REDIS_BYTES, memory.limit_bytes // 4)
    shares = Budgets(*(room_bytes * percent // 100 for percent in _SHARES))
    if memory.is_full:
        # A backup that a budget refuses is given up, while one that Redis refuses waits for room.
        shares = shares._replace(backups_bytes=last.backups_bytes)
    return shares._replace(
        history_bytes=min(history_bytes, shares.history_bytes),
        output_bytes=min(output_bytes, shares.output_bytes),
        tasks_bytes=min(tasks_bytes, shares.tasks_bytes),
    )
