"""Wraps redis-py for one Redis server or one sentinel. No other module calls that library.

It turns off the library's retries and timeouts, and turns its errors into `ClusterError`s that are
safe to show.
"""

import asyncio
import contextlib
import re
import ssl
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from roost.store.outages import disk_full, memory_full, store_away
from roost.store.redis_url import Endpoint, RedisUrl
from roost.system.errors import ClusterError, Unavailable

_MAX_CONNECTIONS = 1024
_CLOSE_TIMEOUT_S = 1.0
# Redis repeats the arguments of a command that it does not know, and they may be secret.
_ECHOED_ARGUMENTS = re.compile(r",? with args beginning with.*", re.DOTALL)
# Matches the operating system's words for a full disk, which Redis passes on. When the supervisor
# answers in place of a Redis that could not start, it adds the folder.
_NO_SPACE = re.compile(r"(?:No space left on device|Disk quota exceeded)(?: in (?P<folder>.+))?")

Word = str | bytes | int


def _connection_class(context: ssl.SSLContext) -> type[SSLConnection]:
    """Return a class of connections that use this context. redis-py's own trusts public CAs too."""

    class ContextConnection(SSLConnection):
        """A TLS connection that is made with the given context."""

        def _connection_arguments(self) -> Mapping[str, Any]:
            return {"host": self.host, "port": self.port, "ssl": context}

    return ContextConnection


class RedisClient:
    """A pool of connections to one server, on which every command has a deadline.

    With `connects_once`, any command that needs a second connection fails.
    """

    def __init__(
        self, url: RedisUrl, endpoint: Endpoint, sentinel: bool = False, connects_once: bool = False
    ) -> None:
        self.endpoint = endpoint
        self._url = url
        self._has_connected = False
        # The clients that `single` has made, which are closed with this one.
        self._singles: weakref.WeakSet[RedisClient] = weakref.WeakSet()
        self._is_sentinel = sentinel
        self._kind = "Sentinel" if sentinel else "Redis"
        self._title = f"{self._kind} at {endpoint}"
        self._tls = url.tls
        self._has_answered = self._closed = False
        self._deadlines: set[asyncio.Timeout] = set()
        # The library's retries can repeat an XADD, and its timeouts can swallow a
        # cancellation, so both are off and `command` sets the deadline.
        self._redis = Redis(
            **url.settings(endpoint, sentinel),
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=None,
            socket_connect_timeout=None,
            max_connections=_MAX_CONNECTIONS,
            redis_connect_func=self._connect_once if connects_once else None,
        )
        if context := url.named_context():
            pool: Any = self._redis.connection_pool
            pool.connection_class = _connection_class(context)
        # Replies stay as the protocol has them, whatever the library's version makes of them.
        self._redis.response_callbacks.clear()

    async def command(self, arguments: tuple[Word, ...], timeout_s: float) -> Any:
        """Run one command and return its raw reply. Every failure is a `ClusterError`."""
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                reply = await self._redis.execute_command(*arguments)  # type: ignore[no-untyped-call]
        except TimeoutError:
            if self._closed:
                raise Unavailable(f"{self._title} is no longer the master") from None
            raise store_away(f"{self._title} does not answer{self._tls_hint()}") from None
        except (exceptions.RedisError, OSError) as error:
            if isinstance(error, exceptions.ReadOnlyError):
                # The server has become a replica, and its hostname may lead to the new master.
                await self._drop_idle_connections()
            raise self._to_cluster_error(error, arguments[0]) from None
        finally:
            self._deadlines.discard(deadline)
        self._has_answered = True
        return reply

    def single(self) -> "RedisClient":
        """Return a client of the same server that connects only once."""
        client = RedisClient(self._url, self.endpoint, connects_once=True)
        client._has_answered = self._has_answered
        self._singles.add(client)
        return client

    async def listen(self, channel: str, on_message: Callable[[], None]) -> None:
        """Call `on_message` for each message on a channel, until the subscription fails."""
        with contextlib.suppress(exceptions.RedisError, OSError):
            async with self._redis.pubsub() as subscription:
                await subscription.subscribe(channel)
                async for _ in subscription.listen():
                    on_message()

    async def close(self) -> None:
        """Close the client. Commands under way fail at once, even if the server is frozen."""
        self._closed = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
        for client in list(self._singles):
            await client.close()
        await self._drop_idle_connections()

    async def _connect_once(self, connection: Any) -> None:
        if self._has_connected:
            raise exceptions.ConnectionError("the connection was lost")
        self._has_connected = True
        await connection.on_connect()

    async def _drop_idle_connections(self) -> None:
        with contextlib.suppress(TimeoutError, OSError, exceptions.RedisError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._redis.connection_pool.disconnect(inuse_connections=False)

    def _to_cluster_error(self, error: Exception, command_name: Word) -> ClusterError:
        """Return the error to raise for one of redis-py's.

        The library has no class or code for a failure of TLS, a full disk, or a script that ran out
        of memory, so those are recognised by their text.
        """
        text = _ECHOED_ARGUMENTS.sub("", str(error))
        if isinstance(error, exceptions.AuthenticationError):
            option = ": set sentinel_password in the URL" if self._is_sentinel else ""
            return ClusterError(f"{self._title} refused the password{option}")
        if untrusted := re.search(r"certificate verify failed: (.*?)\.? \(_ssl", text):
            return Unavailable(
                f"the certificate of {self._title} is not trusted ({untrusted[1]}): check the "
                "URL's host and its ssl_ca_certs"
            )
        # Older versions of the library take this reply, as they connect, for a lost connection.
        if no_space := _NO_SPACE.search(text):
            return disk_full(self._title, no_space["folder"] or "")
        if isinstance(error, exceptions.ConnectionError | OSError):
            hint = "" if "Connect call failed" in text else self._tls_hint()
            return store_away(
                f"no {self._kind} answers at {self.endpoint}: {text.rstrip('.')}{hint}"
            )
        if isinstance(error, exceptions.OutOfMemoryError) or "used memory > 'maxmemory'" in text:
            return memory_full(self._title)
        return Unavailable(f"{self._title} refused {command_name!s}: {text}")

    def _tls_hint(self) -> str:
        """Return advice to add to an error if this server has never answered over TCP.

        When the two ends disagree about TLS, all that shows is silence or a closed connection.
        """
        if self._has_answered or not self.endpoint.port:
            return ""
        if self._tls:
            return ". Does it use TLS, and does it want a client's certificate (ssl_certfile)?"
        return ". If it uses TLS, write rediss in the URL"
