"""Links a driver to a raylet on another machine, by gRPC.

gRPC is slow to import and unsafe across a fork, so only a driver that finds no unix socket imports
this module. Workers never do.
"""

import contextlib
import errno
import queue
import threading
from collections.abc import Iterator

import grpc

from roost.internal.raylet_pb2 import BlobChunk, Frame
from roost.internal.raylet_pb2_grpc import RayletStub
from roost.protocol import CHUNK_BYTES, ObjectId
from roost.rpc.call_errors import to_cluster_error
from roost.rpc.channels import open_channel, token_metadata
from roost.sdk.client.transport import Parts

# Each send may carry an inline value, so this also bounds the memory that the queue takes.
_MAX_QUEUED_SENDS = 200
_CHECK_ENDED_EVERY_S = 0.2


class GrpcTransport:
    """A `Transport` that sends messages on one gRPC stream, and each blob by a call of its own.

    Until the raylet has first answered, `receive` raises a ClusterError that says why it has not.
    """

    def __init__(self, address: str, token: str) -> None:
        self.folder = ""
        self._address = address
        self._metadata = token_metadata(token)
        self._unsent: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_SENDS)
        self._answered = False
        self._ended = threading.Event()
        self._channel = open_channel(address)
        self._raylet = RayletStub(self._channel)
        self._frames = self._raylet.Attach(self._outgoing(), metadata=self._metadata)

    def send(self, data: bytes) -> None:
        while not self._ended.is_set():
            with contextlib.suppress(queue.Full):
                return self._unsent.put(data, timeout=_CHECK_ENDED_EVERY_S)
        return None

    def receive(self) -> bytes:
        try:
            data = next(self._frames, Frame()).data
        except grpc.RpcError as error:
            if not self._answered and not self._ended.is_set():
                raise to_cluster_error(error, self._address) from None
            data = b""
        self._answered = True
        if not data:
            self._ended.set()
        return data

    def write_blob(self, blob: ObjectId, parts: Parts, in_memory: bool) -> None:
        """Stream the blob to the home in chunks. The home chooses memory or disk."""
        size_bytes = sum(map(len, parts))
        chunks = (
            BlobChunk(
                blob=blob, data=bytes(part[start : start + CHUNK_BYTES]), size_bytes=size_bytes
            )
            for part in parts
            for start in range(0, len(part), CHUNK_BYTES)
        )
        try:
            self._raylet.WriteBlob(chunks, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._as_os_error(error) from None

    def read_blob(self, blob: ObjectId) -> memoryview:
        content = bytearray()
        try:
            for chunk in self._raylet.ReadBlob(BlobChunk(blob=blob), metadata=self._metadata):
                content += chunk.data
        except grpc.RpcError as error:
            raise self._as_os_error(error) from None
        return memoryview(content).toreadonly()

    def close(self) -> None:
        self._ended.set()
        with contextlib.suppress(queue.Full):
            self._unsent.put_nowait(b"")
        self._channel.close()

    def disown(self) -> None:
        """Do nothing, as gRPC must not be touched after a fork."""

    def _outgoing(self) -> Iterator[Frame]:
        """Yield the queued data as frames, joining small sends and splitting large ones."""
        while not self._ended.is_set():
            data = bytearray(self._unsent.get())
            while len(data) < CHUNK_BYTES and not self._unsent.empty():
                data += self._unsent.get()
            for start in range(0, len(data), CHUNK_BYTES):
                yield Frame(data=bytes(data[start : start + CHUNK_BYTES]))

    def _as_os_error(self, error: grpc.RpcError) -> OSError:
        number = {
            grpc.StatusCode.NOT_FOUND: errno.ENOENT,
            grpc.StatusCode.DATA_LOSS: errno.ENOENT,
            grpc.StatusCode.RESOURCE_EXHAUSTED: errno.ENOSPC,
        }.get(error.code(), errno.ECONNRESET)
        return OSError(number, str(to_cluster_error(error, self._address)))
