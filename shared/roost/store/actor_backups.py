"""Stores actor backups in Redis: the bytes from which an actor that may outlive its home is built.

Raylets write and read them. Backups have keys of their own and are never in the log, so no export
contains them. The keys call a backup a "spare".
"""

import asyncio
import contextlib

from roost.store.cluster_store import BUDGETS_KEY, ClusterStore
from roost.store.leadership import stored_epoch
from roost.store.memory import measure_memory
from roost.store.outages import MemoryFull

ALL_BACKUPS_BYTES = 256 * 2**20
# Each backup counts as at least this much of the budget, which bounds their number too.
_MIN_CHARGED_BYTES = 32 * 1024
# Backups are written in chunks, as Redis does nothing else while it syncs a write, and the leader
# must be able to renew its key meanwhile.
_CHUNK_BYTES = 2**20
# A write to a full Redis is tried again after each of these, as the leader frees what it can.
_FULL_PAUSES_S = (0.3, 0.5, 0.7)
_FULL_POLL_S = 0.5
_FULL, _RESERVED = 0, 1
# After an election at which Redis may have lost data, nodes have this long to store backups again.
_STORE_AGAIN_TIMEOUT_MS = 10_000

# Every script takes KEYS: the backup, the hash of sizes, the budgets. ARGV: the actor's id, then as
# stated. The empty field of the sizes has their sum. A backup is whole once it has the field
# `chunks`.
_DELETE = """
redis.call('UNLINK', KEYS[1])
local size = redis.call('HGET', KEYS[2], ARGV[1])
if size then
  redis.call('HDEL', KEYS[2], ARGV[1])
  redis.call('HINCRBY', KEYS[2], '', -size)
end
"""
# Replaces any earlier backup with an empty one, if the budget allows. ARGV: size, budget,
# max_restarts. One of the same size stays, as two nodes may be storing the same backup again.
_RESERVE = f"""
if redis.call('HGET', KEYS[2], ARGV[1]) == ARGV[2] and redis.call('EXISTS', KEYS[1]) == 1 then
  return {_RESERVED}
end
{_DELETE}
local budget = math.min(ARGV[3], redis.call('HGET', KEYS[3], 'backups_bytes') or ARGV[3])
if (redis.call('HGET', KEYS[2], '') or 0) + ARGV[2] > budget then return {_FULL} end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[2])
redis.call('HINCRBY', KEYS[2], '', ARGV[2])
redis.call('HSET', KEYS[1], 'max_restarts', ARGV[4])
return {_RESERVED}
"""
# Sets one field, unless the backup was deleted meanwhile: that would leave a key which the sizes do
# not list. ARGV: size, field, data.
_WRITE = """
if redis.call('HGET', KEYS[2], ARGV[1]) == ARGV[2] then
  redis.call('HSET', KEYS[1], ARGV[3], ARGV[4])
end
"""


class ActorBackupStore:
    """All actor backups of a cluster, within `budget_bytes` or the leader's budget if less.

    Calls raise `Unavailable` while Redis is away, and if it has no room for what they write.
    """

    def __init__(self, store: ClusterStore, budget_bytes: int = ALL_BACKUPS_BYTES) -> None:
        self._store = store
        self._budget_bytes = budget_bytes

    async def write(self, actor_id: str, max_restarts: int, data: bytes) -> bool:
        """Store a backup. Return False if it exceeds the budget, as no other backup is evicted.

        It first waits while Redis is full, since no actor is placed until there is room either.
        """
        while (await measure_memory(self._store)).is_full:
            await asyncio.sleep(_FULL_POLL_S)
        size_bytes = max(len(data), _MIN_CHARGED_BYTES)
        outcome = await self._run_script(
            _RESERVE, actor_id, size_bytes, self._budget_bytes, max_restarts
        )
        if outcome == _FULL:
            return False
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, at in enumerate(starts):
            await self._run_script(
                _WRITE, actor_id, size_bytes, number, data[at : at + _CHUNK_BYTES]
            )
        await self._run_script(_WRITE, actor_id, size_bytes, "chunks", len(starts))
        return True

    async def read(self, actor_id: str) -> bytes | None:
        """Return the backup, or None if it is missing or only partly written."""
        count = int(await self._read_field(actor_id, "chunks") or 0)
        chunks = [await self._read_field(actor_id, number) for number in range(count)]
        if not chunks or not all(chunks):
            return None
        return b"".join(filter(None, chunks))

    async def is_whole(self, actor_id: str) -> bool:
        return await self._read_field(actor_id, "chunks") is not None

    async def max_restarts(self, actor_id: str) -> int | None:
        """Return the limit on restarts stored with the backup, or None if there is no backup."""
        found = await self._read_field(actor_id, "max_restarts")
        return None if found is None else int(found)

    async def actor_ids(self) -> list[str]:
        """Return the ids of all actors that have a backup, even a partly written one."""
        fields = await self._store.redis.command("HKEYS", self._store.key("spare-sizes"))
        return [field.decode() for field in fields if field]

    async def delete(self, actor_id: str) -> None:
        await self._run_script(_DELETE, actor_id)

    async def epoch(self) -> int:
        """Return the leader's epoch, which changes whenever Redis may have lost backups."""
        return await stored_epoch(self._store)

    async def expect_again(self) -> None:
        """Note, as a new leader, that nodes may be about to store lost backups again."""
        await self._store.set_flag("spares-expected", _STORE_AGAIN_TIMEOUT_MS)

    async def may_come_back(self) -> bool:
        """True if a missing backup may be stored again: no GCS leads, or one has just said so."""
        keys = map(self._store.key, ("leader", "needed", "spares-expected"))
        leader, needed, expected = await self._store.redis.command("MGET", *keys)
        return not leader or bool(needed or expected)

    async def _read_field(self, actor_id: str, field: str | int) -> bytes | None:
        key = self._store.key(f"spare:{actor_id}")
        found: bytes | None = await self._store.redis.command("HGET", key, field)
        return found

    async def _run_script(
        self, script: str, actor_id: str, *arguments: str | bytes | int
    ) -> object:
        keys = self._store.key(f"spare:{actor_id}"), self._store.key("spare-sizes")
        command = "EVAL", script, 3, *keys, self._store.key(BUDGETS_KEY), actor_id, *arguments
        for pause_s in _FULL_PAUSES_S:
            with contextlib.suppress(MemoryFull):
                return await self._store.redis.command(*command)
            await asyncio.sleep(pause_s)
        return await self._store.redis.command(*command)
