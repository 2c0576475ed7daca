"""Carries the changes to programs' own metrics through Redis, from raylets to the GCS leader.

The leader stores its totals together with the id of the last entry in them, and only then deletes
entries. So the next leader reaches the same totals, and no counter goes back.
"""

import structlog
from msgspec import MsgspecError, Struct, msgpack

from roost.metrics.table import TableContents
from roost.store.cluster_store import WRITE_EVEN_IF_FULL, ClusterStore
from roost.store.connection import StreamEntry
from roost.store.log_errors import Fenced

PAGE_ENTRIES = 200
# While this much waits for a leader, raylets keep their changes and add them up.
_MAX_WAITING_BYTES = 8 * 2**20
_SENDER_KEPT_S = 3600
_STREAM, _WAITING_BYTES, _TOTALS = "metrics", "metrics:waiting_bytes", "metrics:totals"

# A sender's last number is kept, so that a batch which is sent again counts once.
# KEYS: stream, waiting bytes, sender. ARGV: the batch, its number.
_SEND = f"""
if redis.call('GET', KEYS[3]) == ARGV[2] then return 1 end
if tonumber(redis.call('GET', KEYS[2]) or 0) > {_MAX_WAITING_BYTES} then return 0 end
redis.call('XADD', KEYS[1], '*', 'b', ARGV[1])
redis.call('INCRBY', KEYS[2], #ARGV[1])
redis.call('SET', KEYS[3], ARGV[2], 'EX', {_SENDER_KEPT_S})
return 1
"""
# KEYS: epoch, totals, stream, waiting bytes. ARGV: the leader's epoch, totals, their last entry.
_STORE = f"""
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
{WRITE_EVEN_IF_FULL}
redis.call('SET', KEYS[2], ARGV[2])
redis.call('XTRIM', KEYS[3], 'MINID', ARGV[3])
redis.call('DEL', KEYS[4])
return 1
"""

log = structlog.get_logger()


class MetricsBatch(Struct, array_like=True):
    """What has changed on one node, and the ids of its live processes that have gauges."""

    changes: TableContents
    gauge_owners: list[str]


class StoredMetrics(Struct, array_like=True):
    """The cluster's totals, up to an entry of the stream."""

    totals: TableContents
    last_entry: str


async def send_batch(store: ClusterStore, node_id: str, number: int, batch: MetricsBatch) -> bool:
    """Store a batch for the leader. Return False if too much waits there already."""
    keys = map(store.key, (_STREAM, _WAITING_BYTES, f"metrics:sender:{node_id}"))
    return bool(await store.redis.command("EVAL", _SEND, 3, *keys, msgpack.encode(batch), number))


async def read_batches(store: ClusterStore, after: str) -> list[StreamEntry]:
    return await store.redis.read(store.key(_STREAM), after, PAGE_ENTRIES)


async def load_metrics(store: ClusterStore) -> StoredMetrics:
    if stored := await store.redis.command("GET", store.key(_TOTALS)):
        try:
            return msgpack.decode(stored, type=StoredMetrics)
        except MsgspecError:
            log.error("the stored metrics of programs are damaged, so they start again from zero")
    return StoredMetrics(TableContents({}, []), "0")


async def store_metrics(store: ClusterStore, epoch: int, metrics: StoredMetrics) -> None:
    """Replace the totals and delete the entries in them, or raise `Fenced`."""
    keys = map(store.key, ("epoch", _TOTALS, _STREAM, _WAITING_BYTES))
    arguments = epoch, msgpack.encode(metrics), metrics.last_entry
    if not await store.redis.command("EVAL", _STORE, 4, *keys, *arguments):
        raise Fenced("this GCS is no longer the leader")
