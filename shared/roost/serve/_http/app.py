"""The proxy's ASGI application, which matches a request's path to a deployment and relays it."""

import contextlib
import time
import uuid
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, Self

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from roost.serve._common.http_messages import HttpRequest
from roost.serve._common.messages import (
    DeploymentId,
    RequestKind,
    RequestMetadata,
    Route,
    UnavailableRoute,
)
from roost.serve._common.request_metrics import CLIENT_LEFT, count_http_request
from roost.serve._common.route_prefixes import HEALTH_PATH, ROUTES_PATH
from roost.serve._http.bodies import BodyBudget, RequestBody, RequestRejected
from roost.serve._http.relay import REQUEST_ID, RequestRelay
from roost.serve._http.websocket_relay import WebSocketRelay
from roost.serve._routing.router import Router
from roost.serve.config import HTTPOptions

_SHARED_SCOPE_KEYS = (
    *("type", "http_version", "scheme", "path", "raw_path", "query_string"),
    *("headers", "client", "server"),
)
_HTTP_SCOPE_KEYS = (*_SHARED_SCOPE_KEYS, "method")
_WEBSOCKET_SCOPE_KEYS = (*_SHARED_SCOPE_KEYS, "subprotocols", "extensions")
# Some reverse proxies drop a header with underscores, and others turn them into hyphens.
_MODEL_ID_HEADERS = frozenset({b"serve_multiplexed_model_id", b"serve-multiplexed-model-id"})
# From 2.4 on, Starlette leaves it to the server to stop a stream whose client has gone.
_ASGI = {"version": "3.0", "spec_version": "2.4"}


class _CountedRequest:
    """Where a request went and which status it was sent, for the metrics."""

    def __init__(self, method: str, send: Send) -> None:
        self.application = self.deployment = self.route = ""
        self._method, self._send = method, send
        self._status, self._began_s = CLIENT_LEFT, time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # The server answers for an application that raises before its response has begun.
        failed = error_type and issubclass(error_type, Exception) and self._status == CLIENT_LEFT
        where, status = (self.application, self.deployment, self.route), self._status
        count_http_request(*where, self._method, 500 if failed else status, self._began_s)

    def send(self, message: Message) -> Awaitable[None]:
        self._status = message.get("status", self._status)
        return self._send(message)


