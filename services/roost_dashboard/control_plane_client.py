"""The dashboard's way to the control plane."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from roost.rpc.call_errors import timeout_error, to_cluster_error
from roost.rpc.channels import open_aio_channel, token_metadata
from roost.system.errors import ClusterError
from roost.system.service import first_to_end
from roost.v1.control_plane_pb2_grpc import ControlPlaneStub
from roost_dashboard.errors import HttpError

_CHECK_LEADER_S = 0.5
_REPLACED = "the GCS leader has changed"
_STATUS_OF = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.OUT_OF_RANGE: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: HTTPStatus.SERVICE_UNAVAILABLE,
}


class ControlPlaneClient:
    """`find` says where to ask at this moment: at a head, or at the leader that Redis names."""

    def __init__(self, find: Callable[[], Awaitable[str]], token: str) -> None:
        self._find = find
        self._metadata = token_metadata(token)
        self._address = ""
        self._channel: grpc.aio.Channel | None = None

    async def ask(self, method: str, request: Message, timeout_s: float) -> Any:
        """Raises `HttpError`. Cancelling it cancels the call."""
        try:
            address = await self._find()
        except ClusterError as error:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None
        calling = asyncio.create_task(self._call(address, method, request, timeout_s))
        await first_to_end(calling, self._until_replaced(address))
        return calling.result()

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()

    async def _call(self, address: str, method: str, request: Message, timeout_s: float) -> Any:
        try:
            call = getattr(ControlPlaneStub(await self._channel_to(address)), method)
            # gRPC's own timeout is worked out from the wall clock, which can be set.
            async with asyncio.timeout(timeout_s):
                return await call(request, metadata=self._metadata)
        except TimeoutError:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(timeout_error(address))) from None
        except grpc.aio.AioRpcError as error:
            # It may shake hands, to find out whether TLS is the cause.
            problem = await asyncio.to_thread(to_cluster_error, error, address)
            status = _STATUS_OF.get(error.code(), HTTPStatus.BAD_GATEWAY)
            raise HttpError(status, str(problem)) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            # Closing the channel to an old leader cancels its calls, but not their callers.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, _REPLACED) from None

    async def _until_replaced(self, address: str) -> NoReturn:
        """A frozen leader keeps its connections open, so only Redis shows that it has gone."""
        while True:
            await asyncio.sleep(_CHECK_LEADER_S)
            with contextlib.suppress(ClusterError):
                if await self._find() != address:
                    break
        raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, _REPLACED)

    async def _channel_to(self, address: str) -> grpc.aio.Channel:
        if self._channel and address == self._address:
            return self._channel
        old, new = self._channel, open_aio_channel(address)
        self._address, self._channel = address, new
        if old:
            await old.close()
        return new
