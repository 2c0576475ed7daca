"""The proxy's actor: it listens on the HTTP port, and keeps its route table up to date.

Drivers start and stop it. It runs on the head, and serves `ProxyApp` with uvicorn.
"""

import asyncio
import contextlib
import socket
from typing import TYPE_CHECKING, Any

from roost._pickled import pickled_as
from roost.exceptions import RayError
from roost.net.sockets import listen
from roost.sdk.inspection.metric_buffer import metric_buffer
from roost.serve._common import discovery
from roost.serve._common.messages import ROUTES_KEY
from roost.serve._routing import subscriptions
from roost.serve.config import HTTPOptions
from roost.system.errors import ClusterError

if TYPE_CHECKING:
    from roost.net.http_server import HttpServer

_LISTEN_RETRY_S = 0.5
_DRAIN_TIMEOUT_S = 5
_ROUTES_TIMEOUT_S = 5.0
_POLL_S = 0.005
_MAX_MESSAGE_BYTES = 16 * 2**20


@pickled_as("ServeProxy")
class ServeProxy:
    """The HTTP server of all applications.

    After a crash it restarts with the same options, and waits for its port if that is taken. Stored
    handles list its methods, so their names and parameters' order must stay.
    """

    def __init__(self, options: HTTPOptions) -> None:
        # The import is here so that a driver which only starts the actor does not load Starlette.
        from roost.serve._http.app import ProxyApp

        self._options = options
        self._app = ProxyApp(options)
        self._server: HttpServer | None = None
        self._port = options.port
        self._problem = ""
        self._listen_attempted = asyncio.Event()
        self._routes_known = asyncio.Event()
        self._subscription = asyncio.create_task(self._subscribe())
        self._serving = asyncio.create_task(self._serve())

    async def describe(self) -> tuple[HTTPOptions, int, str]:
        """Return the options, the port, and why the proxy cannot listen or else ""."""
        await self._listen_attempted.wait()
        return self._options, self._port, self._problem

    async def catch_up(self) -> None:
        """Return once the proxy has the controller's present routes, or after a timeout."""
        with contextlib.suppress(TimeoutError, RayError):
            async with asyncio.timeout(_ROUTES_TIMEOUT_S):
                controller = await asyncio.to_thread(
                    discovery.find_actor, discovery.CONTROLLER_NAME
                )
                while controller:
                    _, routes = await controller.watch.remote(ROUTES_KEY, "")
                    if self._app.table == routes:
                        return
                    await asyncio.sleep(_POLL_S)

    async def drain(self) -> None:
        """Free the port, and give the responses that are under way a moment to end."""
        if self._server:
            self._server.should_exit = True
        else:
            self._serving.cancel()
        await asyncio.wait([self._serving])
        metric_buffer.flush()

    async def _subscribe(self) -> None:
        async for routes in subscriptions.subscribe(ROUTES_KEY):
            self._app.set_table(routes)
            if routes is not None:
                self._routes_known.set()

    async def _serve(self) -> None:
        """Listen, wait briefly for the routes, and serve HTTP. With no host, return at once."""
        if self._options.host is None:
            self._listen_attempted.set()
            return
        import uvicorn

        from roost.net.http_server import HttpLimits, HttpServer

        limits = HttpLimits()
        if timeout_s := self._options.request_timeout_s:
            limits = limits._replace(
                stall_timeout_s=min(
                    limits.stall_timeout_s, max(timeout_s, limits.headers_timeout_s)
                )
            )
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            lifespan="off",
            ws=_websocket_protocol,  # type: ignore[arg-type]
            ws_max_size=min(_MAX_MESSAGE_BYTES, self._options.max_body_bytes),
            # One read of compressed messages could fill the head's memory.
            ws_per_message_deflate=False,
            root_path=self._options.root_path,
            timeout_keep_alive=self._options.keep_alive_timeout_s,  # type: ignore[arg-type]
            timeout_graceful_shutdown=_DRAIN_TIMEOUT_S,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        with await self._listen(self._options.host) as listener:
            # Connections wait in the socket's backlog until the routes are known, so that a restart
            # does not show as a 503.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._routes_known.wait(), _ROUTES_TIMEOUT_S)
            self._server = HttpServer(config, limits)
            await self._server.serve([listener])

    async def _listen(self, host: str) -> socket.socket:
        """Return a listening socket, retrying for as long as the address cannot be bound."""
        while True:
            try:
                listener = listen(host, self._options.port)
            except ClusterError as error:
                self._problem = f"Serve's proxy {str(error).rstrip('.')} in http_options."
            else:
                self._problem, self._port = "", listener.getsockname()[1]
                # Connections inherit TCP_NODELAY. A response's head and body are two writes, and
                # without it the second waits for the client's delayed acknowledgement.
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return listener
            finally:
                self._listen_attempted.set()
            await asyncio.sleep(_LISTEN_RETRY_S)


def _websocket_protocol(**options: Any) -> asyncio.Protocol:
    """Return a new WebSocket's protocol. A proxy that gets none never imports the library."""
    from roost.serve._http.websocket_protocol import WebSocketProtocol

    return WebSocketProtocol(**options)
