"""Takes the leader's snapshots when they are due, and trims old history from Redis."""

import asyncio
import contextlib
from collections.abc import Iterator

import structlog

from roost.core.snapshot import Capture
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch
from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.store.log import Log, pack
from roost.store.log_errors import Fenced
from roost_gcs.retention import Retention

# A snapshot of fewer records takes milliseconds. The leader waits for it, so that a burst of events
# cannot outrun the limit on the history's size.
_FEW_RECORDS = 1000
# The pause between the steps of a capture, such that a busy leader takes about one step a turn.
_STEP_PAUSE_S = 0.003

log = structlog.get_logger()


class Snapshotter:
    """The taker of snapshots for one term of leadership.

    A large state is captured a step at a time, between the leader's turns.
    """

    def __init__(self, stored_log: Log, epoch: int, retention: Retention) -> None:
        self._log, self._epoch, self._retention = stored_log, epoch, retention
        self._last: SnapshotInfo | None = None
        self._taking: asyncio.Task[None] | None = None

    async def after_append(self, state: State, log_bytes: int) -> None:
        """Start a snapshot if one is due. The state must not change until this returns."""
        if self._taking and not self._taking.done():
            return
        if self._last is None:
            self._last = await self._last_stored()
        if not self._retention.is_due(self._last, state.time_ms, log_bytes):
            return
        info = SnapshotInfo(sequence=state.sequence, time_ms=state.date_ms, log_bytes=log_bytes)
        info.clock_offset_ms = state.clock_offset_ms
        self._last = info
        with _log_failure():
            taking = self._taking = asyncio.create_task(self._take(Capture(state), info))
            if len(state.leases) + len(state.actors.live) < _FEW_RECORDS:
                await taking

    def limit_history(self, size_bytes: int) -> None:
        """Keep this much history from now on, in place of the size that the retention had."""
        self._retention = self._retention._replace(size_bytes=size_bytes)

    def abandon(self) -> None:
        """Cancel the snapshot that is being taken, if any."""
        if self._taking:
            self._taking.cancel()

    async def _last_stored(self) -> SnapshotInfo:
        """Return the last snapshot or, if there is none, an empty one at the log's start."""
        if snapshots := await self._log.snapshots():
            return snapshots[-1]
        first = await self._log.first() or Batch()
        return SnapshotInfo(time_ms=first.time_ms, clock_offset_ms=first.clock_offset_ms)

    async def _take(self, capture: Capture, info: SnapshotInfo) -> None:
        with _log_failure():
            for _ in capture.steps():
                await asyncio.sleep(_STEP_PAUSE_S)
            packed = await asyncio.to_thread(pack, capture.snapshot)
            info.stored_bytes = len(packed)
            await self._log.store_snapshot(self._epoch, info, packed)
            if base := self._retention.base(await self._log.snapshots()):
                await self._log.trim(self._epoch, base)


@contextlib.contextmanager
def _log_failure() -> Iterator[None]:
    """Log an error and carry on: the log alone is enough, and the next snapshot may succeed."""
    try:
        yield
    except Fenced:
        log.info("a snapshot was dropped, as this GCS no longer leads")
    except Exception:
        log.exception("cannot take a snapshot, so the log is not trimmed")
