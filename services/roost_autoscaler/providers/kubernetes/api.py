"""Calls to the Kubernetes API in one namespace, whose errors name the cause and the fix.

Objects stay JSON: the library's models would drop any field of a template that is newer than it.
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
_LONGEST_RETRY_AFTER_S = 5
_METHODS = {"create": "POST", "patch": "PATCH", "delete": "DELETE"}
_MAX_WORDS_CHARS = 700


class ObjectKind(NamedTuple):
    plural: str
    api_version: str = "v1"


PODS, EVENTS, SECRETS = ObjectKind("pods"), ObjectKind("events"), ObjectKind("secrets")
POD_GROUPS = ObjectKind("podgroups", "scheduling.volcano.sh/v1beta1")


class KubernetesError(ProviderError):
    """The API has answered with an error."""

    def __init__(self, message: str, code: int, status: Json) -> None:
        super().__init__(message)
        self.http_status, self.status = code, status

    @property
    def over_quota(self) -> bool:
        return "exceeded quota" in self.status.get("message", "")


class _Connection(NamedTuple):
    configuration: Configuration
    context: credentials.KubeContext
    client: RESTClientObject


class KubernetesApi:
    """It connects at its first call. With no namespace given, it takes that of its credentials."""

    def __init__(self, site: ProviderContext, namespace: str) -> None:
        self._site, self._namespace = site, namespace
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()

    async def context(self) -> credentials.KubeContext:
        return (await self._connect()).context

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            await _close(connection.client)

    async def get(self, kind: ObjectKind, name: str) -> Json | None:
        with _unless(HTTPStatus.NOT_FOUND):
            return await self._call("get", kind, name)
        return None

    async def create(self, kind: ObjectKind, body: Json, dry_run: bool = False) -> Json:
        return await self._call("create", kind, "", body, **_writing(dry_run))

    async def apply(self, kind: ObjectKind, body: Json, dry_run: bool = False) -> Json:
        """Create or update. The server removes what we set before, and now leave out."""
        name = body["metadata"]["name"]
        return await self._call("patch", kind, name, body, force="true", **_writing(dry_run))

    async def delete(self, kind: ObjectKind, name: str, uid: str = "", **options: Any) -> None:
        """With a uid, another object that has taken the name since is left alone."""
        body = options | ({"preconditions": {"uid": uid}} if uid else {})
        with _unless(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            await self._call("delete", kind, name, body)

    async def list_all(self, kind: ObjectKind, **selectors: str) -> tuple[list[Json], str]:
        """All of them as of now, and the resource version to watch from."""
        items: list[Json] = []
        query = selectors | {"limit": str(PAGE_SIZE)}
        while True:
            page = await self._call("list", kind, "", None, **query)
            items += page.get("items") or []
            if not (more := page["metadata"].get("continue")):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = more

    async def watch(self, kind: ObjectKind, version: str, **selectors: str) -> AsyncIterator[Json]:
        """Returns once the server has accepted the watch."""
        query = {"watch": "true", "resourceVersion": version, "allowWatchBookmarks": "true"}
        query |= selectors | {"timeoutSeconds": str(WATCH_S)}
        return self._lines(await self._respond("watch", kind, "", None, query))

    async def _lines(self, response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
        with contextlib.closing(response), self._reaching():
            async for line in response.content:
                yield json.loads(line)

    async def _call(
        self, verb: str, kind: ObjectKind, name: str, body: Json | None = None, **query: str
    ) -> Json:
        response = await self._respond(verb, kind, name, body, query)
        with self._reaching():
            return dict(json.loads(await response.read()))

    async def _respond(
        self, verb: str, kind: ObjectKind, name: str, body: Json | None, query: dict[str, str]
    ) -> aiohttp.ClientResponse:
        connection, renewed = await self._connect(), False
        for tries_left in reversed(range(_TRIES)):
            with self._reaching():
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
        words = _explain(code, status, verb, kind, self._namespace, connection.context)
        raise KubernetesError(words, code, status)

    async def _send(
        self,
        connection: _Connection,
        verb: str,
        kind: ObjectKind,
        name: str,
        body: Json | None,
        query: dict[str, str],
    ) -> aiohttp.ClientResponse:
        configuration: Any = connection.configuration
        client: Any = connection.client
        root = "apis" if "/" in kind.api_version else "api"
        parts = ["namespaces", self._namespace, kind.plural, *filter(None, [name])]
        path = "/".join(quote(part, safe="") for part in parts)
        headers = {"Accept": "application/json", "User-Agent": "roost-autoscaler"}
        headers |= {a["key"]: a["value"] for a in (await configuration.auth_settings()).values()}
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
        """A token from a plugin or a file runs out, and loading it again gives a new one."""
        async with self._connecting:
            if (old := self._connection) and old is not expired:
                return old
            pinned = old.context if old else credentials.pinned(self._site)
            configuration, context = await credentials.load(pinned)
            # Calls that are under way keep their client, unless its certificate has changed.
            same = old and old.configuration.cert_file == configuration.cert_file
            client = old.client if old and same else _client(configuration, context)
            self._connection = _Connection(configuration, context, client)
            self._namespace = self._namespace or context.namespace
            if old and not same:
                await _close(old.client)
            return self._connection

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if self._connection is None:
                raise ProviderError("the connection to Kubernetes is closed") from None
            configuration, context, _ = self._connection
            cause = "it does not answer" if isinstance(error, TimeoutError) else str(error)
            if isinstance(error, aiohttp.ClientConnectorError):
                cause = str(error.os_error)
            raise ProviderError(
                f"cannot reach the Kubernetes API at {configuration.host} ({cause}): see that it "
                f"is up, and that {context.title} has its address and certificate"
            ) from None


def _client(configuration: Configuration, context: credentials.KubeContext) -> RESTClientObject:
    try:
        return RESTClientObject(configuration)
    except OSError as error:
        raise ProviderError(
            f"cannot load the certificates of {context.title} ({error}): get new credentials"
        ) from None


async def _close(client: Any) -> None:
    await client.close()


def _writing(dry_run: bool) -> dict[str, str]:
    """Strictly, or a misspelt field of a template would be dropped in silence."""
    query = {"fieldManager": "roost", "fieldValidation": "Strict"}
    return query | {"dryRun": "All"} if dry_run else query


@contextlib.contextmanager
def _unless(*codes: int) -> Iterator[None]:
    try:
        yield
    except KubernetesError as refusal:
        if refusal.http_status not in codes:
            raise


def _status_in(content: bytes) -> Json:
    """A proxy, or a path that the server does not have, answers in plain text."""
    with contextlib.suppress(ValueError):
        if isinstance(status := json.loads(content), dict):
            return status
    return {"message": content.decode(errors="replace")}


def _retry_after_s(response: aiohttp.ClientResponse) -> float:
    asked = response.headers.get("Retry-After", "")
    return min(int(asked), _LONGEST_RETRY_AFTER_S) if asked.isdecimal() else 0.2


def _explain(
    code: int,
    status: Json,
    verb: str,
    kind: ObjectKind,
    namespace: str,
    context: credentials.KubeContext,
) -> str:
    words = " ".join(str(status.get("message", "")).split())[:_MAX_WORDS_CHARS].rstrip(".")
    fix = "See that the Kubernetes API is healthy"
    if code == HTTPStatus.UNAUTHORIZED:
        fix = f"Renew the credentials of {context.title}"
    elif code == HTTPStatus.FORBIDDEN and " cannot " in words and " resource " in words:
        # To apply an object that is not there yet is also to create it.
        needed = "create and patch" if verb == "patch" else verb
        fix = f"Grant {needed} on {kind.plural} in namespace {namespace}, with a Role"
    elif code == HTTPStatus.FORBIDDEN and "exceeded quota" in words:
        fix = f"Raise that ResourceQuota, or end other pods in namespace {namespace}"
    elif code == HTTPStatus.NOT_FOUND and (status.get("details") or {}).get("kind") == "namespaces":
        fix = f"Run `kubectl create namespace {namespace}`, or change metadata.namespace"
    elif code == HTTPStatus.NOT_FOUND and kind is POD_GROUPS:
        fix = "It has no PodGroup CRD: install Volcano, or remove the manifest's labels for it"
    elif "volcano.sh" in words and "denied the request" in words and "queue" in words:
        fix = "Create or open that queue in Volcano, or change the label volcano.sh/queue-name"
    elif code == HTTPStatus.TOO_MANY_REQUESTS:
        fix = "It is throttling Roost: give this account a larger share with a FlowSchema"
    elif code < HTTPStatus.INTERNAL_SERVER_ERROR and verb in ("create", "patch"):
        part = "the group's pod template" if kind is PODS else "the manifest's metadata"
        fix = f"Correct {part}, or the policy that refuses it"
    return f"Kubernetes would not {verb} {kind.plural} ({code}): {words}. {fix}"
