"""Malformed reports: the last few are kept for whoever looks into it, and all are counted."""

import structlog

from roost.bus.connection import Entry
from roost.bus.streams import Bus

REPORTS_KEPT = 100
_KEPT_BYTES = 4096
_MAX_PROBLEM_CHARS = 300

# Taken out of `reports`, or the next leader would read it and count it again.
# KEYS: reports, set-aside, its count. ARGV: the entry's id, the start of it, what is wrong.
_SET_ASIDE = f"""
if redis.call('XDEL', KEYS[1], ARGV[1]) == 0 then return 0 end
redis.call('XADD', KEYS[2], 'MAXLEN', {REPORTS_KEPT}, '*', 'b', ARGV[2], 'problem', ARGV[3])
return redis.call('INCR', KEYS[3])
"""

log = structlog.get_logger()


async def set_aside(bus: Bus, entry: Entry, problem: str) -> None:
    keys = [bus.key(name) for name in ("reports", "set-aside", "set-aside-count")]
    problem = problem[:_MAX_PROBLEM_CHARS]
    values = entry.id, entry.value[:_KEPT_BYTES], problem
    count = await bus.redis.command("EVAL", _SET_ASIDE, 3, *keys, *values)
    # A flood must not fill the disk with warnings.
    if count and (count <= REPORTS_KEPT or count.bit_count() == 1):
        log.warning("set aside a malformed report", problem=problem, count=count)


async def count_set_aside(bus: Bus) -> int:
    return int(await bus.redis.command("GET", bus.key("set-aside-count")) or 0)
