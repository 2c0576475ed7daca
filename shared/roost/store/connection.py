"""Sends commands to Redis' master, whether the URL names it directly or through Sentinel.

`ClusterStore` has one `RedisConnection`, and every other module of the store goes through it.
"""

import asyncio
import contextlib
import re
from dataclasses import replace
from typing import Any, NamedTuple

import structlog

from roost.store.redis_client import RedisClient, Word
from roost.store.redis_url import RedisUrl
from roost.store.sentinels import Sentinels
from roost.system.errors import ClusterError, Unavailable

COMMAND_TIMEOUT_S = 10.0
BLOCK_MS = 5000
# Streams are trimmed by id, which came with this version.
_OLDEST_VERSION = (6, 2)
NEEDED_SERVER = "Roost needs Redis {}.{} or later, or Valkey".format(*_OLDEST_VERSION)

log = structlog.get_logger()


class StreamEntry(NamedTuple):
    """One entry of a Redis stream: its id, and its first field with that field's value."""

    id: str
    field: bytes
    value: bytes


class RedisConnection:
    """A pool of connections to the current master. It connects at the first command."""

    def __init__(self, url: str, local_socket: str = "") -> None:
        self.url = parsed = replace(RedisUrl.parse(url), local_socket=local_socket)
        # The command line does not configure structlog, which would then write to stdout.
        if parsed.overridden and structlog.is_configured():
            log.warning("these options of the Redis URL have no effect", options=parsed.overridden)
        self._target: Sentinels | RedisClient
        if parsed.master_name:
            self._target = Sentinels(parsed)
        else:
            self._target = RedisClient(parsed, parsed.endpoints[0])

    @property
    def address(self) -> str:
        """The master's address, for messages. Unlike the URL, it contains no password."""
        client = self._target.master if isinstance(self._target, Sentinels) else self._target
        return str(client.endpoint if client else self.url.endpoints[0])

    async def command(self, *arguments: Word, timeout_s: float = COMMAND_TIMEOUT_S) -> Any:
        """Run one command. After `Unavailable`, a write may or may not have been stored."""
        client = await self._master()
        return await client.command(arguments, timeout_s)

    async def read(
        self, stream: str, after: str, count: int, block_ms: int = 0
    ) -> list[StreamEntry]:
        """Return up to `count` entries after an id, waiting up to `block_ms` for the first."""
        block: tuple[str | int, ...] = ("BLOCK", block_ms) if block_ms else ()
        reply = await self.command("XREAD", "COUNT", count, *block, "STREAMS", stream, after)
        if not reply:
            return []
        _, entries = reply[0]
        return [StreamEntry(id.decode(), *fields[:2]) for id, fields in entries]

    async def info(self) -> dict[str, str]:
        """Return the fields of INFO, or none if Redis forbids it or does not answer."""
        with contextlib.suppress(Unavailable):
            text = (await self.command("INFO")).decode(errors="replace")
            return dict(re.findall(r"^(\w+):([ -~]*)", text, re.MULTILINE))
        return {}

    async def check_version(self) -> None:
        """Raise `ClusterError` if Redis says that it is too old, which only a trim would show."""
        found = re.match(r"(\d+)\.(\d+)[\d.]*", (await self.info()).get("redis_version", ""))
        if found and (int(found[1]), int(found[2])) < _OLDEST_VERSION:
            raise ClusterError(f"Redis at {self.address} has version {found[0]}. {NEEDED_SERVER}")

    async def close(self) -> None:
        await self._target.close()

    async def _master(self) -> RedisClient:
        return await self._target.client() if isinstance(self._target, Sentinels) else self._target


class UnbrokenConnection(RedisConnection):
    """One connection to a pool's master, which takes one command at a time and is never reopened.

    A pool reconnects in silence, perhaps to a Redis that has restarted or been replaced, and has
    lost data. Every command that succeeds here has reached the same process as the first.
    """

    def __init__(self, pool: RedisConnection) -> None:
        self.url, self._target = pool.url, pool._target
        self._first_master: RedisClient | None = None
        self._client: RedisClient | None = None
        self._turn = asyncio.Lock()

    async def command(self, *arguments: Word, timeout_s: float = COMMAND_TIMEOUT_S) -> Any:
        async with self._turn:
            master = await self._master()
            if self._client is None:
                self._first_master, self._client = master, master.single()
            if master is not self._first_master:
                raise Unavailable(f"Redis at {self._client.endpoint} is no longer the master")
            return await self._client.command(arguments, timeout_s)

    async def close(self) -> None:
        if self._client:
            await self._client.close()
