"""Calls the Kubernetes API in one namespace, so that each failure names the problem and its fix.

Objects stay JSON, as the library's models would drop any field that is newer than the library.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject

from roost_autoscaler.providers.interface import ProviderContext, ProviderError
from roost_autoscaler.providers.kubernetes import credentials
from roost_autoscaler.providers.kubernetes.names import Json

PAGE_SIZE = 500
# The server ends each watch after this long, so one that outlasts it has a dead connection.
WATCH_S = 20
WATCH_MARGIN_S = 5
_CALL_TIMEOUT_S = 20
_TRIES = 4
_MAX_RETRY_AFTER_S = 5
_METHODS = {"create": "POST", "patch": "PATCH", "delete": "DELETE"}
_MAX_MESSAGE_CHARS = 700


class ObjectKind(NamedTuple):
    """A kind of Kubernetes object, as the API's paths name it."""

    plural: str
    api_version: str = "v1"


PODS, EVENTS, SECRETS = ObjectKind("pods"), ObjectKind("events"), ObjectKind("secrets")
POD_GROUPS = ObjectKind("podgroups", "scheduling.volcano.sh/v1beta1")


class KubernetesError(ProviderError):
    """The API has answered with an error. `status` is the Status object that it sent."""

    def __init__(self, message: str, code: int, status: Json) -> None:
        super().__init__(message)
        self.http_status, self.status = code, status

    @property
    def over_quota(self) -> bool:
        """True if a ResourceQuota refused the call. Only the message says so: there is no code."""
        return "exceeded quota" in self.status.get("message", "")


class _Connection(NamedTuple):
    """Loaded credentials, and the HTTP client that uses them."""

    configuration: Configuration
    kube_context: credentials.KubeContext
    client: RESTClientObject


