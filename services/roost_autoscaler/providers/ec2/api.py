"""Makes the EC2 provider's calls to AWS, in threads, with timeouts and bounded retries."""

import asyncio
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import boto3
from botocore import xform_name
from botocore.client import BaseClient
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from roost_autoscaler.providers.ec2.errors import NO_REGION_FIX, Ec2Error, ErrorKind, explain
from roost_autoscaler.providers.interface import ProviderError

Json = dict[str, Any]
_Service = Literal["ec2", "sts"]

FIRST_PAUSE_S = 0.5
MAX_PAUSE_S = 10.0
CONNECT_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 20.0
# The most that DescribeInstances allows. EC2 may send fewer, or none, and still have more.
PAGE_SIZE = 1000

_TRIES = {ErrorKind.THROTTLED: 8, ErrorKind.NOT_YET_KNOWN: 8, ErrorKind.UNANSWERED: 3}
# While other calls get through, a throttled call is only waiting its turn. Its count of tries is
# capped at this, so that it neither fails nor pauses so long that newer calls keep overtaking it.
_TRIES_WHILE_OTHERS_PASS = 2
_MAX_PAGES = 1000
_THREADS = 8


class Ec2Api:
    """A client for EC2 in one region, and for the one call to STS. It connects on first use."""

    def __init__(self, region: object) -> None:
        self._region = region
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="ec2")
        self._lock = threading.Lock()
        self._clients: dict[str, BaseClient] = {}
        # How many calls got past throttling, by action, as EC2 limits each action's rate
        # separately.
        self._unthrottled: Counter[str] = Counter()

    async def call(self, action: str, parameters: Json, *, retry: bool = True) -> Json:
        """Call an action, or raise `Ec2Error`. A retry repeats the request and its token."""
        tries: Counter[ErrorKind] = Counter()
        unthrottled = self._unthrottled[action]
        while True:
            try:
                return await self._call_once(action, parameters)
            except Ec2Error as error:
                tries[error.kind] += 1
                if not retry or tries[error.kind] >= _TRIES.get(error.kind, 1):
                    raise
                pause_s = min(FIRST_PAUSE_S * 2 ** (tries[error.kind] - 1), MAX_PAUSE_S)
            if unthrottled != self._unthrottled[action]:
                unthrottled = self._unthrottled[action]
                tries[ErrorKind.THROTTLED] = min(
                    tries[ErrorKind.THROTTLED], _TRIES_WHILE_OTHERS_PASS
                )
            await asyncio.sleep(random.uniform(pause_s / 2, pause_s))

    async def list_all(self, action: str, key: str, parameters: Json) -> list[Json]:
        """Return the items under `key` from every page of an action's answer."""
        items: list[Json] = []
        for _ in range(_MAX_PAGES):
            page = await self.call(action, parameters)
            items += page.get(key, [])
            if not page.get("NextToken"):
                return items
            parameters = parameters | {"NextToken": page["NextToken"]}
        raise ProviderError(f"EC2's answer to {action} did not end after {_MAX_PAGES} pages")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for client in list(self._clients.values()):
            client.close()

    async def _call_once(self, action: str, parameters: Json) -> Json:
        loop = asyncio.get_running_loop()
        try:
            answer = await loop.run_in_executor(self._threads, self._send, action, parameters)
        except Ec2Error as error:
            if error.kind is ErrorKind.NO_CAPACITY:
                self._unthrottled[action] += 1
            raise
        self._unthrottled[action] += 1
        return answer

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
