"""Makes the provider's calls to Compute Engine, through google-cloud-compute."""

import functools
import itertools
import os
import threading
from typing import Any

import google.auth
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError
from google.cloud import compute_v1
from google.protobuf.json_format import ParseError

from roost_autoscaler.providers.cloud.calls import MAX_PAGES, CloudCalls, Json
from roost_autoscaler.providers.cloud.errors import CloudError, ErrorKind
from roost_autoscaler.providers.gce.errors import ENDPOINT_VARIABLE, explain
from roost_autoscaler.providers.interface import ProviderError

TIMEOUT_S = 20.0

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# The library's plain `insert` and `delete` wrap the operation in a future that polls by itself.
_METHODS = {"insert": "insert_unary", "delete": "delete_unary"}


def endpoint() -> str:
    """Return the API's address. The variable is gcloud's, whose value ends in /compute/v1/."""
    named = os.environ.get(ENDPOINT_VARIABLE, "").rstrip("/").removesuffix("/compute/v1")
    return named or "https://compute.googleapis.com"


class GceApi:
    """A client for Compute Engine in one project. It finds its credentials at first use."""

    def __init__(self, project: object) -> None:
        # If the file names no project, this is empty until a call has found the credentials'.
        self.project = str(project or "")
        self._calls = CloudCalls()
        self._lock = threading.Lock()
        self._credentials: Credentials | None = None
        self._clients: dict[str, Any] = {}

    async def call(self, action: str, *, retry: bool = True, **fields: object) -> Any:
        """Return the answer to an action such as zone_operations.get, or raise `CloudError`.

        `fields` are those of its request, but for the project. A list's answer is all its pages.
        """
        send = functools.partial(self._send, action, fields)
        return await self._calls.call(action, send, retry=retry)

    async def find(self, action: str, **fields: object) -> Any:
        """Return the answer to an action, or None if what it asks about does not exist."""
        try:
            return await self.call(action, retry=True, **fields)
        except CloudError as error:
            if error.kind is ErrorKind.NOT_FOUND:
                return None
            raise

    def close(self) -> None:
        self._calls.close()
        for client in list(self._clients.values()):
            client.transport.close()

    def _send(self, action: str, fields: Json) -> Any:
        """Make one blocking call. This runs in a thread."""
        resource, method = action.split(".")
        try:
            call = getattr(self._client(resource), _METHODS.get(method, method))
            # The library's own retries are off, as they would go on for ten minutes.
            answer = call({"project": self.project} | fields, retry=None, timeout=TIMEOUT_S)
            if not method.endswith("list"):
                return answer
            pages = list(itertools.islice(answer.pages, MAX_PAGES))
        # The errors of requests, which carries the calls, are `OSError`.
        except (GoogleAPICallError, GoogleAuthError, OSError, ParseError) as raised:
            error = explain(action, raised)
        else:
            if pages[-1].next_page_token:
                raise ProviderError(f"the answer to {action} did not end after {MAX_PAGES} pages")
            return pages
        if error.kind is ErrorKind.CREDENTIALS:
            # A client keeps the credentials that it first found, and a new one finds renewed ones.
            with self._lock:
                self._credentials = None
                self._clients.clear()
        raise error

    def _client(self, resource: str) -> Any:
        """Return the library's client for a kind of resource, making it at first use."""
        with self._lock:
            if self._credentials is None:
                credentials, project = google.auth.default(_SCOPES)
                if not (self.project or project):
                    raise ProviderError(
                        "neither the cluster file nor the credentials name a project. "
                        "Set provider.project_id"
                    )
                self._credentials, self.project = credentials, self.project or str(project)
            if resource not in self._clients:
                client = getattr(compute_v1, f"{resource.title().replace('_', '')}Client")
                self._clients[resource] = client(
                    credentials=self._credentials, client_options={"api_endpoint": endpoint()}
                )
            return self._clients[resource]
