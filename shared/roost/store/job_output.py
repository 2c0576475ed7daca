"""Stores the output of submitted jobs in Redis: a stream for each job, within one budget for all.

The raylet that runs a job writes its output, and the GCS reads it for clients. When the budget is
used up, the output of the job that wrote least recently is deleted.
"""

from typing import NamedTuple

from roost.store.cluster_store import ClusterStore

# Write output in chunks of at most this size: a job keeps its last MAX_OUTPUT_CHUNKS.
OUTPUT_CHUNK_BYTES = 16 * 1024
MAX_OUTPUT_CHUNKS = 10_000
ALL_OUTPUT_BYTES = 512 * 2**20
OUTPUT_KEPT_S = 7 * 24 * 3600
# Each job counts as at least this much of the budget, which bounds the number of jobs too.
_MIN_CHARGED_BYTES = 4096

# Appends a chunk, then deletes other jobs' streams until the total fits the budget. Sizes are upper
# bounds, and the empty field has their sum. Jobs are ordered by their last write.
# A chunk's field is `o` or `e`, and then the number of its try if that is not the first. A chunk
# that follows a later try's is dropped, as it comes from a node that was only cut off. A new try
# ends the line that the last one left unfinished.
# KEYS: the job's stream, order, sizes. ARGV: field, data, the budget.
_WRITE = f"""
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
if last then
  local field, data = last[2][1], last[2][2]
  local last_try, try = tonumber(field:sub(2)) or 1, tonumber(ARGV[1]:sub(2)) or 1
  if try < last_try then return end
  if try > last_try and data:byte(-1) ~= 10 then
    redis.call('XADD', KEYS[1], '*', field, string.char(10))
  end
end
redis.call('XADD', KEYS[1], 'MAXLEN', '~', {MAX_OUTPUT_CHUNKS}, '*', ARGV[1], ARGV[2])
redis.call('EXPIRE', KEYS[1], {OUTPUT_KEPT_S})
redis.call('ZADD', KEYS[2], redis.call('HINCRBY', KEYS[3], 'writes', 1), KEYS[1])
local before = tonumber(redis.call('HGET', KEYS[3], KEYS[1]) or 0)
local size = math.max(before, {_MIN_CHARGED_BYTES}) + #ARGV[2]
size = math.min(size, {MAX_OUTPUT_CHUNKS * OUTPUT_CHUNK_BYTES})
redis.call('HSET', KEYS[3], KEYS[1], size)
local total = redis.call('HINCRBY', KEYS[3], '', size - before)
while total > tonumber(ARGV[3]) and redis.call('ZCARD', KEYS[2]) > 1 do
  local oldest = redis.call('ZPOPMIN', KEYS[2])[1]
  total = redis.call('HINCRBY', KEYS[3], '', -redis.call('HGET', KEYS[3], oldest))
  redis.call('HDEL', KEYS[3], oldest)
  redis.call('UNLINK', oldest)
end
"""


class OutputChunk(NamedTuple):
    """A piece of a job's output. Pass its `cursor` to `read_output` to get what follows."""

    cursor: str
    data: bytes
    stderr: bool


async def write_output(
    store: ClusterStore,
    job_id: str,
    data: bytes,
    stderr: bool,
    budget_bytes: int = ALL_OUTPUT_BYTES,
    try_number: int = 1,
) -> None:
    keys = [store.key(name) for name in (f"output:{job_id}", "outputs", "output-sizes")]
    field = "e" if stderr else "o"
    if try_number > 1:
        field += str(try_number)
    await store.redis.command("EVAL", _WRITE, 3, *keys, field, data, budget_bytes)


async def read_output(
    store: ClusterStore, job_id: str, after: str, block_ms: int = 0
) -> list[OutputChunk]:
    """Return the next chunks after a cursor, waiting up to `block_ms` for the first.

    An empty cursor starts at the oldest chunk that is kept.
    """
    entries = await store.redis.read(store.key(f"output:{job_id}"), after or "0", 100, block_ms)
    return [OutputChunk(entry.id, entry.value, entry.field[:1] == b"e") for entry in entries]
