"""What passes between the proxy and a replica."""

import pickle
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
    body: bytes | memoryview
    last: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """A large body arrives as a view of the object store, whose memory has a cap.

        A copy would stay in the proxy for as long as a slow client takes to read it.
        """
        return Chunk, (self.status, self.headers, pickle.PickleBuffer(self.body), self.last)
