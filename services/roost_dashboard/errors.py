"""Defines `HttpError`, with which any part of the dashboard ends a request that has failed."""

from http import HTTPStatus

from starlette.responses import JSONResponse

from roost.system.errors import ClusterError


class HttpError(ClusterError):
    """A failed request's HTTP status, with a message for the viewer."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status

    def response(self) -> JSONResponse:
        return JSONResponse({"error": str(self)}, self.status, _HEADERS_BY_STATUS.get(self.status))


_HEADERS_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.METHOD_NOT_ALLOWED: {"allow": "GET, HEAD"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": "1"},
}
