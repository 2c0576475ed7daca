"""An HTTP client for the proxy, on loopback."""

import atexit
import contextlib
import http.client
import json
import socket
from typing import NamedTuple


class Reply(NamedTuple):
    """An HTTP response that has been read whole."""

    status: int
    text: str
    headers: http.client.HTTPMessage

    def json(self):
        assert self.status == 200, self
        return json.loads(self.text)


def free_port():
    """Return a port that stays bound, so no one else gets it. A server may still listen on it."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


class Web:
    """Sends requests to the proxy on one port."""

    def __init__(self, port):
        self.port = port

    def send(self, path, body=None, headers=None):
        """Send a request, and return its open connection.

        A body makes it a POST, and an iterator as the body is sent chunked.
        """
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        return reply_of(self.send(path, body, headers))

    def text(self, path):
        """Return the text of a GET, or None unless it succeeds."""
        with contextlib.suppress(ConnectionError):
            reply = self.ask(path)
            return reply.text if reply.status == 200 else None


def reply_of(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.read().decode(), response.headers)
