"""A raylet's end of the stream to a driver or worker. What is sent in one turn goes together."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable

import structlog

from roost.protocol import CHUNK_BYTES, Goodbye, Message
from roost.protocol.wire import READ_BYTES, Unpacker
from roost_raylet.links.send_queue import Outgoing, SendQueue

# How often a link that is held back asks whether it may read on.
HELD_BACK_S = 0.005
# A smaller read carries no value worth holding its sender back for.
BULKY_BYTES = 512

log = structlog.get_logger()


def _ignore(*_: object) -> None:
    pass


class Link:
    def __init__(self) -> None:
        self.on_messages: Callable[[list[Message]], None] = _ignore
        self.on_close: Callable[[], None] = _ignore
        # Takes the messages that came last. While it is true, the link reads no more.
        self.must_wait: Callable[[list[Message]], bool | None] = _ignore
        self.closed = False
        self.unsent = SendQueue()
        self._loop = asyncio.get_running_loop()
        self._outbox: list[Outgoing] = []
        self._unpacker = Unpacker()

    def send(self, message: Outgoing) -> None:
        if not self.closed:
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox.append(message)

    def close(self) -> None:
        """What was sent still goes out, if it can without waiting."""
        if not self.closed:
            self._flush()
            self.closed = True
            self._hang_up()
            self.on_close()
            # These refer back to the link's user, which must not wait for the cycle collector.
            self.on_messages = self.on_close = self.must_wait = _ignore

    def _feed(self, data: bytes) -> list[Message]:
        """Handle what has arrived, and return the messages to ask `must_wait` about, if any."""
        if self.closed:
            return []
        try:
            messages = self._unpacker.feed(data)
            self.on_messages(messages)
        except Exception as error:
            # Nobody knows what was lost with it, so only the link's end leaves nobody waiting.
            log.exception("cannot read from a process")
            self.send(Goodbye(f"the raylet could not read this process's messages: {error!r}"))
            self.close()
            return []
        return messages if len(data) >= BULKY_BYTES else []

    def _flush(self) -> None:
        if self._outbox:
            batch, self._outbox = self._outbox, []
            self.unsent.add(batch)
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
        self.unsent.on_packed = self._write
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
        if not data:
            self.close()
        elif (messages := self._feed(data)) and self.must_wait(messages):
            self._loop.remove_reader(self._socket.fileno())
            self._read_on(messages)
        return bool(data)

    def _read_on(self, messages: list[Message]) -> None:
        if self.must_wait(messages):
            self._loop.call_later(HELD_BACK_S, self._read_on, messages)
        elif not self.closed:
            self._loop.add_reader(self._socket.fileno(), self._read)

    def _write(self) -> None:
        try:
            self.unsent.sent(self._socket.send(self.unsent.packed))
        except BlockingIOError:
            pass
        except OSError:
            # Its last words may still be there to read, and then the link closes.
            self.unsent.clear()
        if self._awaits_room != bool(self.unsent.packed):
            self._awaits_room = not self._awaits_room
            if self._awaits_room:
                self._loop.add_writer(self._socket.fileno(), self._write)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _hang_up(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self.unsent.on_packed = _ignore
        self.unsent.clear()


class StreamLink(Link):
    """For a gRPC stream, whose one writer iterates over `chunks`."""

    def __init__(self) -> None:
        super().__init__()
        self._more = asyncio.Event()
        self.unsent.on_packed = self._more.set

    async def feed(self, data: bytes) -> None:
        """Handle what has arrived, and return when the link may read on."""
        messages = self._feed(data)
        while messages and self.must_wait(messages):
            await asyncio.sleep(HELD_BACK_S)

    async def chunks(self) -> AsyncIterator[bytes]:
        while self.unsent or not self.closed:
            if not self.unsent.packed:
                self._more.clear()
                await self._more.wait()
                continue
            chunk = bytes(self.unsent.packed[:CHUNK_BYTES])
            self.unsent.sent(len(chunk))
            yield chunk

    def _write(self) -> None:
        self._more.set()

    def _hang_up(self) -> None:
        self._more.set()
