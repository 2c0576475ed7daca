"""Reads and writes the cluster's log in Redis, with the snapshots that replace trimmed batches.

Only the GCS leader writes. Each batch is appended together with its notices for the nodes' streams,
in one script that checks the leader's epoch. Any process may read the log and fold it.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Collection, Mapping

import structlog
from google.protobuf.message import DecodeError

from roost.core.fold import apply_batch
from roost.core.snapshot import SNAPSHOT_FORMAT, restore
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch
from roost.internal.notices_pb2 import NodeBatch
from roost.internal.snapshot_pb2 import Snapshot, SnapshotInfo
from roost.store.cluster_store import PAGE_ENTRIES, WRITE_EVEN_IF_FULL, ClusterStore
from roost.store.connection import StreamEntry
from roost.store.format_1 import migrate_batch, migrate_snapshot
from roost.store.log_errors import Fenced, Trimmed
from roost.store.positions import Continuity, Position, Standing, standing
from roost.system.clock import cluster_clock
from roost.system.errors import ClusterError, Unavailable

LOG_FORMAT = 2
DEAD_NODE_STREAM_KEPT_S = 3600

_NOT_LEADER = "this GCS is no longer the leader"
# The first line of a script that `Log.write` runs.
FENCE = f"if redis.call('GET', KEYS[1]) ~= ARGV[1] then return '{_NOT_LEADER}' end"
# Appends a batch and its notices. Lua does not roll back, so every check comes before any write.
# KEYS: epoch, log, its bytes, node streams. ARGV: the leader's epoch, sequence, batch, then for
# each node its notices and how long to keep its stream (0 is for ever).
_APPEND = f"""
local id = ARGV[2] .. '-0'
local stored = redis.call('XRANGE', KEYS[2], id, id)[1]
if stored and stored[2][2] == ARGV[3] then return redis.call('INCRBY', KEYS[3], 0) end
{FENCE}
local function last(key)
  local entry = redis.call('XREVRANGE', key, '+', '-', 'COUNT', 1)[1]
  return entry and tonumber(string.match(entry[1], '^%d+')) or 0
end
local sequence, at = tonumber(ARGV[2]), last(KEYS[2])
if at ~= sequence - 1 then return 'the log ends at ' .. at .. ', not at ' .. (sequence - 1) end
for i = 4, #KEYS do
  if last(KEYS[i]) >= sequence then return KEYS[i] .. ' is ahead of the log' end
end
redis.call('XADD', KEYS[2], id, 'b', ARGV[3])
for i = 4, #KEYS do
  redis.call('XADD', KEYS[i], id, 'b', ARGV[2 * i - 4])
  if ARGV[2 * i - 3] ~= '0' then redis.call('EXPIRE', KEYS[i], ARGV[2 * i - 3]) end
