"""Checks each request before it reaches a route, and adds security headers to each response.

A request must name a known host, come from no other site's page, carry the read-only key or the
cluster's token, and only read. A link with the key signs a browser in with a cookie. Ray's Jobs API
is the exception: it runs code and shows secrets, so it takes only the token.
"""

import asyncio
import hmac
from collections import Counter
from http import HTTPStatus

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from roost.state_dir.dashboard_key import KEY_PARAMETER, LINK_COMMAND, cookie_name, read_only_key
from roost.state_dir.folder import TOKEN
from roost_dashboard.allowed_hosts import AllowedHosts
from roost_dashboard.errors import HttpError
from roost_dashboard.ray_jobs.routes import PATH_PREFIXES

MAX_OPEN_REQUESTS = 256
_COOKIE_LIFETIME_S = 30 * 24 * 3600
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
_HOW_TO_SIGN_IN = (
    "Open the link that `{}` prints where the {} runs. A program sends the key "
    "in that link as `Authorization: Bearer KEY`."
)
_HOW_TO_GIVE_TOKEN = (
    "Send it as `Authorization: Bearer TOKEN`. For Ray's client, set RAY_AUTH_MODE=token, and "
    f"RAY_AUTH_TOKEN to the content of the `{TOKEN.file}` file in the cluster's state directory."
)


class RequestGuard:
    """The ASGI middleware that wraps the whole dashboard."""

    def __init__(self, app: ASGIApp, token: str, hosts: AllowedHosts, of_ray: bool = False) -> None:
        self._app, self._hosts = app, hosts
        self._how_to_sign_in = _HOW_TO_SIGN_IN.format(LINK_COMMAND, "cluster")
        if of_ray:
            self._how_to_sign_in = _HOW_TO_SIGN_IN.format(
                f"{LINK_COMMAND} --ray ADDRESS", "dashboard"
            )
        self._token_paths = () if of_ray else PATH_PREFIXES
        self._token, self._key, self._cookie = token, read_only_key(token), cookie_name(token)
        # By ASGI's type of scope, so that WebSockets, which last long, cannot crowd out the page.
        self._open_requests = Counter[str]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            started = True
            if message["type"].endswith("http.response.start"):
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        request = HTTPConnection(scope)
        try:
            responder = self._admit(request)
        except HttpError as error:
            responder = _error_response(request, error)
        self._open_requests[scope["type"]] += 1
        try:
            await responder(scope, receive, send_with_headers)
        except asyncio.CancelledError:
            # Only the end of the process cancels a request, and uvicorn would log it as a crash.
            if not started:
                stopping = HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "the dashboard is stopping")
                await stopping.response()(scope, receive, send_with_headers)
        finally:
            self._open_requests[scope["type"]] -= 1

    def _admit(self, request: HTTPConnection) -> ASGIApp:
        """Return what answers the request: the application or a redirect. Raises `HttpError`."""
        self._check_host_and_origin(request)
        if request.scope["path"].startswith(self._token_paths):
            self._check_token(request)
        elif redirect := self._admit_viewer(request):
            return redirect
        if self._open_requests[request.scope["type"]] >= MAX_OPEN_REQUESTS:
            message = f"{MAX_OPEN_REQUESTS} requests are open, which is the limit"
            raise HttpError(HTTPStatus.TOO_MANY_REQUESTS, message)
        return self._app

    def _check_token(self, request: HTTPConnection) -> None:
        if _matches_any(_bearer(request), self._token):
            return
        if self._is_signed_in(request):
            message = "the read-only key cannot use the Jobs API, which needs the cluster's token"
            raise HttpError(HTTPStatus.FORBIDDEN, f"{message}. {_HOW_TO_GIVE_TOKEN}")
        message = f"the Jobs API needs this cluster's token. {_HOW_TO_GIVE_TOKEN}"
        raise HttpError(HTTPStatus.UNAUTHORIZED, message)

    def _admit_viewer(self, request: HTTPConnection) -> Response | None:
        """Raise `HttpError` unless the request may read. Return a redirect if it signs in."""
        # A WebSocket has no method.
        only_reads = request.scope.get("method") in ("GET", "HEAD")
        signs_in = (
            only_reads and request.scope["path"] == "/" and KEY_PARAMETER in request.query_params
        )
        if signs_in and _matches_any(request.query_params[KEY_PARAMETER], self._key):
            return self._sign_in(request)
        if not self._is_signed_in(request):
            problem = "this link is not for this cluster" if signs_in else "you are not signed in"
            raise HttpError(HTTPStatus.UNAUTHORIZED, f"{problem}. {self._how_to_sign_in}")
        if not only_reads:
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, "the dashboard only reads: use GET")
        return _redirect_without_key(request) if signs_in else None

    def _check_host_and_origin(self, request: HTTPConnection) -> None:
        """Raise a 403 unless the Host header, and the Origin if there is one, are allowed."""
        host = request.headers.get("host", "")
        if not self._hosts.accepts_host(host):
            raise HttpError(
                HTTPStatus.FORBIDDEN,
                f"the dashboard does not answer to the name {host[:100]!r}: use its IP address, or "
                "start it with --allow-host and that name",
            )
        origin = request.headers.get("origin")
        if origin is not None and not self._hosts.accepts_origin(origin, host):
            raise HttpError(
                HTTPStatus.FORBIDDEN,
                f"a page from {origin[:100]!r} may not read the dashboard. If that is its own "
                "proxy, start it with --allow-host and that name.",
            )

    def _is_signed_in(self, request: HTTPConnection) -> bool:
        if _matches_any(_bearer(request), self._key, self._token):
            return True
        return _matches_any(request.cookies.get(self._cookie, ""), self._key)

    def _sign_in(self, request: HTTPConnection) -> Response:
        """Set the cookie, and redirect to the same URL without its key."""
        response = _redirect_without_key(request)
        schemes = request.scope["scheme"], request.headers.get("x-forwarded-proto")
        # SameSite=Strict would withhold the cookie from the redirect when the link is clicked on
        # another site.
        response.set_cookie(
            self._cookie,
            self._key,
            max_age=_COOKIE_LIFETIME_S,
            secure="https" in schemes,
            httponly=True,
            samesite="lax",
        )
        return response


def _bearer(request: HTTPConnection) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def _matches_any(given: str, *secrets: str) -> bool:
    """True if `given` is one of the secrets. Each comparison takes constant time."""
    return any(hmac.compare_digest(given.encode(), secret.encode()) for secret in secrets)


def _redirect_without_key(request: HTTPConnection) -> Response:
    """Return a redirect that takes the key out of the browser's address bar.

    Its target is relative, as a proxy may add to the path.
    """
    query = request.url.remove_query_params(KEY_PARAMETER).query
    return RedirectResponse(f"./?{query}" if query else "./", HTTPStatus.SEE_OTHER)


def _error_response(request: HTTPConnection, error: HttpError) -> Response:
    """Return an error as JSON, or as a sentence if a person opened the URL in a browser."""
    response = error.response()
    if "text/html" not in request.headers.get("accept", ""):
        return response
    headers = {k: v for k, v in response.headers.items() if not k.startswith("content-")}
    return PlainTextResponse(f"Roost: {error}\n", error.status, headers)
