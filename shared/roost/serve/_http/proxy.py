"""The actor that listens for HTTP."""

import asyncio
import contextlib
import socket
from typing import TYPE_CHECKING

from roost._pickled import pickled_as
from roost.exceptions import RayError
from roost.net.sockets import listen
from roost.serve import _link
from roost.serve._http.options import HTTPOptions
from roost.serve._records import ROUTES
from roost.system.errors import ClusterError

if TYPE_CHECKING:
    from roost.net.http_server import HttpServer

_LISTEN_AGAIN_S = 0.5
_DRAIN_S = 5
_CATCH_UP_S = 5.0
_POLL_S = 0.005


@pickled_as("ServeProxy")
class ServeProxy:
    """After a crash it is built with the same options, and waits for its port if that is taken."""

    def __init__(self, options: HTTPOptions) -> None:
        # Whoever only starts the actor is spared these imports.
        from roost.serve._http.gateway import Gateway

        self._options = options
        self._gateway = Gateway(options)
        self._server: HttpServer | None = None
        self._port = options.port
        self._problem = ""
        self._tried = asyncio.Event()
        self._informed = asyncio.Event()
        self._following = asyncio.create_task(self._follow())
        self._serving = asyncio.create_task(self._serve())

    async def describe(self) -> tuple[HTTPOptions, int, str]:
        """Its options, its port, and why it does not listen."""
        await self._tried.wait()
        return self._options, self._port, self._problem

    async def catch_up(self) -> None:
        """Returns once it has the routes that the controller has now."""
        with contextlib.suppress(TimeoutError, RayError):
            async with asyncio.timeout(_CATCH_UP_S):
                controller = await asyncio.to_thread(_link.find, _link.CONTROLLER_NAME)
                while controller:
                    _, routes = await controller.watch.remote(ROUTES, "")
                    if self._gateway.table == routes:
                        return
                    await asyncio.sleep(_POLL_S)

    async def drain(self) -> None:
        """Frees the port, and gives the responses that are under way a moment to end."""
        if self._server:
            self._server.should_exit = True
        else:
            self._serving.cancel()
        await asyncio.wait([self._serving])

    async def _follow(self) -> None:
        async for routes in _link.follow(ROUTES):
            self._gateway.set_table(routes)
            if routes is not None:
                self._informed.set()

    async def _serve(self) -> None:
        if self._options.host is None:
            self._tried.set()
            return
        import uvicorn

        from roost.net.http_server import HttpServer, Limits

        limits = Limits()
        if timeout_s := self._options.request_timeout_s:
            limits = limits._replace(stall_s=min(limits.stall_s, max(timeout_s, limits.headers_s)))
        config = uvicorn.Config(
            self._gateway,
            interface="asgi3",
            lifespan="off",
            ws="none",
            root_path=self._options.root_path,
            timeout_keep_alive=self._options.keep_alive_timeout_s,  # type: ignore[arg-type]
            timeout_graceful_shutdown=_DRAIN_S,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        with await self._listen(self._options.host) as listener:
            # Connections wait meanwhile, so a restart does not show as a 503.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._informed.wait(), _CATCH_UP_S)
            self._server = HttpServer(config, limits)
            await self._server.serve([listener])

    async def _listen(self, host: str) -> socket.socket:
        while True:
            try:
                listener = listen(host, self._options.port)
            except ClusterError as error:
                self._problem = f"Serve's proxy {str(error).rstrip('.')} in http_options."
            else:
                self._problem, self._port = "", listener.getsockname()[1]
                # Connections inherit it. A response's head and body are two writes, and without
                # it the second waits for the client's delayed acknowledgement.
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return listener
            finally:
                self._tried.set()
            await asyncio.sleep(_LISTEN_AGAIN_S)
