"""A raylet's end of the stream to a driver or worker. What is sent in one turn is one batch."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable

from roost.sdk.protocol import CHUNK_BYTES, Message
from roost.sdk.wire import READ_BYTES, Unpacker, pack


def _ignore(*_: object) -> None:
    pass


class Link:
    def __init__(self) -> None:
        self.on_messages: Callable[[list[Message]], None] = _ignore
        self.on_close: Callable[[], None] = _ignore
        self.closed = False
        self.unsent = bytearray()
        self._loop = asyncio.get_running_loop()
        self._outbox: list[Message] = []
        self._unpacker = Unpacker()

    def send(self, message: Message) -> None:
        if not self.closed:
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox.append(message)

    def feed(self, data: bytes) -> None:
        if not self.closed:
            self.on_messages(self._unpacker.feed(data))

    def close(self) -> None:
        """What was sent still goes out, if it can without waiting."""
        if not self.closed:
            self._flush()
            self.closed = True
            self._hang_up()
            self.on_close()
            # These refer back to the link's user, which must not wait for the cycle collector.
            self.on_messages = self.on_close = _ignore

    def _flush(self) -> None:
        if self._outbox:
            batch, self._outbox = self._outbox, []
            self.unsent += pack(batch)
            self._write()

    def _write(self) -> None:
        raise NotImplementedError

    def _hang_up(self) -> None:
        raise NotImplementedError


class SocketLink(Link):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        connection.setblocking(False)
        self._socket = connection
        self._awaits_room = False
        self._loop.add_reader(connection.fileno(), self._read)

    def drain(self) -> None:
        """Handle all that has arrived, as when the process at the other end has exited."""
        while not self.closed and self._read():
            pass

    def _read(self) -> bool:
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if data:
            self.feed(data)
        else:
            self.close()
        return bool(data)

    def _write(self) -> None:
        try:
            del self.unsent[: self._socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            # Its last words may still be there to read, and then the link closes.
            self.unsent.clear()
        if self._awaits_room != bool(self.unsent):
            self._awaits_room = not self._awaits_room
            if self._awaits_room:
                self._loop.add_writer(self._socket.fileno(), self._write)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _hang_up(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()


class StreamLink(Link):
    """For a gRPC stream, whose one writer iterates over `chunks`."""

    def __init__(self) -> None:
        super().__init__()
        self._more = asyncio.Event()

    async def chunks(self) -> AsyncIterator[bytes]:
        while self.unsent or not self.closed:
            if not self.unsent:
                self._more.clear()
                await self._more.wait()
                continue
            chunk = bytes(self.unsent[:CHUNK_BYTES])
            del self.unsent[:CHUNK_BYTES]
            yield chunk

    def _write(self) -> None:
        self._more.set()

    def _hang_up(self) -> None:
        self._more.set()
