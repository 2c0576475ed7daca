"""An HTTP client for a dashboard, which follows no redirect and keeps no cookie."""

import gzip
import json
from http.client import HTTPConnection, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tests.support.waiting import wait_until


class Reply(NamedTuple):
    """An HTTP response that has been read whole."""

    status: int
    headers: Any
    text: str

    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        return self.json()["error"]


class Viewer:
    """A client of one dashboard, which sends `secret` as its bearer token."""

    def __init__(self, url, secret=None, tls=None):
        self.url, self.place, self._tls = url, urlsplit(url).netloc, tls
        self._headers = {"Authorization": f"Bearer {secret}"} if secret else {}

    def send(self, path, method="GET", body=None, **headers):
        """Send a request, and return the connection with the reply unread."""
        if self._tls:
            connection = HTTPSConnection(self.place, timeout=60, context=self._tls)
        else:
            connection = HTTPConnection(self.place, timeout=60)
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, body, headers=self._headers | named)
        return connection

    def get(self, path, method="GET", body=None, **headers):
        return read(self.send(path, method, body, **headers))

    def ask(self, path):
        """GET `path` until the reply is not a 503, which a stall on a busy machine can cause."""
        return wait_until(lambda: (reply := self.get(path)).status != 503 and reply)

    def answers(self):
        """True if the dashboard serves a status."""
        try:
            return self.get("/api/status").status == 200
        except OSError:
            return False


def read(connection):
    try:
        response = connection.getresponse()
        body = response.read()
    finally:
        connection.close()
    if response.headers["content-encoding"] == "gzip":
        body = gzip.decompress(body)
    return Reply(response.status, response.headers, body.decode())
