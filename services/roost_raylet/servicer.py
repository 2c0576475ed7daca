"""Accepts connections to a raylet, on its gRPC service and on its unix socket for local drivers.

Each connection is passed to the present node. Between one node id and the next, callers wait.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NoReturn

import grpc
import structlog

from roost.internal import raylet_pb2
from roost.internal.raylet_pb2 import (
    BlobChunk,
    CallBackRequest,
    CallBackResponse,
    Frame,
    NodeStacksRequest,
    NodeStacksResponse,
)
from roost.protocol.blob_files import NO_SPACE_ERRNOS
from roost.protocol.wire import VERSIONS
from roost.rpc.server import Context
from roost.system.concurrency import first_to_end
from roost.system.peer_process import peer_pid
from roost_raylet.links.client_links import (
    BACKPRESSURE_MIN_BYTES,
    BACKPRESSURE_POLL_S,
    SocketLink,
)
from roost_raylet.links.peers import RECEIVER_HEADER, SENDER_HEADER
from roost_raylet.links.reachability import is_reachable
from roost_raylet.links.remote_links import RemoteLinks
from roost_raylet.machine import folder
from roost_raylet.node import RayletNode
from roost_raylet.objects.store import ObjectStore
from roost_raylet.objects.uploads import Uploads

RAYLET = raylet_pb2.DESCRIPTOR.services_by_name["Raylet"].full_name
_JOIN_TIMEOUT_S = 10.0
_ACCEPT_AGAIN_S = 0.1
_CHECK_FOLDER_S = 1.0
# However slow the disk, a peer gets a frame through each second, or it would think itself cut off.
_MAX_PAUSE_S = 1.0

log = structlog.get_logger()


class Servicer:
    """The gRPC service `Raylet`, and the listener on the unix socket."""

    def __init__(self) -> None:
        self._node: RayletNode | None = None
        self._open = asyncio.Event()
        self._remote_links = RemoteLinks()
        self._uploads = Uploads()

    def serve_for(self, node: RayletNode | None) -> None:
        """Set the node that gets new connections, or None between one node id and the next."""
        self._node = node
        if node:
            self._open.set()
        else:
            self._open.clear()

    async def accept_drivers(self, listener: socket.socket) -> NoReturn:
        """Serve the unix socket, and make it again if a sweep removes it."""
        while True:
            await first_to_end(self._accept(listener), _until_swept(Path(listener.getsockname())))
            with contextlib.suppress(OSError):
                folder.listen_again(listener)

    async def _accept(self, listener: socket.socket) -> NoReturn:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a driver", error=error.strerror)
                await asyncio.sleep(_ACCEPT_AGAIN_S)
                continue
            while self._node is None:
                await self._open.wait()
            link = SocketLink(connection)
            link.local_pid = peer_pid(connection)
            self._node.drivers.accept(link)

    async def Attach(self, frames: AsyncIterator[Frame], context: Context) -> None:
        """Carry the link of a driver on another machine, which this stream begins or resumes."""
        first = await anext(aiter(frames), None)
        if first is None:
            return
        if not first.start.session_key:
            detail = f"the driver runs an earlier release of Roost, but the cluster runs {VERSIONS}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, detail)
        if self._remote_links.is_new(first.start):
            node = await self._joined(context, grpc.StatusCode.FAILED_PRECONDITION)
            # The driver may have given up on this stream during that wait, and opened another.
            if self._remote_links.is_new(first.start):
                node.drivers.accept(self._remote_links.open(first.start))
        if not await self._remote_links.serve(first, frames, context.write):
            await context.abort(grpc.StatusCode.NOT_FOUND, "this raylet has no such session")

    async def Deliver(self, frames: AsyncIterator[Frame], context: Context) -> AsyncIterator[Frame]:
        """Take another raylet's messages to this node, and yield the acknowledgements."""
        node = await self._joined(context)
        headers: dict[str, Any] = dict(context.invocation_metadata() or ())
        if headers.get(RECEIVER_HEADER) != node.peers.me or SENDER_HEADER not in headers:
            await context.abort(grpc.StatusCode.NOT_FOUND, "another node is at this address now")
        paced = _paced(frames, node.blobs.object_store)
        async for acknowledgement in node.peers.receive(headers[SENDER_HEADER], paced):
            yield acknowledgement

    async def ReadBlob(self, request: BlobChunk, context: Context) -> AsyncIterator[BlobChunk]:
        """Send a blob that this node stores, to another raylet or a remote driver."""
        blobs = (await self._joined(context)).blobs
        if not blobs.has(request.blob):
            await context.abort(grpc.StatusCode.NOT_FOUND, "this node does not store that object")
        try:
            async for chunk in blobs.read(request.blob, request.offset):
                yield chunk
        except OSError as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, f"cannot read it: {error.strerror}")

    async def WriteBlob(self, chunks: AsyncIterator[BlobChunk], context: Context) -> BlobChunk:
        """Store a blob for a driver on another machine, and reply with how much of it has come."""
        blobs = (await self._joined(context)).blobs
        try:
            return BlobChunk(offset=await self._uploads.receive(blobs, chunks))
        except OSError as error:
            full = error.errno in NO_SPACE_ERRNOS
            code = grpc.StatusCode.RESOURCE_EXHAUSTED if full else grpc.StatusCode.INVALID_ARGUMENT
            await context.abort(code, error.strerror or str(error))

    async def CallBack(self, request: CallBackRequest, context: Context) -> CallBackResponse:
        """Answer a check that this raylet can be reached, and can reach the given address."""
        if address := request.address:
            peers = (await self._joined(context)).peers
            if not await is_reachable(peers, address):
                await context.abort(grpc.StatusCode.UNAVAILABLE, f"it cannot reach {address}")
        return CallBackResponse()

    async def StoreTaskRecords(
        self, request: raylet_pb2.StoreTaskRecordsRequest, context: Context
    ) -> raylet_pb2.StoreTaskRecordsResponse:
        if self._node:
            await self._node.task_writer.store()
        return raylet_pb2.StoreTaskRecordsResponse()

    async def GetStacks(self, request: NodeStacksRequest, context: Context) -> NodeStacksResponse:
        node = await self._joined(context)
        if request.node_id != node.info.id:
            await context.abort(grpc.StatusCode.NOT_FOUND, "another node is at this address now")
        return NodeStacksResponse(stacks=await node.stacks.gather(request))

    async def _joined(
        self, context: Context, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE
    ) -> RayletNode:
        """Return the present node. This waits, as others may hear of its joining before it does.

        If there is none in time, the call fails with `code`.
        """
        try:
            async with asyncio.timeout(_JOIN_TIMEOUT_S):
                while self._node is None:
                    await self._open.wait()
        except TimeoutError:
            await context.abort(code, "this raylet has not joined a cluster")
        return self._node


async def _paced(frames: AsyncIterator[Frame], store: ObjectStore) -> AsyncIterator[Frame]:
    """Take a peer's values no faster than the disk takes those that are past the cap."""
    async for frame in frames:
        yield frame
        if store.is_behind and len(frame.data) >= BACKPRESSURE_MIN_BYTES:
            deadline_s = time.monotonic() + _MAX_PAUSE_S
            while store.is_behind and time.monotonic() < deadline_s:
                await asyncio.sleep(BACKPRESSURE_POLL_S)


async def _until_swept(path: Path) -> None:
    """Return once the socket's file is gone. Meanwhile keep the rest of its folder in place."""
    while True:
        await asyncio.sleep(_CHECK_FOLDER_S)
        folder.restore(path.parent)
        if not os.path.exists(path):
            return
