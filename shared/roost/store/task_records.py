"""Keeps the records of tasks in Redis: four keys for each job, within one budget for all.

Homes write them, and the GCS reads them. A job has a hash with each home's levels, and a list of
packed rows for each field of `EndedRows`. When the budget is used up, the lists of latest tasks go
first, and the counts and first failures last. Within each kind, the one written longest ago
goes first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from roost.store.cluster_store import BUDGETS_KEY, WRITE_EVEN_IF_FULL, ClusterStore
from roost.task_records.rows import EndedRows, TaskBatch

ALL_TASK_RECORDS_BYTES = 64 * 2**20
# This much is kept even in a full Redis, so that a job which fails there still says why.
MIN_TASK_RECORDS_BYTES = 32 * 1024
MAX_LIST_BYTES = 2**20
# About what Redis adds to a key, and to an entry.
_KEY_BYTES, _ENTRY_BYTES = 400, 40
# The cuts of this many jobs are remembered, as the state has no more ended jobs than that.
_MAX_CUTS = 5000
# A key's place in the order is the number of its last write, plus this much for each rank.
_RANK = 10**14
_COUNTS_RANK = 2
_MAX_READ_BYTES = 8 * 2**20

# Every script takes the KEYS of `_keys`. The empty field of the sizes has their sum. The cuts list
# the jobs that have lost their counts.
_CUTTING = f"""
local order, sizes, cuts, budgets, counts, first, failed, latest = unpack(KEYS)
{WRITE_EVEN_IF_FULL}
local function size_of(key) return tonumber(redis.call('HGET', sizes, key) or 0) end
local function resize(key, change)
  if change == 0 then return end
  redis.call('HINCRBY', sizes, key, change)
  redis.call('HINCRBY', sizes, '', change)
end
local function drop(key)
  resize(key, -size_of(key))
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', order, key)
  redis.call('UNLINK', key)
end
local function fit(budget)
  while size_of('') > budget do
    local oldest = redis.call('ZRANGE', order, 0, 0)[1]
    if not oldest then return end
    local job = string.match(oldest, ':tasks%-counts:(.*)$')
    if job then
      redis.call('ZADD', cuts, size_of('writes'), job)
      redis.call('ZREMRANGEBYRANK', cuts, 0, -{_MAX_CUTS + 1})
    end
    drop(oldest)
  end
end
"""
# ARGV: the budget if the leader's is not less, then the batch's writer, number, levels and lists.
_WRITE = f"""{_CUTTING}
local writer, numbered = ARGV[2], '#' .. ARGV[2]
if tonumber(redis.call('HGET', counts, numbered) or 0) >= tonumber(ARGV[3]) then return end
local writes = redis.call('HINCRBY', sizes, 'writes', 1)
local function touch(key, rank)
  if size_of(key) == 0 then resize(key, {_KEY_BYTES}) end
  redis.call('ZADD', order, string.format('%.0f', rank * {_RANK} + writes), key)
