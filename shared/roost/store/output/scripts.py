"""The Lua scripts that write, cut and read logs. Only `logs` runs them.

Each takes the KEYS of `KEY_NAMES`, and finds the other keys beside those:

- `output:LOG` is the stream. An entry's id is its *position*, which grows across all logs, so one
  cursor serves a reader of many.
- `output-about:LOG` has its owner, its subjects and its cut. Logs of the first release have none.
- `output-of:SUBJECT` lists logs as `FIRST_POSITION LOG`, by their last write for that subject.
- `output-owned:OWNER` lists the streams of a job or a raylet by size.
"""

from roost.store.cluster_store import BUDGETS_KEY, WRITE_EVEN_IF_FULL
from roost.store.output.subjects import workers_of

# `order` lists the streams by their last write. The `sizes` are upper bounds, and their empty field
# has the sum. The streams up to its `trimmed_to` in `order` are down to their starts and ends, and
# `trimmed_bytes` is their sum. `lost_at` and `lost_bytes` say what each subject has lost in whole
# logs.
KEY_NAMES = (
    *("outputs", "output-sizes", "output-owners", "output-lost-at", "output-lost-bytes"),
    BUDGETS_KEY,
)
# This much is kept even in a full Redis, so that no job blocks on its output or ends without any.
MIN_OUTPUT_BYTES = 128 * 1024
OUTPUT_KEPT_S = 7 * 24 * 3600
PAGE_BYTES = 2**20
# The field of an entry that stands for a cut in the reply to READ. Its data is the cut's size.
CUT_FIELD = "c"

# What Redis needs beside the output itself. Charging it bounds the number of logs too.
_LOG_BYTES, _SUBJECT_BYTES, _ENTRY_BYTES = 4096, 256, 32
# A cut leaves at most so much of a log's start, and at least so much of its start and of its end.
_MAX_START_BYTES, _MIN_END_BYTES = 256 * 1024, 2048
# One owner gets at most this part of the budget, so that it cannot push out all of the others.
_OWNERS_PER_BUDGET = 3
# Once the budget is used up, an owner with more than this part of it gives way before any other.
_LARGE_OWNERS_PER_BUDGET = 128
# The starts and ends of old logs get this part of the budget, and the oldest of them then go.
_TRIMMED_PER_BUDGET = 2
_MAX_SUBJECTS_WITH_LOSSES = 20_000
_MAX_PAGE_ENTRIES = 2000
_BATCH = 100
# A script stops cutting after so many steps, as Redis does nothing else meanwhile. The next write
# or the leader goes on with it. An entry is one step, and a whole log ten.
_MAX_STEPS = 20_000

_NAMES = """
local order, sizes, owners, lost_at, lost_bytes, budgets = unpack(KEYS)
local prefix = order:sub(1, -#'outputs' - 1)
local function key(kind, name) return prefix .. kind .. ':' .. name end
local function log_of(stream) return stream:sub(#key('output', '') + 1) end
local function about(stream) return key('output-about', log_of(stream)) end
local function digits(number) return string.format('%.0f', number) end
local function position(id)
  local ms, number = id:match('^(%d+)-(%d+)')
  return ms * 1000 + math.min(number, 999)
end
local function id_at(at) return digits((at - at % 1000) / 1000) .. '-' .. digits(at % 1000) end
"""