class ProxyApp:
    """Routes requests and WebSockets. It answers the health check, the route list and errors."""

    def __init__(self, options: HTTPOptions) -> None:
        # The route table by prefix. It is None while there is no controller.
        self.table: Mapping[str, Route | UnavailableRoute] | None = None
        self._routes: dict[str, Route] = {}
        self._unavailable: dict[str, UnavailableRoute] = {}
        self._options = options
        self._body_budget = BodyBudget(options.max_body_bytes)
        self._routers: dict[DeploymentId, Router] = {}

    def set_table(self, table: Mapping[str, Route | UnavailableRoute] | None) -> None:
        """Take a new route table, and keep one router for each deployment in it."""
        self.table, entries = table, (table or {}).items()
        self._routes = {prefix: each for prefix, each in entries if isinstance(each, Route)}
        self._unavailable = {
            prefix: each for prefix, each in entries if isinstance(each, UnavailableRoute)
        }
        routed = {route.deployment for route in self._routes.values()}
        for deployment in self._routers.keys() - routed:
            self._routers.pop(deployment).close()
        for deployment in routed - self._routers.keys():
            self._routers[deployment] = Router(deployment, self._options.max_queued_requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await self._relay_websocket(scope, receive, send)
        with (
            _CountedRequest(scope["method"], send) as counted,
            RequestBody(receive, self._body_budget) as body,
            contextlib.suppress(ClientDisconnect),
        ):
            try:
                await self._answer(scope, body, receive, counted)
            except RequestRejected as rejection:
                await _send_proxy_response(
                    PlainTextResponse(rejection.text, rejection.status), body, counted.send
                )

    async def _answer(
        self, scope: Scope, body: RequestBody, receive: Receive, counted: _CountedRequest
    ) -> None:
        """Answer the proxy's own paths, or read the body and relay the request by its route."""
        path, send = self._path_of(scope), counted.send
        if path == HEALTH_PATH:
            counted.route = path
            return await _send_proxy_response(PlainTextResponse("success"), body, send)
        if path == ROUTES_PATH:
            counted.route = path
            names = {prefix: route.app for prefix, route in self._routes.items()}
            return await _send_proxy_response(JSONResponse(names), body, send)
        # A path with no route is rejected before its body is read.
        self._prefix_of(path, counted)
        content = await body.read(Headers(scope=scope))
        # The routes may have changed while the body came.
        prefix = self._prefix_of(path, counted)
        forwarded, request_id, model_id = _forwarded(scope, _HTTP_SCOPE_KEYS, prefix)
        router = self._routers[self._routes[prefix].deployment]
        metadata = RequestMetadata(RequestKind.HTTP, model_id=model_id, route=prefix)
        relay = RequestRelay(router, metadata, HttpRequest(forwarded, content), request_id, send)
        return await relay.run(receive, self._options.request_timeout_s)

    async def _relay_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Relay a WebSocket by its route, or refuse its handshake as a request would be."""
        try:
            prefix = self._prefix_of(self._path_of(scope))
            forwarded, request_id, model_id = _forwarded(scope, _WEBSOCKET_SCOPE_KEYS, prefix)
            router = self._routers[self._routes[prefix].deployment]
            metadata = RequestMetadata(RequestKind.WEBSOCKET, model_id=model_id, route=prefix)
            relay = WebSocketRelay(router, metadata, forwarded, request_id, send)
            await relay.run(receive, self._options.request_timeout_s)
        except RequestRejected as rejection:
            await PlainTextResponse(rejection.text, rejection.status)(scope, receive, send)

    def _path_of(self, scope: Scope) -> str:
        """Return the path to route by, or raise RequestRejected if there are no routes yet."""
        if self.table is None:
            raise RequestRejected(503, "The proxy has no routes until Serve's controller answers.")
        return str(scope["path"]).removeprefix(scope["root_path"])

    def _prefix_of(self, path: str, counted: _CountedRequest | None = None) -> str:
        """Return the prefix of the route that serves `path`, or raise RequestRejected.

        An unavailable route only turns a 404 into a 503, so it never hides one that serves.
        """
        if prefix := _longest_prefix(path, self._routes):
            if counted:
                counted.application, counted.deployment = self._routes[prefix].deployment
                counted.route = prefix
            return prefix
        if prefix := _longest_prefix(path, self._unavailable):
            if counted:
                counted.application, counted.route = self._unavailable[prefix].app, prefix
            raise RequestRejected(503, self._unavailable[prefix].text)
        raise RequestRejected(404, f"Path {path!r} not found. {ROUTES_PATH} lists the routes.")


def _forwarded(scope: Scope, keys: Iterable[str], prefix: str) -> tuple[dict[str, Any], bytes, str]:
    """Return the scope that a replica gets, the request's id, and the id of its model or ""."""
    forwarded = {key: scope[key] for key in keys}
    forwarded |= {"asgi": _ASGI, "root_path": scope["root_path"] + prefix.rstrip("/")}
    request_id, model_id = b"", ""
    for name, value in scope["headers"]:
        if name == REQUEST_ID:
            request_id = request_id or value
        elif name in _MODEL_ID_HEADERS:
            model_id = value.decode(errors="replace")
    if not request_id:
        request_id = str(uuid.uuid4()).encode()
        forwarded["headers"] = [*scope["headers"], (REQUEST_ID, request_id)]
    return forwarded, request_id, model_id


def _longest_prefix(path: str, prefixes: Iterable[str]) -> str | None:
    """Return the longest of the prefixes that match whole segments of the path, if any does."""
    matching = (each for each in prefixes if f"{path}/".startswith(f"{each.rstrip('/')}/"))
    return max(matching, key=len, default=None)


async def _send_proxy_response(response: Response, unread: RequestBody, send: Send) -> None:
    """Send a response of the proxy's own, and end it after discarding the request's body."""
    status, headers = response.status_code, response.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    await unread.discard()
    await send({"type": "http.response.body"})