end
local function append(key, rank, rows)
  if rows == '' then return end
  touch(key, rank)
  redis.call('RPUSH', key, rows)
  resize(key, #rows + {_ENTRY_BYTES})
  while key ~= first and size_of(key) > {MAX_LIST_BYTES} and redis.call('LLEN', key) > 1 do
    resize(key, -#redis.call('LPOP', key) - {_ENTRY_BYTES})
  end
end
touch(counts, {_COUNTS_RANK})
local change = #ARGV[4] - redis.call('HSTRLEN', counts, writer)
local added = redis.call('HSET', counts, writer, ARGV[4], numbered, ARGV[3])
resize(counts, change + added * {_ENTRY_BYTES + 32})
if size_of(first) < {MAX_LIST_BYTES} then append(first, {_COUNTS_RANK}, ARGV[5])
else append(failed, 1, ARGV[5]) end
append(failed, 1, ARGV[6])
append(latest, 0, ARGV[7])
fit(math.min(ARGV[1], redis.call('HGET', budgets, 'tasks_bytes') or ARGV[1]))
"""
# ARGV: the budget.
_FIT = f"{_CUTTING}\nfit(tonumber(ARGV[1]))"
_DELETE = f"{_CUTTING}\nfor _, key in ipairs({{counts, first, failed, latest}}) do drop(key) end"
# Returns, for each job until it has read enough, whether it was cut and then its hash.
# KEYS: the cuts, and the counts of each job. ARGV: the jobs.
_READ_LEVELS = f"""
local found, size = {{}}, 0
for index, job in ipairs(ARGV) do
  local fields = redis.call('HGETALL', KEYS[index + 1])
  found[index] = {{redis.call('ZSCORE', KEYS[1], job) and 1 or 0, fields}}
  for _, value in ipairs(fields) do size = size + #value end
  if size > {_MAX_READ_BYTES} then break end
end
return found
"""


class StoredLevels(NamedTuple):
    """The packed levels that the homes of one job have stored."""

    job_id: str
    # True if the job's counts were once dropped to save space.
    was_cut: bool
    packed: list[bytes]


async def write_batch(
    store: ClusterStore, batch: TaskBatch, budget_bytes: int = ALL_TASK_RECORDS_BYTES
) -> None:
    """Store a batch, even if Redis is full. Older records make room for it."""
    keys, name = _keys(store, batch.job_id), (batch.writer, batch.number)
    await store.redis.command(
        "EVAL", _WRITE, *keys, budget_bytes, *name, batch.levels, *batch.ended
    )


async def recorded_jobs(store: ClusterStore, most: int) -> list[str]:
    """Return the ids of the jobs that have counts, with the last to be written first."""
    # A job may have two keys of this rank.
    ranked = "+inf", _COUNTS_RANK * _RANK, "LIMIT", 0, 2 * most
    keys = await store.redis.command("ZREVRANGEBYSCORE", store.key("tasks-order"), *ranked)
    prefix = store.key("tasks-counts:").encode()
    return [key.removeprefix(prefix).decode() for key in keys if key.startswith(prefix)][:most]


async def read_levels(store: ClusterStore, job_ids: Sequence[str]) -> list[StoredLevels]:
    """Return the levels of these jobs, in order. It stops early if they are very large."""
    keys = store.key("tasks-cuts"), *(store.key(f"tasks-counts:{id}") for id in job_ids)
    replies = await store.redis.command("EVAL", _READ_LEVELS, len(keys), *keys, *job_ids)
    return [
        StoredLevels(id, bool(cut), [data for name, data in _pairs(fields) if name[:1] != b"#"])
        for id, (cut, fields) in zip(job_ids, replies, strict=False)
    ]


async def read_list(store: ClusterStore, job_id: str, name: str) -> list[bytes]:
    """Return the packed rows of a job's list, oldest first. `name` is a field of `EndedRows`."""
    return list(await store.redis.command("LRANGE", store.key(f"tasks-{name}:{job_id}"), 0, -1))


async def delete_task_records(store: ClusterStore, job_id: str) -> None:
    await store.redis.command("EVAL", _DELETE, *_keys(store, job_id))


async def task_records_bytes(store: ClusterStore) -> int:
    """Return about how much of Redis' memory all jobs' records take."""
    return int(await store.redis.command("HGET", store.key("tasks-sizes"), "") or 0)


async def fit_task_records(store: ClusterStore, budget_bytes: int) -> None:
    """Drop the records that matter least, until the rest are within a budget."""
    await store.redis.command("EVAL", _FIT, *_keys(store, ""), budget_bytes)


def _pairs(fields: list[bytes]) -> list[tuple[bytes, bytes]]:
    return list(zip(fields[::2], fields[1::2], strict=True))


def _keys(store: ClusterStore, job_id: str) -> tuple[int | str, ...]:
    """Return the keys of the scripts, after their number."""
    of_job = (f"tasks-{name}:{job_id}" for name in ("counts", *EndedRows._fields))
    names = "tasks-order", "tasks-sizes", "tasks-cuts", BUDGETS_KEY, *of_job
    return len(names), *map(store.key, names)
