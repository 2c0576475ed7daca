"""Moves malformed reports out of the `reports` stream, for the GCS leader.

All of them are counted, and the last few are kept in the `set-aside` stream for debugging.
"""

import structlog

from roost.store.cluster_store import ClusterStore
from roost.store.connection import StreamEntry

REPORTS_KEPT = 100
_KEPT_BYTES = 4096
_MAX_PROBLEM_CHARS = 300

# The reports are deleted from `reports`, or the next leader would read and count them again.
# KEYS: reports, set-aside, its count. ARGV: for each, its id, its start and what is wrong.
_SET_ASIDE = f"""
for i = 1, #ARGV, 3 do
  if redis.call('XDEL', KEYS[1], ARGV[i]) == 1 then
    redis.call('XADD', KEYS[2], 'MAXLEN', {REPORTS_KEPT}, '*', 'b', ARGV[i+1], 'problem', ARGV[i+2])
    redis.call('INCR', KEYS[3])
  end
end
"""

log = structlog.get_logger()


async def set_aside(store: ClusterStore, malformed: list[tuple[StreamEntry, str]]) -> None:
    """Set aside reports, each given with what is wrong with it.

    It takes one write for all, so that a flood of them does not delay the heartbeats behind it.
    """
    keys = [store.key(name) for name in ("reports", "set-aside", "set-aside-count")]
    values: list[str | bytes] = []
    for entry, problem in malformed:
        values += entry.id, entry.value[:_KEPT_BYTES], problem[:_MAX_PROBLEM_CHARS]
    await store.redis.command("EVAL", _SET_ASIDE, 3, *keys, *values)
    log.warning("set aside malformed reports", count=len(malformed), first_problem=values[2])


async def count_set_aside(store: ClusterStore) -> int:
    return int(await store.redis.command("GET", store.key("set-aside-count")) or 0)
