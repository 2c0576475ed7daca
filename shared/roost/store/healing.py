"""Has the commands with which GCS replicas answer a roll call, and put a lost log back in Redis.

`roost_gcs.roll_call` and `roost_gcs.healer` decide when. The writes to the log are fenced by the
healer's epoch like any other leader's, and each leaves the log a true prefix of the whole.
"""

from collections.abc import Collection, Mapping

from roost.internal.notices_pb2 import NodeBatch
from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.store.cluster_store import WRITE_EVEN_IF_FULL, ClusterStore
from roost.store.leadership import IS_BEFORE_NEEDED
from roost.store.log import DEAD_NODE_STREAM_KEPT_S, FENCE, Log
from roost.store.positions import Position

ANSWER_LIFETIME_MS = 1000
# The supervisor's check of the log spares the first election of a resumed cluster its roll call.
_CHECKED_LIFETIME_MS = 10_000

# KEYS: the replica's answer, needed, healer, lost. ARGV: its position, the answer's lifetime.
_ANSWER = f"""{IS_BEFORE_NEEDED}
{WRITE_EVEN_IF_FULL}
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
if redis.call('EXISTS', KEYS[2]) == 1 and not is_before_needed(ARGV[1], KEYS[2]) then
  redis.call('SET', KEYS[3], ARGV[1], 'PX', ARGV[2])
  redis.call('DEL', KEYS[4])
end
"""
# KEYS: epoch, each key to delete. ARGV: the leader's epoch.
_DELETE = f"""{FENCE}
for i = 2, #KEYS do redis.call('UNLINK', KEYS[i]) end
return 0
"""
# KEYS: epoch, log, its bytes, snapshots, the snapshot. ARGV: the leader's epoch, the snapshot's
# entry id, its batch, the log's bytes, info, snapshot.
_BEGIN_AT_SNAPSHOT = f"""{FENCE}
redis.call('SET', KEYS[5], ARGV[6])
redis.call('XADD', KEYS[4], ARGV[2], 'b', ARGV[5])
redis.call('XADD', KEYS[2], ARGV[2], 'b', ARGV[3])
redis.call('SET', KEYS[3], ARGV[4])
return 0
"""
# Adds entries to the log and to nodes' streams. A stream that already has its entry refuses it.
# KEYS: epoch, log-bytes, then the stream of each entry. ARGV: the leader's epoch, the batches'
# size, then for each entry its id, its value and how long to keep its stream (0 is for ever).
_STORE_AGAIN = f"""{FENCE}
for i = 3, #KEYS do
  local add = KEYS[i] == KEYS[3] and redis.call or redis.pcall
  add('XADD', KEYS[i], ARGV[3 * i - 6] .. '-0', 'b', ARGV[3 * i - 5])
  if ARGV[3 * i - 4] ~= '0' then redis.call('EXPIRE', KEYS[i], ARGV[3 * i - 4]) end
end
return redis.call('INCRBY', KEYS[2], ARGV[2])
"""
# Redis does nothing else during a write, and the leader must be able to renew its key meanwhile.
_ENTRIES_PER_WRITE = 2000
_BYTES_PER_WRITE = 2**20


class LogWriter:
    """Stores batches again with their notices, many to a write. Its methods raise `Fenced`."""

    def __init__(self, store: ClusterStore, epoch: int) -> None:
        self._log, self._epoch = Log(store), epoch
        self._streams: list[str] = []
        self._values: list[bytes | int] = []
        self._log_bytes = self._size_bytes = 0

    async def add(
        self,
        position: Position,
        stored_batch: bytes,
        notices: Mapping[str, NodeBatch],
        dead: Collection[str],
    ) -> None:
        self._log_bytes += len(stored_batch)
        self._add_entry("log", position, stored_batch, 0)
        for node_id, node_batch in notices.items():
            node_batch.epoch = position.epoch
            kept_s = DEAD_NODE_STREAM_KEPT_S if node_id in dead else 0
            self._add_entry(f"node:{node_id}", position, node_batch.SerializeToString(), kept_s)
        if len(self._streams) >= _ENTRIES_PER_WRITE or self._size_bytes >= _BYTES_PER_WRITE:
            await self.flush()

    async def flush(self) -> None:
        names, values = ["log-bytes", *self._streams], [self._log_bytes, *self._values]
        self._streams, self._values, self._log_bytes, self._size_bytes = [], [], 0, 0
        await self._log.write(_STORE_AGAIN, self._epoch, names, values)

    def _add_entry(self, stream: str, position: Position, value: bytes, kept_s: int) -> None:
        self._streams.append(stream)
        self._values += position.sequence, value, kept_s
        self._size_bytes += len(value)


async def answer_roll_call(store: ClusterStore, address: str, position: Position) -> None:
    """Say for a moment that a replica has checked Redis, and whether it could heal it."""
    keys = map(store.key, (f"answer:{address}", "needed", "healer", "lost"))
    await store.redis.command("EVAL", _ANSWER, 4, *keys, str(position), ANSWER_LIFETIME_MS)


async def answered(store: ClusterStore, addresses: Collection[str]) -> set[str]:
    """Return those of some replicas that have answered a moment ago."""
    if not addresses:
        return set()
    answers = await store.redis.command("MGET", *(store.key(f"answer:{a}") for a in addresses))
    return {address for address, answer in zip(addresses, answers, strict=True) if answer}


async def note_checked(store: ClusterStore) -> None:
    """Record that the log was found whole while no process of the cluster ran."""
    await store.set_flag("checked", _CHECKED_LIFETIME_MS)


async def was_checked(store: ClusterStore) -> bool:
    """True if `note_checked` was called a moment ago, and nobody has been elected since."""
    return bool(await store.redis.command("EXISTS", store.key("checked")))


async def can_append_after(store: ClusterStore, sequence: int) -> bool:
    """True if the log has never gone past a batch. A stream refuses the ids of deleted entries."""
    reply = await store.redis.command("XINFO", "STREAM", store.key("log"))
    fields = dict(zip(reply[::2], reply[1::2], strict=True))
    return bool(fields[b"last-generated-id"] == f"{sequence}-0".encode())


async def delete_log(store: ClusterStore, epoch: int) -> None:
    """Delete what is left of the log, with its snapshots and notices. Raises `Fenced`."""
    stored_log, prefix = Log(store), store.key("")
    await stored_log.write(_DELETE, epoch, ["log", "log-bytes", "snapshots"], [])
    cursor = b""
    while cursor != b"0":
        cursor, keys = await store.redis.command(
            "SCAN", cursor or 0, "MATCH", store.key("*"), "COUNT", 1000
        )
        names = (key.decode().removeprefix(prefix) for key in keys)
        if stale := [name for name in names if name.startswith(("node:", "snapshot:"))]:
            await stored_log.write(_DELETE, epoch, stale, [])


async def begin_log_at(
    store: ClusterStore, epoch: int, info: SnapshotInfo, packed: bytes, batch: bytes
) -> None:
    """Start a deleted log at a snapshot and its batch, as if all before were trimmed."""
    names = ["log", "log-bytes", "snapshots", f"snapshot:{info.sequence}"]
    values: list[bytes | int] = [f"{info.sequence}-0".encode(), batch, info.log_bytes]
    values += info.SerializeToString(), packed
    await Log(store).write(_BEGIN_AT_SNAPSHOT, epoch, names, values)


async def finish_healing(store: ClusterStore, epoch: int) -> None:
    """Let other processes find the leader, as the log is whole again. Raises `Fenced`."""
    await Log(store).write(_DELETE, epoch, ["needed", "healer", "lost"], [])