class KubernetesApi:
    """A client for one namespace, by default that of its credentials. It connects on first use."""

    def __init__(self, provider_context: ProviderContext, namespace: str) -> None:
        self._provider_context, self._namespace = provider_context, namespace
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()

    async def kube_context(self) -> credentials.KubeContext:
        return (await self._connect()).kube_context

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            await _close(connection.client)

    async def get(self, kind: ObjectKind, name: str) -> Json | None:
        with _ignoring(HTTPStatus.NOT_FOUND):
            return await self._call("get", kind, name)
        return None

    async def create(self, kind: ObjectKind, body: Json, dry_run: bool = False) -> Json:
        return await self._call("create", kind, "", body, **_write_query(dry_run))

    async def apply(self, kind: ObjectKind, body: Json, dry_run: bool = False) -> Json:
        """Create or update an object. The server removes fields that we set before and now omit."""
        name = body["metadata"]["name"]
        return await self._call("patch", kind, name, body, force="true", **_write_query(dry_run))

    async def delete(self, kind: ObjectKind, name: str, uid: str = "", **options: Any) -> None:
        """Delete an object if it exists. With a uid, a newer object of that name is left alone."""
        body = dict(options)
        if uid:
            body["preconditions"] = {"uid": uid}
        with _ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            await self._call("delete", kind, name, body)

    async def list_all(self, kind: ObjectKind, **selectors: str) -> tuple[list[Json], str]:
        """Return every matching object, and the resource version to watch from."""
        items: list[Json] = []
        query = selectors | {"limit": str(PAGE_SIZE)}
        while True:
            page = await self._call("list", kind, "", None, **query)
            items += page.get("items") or []
            if not (continue_token := page["metadata"].get("continue")):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = continue_token

    async def watch(self, kind: ObjectKind, version: str, **selectors: str) -> AsyncIterator[Json]:
        """Start a watch, and return its events once the server has accepted it."""
        query = {"watch": "true", "resourceVersion": version, "allowWatchBookmarks": "true"}
        query |= selectors | {"timeoutSeconds": str(WATCH_S)}
        return self._watch_events(await self._request("watch", kind, "", None, query))

    async def _watch_events(self, response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
        with contextlib.closing(response), self._network_errors():
            async for line in response.content:
                yield json.loads(line)

    async def _call(
        self, verb: str, kind: ObjectKind, name: str, body: Json | None = None, **query: str
    ) -> Json:
        response = await self._request(verb, kind, name, body, query)
        with self._network_errors():
            return dict(json.loads(await response.read()))

    async def _request(
        self, verb: str, kind: ObjectKind, name: str, body: Json | None, query: dict[str, str]
    ) -> aiohttp.ClientResponse:
        """Send a request and return its successful response, or raise `KubernetesError`.

        It renews expired credentials once, and retries when throttled or when a create loses a
        race.
        """
        connection, renewed = await self._connect(), False
        for tries_left in reversed(range(_TRIES)):
            with self._network_errors():
                response = await self._send(connection, verb, kind, name, body, query)
                if response.ok:
                    return response
                code, status = response.status, _status_in(await response.read())
            # A create that loses a race for the namespace's quota record is a conflict.
            raced = verb == "create" and status.get("reason") == "Conflict"
            if code == HTTPStatus.UNAUTHORIZED and not renewed:
                connection, renewed = await self._connect(expired=connection), True
            elif tries_left and (raced or code == HTTPStatus.TOO_MANY_REQUESTS):
                await asyncio.sleep(_retry_after_s(response))
            else:
                break
        text = _explain(code, status, verb, kind, self._namespace, connection.kube_context)
        raise KubernetesError(text, code, status)

    async def _send(
        self,
        connection: _Connection,
        verb: str,
        kind: ObjectKind,
        name: str,
        body: Json | None,
        query: dict[str, str],
    ) -> aiohttp.ClientResponse:
        """Send one request to the API server, and return its response with the body unread."""
        configuration: Any = connection.configuration
        client: Any = connection.client
        root = "apis" if "/" in kind.api_version else "api"
        parts = ["namespaces", self._namespace, kind.plural]
        if name:
            parts.append(name)
        path = "/".join(quote(part, safe="") for part in parts)
        headers = {"Accept": "application/json", "User-Agent": "roost-autoscaler"}
        for setting in (await configuration.auth_settings()).values():
            headers[setting["key"]] = setting["value"]
        if verb == "patch":
            headers["Content-Type"] = "application/apply-patch+yaml"
        response: aiohttp.ClientResponse = await client.request(
            _METHODS.get(verb, "GET"),
            f"{configuration.host}/{root}/{kind.api_version}/{path}",
            query_params=query,
            headers=headers,
            body=body,
            _preload_content=False,
            _request_timeout=WATCH_S + WATCH_MARGIN_S if verb == "watch" else _CALL_TIMEOUT_S,
        )
        return response

    async def _connect(self, expired: _Connection | None = None) -> _Connection:
        """Return the connection, loading the credentials again if it is the `expired` one.

        A token from a plugin or a file runs out. When several calls find that at once, the first
        renews it, and the others get the new connection.
        """
        async with self._connecting:
            if (old := self._connection) and old is not expired:
                return old
            pinned = old.kube_context if old else credentials.pinned(self._provider_context)
            configuration, kube_context = await credentials.load(pinned)
            # Calls that are under way keep their client, unless its certificate has changed.
            same = old and old.configuration.cert_file == configuration.cert_file
            client = old.client if old and same else _client(configuration, kube_context)
            self._connection = _Connection(configuration, kube_context, client)
            self._namespace = self._namespace or kube_context.namespace
            if old and not same:
                await _close(old.client)
            return self._connection

    @contextlib.contextmanager
    def _network_errors(self) -> Iterator[None]:
        """Turn a failure to reach the API, or to parse its answer, into a `ProviderError`."""
        try:
            yield
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if self._connection is None:
                raise ProviderError("the connection to Kubernetes is closed") from None
            configuration, kube_context, _ = self._connection
            problem = "it does not answer" if isinstance(error, TimeoutError) else str(error)
            if isinstance(error, aiohttp.ClientConnectorError):
                problem = str(error.os_error)
            raise ProviderError(
                f"cannot reach the Kubernetes API at {configuration.host} ({problem}): see that it "
                f"is up, and that {kube_context.title} has its address and certificate"
            ) from None


def _client(
    configuration: Configuration, kube_context: credentials.KubeContext
) -> RESTClientObject:
    try:
        return RESTClientObject(configuration)
    except OSError as error:
        raise ProviderError(
            f"cannot load the certificates of {kube_context.title} ({error}): get new credentials"
        ) from None


async def _close(client: Any) -> None:
    await client.close()


def _write_query(dry_run: bool) -> dict[str, str]:
    """Return the query for a write. It is strict, or a misspelt field would be dropped silently."""
    query = {"fieldManager": "roost", "fieldValidation": "Strict"}
    return query | {"dryRun": "All"} if dry_run else query


@contextlib.contextmanager
def _ignoring(*codes: int) -> Iterator[None]:
    """Suppress a `KubernetesError` that has one of these HTTP statuses."""
    try:
        yield
    except KubernetesError as error:
        if error.http_status not in codes:
            raise


def _status_in(content: bytes) -> Json:
    """Parse an error's body. A proxy, or a path that the server lacks, answers in plain text."""
    with contextlib.suppress(ValueError):
        if isinstance(status := json.loads(content), dict):
            return status
    return {"message": content.decode(errors="replace")}


def _retry_after_s(response: aiohttp.ClientResponse) -> float:
    asked = response.headers.get("Retry-After", "")
    return min(int(asked), _MAX_RETRY_AFTER_S) if asked.isdecimal() else 0.2


def _explain(
    code: int,
    status: Json,
    verb: str,
    kind: ObjectKind,
    namespace: str,
    kube_context: credentials.KubeContext,
) -> str:
    """Return the message for a refused call, with a fix.

    RBAC, quotas and Volcano's webhook have no codes of their own, so their text chooses the fix.
    """
    text = " ".join(str(status.get("message", "")).split())[:_MAX_MESSAGE_CHARS].rstrip(".")
    fix = "See that the Kubernetes API is healthy"
    if code == HTTPStatus.UNAUTHORIZED:
        fix = f"Renew the credentials of {kube_context.title}"
    elif code == HTTPStatus.FORBIDDEN and " cannot " in text and " resource " in text:
        # To apply an object that is not there yet is also to create it.
        needed = "create and patch" if verb == "patch" else verb
        fix = f"Grant {needed} on {kind.plural} in namespace {namespace}, with a Role"
    elif code == HTTPStatus.FORBIDDEN and "exceeded quota" in text:
        fix = f"Raise that ResourceQuota, or end other pods in namespace {namespace}"
    elif code == HTTPStatus.NOT_FOUND and (status.get("details") or {}).get("kind") == "namespaces":
        fix = f"Run `kubectl create namespace {namespace}`, or change metadata.namespace"
    elif code == HTTPStatus.NOT_FOUND and kind is POD_GROUPS:
        fix = "It has no PodGroup CRD: install Volcano, or remove the manifest's labels for it"
    elif "volcano.sh" in text and "denied the request" in text and "queue" in text:
        fix = "Create or open that queue in Volcano, or change the label volcano.sh/queue-name"
    elif code == HTTPStatus.TOO_MANY_REQUESTS:
        fix = "It is throttling Roost: give this account a larger share with a FlowSchema"
    elif code < HTTPStatus.INTERNAL_SERVER_ERROR and verb in ("create", "patch"):
        part = "the group's pod template" if kind is PODS else "the manifest's metadata"
        fix = f"Correct {part}, or the policy that refuses it"
    return f"Kubernetes would not {verb} {kind.plural} ({code}): {text}. {fix}"
