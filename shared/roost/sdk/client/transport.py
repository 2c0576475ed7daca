"""How bytes and blobs pass between a process and its home raylet."""

import contextlib
import socket
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

from roost.protocol import ObjectId, blob_files
from roost.protocol.wire import READ_BYTES, SOCKET_NAME, is_private, raylet_folder

# A script may have restored SIGPIPE's default, which would end it without a word.
_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)

Parts = Sequence[bytes | memoryview]


class Transport(Protocol):
    folder: str

    def send(self, data: bytes) -> None:
        """A broken link shows in `receive`, and not here."""

    def receive(self) -> bytes:
        """Empty once the link has ended."""

    def write_blob(self, blob: ObjectId, parts: Parts, in_memory: bool) -> None:
        """Of a blob that has been reserved. Raises OSError."""

    def read_blob(self, blob: ObjectId) -> memoryview:
        """Of a blob that the home stores. Raises FileNotFoundError if it no longer does."""

    def close(self) -> None: ...

    def disown(self) -> None:
        """In a forked child: let go, so that the link ends when the parent does."""


class SocketTransport:
    """For processes on the raylet's machine, which share its folder of blobs."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # Each with the sizes of the pieces of it that have been sent.
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self.folder = ""

    @classmethod
    def find(cls, address: str, temporary: str | None = None) -> Self | None:
        folder = raylet_folder(address, temporary)
        if not is_private(folder):
            return None
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        try:
            connection.connect(str(folder / SOCKET_NAME))
        except OSError:
            connection.close()
            return None
        return cls(connection)

    def send(self, data: bytes) -> None:
        """If a KeyboardInterrupt cuts this short, the next call sends the rest first."""
        self._unsent.append((memoryview(data), []))
        try:
            while self._unsent:
                view, sizes = self._unsent[0]
                if rest := view[sum(sizes) :]:
                    # One call into C sends and counts, so no interrupt can come between the two.
                    sizes.extend(map(self._socket.send, [rest], [_NO_SIGPIPE]))
                else:
                    self._unsent.popleft()
        except ConnectionError:
            self._unsent.clear()

    def receive(self) -> bytes:
        try:
            return self._socket.recv(READ_BYTES)
        except OSError:
            return b""

    def write_blob(self, blob: ObjectId, parts: Parts, in_memory: bool) -> None:
        blob_files.write(Path(self.folder), blob, parts, in_memory)

    def read_blob(self, blob: ObjectId) -> memoryview:
        return blob_files.view(Path(self.folder), blob)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def disown(self) -> None:
        self._socket.close()