end
return redis.call('INCRBY', KEYS[3], #ARGV[3])
"""
# A Redis that has come back behind may still have this leader's epoch, and must not get a snapshot
# that lies past its log's end.
# KEYS: epoch, snapshots, the snapshot, log. ARGV: the leader's epoch, sequence, info, snapshot.
_STORE_SNAPSHOT = f"""
{FENCE}
if not redis.call('XRANGE', KEYS[4], ARGV[2], '+', 'COUNT', 1)[1] then
  return 'the log does not reach ' .. ARGV[2]
end
if redis.call('SET', KEYS[3], ARGV[4], 'NX') then
  redis.call('XADD', KEYS[2], ARGV[2] .. '-0', 'b', ARGV[3])
end
return 0
"""
# Drops what is older than a snapshot, the base. The base's own batch stays, so that the log always
# shows where it ends.
# KEYS: epoch, log, snapshots, each snapshot to drop. ARGV: the leader's epoch, the base's sequence.
_TRIM = f"""
{FENCE}
for i = 4, #KEYS do redis.call('UNLINK', KEYS[i]) end
redis.call('XTRIM', KEYS[3], 'MINID', ARGV[2] .. '-0')
return redis.call('XTRIM', KEYS[2], 'MINID', ARGV[2] .. '-0')
"""

log = structlog.get_logger()


class Log:
    """The log of one cluster.

    Every write names the leader's epoch, and raises `Fenced` if there is a later one.
    """

    def __init__(self, store: ClusterStore) -> None:
        self._store = store

    async def append(
        self, batch: Batch, notices: Mapping[str, NodeBatch], dead: Collection[str] = ()
    ) -> int:
        """Store a batch and its notices, all or none. Repeating a stored batch writes nothing.

        The streams of the `dead` nodes are set to expire. Returns how many bytes have ever been
        appended.
        """
        values: list[bytes | int] = [batch.sequence, batch.SerializeToString()]
        for node_id, node_batch in notices.items():
            node_batch.epoch = batch.epoch
            kept_s = DEAD_NODE_STREAM_KEPT_S if node_id in dead else 0
            values += [node_batch.SerializeToString(), kept_s]
        names = ["log", "log-bytes", *(f"node:{id}" for id in notices)]
        return await self.write(_APPEND, batch.epoch, names, values)

    async def store_snapshot(self, epoch: int, info: SnapshotInfo, packed: bytes) -> None:
        names = ["snapshots", f"snapshot:{info.sequence}", "log"]
        await self.write(
            _STORE_SNAPSHOT, epoch, names, [info.sequence, info.SerializeToString(), packed]
        )

    async def trim(self, epoch: int, base: SnapshotInfo) -> None:
        """Drop all that is older than a snapshot."""
        older = (each for each in await self.snapshots() if each.sequence < base.sequence)
        names = ["log", "snapshots", *(f"snapshot:{each.sequence}" for each in older)]
        await self.write(_TRIM, epoch, names, [base.sequence])

    async def read(self, after: int, block_ms: int = 0) -> list[Batch]:
        """Return the next page of batches, waiting up to `block_ms` for the first.

        Raises `Trimmed` if the batch that follows `after` has been trimmed away.
        """
        entries = await self._store.redis.read(
            self._store.key("log"), f"{after}-0", PAGE_ENTRIES, block_ms
        )
        return _parse_page(entries, after)

    async def stored_batches(self, after: int, block_ms: int = 0) -> list[bytes]:
        """Return the next page of batches as they are stored, whether or not any were trimmed."""
        entries = await self._store.redis.read(
            self._store.key("log"), f"{after}-0", PAGE_ENTRIES, block_ms
        )
        return [entry.value for entry in entries]

    async def standing(self, position: Position, stored_batch: bytes = b"") -> Standing:
        return await standing(self._store.redis, self._store.key("log"), position, stored_batch)

    async def follow(self, after: int) -> AsyncIterator[list[Batch]]:
        """Yield page after page of batches for ever, waiting while Redis is away or behind.

        Raises `Trimmed` if the next batch is gone, or the last one has been superseded.
        """
        redis, key, position = self._store.redis, self._store.key("log"), Position()
        if after:
            entries = await redis.command("XRANGE", key, after, after)
            if not entries and await self.end() < after:
                raise Unavailable(f"Redis has lost batch {after}")
            position = Position.of(entries[0][1][1]) if entries else position
        continuity = Continuity(redis, self._store.key, Position.of, position)
        async for entries in self._store.follow("log", after, continuity):
            batches = _parse_page(entries, after)
            yield batches
            after = batches[-1].sequence

    async def first(self) -> Batch | None:
        """Return the oldest batch that is kept: the first of all, or the oldest snapshot's."""
        entries = await self._store.redis.read(self._store.key("log"), "0", 1)
        return parse_batch(entries[0].value) if entries else None

    async def last(self) -> Batch | None:
        entries = await self._store.redis.command(
            "XREVRANGE", self._store.key("log"), "+", "-", "COUNT", 1
        )
        return parse_batch(entries[0][1][1]) if entries else None

    async def end(self) -> int:
        """Return the sequence number of the last batch, or 0 if the log is empty."""
        last = await self._store.redis.command(
            "XREVRANGE", self._store.key("log"), "+", "-", "COUNT", 1
        )
        return int(last[0][0].partition(b"-")[0]) if last else 0

    async def lag_s(self, applied: int) -> float:
        """Return how far a follower is behind: the age of the first batch after `applied`, or 0."""
        entries = await self._store.redis.read(self._store.key("log"), f"{applied}-0", 1)
        if not entries:
            return 0
        batch = parse_batch(entries[0].value)
        return max(cluster_clock.now_ms() - (batch.time_ms - batch.clock_offset_ms), 0) / 1000

    async def snapshots(self) -> list[SnapshotInfo]:
        """Return a description of each stored snapshot, oldest first."""
        entries = await self._store.redis.command("XRANGE", self._store.key("snapshots"), "-", "+")
        return [SnapshotInfo.FromString(pair[1]) for _, pair in entries]

    async def snapshot(self, sequence: int) -> Snapshot:
        return await asyncio.to_thread(unpack, await self.packed_snapshot(sequence))

    async def packed_snapshot(self, sequence: int) -> bytes:
        packed: bytes | None = await self._store.redis.command(
            "GET", self._store.key(f"snapshot:{sequence}")
        )
        if packed is None:
            raise Trimmed(f"the snapshot at {sequence} is no longer kept")
        return packed

    async def start(self, by_ms: int | None = None) -> State:
        """Return the state to fold from: the last snapshot's, or the last one's as of `by_ms`.

        A damaged snapshot is skipped. With no snapshot, it is the empty state.
        """
        for info in reversed(await self.snapshots()):
            if by_ms is None or info.time_ms <= by_ms:
                try:
                    return await asyncio.to_thread(restore, await self.snapshot(info.sequence))
                except (DecodeError, zlib.error):
                    log.error("a snapshot is damaged; trying the one before", at=info.sequence)
        return State()

    async def catch_up(self, state: State, block_ms: int = 0) -> None:
        """Fold to the end of the log. With `block_ms`, it waits that long for a first batch."""
        while batches := await self.read(state.sequence, block_ms):
            for batch in batches:
                apply_batch(state, batch)
            block_ms = 0

    async def write(
        self, script: str, epoch: int, names: list[str], values: list[bytes | int]
    ) -> int:
        """Run a fenced script. A script refuses by returning text, which is raised as `Fenced`.

        It writes even to a full Redis. The leader bounds that, by trimming the history and by
        taking on little new work.
        """
        script = f"{WRITE_EVEN_IF_FULL}\n{script}"
        keys = [self._store.key(name) for name in ("epoch", *names)]
        reply = await self._store.redis.command("EVAL", script, len(keys), *keys, epoch, *values)
        if isinstance(reply, bytes):
            raise Fenced(reply.decode())
        return int(reply)


def pack(snapshot: Snapshot) -> bytes:
    """Return a snapshot as it is stored: serialized and compressed."""
    return zlib.compress(snapshot.SerializeToString(), level=1)


def unpack(packed: bytes) -> Snapshot:
    return parse_snapshot(zlib.decompress(packed))


def parse_snapshot(data: bytes) -> Snapshot:
    """Return a snapshot in today's format. Raises `ClusterError` if it is of a later one."""
    snapshot = Snapshot.FromString(data)
    _check_format("snapshot", snapshot.format, SNAPSHOT_FORMAT)
    if snapshot.format <= 1:
        migrate_snapshot(snapshot)
    return snapshot


def parse_batch(data: bytes) -> Batch:
    """Return a batch in today's format. Raises `ClusterError` if it is of a later one."""
    batch = Batch.FromString(data)
    _check_format("log", batch.format, LOG_FORMAT)
    if batch.format <= 1:
        migrate_batch(batch)
    return batch


def _parse_page(entries: list[StreamEntry], after: int) -> list[Batch]:
    """Parse entries of the log, and raise `Trimmed` unless they directly follow `after`."""
    batches = [parse_batch(entry.value) for entry in entries]
    if batches and batches[0].sequence != after + 1:
        raise Trimmed(f"the log is kept from batch {batches[0].sequence}, and not {after + 1}")
    return batches


def _check_format(what: str, found: int, known: int) -> None:
    if found > known:
        raise ClusterError(f"the {what} has format {found}, and this Roost reads up to {known}")
