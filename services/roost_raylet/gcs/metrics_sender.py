"""Adds up the metrics that this node's processes record, and passes the changes on to the GCS.

A node whose programs record none sends nothing.
"""

import asyncio
import contextlib
from typing import NoReturn

from msgspec import msgpack

from roost.metrics.stream import MetricsBatch, send_batch
from roost.metrics.table import WORKER_LABEL, MetricKind, MetricTable, TableContents
from roost.store.cluster_store import ClusterStore
from roost.system.concurrency import wait_for_event
from roost.system.errors import ClusterError

_SEND_EVERY_S = 2.0
# The GCS drops the gauges of a process that no batch has named for a minute.
_NAME_OWNERS_EVERY_S = 15.0
_decode = msgpack.Decoder(TableContents).decode


class MetricsSender:
    """The changes that have yet to reach Redis. While that is away, they keep adding up here."""

    def __init__(self) -> None:
        self._changes = MetricTable()
        self._changed = asyncio.Event()
        self._gauge_owners: dict[str, None] = {}
        # A batch that may have been stored. It is sent again as it is, under the same number.
        self._unconfirmed: MetricsBatch | None = None
        self._number = 0
        self._was_refused = False
        self._is_urgent = asyncio.Event()

    @property
    def has_unsent(self) -> bool:
        """True if changes have yet to be sent, unless Redis has just refused some."""
        return bool(self._unconfirmed or self._changes) and not self._was_refused

    def hurry(self) -> None:
        """Send the next batch without the usual pause."""
        self._is_urgent.set()

    def add(self, process_id: str, data: bytes) -> None:
        """Take the changes that a process has sent."""
        changes = _decode(data)
        self._changes.merge(changes, ((WORKER_LABEL, process_id),))
        if any(family.kind is MetricKind.GAUGE for family in changes.families.values()):
            self._gauge_owners[process_id] = None
        self._changed.set()

    def on_process_ended(self, process_id: str) -> None:
        self._gauge_owners.pop(process_id, None)

    async def run(self, store: ClusterStore, node_id: str) -> NoReturn:
        while True:
            if self._gauge_owners:
                await wait_for_event(self._changed, _NAME_OWNERS_EVERY_S)
            elif not (self._unconfirmed or self._changes):
                self._changed.clear()
                await self._changed.wait()
            await self._send(store, node_id)
            await wait_for_event(self._is_urgent, _SEND_EVERY_S)

    async def flush(self, store: ClusterStore, node_id: str) -> None:
        """Send all that is left, unless Redis refuses it. Call it once `run` has ended."""
        while (self._unconfirmed or self._changes) and await self._send(store, node_id):
            pass

    async def _send(self, store: ClusterStore, node_id: str) -> bool:
        """Send one batch, and return whether it was stored."""
        if self._unconfirmed is None:
            self._unconfirmed = MetricsBatch(self._changes.contents(), list(self._gauge_owners))
            self._changes, self._number = MetricTable(), self._number + 1
        with contextlib.suppress(ClusterError):
            if await send_batch(store, node_id, self._number, self._unconfirmed):
                self._unconfirmed = None
        self._was_refused = self._unconfirmed is not None
        return not self._was_refused
