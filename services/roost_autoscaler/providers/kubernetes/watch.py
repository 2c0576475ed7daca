"""Keeps the provider's view of a cluster's pods current: it lists them once, and then watches."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import structlog

from roost.system.concurrency import backoff_delays
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes.api import PODS, KubernetesApi
from roost_autoscaler.providers.kubernetes.names import Json

_FIRST_RETRY_S, _MAX_RETRY_S = 0.25, 5.0
# A watch that ends sooner than this is not renewed, or a proxy that ends each at once would cause a
# busy loop.
_SHORTEST_WATCH_S = 1.0

log = structlog.get_logger()


class PodWatch:
    """A cache of the pods that match a selector. `on_deleted` is given a pod's last state.

    It answers from memory only while its watch runs. After any break it lists the pods again.
    """

    def __init__(
        self, api: KubernetesApi, selector: str, on_deleted: Callable[[Json], None]
    ) -> None:
        self._api, self._selector, self._on_deleted = api, selector, on_deleted
        self._pods: dict[str, Json] = {}
        # Pods that the API has shown us by other calls, and that the watch has yet to show.
        self._expected: dict[str, Json] = {}
        self._watching: asyncio.Task[None] | None = None
        self._listing = asyncio.Lock()
        self._retries = backoff_delays(_FIRST_RETRY_S, _MAX_RETRY_S)
        self._error, self._retry_at_s = "", 0.0

    async def pods(self) -> list[Json]:
        async with self._listing:
            if self._watching is None or self._watching.done():
                await self._start()
        return list((self._expected | self._pods).values())

    def expect(self, pod: Json) -> None:
        """Count a pod that another call has returned, unless the watch has shown it already."""
        if _uid(pod) not in self._pods:
            self._expected[_uid(pod)] = pod

    def forget(self, name: str) -> None:
        """Drop a pod that the API has said does not exist."""
        for known in (self._pods, self._expected):
            for uid in [uid for uid, pod in known.items() if pod["metadata"]["name"] == name]:
                del known[uid]

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])

    async def _start(self) -> None:
        """List the pods and start the watch. During a back-off, raise the last error again."""
        if time.monotonic() < self._retry_at_s:
            raise ProviderError(self._error)
        # A pod that is made while the list is read may be missing from it, and stays expected.
        made_before = set(self._expected)
        try:
            pods, version = await self._api.list_all(PODS, labelSelector=self._selector)
            changes = await self._api.watch(PODS, version, labelSelector=self._selector)
        except ProviderError as error:
            self._error, self._retry_at_s = str(error), time.monotonic() + next(self._retries)
            raise
        self._retries = backoff_delays(_FIRST_RETRY_S, _MAX_RETRY_S)
        self._pods = {}
        for uid in made_before:
            self._expected.pop(uid, None)
        for pod in pods:
            self._apply_change("ADDED", pod)
        self._watching = asyncio.create_task(self._follow(changes, version))

    async def _follow(self, changes: AsyncIterator[Json], version: str) -> None:
        """Apply changes and renew the watch, until it breaks."""
        with contextlib.suppress(ProviderError):
            while True:
                started_s = time.monotonic()
                async for change in changes:
                    if change["type"] == "ERROR":
                        # This is usually 410 Gone: the server no longer has the changes since our
                        # version.
                        log.info("listing pods again", cause=change["object"].get("message"))
                        return
                    version = change["object"]["metadata"]["resourceVersion"]
                    if change["type"] != "BOOKMARK":
                        self._apply_change(change["type"], change["object"])
                if time.monotonic() - started_s < _SHORTEST_WATCH_S:
                    return
                changes = await self._api.watch(PODS, version, labelSelector=self._selector)

    def _apply_change(self, change: str, pod: Json) -> None:
        self._expected.pop(_uid(pod), None)
        if change == "DELETED":
            self._pods.pop(_uid(pod), None)
            self._on_deleted(pod)
        else:
            # This field is half of a pod's size, and nothing here reads it.
            pod["metadata"].pop("managedFields", None)
            self._pods[_uid(pod)] = pod


def _uid(pod: Json) -> str:
    return str(pod["metadata"]["uid"])
