"""The HTTP request that the proxy sends to a replica, and the chunks that come back."""

import pickle
from typing import Any, NamedTuple

Headers = list[tuple[bytes, bytes]]


class HttpRequest(NamedTuple):
    """An HTTP request with its whole body."""

    # An ASGI scope, whose root_path ends with the route prefix.
    scope: dict[str, Any]
    body: bytes


class ResponseChunk(NamedTuple):
    """The next part of a response. Only the first has a status and headers."""

    status: int
    headers: Headers
    body: bytes | memoryview
    last: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the body as a buffer, so that a large one arrives as a view of the object store.

        That store's memory has a cap. A copy would stay in the proxy for as long as a slow client
        takes to read it.
        """
        return ResponseChunk, (self.status, self.headers, pickle.PickleBuffer(self.body), self.last)
