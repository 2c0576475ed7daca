"""A raylet's end of the link to a driver or worker, over a unix socket or a gRPC stream.

Messages that are sent in one turn of the event loop go out as one batch. A link stops reading while
its user says that the sender must wait. This is the per-task path.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable

import structlog

from roost.protocol import CHUNK_BYTES, Goodbye, Message
from roost.protocol.wire import READ_BYTES, Unpacker
from roost_raylet.links.send_queue import Outgoing, SendQueue

# How often a link that has stopped reading asks whether it may resume.
BACKPRESSURE_POLL_S = 0.005
# A smaller read carries no value that is worth slowing its sender for.
BACKPRESSURE_MIN_BYTES = 512
# These empty a socket, unless its process goes on sending.
_CATCH_UP_READS = 16

log = structlog.get_logger()


def _ignore(*_: object) -> None:
    pass


class Link:
    """A stream of messages in both directions. Its user sets the three callbacks."""

    def __init__(self) -> None:
        self.on_messages: Callable[[list[Message]], None] = _ignore
        self.on_close: Callable[[], None] = _ignore
        # Is given the messages of the last read. The link reads no more while it returns true.
        self.must_wait: Callable[[list[Message]], bool | None] = _ignore
        self.closed = False
        # For a driver on this machine: its process. Otherwise 0.
        self.local_pid = 0
        self.unsent = SendQueue()
        self._loop = asyncio.get_running_loop()
        self._outbox: list[Outgoing] = []
        self._unpacker = Unpacker()

    def send(self, message: Outgoing) -> None:
        """Queue a message for the end of this turn. On a closed link it is dropped."""
        if not self.closed:
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox.append(message)

    def close(self) -> None:
        """Close the link. What was sent still goes out, if it can without waiting."""
        if not self.closed:
            self._flush()
            self.closed = True
            self._disconnect()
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
            # It is not known who waits for the lost messages. Closing the link wakes them all.
            log.exception("cannot read from a process")
            self.send(Goodbye(f"the raylet could not read this process's messages: {error!r}"))
            self.close()
            return []
        return messages if len(data) >= BACKPRESSURE_MIN_BYTES else []

    def _flush(self) -> None:
        if self._outbox:
            batch, self._outbox = self._outbox, []
            self.unsent.add(batch)
            self._write()

    def _write(self) -> None:
        """Send as much of `unsent` as can go without blocking, and arrange for the rest."""
        raise NotImplementedError

    def _disconnect(self) -> None:
        raise NotImplementedError


class SocketLink(Link):
    """A link over a unix socket, to a process on this machine."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        connection.setblocking(False)
        self._socket = connection
        self._awaits_writable = self._is_paused = False
        self.unsent.on_packed = self._write
        self._loop.add_reader(connection.fileno(), self._read)

    def drain(self) -> None:
        """Handle all that has arrived, as when the process at the other end has exited."""
        while not self.closed and self._read():
            pass

    def catch_up(self) -> None:
        """Handle what the process has sent until now, unless it is being made to wait."""
        for _ in range(_CATCH_UP_READS):
            if self.closed or self._is_paused or not self._read():
                return

    def _read(self) -> bool:
        """Read and handle what has arrived. False if there was nothing, or the link closed."""
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self.close()
            return False
        messages = self._feed(data)
        if messages and self.must_wait(messages):
            self._loop.remove_reader(self._socket.fileno())
            self._resume_reading(messages)
        return True

    def _resume_reading(self, messages: list[Message]) -> None:
        """Resume reading as soon as `must_wait` allows it."""
        self._is_paused = bool(self.must_wait(messages))
        if self._is_paused:
            self._loop.call_later(BACKPRESSURE_POLL_S, self._resume_reading, messages)
        elif not self.closed:
            self._loop.add_reader(self._socket.fileno(), self._read)

    def _write(self) -> None:
        """Send what the socket will take, and watch it for as long as more is left."""
        try:
            self.unsent.sent(self._socket.send(self.unsent.packed))
        except BlockingIOError:
            pass
        except OSError:
            # The process has gone, but its last messages may be unread. `_read` closes the link.
            self.unsent.clear()
        if self._awaits_writable != bool(self.unsent.packed):
            self._awaits_writable = not self._awaits_writable
            if self._awaits_writable:
                self._loop.add_writer(self._socket.fileno(), self._write)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _disconnect(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self.unsent.on_packed = _ignore
        self.unsent.clear()


class StreamLink(Link):
    """A link over a gRPC stream, whose reader calls `feed` and whose writer drains `unsent`."""

    def __init__(self) -> None:
        super().__init__()
        self._has_output = asyncio.Event()
        self.unsent.on_packed = self._has_output.set

    async def feed(self, data: bytes) -> None:
        """Handle what has arrived, and return when the link may read on."""
        messages = self._feed(data)
        while messages and self.must_wait(messages):
            await asyncio.sleep(BACKPRESSURE_POLL_S)

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yield the bytes to send, until the link is closed and nothing is left."""
        while self.unsent or not self.closed:
            if not self.unsent.packed:
                self._has_output.clear()
                await self._has_output.wait()
                continue
            chunk = bytes(self.unsent.packed[:CHUNK_BYTES])
            self.unsent.sent(len(chunk))
            yield chunk

    def _write(self) -> None:
        self._has_output.set()

    def _disconnect(self) -> None:
        self._has_output.set()
