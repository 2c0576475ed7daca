"""Provides the gRPC server that the GCS, the autoscaler and each raylet listen with.

It requires the cluster's token on every call, uses TLS if that is configured, and serves gRPC's
health checks and reflection, and Roost's `introduction`.
"""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from roost.internal.introduction_pb2_grpc import add_IntroductionServicer_to_server
from roost.net.addresses import advertised_address, join_address
from roost.net.sockets import listen
from roost.rpc.channels import COMMON_OPTIONS, WRONG_TOKEN, server_credentials, token_metadata
from roost.rpc.introduction import INTRODUCE, Introducer
from roost.state_dir.folder import LOOPBACK
from roost.system.errors import ClusterError

_STOP_GRACE_S = 0.2

Context = grpc.aio.ServicerContext[Any, Any]


class Server:
    """A gRPC server that is bound at once. Add servicers to `grpc`, then call `start`.

    Port 0 picks a free port, and `address` says where others reach it.
    """

    def __init__(self, token: str, host: str = LOOPBACK, port: int = 0) -> None:
        # Without so_reuseport off, a second server would share a taken port in silence.
        options = [*COMMON_OPTIONS, ("grpc.so_reuseport", 0)]
        self.grpc = grpc.aio.server(interceptors=[_TokenCheck(token)], options=options)
        self._credentials = server_credentials()
        add_IntroductionServicer_to_server(Introducer(token, self._credentials), self.grpc)
        # The port is tried first, as gRPC's own error does not say why it cannot bind.
        listen(host, port).close()
        try:
            port = self._listen(join_address(host, port))
        except RuntimeError:
            raise ClusterError(f"cannot listen on {join_address(host, port)}") from None
        self.address = advertised_address(host, port)
        self._health = health.aio.HealthServicer()

    def _listen(self, address: str) -> int:
        if (key_and_cert := self._credentials.key_and_cert) is None:
            return self.grpc.add_insecure_port(address)
        return self.grpc.add_secure_port(address, grpc.ssl_server_credentials([key_and_cert]))

    async def start(self, *service_names: str) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        listed = (*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(listed, self.grpc)
        for name in service_names:
            await self.set_serving(name, True)
        await self.grpc.start()

    async def set_serving(self, service_name: str, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        await self._health.set(service_name, status.SERVING if serving else status.NOT_SERVING)

    async def stop(self) -> None:
        await self.grpc.stop(_STOP_GRACE_S)


class _TokenCheck(grpc.aio.ServerInterceptor):
    """The interceptor that refuses each call that lacks the cluster's token."""

    def __init__(self, token: str) -> None:
        ((self._header, expected),) = token_metadata(token)
        self._expected = expected.encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if handler_call_details.method == INTRODUCE:
            # Its request is signed with the token, and its handler checks that.
            return await continuation(handler_call_details)
        given = dict(handler_call_details.invocation_metadata or ()).get(self._header, "")
        if isinstance(given, str) and hmac.compare_digest(given.encode(), self._expected):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: Context) -> NoReturn:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_TOKEN)
