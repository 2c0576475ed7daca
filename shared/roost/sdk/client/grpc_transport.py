"""Links a driver to a raylet on another machine by gRPC, and connects again when the link drops.

This is the I/O around `LinkState`. gRPC is slow to import and unsafe across a fork, so only a
driver that finds no unix socket imports this module. Workers never do.
"""

import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from roost.internal.raylet_pb2 import BlobChunk, Frame, StreamEnd, StreamStart
from roost.internal.raylet_pb2_grpc import RayletStub
from roost.protocol import CHUNK_BYTES, ObjectId
from roost.rpc.call_errors import to_cluster_error
from roost.rpc.channels import token_metadata
from roost.rpc.grace_period import GRACE_VARIABLE
from roost.rpc.introduction import credentials_for
from roost.sdk.client.link_state import LinkState
from roost.sdk.client.printing import say
from roost.sdk.client.transport import LinkLoss, Parts, RemoteTransport
from roost.system.concurrency import backoff_delays
from roost.system.errors import ClusterError, Unavailable
from roost.system.processes import process_identity

T = TypeVar("T")

_TICK_S = 0.125
# A caller's thread polls, as a KeyboardInterrupt inside `Condition.wait` can leave the lock wrong.
_POLL_S = 0.002
_POLL_WHILE_QUIET_S = 0.02
# How long `close` tries to tell the raylet, which would otherwise keep the job for a while.
_CLOSE_TIMEOUT_S = 3.0
# A drop that heals sooner is not worth a message.
_SAY_LOST_AFTER_S = 1.0
# A drop during a handshake looks like an address with no raylet, so that gets this many tries.
_FIRST_CONNECTION_TRIES = 3
# How often a transfer may break over a connection that goes on working.
_TRANSFER_TRIES = 20
# The statuses of a call whose connection broke, or was closed by this process.
_BROKEN = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
)
# The statuses that say that the link cannot be resumed, with the cause of each.
_REFUSALS = {
    grpc.StatusCode.NOT_FOUND: "its raylet has started again, and this job has ended",
    grpc.StatusCode.UNAUTHENTICATED: "a cluster with another token has its address",
}


class _RayletConnection:
    """One channel to the raylet, which carries one Attach stream and any transfers of blobs."""

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.raylet: Any = RayletStub(channel)
        # Set when its stream has ended, or has been given up.
        self.over = threading.Event()
        self.error: grpc.RpcError | None = None
        # Whether the raylet ended the stream, having read that the link is over.
        self.ended_cleanly = False
        # Each ReadBlob call in progress, with the time after which a quiet link cancels it.
        self.downloads: dict[Any, float | None] = {}


