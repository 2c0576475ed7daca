"""Adds up programs' own metrics from all nodes, in the GCS leader."""

import asyncio
import contextlib
import time
from typing import NoReturn

import structlog
from msgspec import MsgspecError, msgpack

from roost.metrics import stream
from roost.metrics.table import WORKER_LABEL, Labels, MetricTable, TableContents
from roost.store.cluster_store import ClusterStore
from roost.system.errors import Unavailable

_READ_EVERY_S = 1.0
_STORE_EVERY_S = 30.0
_STORE_EVERY_BYTES = 2 * 2**20
# A gauge outlives its process by about this long, so that its last value is scraped.
GAUGE_KEPT_S = 60.0

log = structlog.get_logger()


class ProgramMetrics:
    """The totals during one term of leadership. Counters outlive their processes and nodes."""

    def __init__(self, store: ClusterStore, epoch: int) -> None:
        self._store, self._epoch = store, epoch
        self._table = MetricTable()
        # The last entry of the stream that is in the table. None until the table is loaded.
        self._last_entry: str | None = None
        self._unstored_bytes = 0
        # When each process that has gauges was last said to live.
        self._seen_s: dict[str, float] = {}
        self._lock = asyncio.Lock()

    async def totals(self) -> TableContents:
        """Return the totals of all that raylets have sent. Raises `Unavailable`."""
        async with self._lock:
            await self._catch_up()
            return self._table.contents()

    async def run(self) -> NoReturn:
        stored_s = time.monotonic()
        while True:
            await asyncio.sleep(_READ_EVERY_S)
            with contextlib.suppress(Unavailable):
                async with self._lock:
                    await self._catch_up()
                now_s = time.monotonic()
                if now_s - stored_s > _STORE_EVERY_S or self._unstored_bytes > _STORE_EVERY_BYTES:
                    await self.store(now_s)
                    stored_s = now_s

    async def store(self, now_s: float) -> None:
        """Drop the gauges of ended processes, and store the totals if they have changed."""
        async with self._lock:
            if self._drop_old_gauges(now_s) or self._unstored_bytes:
                metrics = stream.StoredMetrics(self._table.contents(), self._last_entry or "0")
                await stream.store_metrics(self._store, self._epoch, metrics)
                self._unstored_bytes = 0

    async def _catch_up(self) -> None:
        if self._last_entry is None:
            stored = await stream.load_metrics(self._store)
            self._table.merge(stored.totals)
            self._last_entry = stored.last_entry
        while True:
            entries = await stream.read_batches(self._store, self._last_entry)
            for entry in entries:
                self._last_entry = entry.id
                self._unstored_bytes += len(entry.value)
                self._add(entry.value)
                # A page may be megabytes, and the leader's turns must go on meanwhile.
                await asyncio.sleep(0)
            if len(entries) < stream.PAGE_ENTRIES:
                return

    def _add(self, data: bytes) -> None:
        try:
            batch = msgpack.decode(data, type=stream.MetricsBatch)
            self._table.merge(batch.changes)
        except (MsgspecError, LookupError, ValueError) as error:
            log.error("a node's metrics are malformed, and are skipped", error=str(error))
        else:
            self._seen_s.update(dict.fromkeys(batch.gauge_owners, time.monotonic()))

    def _drop_old_gauges(self, now_s: float) -> bool:
        """Remove the gauges of processes that have not been seen lately. True if there were any."""
        kept: dict[str, float] = {}
        ended: set[str] = set()

        def has_ended(name: str, labels: Labels) -> bool:
            if not labels or labels[-1][0] != WORKER_LABEL:
                return False
            owner = labels[-1][1]
            seen_s = self._seen_s.get(owner, now_s)
            if now_s - seen_s > GAUGE_KEPT_S:
                ended.add(owner)
            else:
                kept[owner] = seen_s
            return owner in ended

        self._table.remove_where(has_ended)
        self._seen_s = kept
        return bool(ended)
