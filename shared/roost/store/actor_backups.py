"""Spares in Redis: for each actor that may outlive its home, the bytes that it is built from.

They lie beside the log and never in it, so no export has them.
"""

from roost.store.streams import ClusterStore

ALL_SPARES_BYTES = 256 * 2**20
# So that their number is bounded too.
_LEAST_BYTES = 32 * 1024
# Redis does nothing else while it syncs a write, and the leader must renew its key.
_CHUNK_BYTES = 2**20
_FULL, _RESERVED = 0, 1

# In each script, KEYS: the spare, sizes. ARGV: the actor's id, and then as stated.
# The empty field of sizes has their sum. A spare is whole once it has the field `chunks`.
_FORGET = """
redis.call('UNLINK', KEYS[1])
local size = redis.call('HGET', KEYS[2], ARGV[1])
if size then
  redis.call('HDEL', KEYS[2], ARGV[1])
  redis.call('HINCRBY', KEYS[2], '', -size)
end
"""
# Size, budget, max_restarts.
_RESERVE = f"""{_FORGET}
if (redis.call('HGET', KEYS[2], '') or 0) + ARGV[2] > tonumber(ARGV[3]) then return {_FULL} end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[2])
redis.call('HINCRBY', KEYS[2], '', ARGV[2])
redis.call('HSET', KEYS[1], 'max_restarts', ARGV[4])
return {_RESERVED}
"""
# Size, field, data. A write that comes after the deletion must not leave a key that is not listed.
_WRITE = """
if redis.call('HGET', KEYS[2], ARGV[1]) == ARGV[2] then
  redis.call('HSET', KEYS[1], ARGV[3], ARGV[4])
end
"""


class ActorBackupStore:
    """Calls raise `Unavailable` while Redis is away or full."""

    def __init__(self, store: ClusterStore, budget_bytes: int = ALL_SPARES_BYTES) -> None:
        self._store = store
        self._budget_bytes = budget_bytes

    async def write(self, actor_id: str, max_restarts: int, data: bytes) -> bool:
        """False if the budget has no room for it. No other spare ever makes way."""
        size_bytes = max(len(data), _LEAST_BYTES)
        if (
            await self._run(_RESERVE, actor_id, size_bytes, self._budget_bytes, max_restarts)
            == _FULL
        ):
            return False
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, at in enumerate(starts):
            await self._run(_WRITE, actor_id, size_bytes, number, data[at : at + _CHUNK_BYTES])
        await self._run(_WRITE, actor_id, size_bytes, "chunks", len(starts))
        return True

    async def read(self, actor_id: str) -> bytes | None:
        """None unless it is whole."""
        count = int(await self._field(actor_id, "chunks") or 0)
        chunks = [await self._field(actor_id, number) for number in range(count)]
        return b"".join(filter(None, chunks)) if chunks and all(chunks) else None

    async def is_whole(self, actor_id: str) -> bool:
        return await self._field(actor_id, "chunks") is not None

    async def max_restarts(self, actor_id: str) -> int | None:
        """None if it has no spare."""
        found = await self._field(actor_id, "max_restarts")
        return None if found is None else int(found)

    async def actor_ids(self) -> list[str]:
        """With those whose spare is written in part."""
        fields = await self._store.redis.command("HKEYS", self._store.key("spare-sizes"))
        return [field.decode() for field in fields if field]

    async def delete(self, actor_id: str) -> None:
        await self._run(_FORGET, actor_id)

    async def _field(self, actor_id: str, field: str | int) -> bytes | None:
        key = self._store.key(f"spare:{actor_id}")
        found: bytes | None = await self._store.redis.command("HGET", key, field)
        return found

    async def _run(self, script: str, actor_id: str, *words: str | bytes | int) -> object:
        keys = self._store.key(f"spare:{actor_id}"), self._store.key("spare-sizes")
        return await self._store.redis.command("EVAL", script, 2, *keys, actor_id, *words)
