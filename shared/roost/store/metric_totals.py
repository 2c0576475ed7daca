"""Stores the counters behind the metrics in Redis, so each GCS leader goes on from the last."""

import json

import structlog

from roost.store.cluster_store import WRITE_EVEN_IF_FULL, ClusterStore
from roost.store.log_errors import Fenced

# Maps a metric's name, followed by its labels' values, to the count so far.
Totals = dict[tuple[str, ...], float]

# KEYS: epoch, totals. ARGV: the leader's epoch, totals.
_STORE_TOTALS = f"""
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
{WRITE_EVEN_IF_FULL}
redis.call('SET', KEYS[2], ARGV[2])
return 1
"""

log = structlog.get_logger()


async def load_totals(store: ClusterStore) -> Totals:
    stored = await store.redis.command("GET", store.key("totals"))
    try:
        return {tuple(key): float(number) for key, number in json.loads(stored or "[]")}
    except (TypeError, ValueError):
        # Every new leader would meet the same fault, and counters must not stop all work.
        log.error("the stored counters are damaged, so they start again from zero")
        return {}


async def store_totals(store: ClusterStore, epoch: int, totals: Totals) -> None:
    """Replace the stored totals, or raise `Fenced` if `epoch` is not the leader's.

    Totals are written and not increments, so a write that is repeated counts nothing twice.
    """
    keys, stored = (store.key("epoch"), store.key("totals")), json.dumps(list(totals.items()))
    if not await store.redis.command("EVAL", _STORE_TOTALS, 2, *keys, epoch, stored):
        raise Fenced("this GCS is no longer the leader")
