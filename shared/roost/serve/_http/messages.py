"""What passes between the proxy and a replica."""

from typing import Any, NamedTuple

Headers = list[tuple[bytes, bytes]]


class HttpRequest(NamedTuple):
    # An ASGI scope, whose root_path ends with the route prefix.
    scope: dict[str, Any]
    body: bytes


class Chunk(NamedTuple):
    """The next part of a response. Only the first has a status and headers."""

    status: int
    headers: Headers
    body: bytes
    last: bool
