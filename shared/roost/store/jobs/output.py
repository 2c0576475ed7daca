"""Stores the output of submitted jobs in Redis: a stream for each job, within one budget for all.

The raylet that runs a job writes its output, and the GCS reads it for clients. When the budget is
used up, the output of the job that wrote least recently is cut first. A reader is told of a cut.
"""

from typing import NamedTuple

from roost.store.cluster_store import BUDGETS_KEY, WRITE_EVEN_IF_FULL, ClusterStore

# Write output in chunks of at most this size: a job keeps its last MAX_OUTPUT_CHUNKS.
OUTPUT_CHUNK_BYTES = 16 * 1024
MAX_OUTPUT_CHUNKS = 10_000
ALL_OUTPUT_BYTES = 512 * 2**20
# This much is kept even in a full Redis, so that no job blocks on its output or ends without any.
MIN_OUTPUT_BYTES = 128 * 1024
OUTPUT_KEPT_S = 7 * 24 * 3600
CUT_MARK = b"roost: some output was cut here, to save space in Redis\n"
# Each job counts as at least this much of the budget, which bounds the number of jobs too.
_MIN_CHARGED_BYTES = 4096
_CHUNK_OVERHEAD_BYTES = 16
# One job gets at most this part of the budget, so that it cannot push out all of the others.
_JOBS_PER_BUDGET = 3
# The cuts of this many jobs are remembered, as the state has no more ended jobs than that.
_MAX_CUTS = 5000
_PAGE_CHUNKS = 100

# Every script takes the KEYS of `_keys`. The order lists the jobs' streams by their last write. The
# sizes are upper bounds, and their empty field has the sum. The cuts give each job the position of
# the last chunk that it lost.
_POSITIONS = """
local order, sizes, cuts, budgets, stream = unpack(KEYS)
local function job_of(key) return string.match(key, ':output:(.*)$') end
local function position(id)
  local ms, number = string.match(id, '^(%d+)-?(%d*)')
  return ms * 1000 + math.min(tonumber(number) or 0, 999)
end
"""
# `cut` drops a stream's oldest chunks: at least one, but never the last. `fit` cuts or deletes the
# streams that were written longest ago, until the total is within a budget.
_CUTTING = f"""{_POSITIONS}
local function size_of(key) return tonumber(redis.call('HGET', sizes, key) or 0) end
local function resize(key, change)
  if change == 0 then return end
  redis.call('HINCRBY', sizes, key, change)
  redis.call('HINCRBY', sizes, '', change)
end
local function mark(key, id)
  redis.call('ZADD', cuts, position(id), job_of(key))
  redis.call('ZREMRANGEBYRANK', cuts, 0, -{_MAX_CUTS + 1})
end
local function cut(key, excess)
  local freed, last = 0, nil
  repeat
    local oldest = redis.call('XRANGE', key, '-', '+', 'COUNT', 2)
    if #oldest < 2 then break end
    redis.call('XTRIM', key, 'MINID', oldest[2][1])
    freed, last = freed + #oldest[1][2][2] + {_CHUNK_OVERHEAD_BYTES}, oldest[1][1]
  until freed >= excess
  if last then mark(key, last) end
  resize(key, -math.min(freed, math.max(size_of(key) - {_MIN_CHARGED_BYTES}, 0)))
end
local function drop(key)
  resize(key, -size_of(key))
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', order, key)
  redis.call('UNLINK', key)
end
local function fit(budget)
  while size_of('') > budget do
    local excess, oldest = size_of('') - budget, redis.call('ZRANGE', order, 0, 0)[1]
    if not oldest then return end
    local is_only = redis.call('ZCARD', order) == 1
    if is_only or size_of(oldest) - {_MIN_CHARGED_BYTES} > excess then cut(oldest, excess) end
    if is_only then return end
    if size_of('') > budget then
      local newest = redis.call('XREVRANGE', oldest, '+', '-', 'COUNT', 1)[1]
      if newest then mark(oldest, newest[1]) end
      drop(oldest)
    end
  end
end
"""
# Appends a chunk, and makes room for it. In a full Redis the total may not grow.
# A chunk's field is `o` or `e`, and then the number of its try if that is not the first. A chunk
# that follows a later try's is dropped, as it comes from a node that was only cut off. A new try
# ends the line that the last one left unfinished.
# ARGV: field, data, the budget if the leader's is not less.
_WRITE = f"""{_CUTTING}
local budget = math.min(ARGV[3], redis.call('HGET', budgets, 'output_bytes') or ARGV[3])
local function append(field, data)
  if type(redis.pcall('XADD', stream, '*', field, data)) == 'string' then return end
  {WRITE_EVEN_IF_FULL}
  redis.call('XADD', stream, '*', field, data)
  budget = math.min(budget, math.max(size_of(''), {MIN_OUTPUT_BYTES}))
end
local last = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
if last then
  local field, data = last[2][1], last[2][2]
  local last_try, try = tonumber(field:sub(2)) or 1, tonumber(ARGV[1]:sub(2)) or 1
  if try < last_try then return end
  if try > last_try and data:byte(-1) ~= 10 then append(field, string.char(10)) end
end
append(ARGV[1], ARGV[2])
redis.call('EXPIRE', stream, {OUTPUT_KEPT_S})
redis.call('ZADD', order, redis.call('HINCRBY', sizes, 'writes', 1), stream)
local added = #ARGV[2] + {_CHUNK_OVERHEAD_BYTES}
resize(stream, math.max({_MIN_CHARGED_BYTES} - size_of(stream), 0) + added)
local share = math.max(math.floor(budget / {_JOBS_PER_BUDGET}), {MIN_OUTPUT_BYTES // 2})
local excess = size_of(stream) - share
if excess > 0 or redis.call('XLEN', stream) > {MAX_OUTPUT_CHUNKS} then cut(stream, excess) end
fit(budget)
"""
# ARGV: the budget.
_FIT = f"{_CUTTING}\n{WRITE_EVEN_IF_FULL}\nfit(tonumber(ARGV[1]))"
_DELETE = f"{_CUTTING}\n{WRITE_EVEN_IF_FULL}\ndrop(stream)"
# Returns the position of a cut that lies after a cursor, or 0, and the chunks after that cursor.
# ARGV: the cursor.
_READ = f"""{_POSITIONS}
local cut = tonumber(redis.call('ZSCORE', cuts, job_of(stream)) or 0)
if cut <= position(ARGV[1]) then cut = 0 end
return {{cut, redis.call('XRANGE', stream, '(' .. ARGV[1], '+', 'COUNT', {_PAGE_CHUNKS})}}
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
    """Append to a job's output, even if Redis is full. Older output makes room for it."""
    field = "e" if stderr else "o"
    if try_number > 1:
        field += str(try_number)
    await store.redis.command("EVAL", _WRITE, *_keys(store, job_id), field, data, budget_bytes)