# `cut` deletes from the middle of a log, and `drop` deletes all of it. `cut_largest` and
# `drop_middle` do so to an owner. `fit` goes on until the total is within a budget, or the steps
# are used up.
_CUTTING = f"""{_NAMES}
local steps = 0
local function size_of(stream) return tonumber(redis.call('HGET', sizes, stream) or 0) end
local function weight(entry) return #entry[2][2] + {_ENTRY_BYTES} end
local function count_if_trimmed(stream, change)
  local written_at = tonumber(redis.call('ZSCORE', order, stream))
  if change ~= 0 and written_at and written_at <= size_of('trimmed_to') then
    redis.call('HINCRBY', sizes, 'trimmed_bytes', change)
  end
end
local function resize(stream, change)
  if change == 0 then return end
  count_if_trimmed(stream, change)
  local size = redis.call('HINCRBY', sizes, stream, change)
  redis.call('HINCRBY', sizes, '', change)
  local owner = redis.call('HGET', about(stream), 'owner')
  if not owner then return end
  local owned = key('output-owned', owner)
  redis.call('ZINCRBY', owners, size - (redis.call('ZSCORE', owned, stream) or 0), owner)
  if size > 0 then return redis.call('ZADD', owned, size, stream) end
  redis.call('ZREM', owned, stream)
  if redis.call('EXISTS', owned) == 0 then redis.call('ZREM', owners, owner) end
end
local function cut(stream, excess)
  local known = redis.call('HMGET', about(stream), 'start_id', 'start_bytes', 'fixed', 'cut_at')
  local start_id, start, cut_at = known[1] or '0-0', tonumber(known[2] or 0), known[4] or 0
  local size, freed, lost = size_of(stream) - (known[3] or {_LOG_BYTES}), 0, 0
  local function after_start()
    return redis.call('XRANGE', stream, '(' .. start_id, '+', 'COUNT', 2)
  end
  local wanted = math.max(math.min((size - excess) / 2, {_MAX_START_BYTES}), {_MIN_END_BYTES})
  while not known[1] and start < wanted do
    local entry = after_start()[1]
    if not entry then return false end
    start_id, start = entry[1], start + weight(entry)
  end
  while freed < excess and (freed == 0 or steps < {_MAX_STEPS}) do
    steps = steps + 1
    local rest, later = size - freed - start, after_start()
    local entry = later[2] and rest - weight(later[1]) >= {_MIN_END_BYTES} and later[1]
    if rest >= {_MIN_END_BYTES} and later[1] and (start > rest or not entry) then
      local earlier = redis.call('XREVRANGE', stream, start_id, '-', 'COUNT', 1)[1]
      if start - weight(earlier) >= {_MIN_END_BYTES} then
        entry, start = earlier, start - weight(earlier)
      end
    end
    if not entry then break end
    redis.call('XDEL', stream, entry[1])
    freed, lost = freed + weight(entry), lost + (entry[2][4] or #entry[2][2])
    cut_at = math.max(cut_at, position(entry[1]))
  end
  if freed == 0 then return false end
  redis.call('HSET', about(stream), 'start_id', start_id, 'start_bytes', start, 'cut_at', cut_at)
  redis.call('HINCRBY', about(stream), 'cut_bytes', lost)
  resize(stream, -freed)
  return true
end
local function forget_loss(subject)
  redis.call('ZREM', lost_at, subject)
  redis.call('HDEL', lost_bytes, subject)
end
local function drop(stream, is_lost)
  steps = steps + 10
  local log, known = log_of(stream), redis.call('HMGET', about(stream), 'first', 'written')
  local newest = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  local subjects = known[1] and {{}} or {{log}}
  for _, field in ipairs(redis.call('HKEYS', about(stream))) do
    subjects[#subjects + 1] = field:match('^subject (.*)')
  end
  for _, subject in ipairs(subjects) do
    if known[1] then redis.call('ZREM', key('output-of', subject), known[1] .. ' ' .. log) end
    if is_lost and newest then
      redis.call('ZADD', lost_at, 'GT', position(newest[1]), subject)
      redis.call('HINCRBY', lost_bytes, subject, known[2] or size_of(stream) - {_LOG_BYTES})
    end
  end
  for _, subject in ipairs(redis.call('ZRANGE', lost_at, 0, -{_MAX_SUBJECTS_WITH_LOSSES + 1})) do
    forget_loss(subject)
  end
  resize(stream, -size_of(stream))
  redis.call('HDEL', sizes, stream)
  redis.call('ZREM', order, stream)
  redis.call('UNLINK', stream, about(stream))
  return true
end
local function drop_if_expired(stream)
  return stream and redis.call('EXISTS', stream) == 0 and drop(stream)
end
local function cut_largest(owner, excess)
  local largest = redis.call('ZREVRANGE', key('output-owned', owner), 0, 0, 'WITHSCORES')
  return drop_if_expired(largest[1]) or cut(largest[1], math.min(excess, largest[2] / 2))
end
local function drop_middle(owner)
  local workers = key('output-of', '{workers_of("")}' .. owner)
  local middle = math.floor(redis.call('ZCARD', workers) / 2)
  local listed = middle > 1 and redis.call('ZRANGE', workers, middle, middle)[1]
  return listed and drop(key('output', listed:match(' (.*)')), true)
end
local function trim_oldest(excess)
  local after = '(' .. digits(size_of('trimmed_to'))
  local stream, written_at =
    unpack(redis.call('ZRANGEBYSCORE', order, after, '+inf', 'WITHSCORES', 'LIMIT', 0, 1))
  if not stream then return false end
  if drop_if_expired(stream) or cut(stream, excess) then return true end
  steps = steps + 1
  redis.call('HSET', sizes, 'trimmed_to', written_at)
  count_if_trimmed(stream, size_of(stream))
  return true
end
local function drop_oldest()
  local oldest = redis.call('ZRANGE', order, 0, 1)
  return oldest[2] and drop(oldest[1], true)
end
local function fit(budget)
  while size_of('') > budget and steps < {_MAX_STEPS} do
    local excess = size_of('') - budget
    local owner, size = unpack(redis.call('ZREVRANGE', owners, 0, 0, 'WITHSCORES'))
    local over = (size or 0) - budget / {_LARGE_OWNERS_PER_BUDGET}
    local has_stepped = over > 0 and cut_largest(owner, math.min(excess, over))
      or size_of('trimmed_bytes') < budget / {_TRIMMED_PER_BUDGET} and trim_oldest(excess)
      or over > 0 and drop_middle(owner)
      or drop_oldest()
      or trim_oldest(excess)
    if not has_stepped then return end
  end
end
"""