class GrpcTransport(RemoteTransport):
    """A `Transport` that sends messages on one gRPC stream, and each blob by a call of its own.

    One thread opens connections and keeps time. Each connection has a thread that reads it, and one
    of gRPC's that writes it. None of them ever waits for the program, so a driver whose output is
    blocked still reconnects.

    If the raylet never answers, `receive` raises a ClusterError that says why.
    """

    def __init__(self, address: str, token: str, grace_s: float) -> None:
        self.folder = ""
        self._address = address
        self._metadata = token_metadata(token)
        # A program that later changes its environment must not reconnect without TLS.
        self._credentials = credentials_for(address, token)
        start = StreamStart(
            session_key=secrets.token_hex(16),
            grace_s=grace_s,
            pid=os.getpid(),
            process_identity=process_identity(os.getpid()),
        )
        self._state = LinkState(start)
        self._lock = threading.RLock()
        self._can_write = threading.Condition(self._lock)
        self._can_read = threading.Condition(self._lock)
        self._connection: _RayletConnection | None = None
        # The latest news of the link, which `receive` prints, and whether the last was of a loss.
        self._news = ""
        self._said_lost = False
        self._was_reached = False
        self._first_error: ClusterError | None = None
        self._ticked_s = time.monotonic()
        # How long the link has been over without the raylet's confirming that.
        self._closing_s = 0.0
        self._thread = threading.Thread(target=self._run, name="roost-link", daemon=True)
        self._thread.start()

    @property
    def is_quiet(self) -> bool:
        return self._state.is_quiet

    @property
    def away_s(self) -> float:
        return self._state.total_away_s

    @property
    def has_undelivered_calls(self) -> bool:
        with self._lock:
            return self._state.has_undelivered_calls

    @property
    def loss(self) -> LinkLoss | None:
        end = self._state.end
        if end is None or not (end.detail or end.timed_out):
            return None
        detail = end.detail or (
            f"the cluster at {self._address} was out of reach for {self._state.grace_s:g} s, so "
            f"this job has ended. {GRACE_VARIABLE} sets how long a driver may take to reconnect"
        )
        return LinkLoss(detail, end.timed_out)

    def wait_for_space(self) -> None:
        while self._state.is_full and self._state.end is None:
            self._pause()

    def mark_call(self) -> None:
        with self._lock:
            self._state.mark_call()

    def send(self, data: bytes) -> None:
        with self._lock:
            self._state.send(data)
            self._can_write.notify_all()

    def receive(self) -> bytes:
        while True:
            with self._lock:
                news, self._news = self._news, ""
                if not news:
                    if data := self._state.read():
                        if self._state.must_acknowledge:
                            self._can_write.notify_all()
                        return data
                    if self._first_error:
                        raise self._first_error
                    if self._state.end is not None:
                        return b""
                    self._can_read.wait()
            if news:
                say(news)

    def write_blob(self, blob: ObjectId, parts: Parts, in_memory: bool) -> None:
        """Stream the blob to the home, which chooses memory or disk. It resumes after a drop."""
        size_bytes = sum(map(len, parts))
        is_begun = False

        def upload(connection: _RayletConnection) -> None:
            nonlocal is_begun
            stored_bytes = 0
            if is_begun:
                question = iter([BlobChunk(blob=blob, size_bytes=size_bytes)])
                stored_bytes = connection.raylet.WriteBlob(question, metadata=self._metadata).offset
            is_begun = True
            if stored_bytes < size_bytes:
                chunks = _chunks(blob, parts, stored_bytes)
                reply = connection.raylet.WriteBlob(chunks, metadata=self._metadata)
                if reply.offset != size_bytes:
                    raise ConnectionResetError(errno.ECONNRESET, "the value did not arrive whole")

        self._transfer(upload, deadline_s=None)

    def read_blob(self, blob: ObjectId, deadline_s: float | None = None) -> memoryview:
        """Copy the blob from the home. It resumes after a drop."""
        content = bytearray()

        def download(connection: _RayletConnection) -> None:
            request = BlobChunk(blob=blob, offset=len(content))
            chunks = connection.raylet.ReadBlob(request, metadata=self._metadata)
            try:
                with self._lock:
                    connection.downloads[chunks] = deadline_s
                for chunk in chunks:
                    content.extend(chunk.data)
                    if not connection.over.is_set():
                        self._state.on_download_progress()
            finally:
                chunks.cancel()
                with self._lock:
                    connection.downloads.pop(chunks, None)

        self._transfer(download, deadline_s)
        return memoryview(content).toreadonly()

    def close(self) -> None:
        """End the link, and wait a short while for the raylet to hear of that."""
        with self._lock:
            self._state.close()
            self._wake_all()
        self._thread.join()

    def disown(self) -> None:
        """Do nothing, as gRPC must not be touched after a fork."""

    def _transfer(
        self, attempt: Callable[[_RayletConnection], None], deadline_s: float | None
    ) -> None:
        """Call `attempt` on each new connection until it gets through. Raises OSError."""
        last, failures = None, 0
        while True:
            connection = self._working_connection(deadline_s)
            failures = failures + 1 if connection is last else 0
            last = connection
            try:
                return attempt(connection)
            except ValueError:
                # gRPC raises this for a call on a channel that has just been closed.
                if not connection.over.is_set():
                    raise
            except grpc.RpcError as error:
                # The error is the call itself, which its frames refer to. That cycle would keep the
                # caller's references, and so their objects, alive.
                error.__traceback__ = None
                is_broken = connection.over.is_set() or error.code() in _BROKEN
                if not is_broken or failures >= _TRANSFER_TRIES:
                    raise self._as_os_error(error) from None
            connection.over.wait(_TICK_S)

    def _working_connection(self, deadline_s: float | None) -> _RayletConnection:
        """Wait for a connection that is not quiet. Raises OSError at the deadline or the end."""
        while True:
            with self._lock:
                if self._state.end is not None:
                    raise ConnectionResetError(errno.ECONNRESET, "the link has ended")
                if self._connection and not self._state.is_quiet:
                    return self._connection
            if deadline_s is not None and time.monotonic() >= deadline_s:
                raise TimeoutError(errno.ETIMEDOUT, "the link is lost")
            self._pause()

    def _pause(self) -> None:
        time.sleep(_POLL_WHILE_QUIET_S if self._state.is_quiet else _POLL_S)

    def _run(self) -> None:
        """Keep a connection open until the link is over. This is the link's thread."""
        retry, failures = backoff_delays(), 0
        try:
            while not self._is_finished():
                connection = self._connect()
                if self._watch(connection):
                    retry = backoff_delays()
                if connection.ended_cleanly or self._state.was_ended_by_raylet:
                    return
                if connection.error and not self._state.was_answered:
                    failures += 1
                    if not self._may_try_first_again(connection.error, failures):
                        return
                elif connection.error and connection.error.code() in _REFUSALS:
                    cause = _REFUSALS[connection.error.code()]
                    self._end(f"the cluster at {self._address} has gone away: {cause}")
                    return
                resume_s = time.monotonic() + next(retry)
                while (left_s := resume_s - time.monotonic()) > 0 and not self._is_finished():
                    time.sleep(min(left_s, _TICK_S))
                    self._tick()
        finally:
            with self._lock:
                self._state.close()
                self._wake_all()

    def _is_finished(self) -> bool:
        """True if the link is over, and there is no use in trying to tell the raylet."""
        end = self._state.end
        if end is None:
            return False
        is_unreachable = end.timed_out or not self._state.was_answered
        return is_unreachable or self._closing_s >= _CLOSE_TIMEOUT_S

    def _may_try_first_again(self, error: grpc.RpcError, failures: int) -> bool:
        """True if the raylet, which has never answered, may yet. If not, record why.

        Once a connection has been made, the tries go on until `attach` closes the link.
        """
        details = error.details() or ""
        if error.code() in _BROKEN:
            # gRPC uses one status for a connection that broke and one that was never made.
            self._was_reached |= "failed to connect" not in details
            if self._was_reached or failures < _FIRST_CONNECTION_TRIES:
                return True
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            self._first_error = Unavailable(
                f"the cluster at {self._address} is not available: {details}"
            )
        else:
            self._first_error = to_cluster_error(error, self._address)
        return False

    def _end(self, detail: str) -> None:
        with self._lock:
            if self._state.end is None:
                self._state.end = StreamEnd(detail=detail)

    def _connect(self) -> _RayletConnection:
        connection = _RayletConnection(self._credentials.open(self._address))
        with self._lock:
            self._connection = connection
            first = self._state.connect()
        outgoing = self._outgoing(connection, first)
        frames = connection.raylet.Attach(outgoing, metadata=self._metadata)
        threading.Thread(
            target=self._read, args=(connection, frames), name="roost-link-reader", daemon=True
        ).start()
        return connection

    def _watch(self, connection: _RayletConnection) -> bool:
        """Keep time until the connection is over, and close it. Return whether it ever worked."""
        while not connection.over.wait(_TICK_S):
            self._tick()
            if self._is_finished() or self._state.must_reconnect(bool(connection.downloads)):
                break
            self._cancel_overdue_downloads(connection)
        self._tick()
        with self._lock:
            worked = self._state.is_connected
            connection.over.set()
            self._state.on_disconnected()
            self._wake_all()
        connection.channel.close()
        return worked

    def _cancel_overdue_downloads(self, connection: _RayletConnection) -> None:
        with self._lock:
            downloads = list(connection.downloads.items()) if self._state.is_quiet else []
        for call, deadline_s in downloads:
            if deadline_s is not None and time.monotonic() >= deadline_s:
                call.cancel()

    def _tick(self) -> None:
        """Tell the state how much time has passed, and wake whoever that concerns."""
        now_s, state = time.monotonic(), self._state
        elapsed_s, self._ticked_s = now_s - self._ticked_s, now_s
        with self._lock:
            if state.end is not None:
                self._closing_s += elapsed_s
            state.tick(elapsed_s)
            self._can_write.notify_all()
            is_lost = state.away_s >= _SAY_LOST_AFTER_S
            if is_lost != self._said_lost and state.end is None:
                self._said_lost = is_lost
                self._news = self._describe(is_lost)
                self._can_read.notify_all()

    def _describe(self, is_lost: bool) -> str:
        if is_lost:
            return (
                f"lost the connection to the cluster at {self._address}; trying to reconnect for "
                f"{self._state.grace_s:g} s"
            )
        return f"reconnected to the cluster at {self._address}"

    def _wake_all(self) -> None:
        self._can_read.notify_all()
        self._can_write.notify_all()

    def _read(self, connection: _RayletConnection, frames: Iterator[Frame]) -> None:
        """Pass a connection's frames to the state, until it is over."""
        try:
            for frame in frames:
                with self._lock:
                    if connection.over.is_set():
                        return
                    was_awaited = self._state.awaits_frame
                    self._state.on_frame(frame)
                    self._can_read.notify_all()
                    if was_awaited or self._state.end is not None:
                        self._can_write.notify_all()
            connection.ended_cleanly = self._state.end is not None
        except grpc.RpcError as error:
            if not connection.over.is_set():
                connection.error = error
        finally:
            connection.over.set()

    def _outgoing(self, connection: _RayletConnection, first: Frame) -> Iterator[Frame]:
        """Yield a connection's frames, until it is over. gRPC runs this on a thread of its own."""
        frame: Frame | None = first
        while frame is not None:
            yield frame
            if frame.HasField("end"):
                return
            frame = None
            with self._lock:
                while not connection.over.is_set() and (frame := self._state.next_frame()) is None:
                    self._can_write.wait()

    def _as_os_error(self, error: grpc.RpcError) -> OSError:
        number = {
            grpc.StatusCode.NOT_FOUND: errno.ENOENT,
            grpc.StatusCode.DATA_LOSS: errno.ENOENT,
            grpc.StatusCode.RESOURCE_EXHAUSTED: errno.ENOSPC,
        }.get(error.code(), errno.ECONNRESET)
        return OSError(number, str(to_cluster_error(error, self._address)))


def _chunks(blob: ObjectId, parts: Parts, from_offset: int) -> Iterator[BlobChunk]:
    """Yield a blob's chunks from an offset on. Every call cuts them at the same places."""
    size_bytes, offset = sum(map(len, parts)), 0
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            end = min(start + CHUNK_BYTES, len(part))
            if offset >= from_offset:
                data = bytes(part[start:end])
                yield BlobChunk(blob=blob, data=data, size_bytes=size_bytes, offset=offset)
            offset += end - start
