"""When the leader takes a snapshot, and how much history it keeps."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import structlog

from roost.config.quantity import parse_quantity
from roost.core.model.errors import InvalidInput
from roost.core.snapshot import Capture
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch
from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.store.log import Log, pack
from roost.store.log_errors import Fenced

DAYS_VARIABLE = "ROOST_HISTORY_DAYS"
SIZE_VARIABLE = "ROOST_HISTORY_SIZE"

_DAY_MS = 86_400_000
_LEAST_BYTES = 4096
# About 40,000 events, which is what a recovery folds at most.
_LOG_BYTES_PER_SNAPSHOT = 2 * 2**20
# History goes a stretch between two snapshots at a time, so there are at least this many.
_STRETCHES = 8
# So few take milliseconds. The leader waits for them, so that a burst cannot outrun the size limit.
_FEW_RECORDS = 1000
# So a busy leader takes about one step a turn.
_STEP_PAUSE_S = 0.003

log = structlog.get_logger()


class Retention(NamedTuple):
    """History is kept for this long, unless it takes more room than this."""

    duration_ms: int = 7 * _DAY_MS
    size_bytes: int = 256 * 2**20

    @classmethod
    def from_environment(cls) -> Self:
        kept = cls()
        if days := os.environ.get(DAYS_VARIABLE, "").strip():
            kept = kept._replace(duration_ms=int(parse_quantity(days, DAYS_VARIABLE) * _DAY_MS))
        if size := os.environ.get(SIZE_VARIABLE, "").strip():
            kept = kept._replace(size_bytes=int(parse_quantity(size, SIZE_VARIABLE)))
        if kept.duration_ms <= 0:
            raise InvalidInput(f"{DAYS_VARIABLE} is {days}; it must be above zero")
        if kept.size_bytes < _LEAST_BYTES:
            raise InvalidInput(f"{SIZE_VARIABLE} is {size}; write at least 4Ki, as in 256Mi")
        return kept

    def is_due(self, last: SnapshotInfo, now_ms: int, log_bytes: int) -> bool:
        """A large state is captured less often, so that the cost for each event stays the same."""
        usual = min(_LOG_BYTES_PER_SNAPSHOT, self.size_bytes // _STRETCHES)
        grown = log_bytes - last.log_bytes >= max(usual, last.stored_bytes)
        return grown or now_ms - _steady_ms(last) >= self.duration_ms // _STRETCHES

    def base(self, snapshots: Sequence[SnapshotInfo]) -> SnapshotInfo | None:
        """The snapshot before which all may go. The last stretch stays, for slow followers."""
        last, base, start_bytes = snapshots[-1], None, 0
        stored_bytes = sum(each.stored_bytes for each in snapshots)
        for each in snapshots[:-1]:
            too_large = last.log_bytes - start_bytes + stored_bytes > self.size_bytes
            if not too_large and _steady_ms(each) > _steady_ms(last) - self.duration_ms:
                break
            stored_bytes -= base.stored_bytes if base else 0
            base, start_bytes = each, each.log_bytes
        return base


class Snapshots:
    """One leader's. A large state is captured a step at a time, between the leader's turns."""

    def __init__(self, stored: Log, epoch: int, retention: Retention) -> None:
        self._log, self._epoch, self._retention = stored, epoch, retention
        self._last: SnapshotInfo | None = None
        self._taking: asyncio.Task[None] | None = None

    async def after_append(self, state: State, log_bytes: int) -> None:
        """The state must not change while this runs."""
        if self._taking and not self._taking.done():
            return
        if self._last is None:
            self._last = await self._last_stored()
        if not self._retention.is_due(self._last, state.time_ms, log_bytes):
            return
        info = SnapshotInfo(sequence=state.sequence, time_ms=state.date_ms, log_bytes=log_bytes)
        info.clock_offset_ms = state.clock_offset_ms
        self._last = info
        with _survived():
            taking = self._taking = asyncio.create_task(self._take(Capture(state), info))
            if len(state.leases) + len(state.actors.live) < _FEW_RECORDS:
                await taking

    def abandon(self) -> None:
        if self._taking:
            self._taking.cancel()

    async def _last_stored(self) -> SnapshotInfo:
        if snapshots := await self._log.snapshots():
            return snapshots[-1]
        first = await self._log.first() or Batch()
        return SnapshotInfo(time_ms=first.time_ms, clock_offset_ms=first.clock_offset_ms)

    async def _take(self, capture: Capture, info: SnapshotInfo) -> None:
        with _survived():
            for _ in capture.steps():
                await asyncio.sleep(_STEP_PAUSE_S)
            packed = await asyncio.to_thread(pack, capture.snapshot)
            info.stored_bytes = len(packed)
            await self._log.store_snapshot(self._epoch, info, packed)
            if base := self._retention.base(await self._log.snapshots()):
                await self._log.trim(self._epoch, base)


def _steady_ms(info: SnapshotInfo) -> int:
    """Ages are not taken from dates, or a clock that was set forward would delete the history."""
    return info.time_ms - info.clock_offset_ms


@contextlib.contextmanager
def _survived() -> Iterator[None]:
    """The log alone is enough to go on with, and the next snapshot may succeed."""
    try:
        yield
    except Fenced:
        log.info("a snapshot was dropped, as this GCS no longer leads")
    except Exception:
        log.exception("cannot take a snapshot, so the log is not trimmed")