# Appends entries to logs, and makes room for them. In a full Redis the total may not grow.
# An entry's first field is `w` with a `WorkerOutput`. For a command it is `o` or `e` with bytes,
# and then the number of its try if that is not the first. An entry that follows a later try's is
# dropped, as it comes from a node that was only cut off. A new try ends the line that the last one
# left unfinished. A second field says how much output the entry stands for, if not its size.
# ARGV: the budget if the leader's is not less, the writes as JSON, and the data of each entry.
WRITE = f"""{_CUTTING}
local budget = math.min(ARGV[1], redis.call('HGET', budgets, 'output_bytes') or ARGV[1])
local time = redis.call('TIME')
local now = math.max(time[1] * 1000000 + time[2], redis.call('HGET', sizes, 'last') or 0)
if type(redis.pcall('HSET', sizes, 'last', now)) ~= 'number' then
  {WRITE_EVEN_IF_FULL}
  budget = math.min(budget, math.max(size_of(''), {MIN_OUTPUT_BYTES}))
end
local share = math.max(math.floor(budget / {_OWNERS_PER_BUDGET}), {MIN_OUTPUT_BYTES // 2})
local function store(write, first_argument)
  local stream, added, written = key('output', write.log), 0, 0
  local function append(field, data, bytes)
    local entry = bytes == #data and {{field, data}} or {{field, data, 'n', bytes}}
    now, added, written = now + 1, added + #data + {_ENTRY_BYTES}, written + bytes
    redis.call('XADD', stream, id_at(now), unpack(entry))
  end
  local last = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  if last then now = math.max(now, position(last[1])) else drop(stream) end
  local known = redis.call('HMGET', about(stream), 'first', 'number', 'fixed')
  if write.number > 0 and write.number <= tonumber(known[2] or 0) then return end
  local first = known[1] or digits(last and 0 or now + 1)
  if last then
    local field, data = last[2][1], last[2][2]
    local last_try, try = tonumber(field:sub(2)) or 1, tonumber(write.field:sub(2)) or 1
    if try < last_try then return end
    if try > last_try and data:byte(-1) ~= 10 then append(field, string.char(10), 1) end
  end
  for index, bytes in ipairs(write.sizes) do
    append(write.field, ARGV[first_argument + index - 1], bytes)
  end
  local fixed = 0
  for _, subject in ipairs(write.subjects) do
    local is_new = redis.call('HSETNX', about(stream), 'subject ' .. subject, '')
    fixed = fixed + is_new * {_SUBJECT_BYTES}
    if subject ~= write.log then
      redis.call('ZADD', key('output-of', subject), now, first .. ' ' .. write.log)
    end
  end
  redis.call('HSET', about(stream), 'owner', write.owner, 'first', first, 'number', write.number,
    'fixed', (known[3] or {_LOG_BYTES}) + fixed)
  redis.call('HINCRBY', about(stream), 'written', written)
  redis.call('EXPIRE', stream, {OUTPUT_KEPT_S})
  count_if_trimmed(stream, -size_of(stream))
  redis.call('ZADD', order, now, stream)
  resize(stream, added + fixed + (last and 0 or {_LOG_BYTES}))
  if size_of(stream) > write.max_bytes then cut(stream, size_of(stream) - write.max_bytes) end
  repeat
    local excess = redis.call('ZSCORE', owners, write.owner) - share
  until excess <= 0 or steps >= {_MAX_STEPS}
    or not (cut_largest(write.owner, excess) or drop_middle(write.owner))
end
local argument = 3
for _, write in ipairs(cjson.decode(ARGV[2])) do
  drop_if_expired(redis.call('ZRANGE', order, 0, 0)[1])
  store(write, argument)
  argument = argument + #write.sizes
end
redis.call('HSET', sizes, 'last', now)
fit(budget)
"""

