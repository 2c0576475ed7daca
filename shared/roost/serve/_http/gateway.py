"""The proxy's ASGI application: from a path to a deployment."""

import contextlib
import uuid
from collections.abc import Iterable, Mapping

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from roost.serve._http.bodies import Allowance, Body, Refusal
from roost.serve._http.messages import HttpRequest
from roost.serve._http.options import HEALTH_PATH, ROUTES_PATH, HTTPOptions
from roost.serve._http.relay import REQUEST_ID, Relay
from roost.serve._records import DeploymentId, Notice, Route
from roost.serve._router import Router

_PASSED_ON = (
    *("type", "http_version", "method", "scheme", "path", "raw_path", "query_string"),
    *("headers", "client", "server"),
)
# From 2.4 on, Starlette leaves it to the server to stop a stream whose client has gone.
_ASGI = {"version": "3.0", "spec_version": "2.4"}


class Gateway:
    def __init__(self, options: HTTPOptions) -> None:
        # None while there is no controller.
        self.table: Mapping[str, Route | Notice] | None = None
        self._routes: dict[str, Route] = {}
        self._notices: dict[str, Notice] = {}
        self._options = options
        self._allowance = Allowance(options.max_body_bytes)
        self._routers: dict[DeploymentId, Router] = {}

    def set_table(self, table: Mapping[str, Route | Notice] | None) -> None:
        self.table, entries = table, (table or {}).items()
        self._routes = {prefix: each for prefix, each in entries if isinstance(each, Route)}
        self._notices = {prefix: each for prefix, each in entries if isinstance(each, Notice)}
        wanted = {route.deployment for route in self._routes.values()}
        for deployment in self._routers.keys() - wanted:
            self._routers.pop(deployment).close()
        for deployment in wanted - self._routers.keys():
            self._routers[deployment] = Router(deployment, self._options.max_queued_requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Body(receive, self._allowance) as body, contextlib.suppress(ClientDisconnect):
            try:
                await self._answer(scope, body, receive, send)
            except Refusal as refusal:
                await _send_own(PlainTextResponse(refusal.text, refusal.status), body, send)

    async def _answer(self, scope: Scope, body: Body, receive: Receive, send: Send) -> None:
        path, headers = scope["path"].removeprefix(scope["root_path"]), Headers(scope=scope)
        if self.table is None:
            raise Refusal(503, "The proxy has no routes until Serve's controller answers.")
        if path == HEALTH_PATH:
            return await _send_own(PlainTextResponse("success"), body, send)
        if path == ROUTES_PATH:
            names = {prefix: route.app for prefix, route in self._routes.items()}
            return await _send_own(JSONResponse(names), body, send)
        if headers.get("upgrade", "").lower() == "websocket":
            raise Refusal(501, "Roost does not support WebSockets.")
        self._prefix_of(path)
        content = await body.read(headers)
        # The routes may have changed while the body came.
        prefix = self._prefix_of(path)
        passed = {key: scope[key] for key in _PASSED_ON}
        passed |= {"asgi": _ASGI, "root_path": scope["root_path"] + prefix.rstrip("/")}
        if not (request_id := headers.get(REQUEST_ID.decode(), "").encode("latin-1")):
            request_id = str(uuid.uuid4()).encode()
            passed["headers"] = [*scope["headers"], (REQUEST_ID, request_id)]
        router = self._routers[self._routes[prefix].deployment]
        relay = Relay(router, HttpRequest(passed, content), request_id, send)
        return await relay.run(receive, self._options.request_timeout_s)

    def _prefix_of(self, path: str) -> str:
        """A notice takes only the place of a 404, so it never hides an application that serves."""
        if prefix := _longest_prefix(path, self._routes):
            return prefix
        if prefix := _longest_prefix(path, self._notices):
            raise Refusal(503, self._notices[prefix].text)
        raise Refusal(404, f"Path {path!r} not found. {ROUTES_PATH} lists the routes.")


def _longest_prefix(path: str, prefixes: Iterable[str]) -> str | None:
    """Of those that end where a segment of the path does."""
    matching = (each for each in prefixes if f"{path}/".startswith(f"{each.rstrip('/')}/"))
    return max(matching, key=len, default=None)


async def _send_own(response: Response, unread: Body, send: Send) -> None:
    status, headers = response.status_code, response.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    await unread.discard()
    await send({"type": "http.response.body"})
