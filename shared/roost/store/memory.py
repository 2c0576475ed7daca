"""Measures Redis' memory, and stores the budgets that keep Roost's data within its `maxmemory`.

The GCS leader stores them. The scripts that write output, backups and reports read their budgets
in Redis, so every writer follows a change at once.
"""

import contextlib
import re
from typing import NamedTuple

from roost.store.cluster_store import BUDGETS_KEY, WRITE_EVEN_IF_FULL, ClusterStore
from roost.store.log import Log
from roost.store.outages import MemoryFull
from roost.store.task_records import ALL_TASK_RECORDS_BYTES
from roost.system.errors import Unavailable

# KEYS: epoch, budgets. ARGV: the leader's epoch, then fields and their values.
_STORE_BUDGETS = f"""
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return end
{WRITE_EVEN_IF_FULL}
redis.call('HSET', KEYS[2], unpack(ARGV, 2))
"""
_INFO_LINE = re.compile(rb"^(\w+):(\d+)\r?$", re.MULTILINE)


class Memory(NamedTuple):
    """How Redis' memory stands. The sizes are 0 if Redis has no limit, or does not tell."""

    is_full: bool
    limit_bytes: int = 0
    used_bytes: int = 0


class Budgets(NamedTuple):
    """The most that each kind of data may take. The scripts know the fields by these names."""

    history_bytes: int
    output_bytes: int
    backups_bytes: int
    reports_bytes: int
    uploads_bytes: int
    tasks_bytes: int = ALL_TASK_RECORDS_BYTES


async def measure_memory(store: ClusterStore) -> Memory:
    """Return how Redis' memory stands. It needs no CONFIG, which a managed Redis may forbid."""
    numbers: dict[bytes, int] = {}
    with contextlib.suppress(Unavailable):  # INFO may be forbidden too.
        info = await store.redis.command("INFO", "memory")
        numbers = {name: int(value) for name, value in _INFO_LINE.findall(info)}
    is_full = False
    try:
        # This writes nothing, but a Redis that is full refuses it.
        await store.redis.command("SET", store.key("never-set"), "", "XX")
    except MemoryFull:
        is_full = True
    if not (limit_bytes := numbers.get(b"maxmemory", 0)):
        return Memory(is_full)
    # The buffers for the disk and for replicas do not count against the limit.
    uncounted_bytes = numbers.get(b"mem_not_counted_for_evict", 0)
    return Memory(is_full, limit_bytes, numbers.get(b"used_memory", 0) - uncounted_bytes)


async def store_budgets(store: ClusterStore, epoch: int, budgets: Budgets) -> None:
    """Store the budgets for every writer to read, unless `epoch` is not the leader's."""
    keys = store.key("epoch"), store.key(BUDGETS_KEY)
    pairs = [word for pair in budgets._asdict().items() for word in pair]
    await store.redis.command("EVAL", _STORE_BUDGETS, 2, *keys, epoch, *pairs)


async def appended_bytes(store: ClusterStore) -> int:
    """Return how many bytes have ever been appended to the log."""
    return int(await store.redis.command("GET", store.key("log-bytes")) or 0)


async def kept_history_bytes(store: ClusterStore) -> int:
    """Return the size of the log that is kept, with its snapshots."""
    stored_log = Log(store)
    snapshots, first = await stored_log.snapshots(), await stored_log.first()
    is_trimmed = snapshots and first and first.sequence >= snapshots[0].sequence
    trimmed_bytes = snapshots[0].log_bytes if is_trimmed else 0
    log_bytes = max(await appended_bytes(store) - trimmed_bytes, 0)
    return log_bytes + sum(each.stored_bytes for each in snapshots)
