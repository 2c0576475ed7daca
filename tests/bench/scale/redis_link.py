"""A bare connection to Redis. Thousands of redis-py's would cost more than all that is measured."""

import asyncio
from urllib.parse import urlsplit

import hiredis


class RedisLink(asyncio.Protocol):
    """A connection that pipelines commands, and passes list replies (XREAD's) to `on_list`."""

    def __init__(self, on_list):
        self._on_list, self._reader = on_list, hiredis.Reader()

    @classmethod
    async def open(cls, url, on_list=lambda reply: None):
        parts, loop = urlsplit(url), asyncio.get_running_loop()
        _, link = await loop.create_connection(lambda: cls(on_list), parts.hostname, parts.port)
        link.send([("AUTH", parts.password)])
        return link

    def send(self, commands):
        self._transport.write(b"".join(map(hiredis.pack_command, commands)))

    def close(self):
        self._transport.abort()

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not False:
            if isinstance(reply, hiredis.ReplyError):
                raise reply
            if isinstance(reply, list):
                self._on_list(reply)
