"""Carries bytes and blobs between a driver or worker and its home raylet.

A session uses a `Transport`. The one here is for a process on the raylet's machine, and
`grpc_transport` has the one for a driver elsewhere.
"""

import contextlib
import os
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from roost.protocol import ObjectId, blob_files
from roost.protocol.wire import READ_BYTES, SOCKET_NAME, is_private, raylet_folder
from roost.system.peer_process import peer_pid
from roost.system.process_options import SET_TRACER, set_process_option

# A script may have restored SIGPIPE's default action, which would kill it silently at a write to a
# closed socket.
_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)

Parts = Sequence[bytes | memoryview]


class Transport(Protocol):
    """A link to the home raylet: one stream of bytes each way, and access to its blobs."""

    # The home raylet's folder, where it keeps its blobs.
    folder: str

    def send(self, data: bytes) -> None:
        """Send bytes. A broken link shows in `receive`, and not here."""

    def receive(self) -> bytes:
        """Wait for the next bytes and return them, or b"" once the link has ended."""

    def write_blob(self, blob: ObjectId, parts: Parts, in_memory: bool) -> None:
        """Write the content of a blob that the home has allocated. Raises OSError."""

    def read_blob(self, blob: ObjectId, deadline_s: float | None = None) -> memoryview:
        """Return a blob that the home stores. Raises FileNotFoundError if it has gone.

        Raises TimeoutError if the link is lost at or after `deadline_s`, a monotonic time.
        """

    def close(self) -> None: ...

    def disown(self) -> None:
        """Drop a forked child's copy of the link, so that it ends when the parent does."""


class LinkLoss(NamedTuple):
    """Why a remote link ended, when no Goodbye could say so."""

    detail: str
    # True if it was lost for its grace period.
    timed_out: bool


class RemoteTransport(Transport, ABC):
    """A link over a network. It may be lost for a time, and `send` then queues what it is given."""

    @property
    @abstractmethod
    def is_quiet(self) -> bool:
        """True if the link is lost, or has been silent for so long that it may be."""

    @property
    @abstractmethod
    def away_s(self) -> float:
        """How long the link has been lost, over its whole life."""

    @property
    @abstractmethod
    def has_undelivered_calls(self) -> bool:
        """True unless the home is known to have all that was sent before the last `mark_call`."""

    @property
    @abstractmethod
    def loss(self) -> LinkLoss | None: ...

    @abstractmethod
    def wait_for_space(self) -> None:
        """Wait while too much is queued. `send` never waits, so it holds up no timed wait."""

    @abstractmethod
    def mark_call(self) -> None:
        """Note that what has been sent so far has a call in it, which `shutdown` must not drop."""


class SocketTransport:
    """A link by the raylet's unix socket. Blobs are files in the raylet's folder."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        # Data to send, each item with the sizes of the pieces of it that have been sent.
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        self.folder = ""

    @classmethod
    def find(cls, address: str, temp_dir: str | None = None) -> Self | None:
        """Connect to the raylet at `address`. Return None if it has no socket on this machine.

        `temp_dir` is the raylet's temporary folder, if that is not this process's.
        """
        folder = raylet_folder(address, temp_dir)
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

    def let_raylet_trace(self, *, with_forks: bool = False) -> None:
        """Allow the raylet's py-spy to read this process's stacks, where Yama would forbid it."""
        if raylet_pid := peer_pid(self._socket):
            set_process_option(SET_TRACER, raylet_pid)
            if with_forks:
                os.register_at_fork(
                    after_in_child=lambda: set_process_option(SET_TRACER, raylet_pid)
                )

    def send(self, data: bytes) -> None:
        """Send bytes.

        If a KeyboardInterrupt cuts this short, the next call sends the rest first.
        """
        self._unsent.append((memoryview(data), []))
        try:
            while self._unsent:
                view, sizes = self._unsent[0]
                rest = view[sum(sizes) :] if sizes else view
                # One call into C sends and counts, so no interrupt can come between the two.
                sizes.extend(map(self._socket.send, (rest,), (_NO_SIGPIPE,)))
                if sizes[-1] == len(rest):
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

    def read_blob(self, blob: ObjectId, deadline_s: float | None = None) -> memoryview:
        return blob_files.view(Path(self.folder), blob)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def disown(self) -> None:
        self._socket.close()
