"""The one module that knows redis-py: its settings, its errors and the shapes of its replies."""

import asyncio
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from roost.bus.errors import ClusterError, Unavailable

COMMAND_TIMEOUT_S = 10.0
BLOCK_MS = 5000
_MAX_CONNECTIONS = 1024


class Entry(NamedTuple):
    """Every stream entry has one field."""

    id: str
    field: bytes
    value: bytes


class Connection:
    def __init__(self, url: str) -> None:
        try:
            # The library's retries can repeat an XADD, and its timeouts can swallow a
            # cancellation, so both are off and `command` sets the deadline.
            self._redis = Redis.from_url(
                url,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=None,
                socket_connect_timeout=None,
                max_connections=_MAX_CONNECTIONS,
            )
            parts = urlsplit(url)
        except ValueError:
            raise ClusterError(
                "the Redis URL is not valid: write redis://:PASSWORD@HOST:PORT"
            ) from None
        # Replies stay as the protocol has them, whatever the library's version makes of them.
        self._redis.response_callbacks.clear()
        self.place = parts.netloc.rpartition("@")[2] or parts.path

    async def command(self, *words: str | bytes | int) -> Any:
        """Run one command. After `Unavailable`, a write may or may not have been stored."""
        try:
            async with asyncio.timeout(COMMAND_TIMEOUT_S):
                return await self._redis.execute_command(*words)  # type: ignore[no-untyped-call]
        except exceptions.AuthenticationError:
            raise ClusterError(f"Redis at {self.place} refused the password") from None
        except TimeoutError:
            raise Unavailable(
                f"Redis at {self.place} did not answer within {COMMAND_TIMEOUT_S:.0f} s"
            ) from None
        except (exceptions.ConnectionError, OSError) as error:
            raise Unavailable(f"no Redis answers at {self.place}: {error}") from None
        except exceptions.RedisError as error:
            raise Unavailable(f"Redis at {self.place} refused {words[0]!s}: {error}") from None

    async def read(self, stream: str, after: str, count: int, block_ms: int = 0) -> list[Entry]:
        """Entries after an id. With `block_ms`, it waits that long for the first."""
        block: tuple[str | int, ...] = ("BLOCK", block_ms) if block_ms else ()
        reply = await self.command("XREAD", "COUNT", count, *block, "STREAMS", stream, after)
        return [Entry(id.decode(), *pair[:2]) for id, pair in reply[0][1]] if reply else []

    async def close(self) -> None:
        await self._redis.aclose()
