"""Makes the EC2 provider's calls to AWS, in threads, with timeouts and bounded retries."""

import functools
import threading
from typing import Literal

import boto3
from botocore import xform_name
from botocore.client import BaseClient
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from roost_autoscaler.providers.cloud.calls import MAX_PAGES, CloudCalls, Json
from roost_autoscaler.providers.cloud.errors import ErrorKind
from roost_autoscaler.providers.ec2.errors import NO_REGION_FIX, explain
from roost_autoscaler.providers.interface import ProviderError

_Service = Literal["ec2", "sts"]

CONNECT_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 20.0


class Ec2Api:
    """A client for EC2 in one region, and for the one call to STS. It connects on first use."""

    def __init__(self, region: object) -> None:
        self._region = region
        self._calls = CloudCalls()
        self._lock = threading.Lock()
        self._clients: dict[str, BaseClient] = {}

    async def call(self, action: str, parameters: Json, *, retry: bool = True) -> Json:
        """Call an action, or raise `CloudError`. A retry repeats the request and its token."""
        send = functools.partial(self._send, action, parameters)
        return await self._calls.call(action, send, retry=retry)

    async def list_all(
        self, action: str, key: str, parameters: Json, *, retry: bool = True
    ) -> list[Json]:
        """Return the items under `key` from every page of an action's answer."""
        items: list[Json] = []
        for _ in range(MAX_PAGES):
            page = await self.call(action, parameters, retry=retry)
            items += page.get(key, [])
            if not page.get("NextToken"):
                return items
            parameters = parameters | {"NextToken": page["NextToken"]}
        raise ProviderError(f"EC2's answer to {action} did not end after {MAX_PAGES} pages")

    def close(self) -> None:
        self._calls.close()
        for client in list(self._clients.values()):
            client.close()

    def _send(self, action: str, parameters: Json) -> Json:
        """Make one blocking call. This runs in the thread pool."""
        service: _Service = "sts" if action == "GetCallerIdentity" else "ec2"
        try:
            return dict(getattr(self._client(service), xform_name(action))(**parameters))
        except (BotoCoreError, ClientError, ResponseParserError) as raised:
            error = explain(f"{service}:{action}", raised)
        if error.kind is ErrorKind.CREDENTIALS:
            # A client keeps the keys that it first found, and a new one finds renewed ones.
            with self._lock:
                self._clients.clear()
        raise error

    def _client(self, service: _Service) -> BaseClient:
        """Return the boto3 client for a service, making it at first use."""
        # The region is never taken from the environment, which may name another by the time of
        # `roost down`.
        if not self._region:
            raise ProviderError(f"the cluster file names no region. {NO_REGION_FIX}")
        with self._lock:
            if service not in self._clients:
                config = Config(
                    connect_timeout=CONNECT_TIMEOUT_S,
                    read_timeout=READ_TIMEOUT_S,
                    # botocore's own retries are off. They would ask a sold-out zone again, as that
                    # error has a status of 500.
                    retries={"total_max_attempts": 1, "mode": "standard"},
                )
                session = boto3.Session(region_name=str(self._region))
                try:
                    self._clients[service] = session.client(service, config=config)
                except ValueError as error:
                    fix = "Check provider.region and AWS_ENDPOINT_URL"
                    raise ProviderError(f"cannot call EC2: {error}. {fix}") from None
            return self._clients[service]


def filters(wanted: dict[str, str]) -> Json:
    """Return the `Filters` parameter that matches each name to one value."""
    return {"Filters": [{"Name": name, "Values": [value]} for name, value in wanted.items()]}
