"""An HTTP client for the proxy, on loopback."""

import atexit
import contextlib
import http.client
import json
import socket
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage

    def json(self):
        assert self.status == 200, self
        return json.loads(self.text)


def free_port():
    """It stays bound, so the kernel gives it to no one else. A server may still listen on it."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


class Web:
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None, headers=None):
        """The open connection. A body makes it a POST, and an iterator as the body is chunked."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        return reply_of(self.send(path, body, headers))

    def text(self, path):
        """None unless it succeeds."""
        with contextlib.suppress(ConnectionError):
            reply = self.ask(path)
            return reply.text if reply.status == 200 else None


def reply_of(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.read().decode(), response.headers)
