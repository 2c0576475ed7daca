"""Calls the cluster's public gRPC API for the dashboard, and turns failures into HTTP errors."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from roost.rpc.call_errors import timeout_error, to_cluster_error
from roost.rpc.channels import open_aio_channel, token_metadata
from roost.system.concurrency import first_to_end
from roost.system.errors import ClusterError
from roost.v1.control_plane_pb2_grpc import ControlPlaneStub
from roost_dashboard.errors import HttpError

_CHECK_LEADER_S = 0.5
# A stream is read until it has given this many replies or bytes.
_MAX_REPLIES, _MAX_REPLIES_BYTES = 2000, 2**20
_LEADER_CHANGED = "the GCS leader has changed"
_HTTP_STATUS_OF = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.ALREADY_EXISTS: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.OUT_OF_RANGE: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: HTTPStatus.SERVICE_UNAVAILABLE,
}


class ControlPlaneClient:
    """A client of the `ControlPlane` service that follows changes of leader.

    `find_address` returns where to call at this moment: a head, or the leader that Redis names.
    """

    def __init__(self, find_address: Callable[[], Awaitable[str]], token: str) -> None:
        self._find_address = find_address
        self._metadata = token_metadata(token)
        self._address = ""
        self._channel: grpc.aio.Channel | None = None

    async def ask(self, method: str, request: Message, timeout_s: float) -> Any:
        """Call a method by name and return its reply, or raise `HttpError`.

        For a method that streams, it returns a list of the first replies. Cancelling this cancels
        the call.
        """
        try:
            address = await self._find_address()
        except ClusterError as error:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None
        calling = asyncio.create_task(self._call(address, method, request, timeout_s))
        await first_to_end(calling, self._until_replaced(address))
        return calling.result()

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()

    async def _call(self, address: str, method: str, request: Message, timeout_s: float) -> Any:
        """Make one call of the control plane, and raise its failure as an `HttpError`."""
        try:
            call = getattr(ControlPlaneStub(await self._channel_to(address)), method)
            # gRPC's own timeout is worked out from the wall clock, which can be set.
            async with asyncio.timeout(timeout_s):
                reply = call(request, metadata=self._metadata)
                is_stream = isinstance(reply, grpc.aio.UnaryStreamCall)
                return await (_first_replies(reply) if is_stream else reply)
        except TimeoutError:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(timeout_error(address))) from None
        except grpc.aio.AioRpcError as error:
            # This runs in a thread, as it may block on a handshake to see whether TLS is at fault.
            problem = await asyncio.to_thread(to_cluster_error, error, address)
            status = _HTTP_STATUS_OF.get(error.code(), HTTPStatus.BAD_GATEWAY)
            raise HttpError(status, str(problem)) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # Closing the channel to an old leader cancels its calls, but not their callers.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, _LEADER_CHANGED) from None

    async def _until_replaced(self, address: str) -> NoReturn:
        """Raise `HttpError` once another GCS leads.

        A frozen leader keeps its connections open, so only Redis shows that it has gone.
        """
        while True:
            await asyncio.sleep(_CHECK_LEADER_S)
            with contextlib.suppress(ClusterError):
                if await self._find_address() != address:
                    break
        raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, _LEADER_CHANGED)

    async def _channel_to(self, address: str) -> grpc.aio.Channel:
        if self._channel and address == self._address:
            return self._channel
        old, new = self._channel, open_aio_channel(address)
        self._address, self._channel = address, new
        if old:
            await old.close()
        return new


async def _first_replies(stream: Any) -> list[Any]:
    replies: list[Any] = []
    size = 0
    try:
        while len(replies) < _MAX_REPLIES and size < _MAX_REPLIES_BYTES:
            if (reply := await stream.read()) is grpc.aio.EOF:
                break
            replies.append(reply)
            size += reply.ByteSize()
    finally:
        stream.cancel()
    return replies