async def read_output(
    store: ClusterStore, job_id: str, after: str, block_ms: int = 0
) -> list[OutputChunk]:
    """Return the next chunks after a cursor, waiting up to `block_ms` for the first.

    An empty cursor starts at the oldest chunk that is kept. If chunks after the cursor are lost,
    the first that is returned is `CUT_MARK`, on stderr.
    """
    after = after or "0-0"
    if block_ms:
        await store.redis.read(store.key(f"output:{job_id}"), after, 1, block_ms)
    cut, entries = await store.redis.command("EVAL", _READ, *_keys(store, job_id), after)
    chunks = [OutputChunk(id.decode(), data, field[:1] == b"e") for id, (field, data) in entries]
    if cut:
        ms, number = divmod(cut, 1000)
        chunks.insert(0, OutputChunk(f"{ms}-{number}", CUT_MARK, stderr=True))
    return chunks


async def delete_output(store: ClusterStore, job_id: str) -> None:
    await store.redis.command("EVAL", _DELETE, *_keys(store, job_id))


async def output_bytes(store: ClusterStore) -> int:
    """Return an upper bound on the size of all jobs' output."""
    return int(await store.redis.command("HGET", store.key("output-sizes"), "") or 0)


async def fit_output(store: ClusterStore, budget_bytes: int) -> None:
    """Cut the oldest output until the rest is within a budget."""
    await store.redis.command("EVAL", _FIT, *_keys(store, ""), budget_bytes)


def _keys(store: ClusterStore, job_id: str) -> tuple[int | str, ...]:
    """Return the keys of the scripts, after their number."""
    names = "outputs", "output-sizes", "output-cuts", BUDGETS_KEY, f"output:{job_id}"
    return len(names), *map(store.key, names)
