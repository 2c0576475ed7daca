"""The way to Redis' master, wherever the URL says that is, and the shapes of its replies."""

from typing import Any, NamedTuple

import structlog

from roost.store.redis_client import RedisClient, Word
from roost.store.redis_url import RedisUrl
from roost.store.sentinels import Sentinels

COMMAND_TIMEOUT_S = 10.0
BLOCK_MS = 5000

log = structlog.get_logger()


class StreamEntry(NamedTuple):
    """Every stream entry has one field."""

    id: str
    field: bytes
    value: bytes


class RedisConnection:
    def __init__(self, url: str) -> None:
        self.url = parsed = RedisUrl.parse(url)
        # In a command it is not, and would write to stdout.
        if parsed.overridden and structlog.is_configured():
            log.warning("these options of the Redis URL have no effect", options=parsed.overridden)
        self._way = (
            Sentinels(parsed) if parsed.master_name else RedisClient(parsed, parsed.endpoints[0])
        )

    @property
    def place(self) -> str:
        """With no password in it."""
        client = self._way.master if isinstance(self._way, Sentinels) else self._way
        return str(client.endpoint if client else self.url.endpoints[0])

    async def command(self, *words: Word, timeout_s: float = COMMAND_TIMEOUT_S) -> Any:
        """Run one command. After `Unavailable`, a write may or may not have been stored."""
        client = await self._way.client() if isinstance(self._way, Sentinels) else self._way
        return await client.command(words, timeout_s)

    async def read(
        self, stream: str, after: str, count: int, block_ms: int = 0
    ) -> list[StreamEntry]:
        """Entries after an id. With `block_ms`, it waits that long for the first."""
        block: tuple[str | int, ...] = ("BLOCK", block_ms) if block_ms else ()
        reply = await self.command("XREAD", "COUNT", count, *block, "STREAMS", stream, after)
        return [StreamEntry(id.decode(), *pair[:2]) for id, pair in reply[0][1]] if reply else []

    async def close(self) -> None:
        await self._way.close()