# ARGV: the budget.
FIT = f"{_CUTTING}\n{WRITE_EVEN_IF_FULL}\nfit(tonumber(ARGV[1]))"

# Deletes some of a job's logs, and returns how many. ARGV: the job, and its subjects.
DELETE = f"""{_CUTTING}
{WRITE_EVEN_IF_FULL}
local owned = redis.call('ZRANGE', key('output-owned', ARGV[1]), 0, {_BATCH})
for _, stream in ipairs(owned) do drop(stream) end
drop(key('output', ARGV[1]))
for _, subject in ipairs(ARGV) do forget_loss(subject) end
return #owned
"""

# Merges the logs of some subjects. Returns 1 if the range has more than one page, and that page's
# entries as position, log, field and data. Each log is asked only for what could still be on the
# page, so the work does not grow with the product of their number and their length.
# ARGV: the first and last position, 1 to read forwards or -1 to read backwards, and the subjects.
READ = f"""{_NAMES}
local low, high, sign = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local logs, seen, page, bytes, more = {{}}, {{}}, {{}}, 0, 0
local function weight(entry) return math.max(#entry[4], {PAGE_BYTES // _MAX_PAGE_ENTRIES}) end
local function add(entry)
  if entry[1] < low or entry[1] > high then return end
  page[#page + 1], bytes = entry, bytes + weight(entry)
end
local function trim()
  table.sort(page, function(a, b) return sign * a[1] < sign * b[1] end)
  while bytes > {PAGE_BYTES} and #page > 1 do
    bytes, more = bytes - weight(table.remove(page)), 1
    if sign > 0 then high = page[#page][1] else low = page[#page][1] end
  end
end
for index = 4, #ARGV do
  local subject = ARGV[index]
  logs[#logs + 1] = {{-math.huge, subject}}
  local listed = redis.call('ZRANGEBYSCORE', key('output-of', subject), low, '+inf', 'WITHSCORES')
  for each = 1, #listed, 2 do
    local first, log = listed[each]:match('^(%d+) (.*)')
    if not seen[log] then logs[#logs + 1] = {{sign > 0 and first + 0 or -listed[each + 1], log}} end
    seen[log] = true
  end
  local at = redis.call('ZSCORE', lost_at, subject)
  if at then add({{tonumber(at), '', '{CUT_FIELD}', redis.call('HGET', lost_bytes, subject)}}) end
end
table.sort(logs, function(a, b) return a[1] < b[1] end)
for _, each in ipairs(logs) do
  local nearest, log = unpack(each)
  if nearest > (sign > 0 and high or -low) then break end
  local stream, before = key('output', log), bytes
  local at, lost = unpack(redis.call('HMGET', about(stream), 'cut_at', 'cut_bytes'))
  local from, to = sign > 0 and low or high, sign > 0 and high or low
  repeat
    local command = sign > 0 and 'XRANGE' or 'XREVRANGE'
    local entries = redis.call(command, stream, id_at(from), id_at(to), 'COUNT', {_BATCH})
    for _, entry in ipairs(entries) do
      add({{position(entry[1]), log, entry[2][1], entry[2][2]}})
      from = position(entry[1]) + sign
    end
  until #entries < {_BATCH} or bytes - before > {PAGE_BYTES}
  if at then add({{tonumber(at), log, '{CUT_FIELD}', lost}}) end
  if bytes > {2 * PAGE_BYTES} or bytes - before > {PAGE_BYTES} then trim() end
end
trim()
return {{more, page}}
"""
