"""Decides when a snapshot is due, and how much history is kept. `snapshotter` acts on that."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Self

from roost.config.quantity import parse_quantity
from roost.core.model.errors import InvalidInput
from roost.internal.snapshot_pb2 import SnapshotInfo

DAYS_VARIABLE = "ROOST_HISTORY_DAYS"
SIZE_VARIABLE = "ROOST_HISTORY_SIZE"

_DAY_MS = 86_400_000
_MIN_SIZE_BYTES = 4096
# This is about 40,000 events, the most that a new GCS folds unless the state itself is larger.
_LOG_BYTES_PER_SNAPSHOT = 2 * 2**20
# History is dropped one interval between snapshots at a time, so it is cut into at least this many.
_MIN_SNAPSHOT_INTERVALS = 8


class Retention(NamedTuple):
    """The limits on history: it is kept for `duration_ms`, unless it exceeds `size_bytes`."""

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
        if kept.size_bytes < _MIN_SIZE_BYTES:
            raise InvalidInput(f"{SIZE_VARIABLE} is {size}; write at least 4Ki, as in 256Mi")
        return kept

    def is_due(self, last: SnapshotInfo, now_ms: int, log_bytes: int) -> bool:
        """True if the log has grown enough, or enough time has passed, since the last snapshot.

        A large state is captured less often, so that the cost for each event stays the same.
        """
        usual_bytes = min(_LOG_BYTES_PER_SNAPSHOT, self.size_bytes // _MIN_SNAPSHOT_INTERVALS)
        grown = log_bytes - last.log_bytes >= max(usual_bytes, last.stored_bytes)
        return grown or now_ms - _steady_ms(last) >= self.duration_ms // _MIN_SNAPSHOT_INTERVALS

    def base(self, snapshots: Sequence[SnapshotInfo]) -> SnapshotInfo | None:
        """Return the snapshot before which everything may be dropped, or None to keep it all.

        It is never the last one, so that slow followers can still read the latest interval.
        """
        last, base, start_bytes = snapshots[-1], None, 0
        stored_bytes = sum(each.stored_bytes for each in snapshots)
        for each in snapshots[:-1]:
            too_large = last.log_bytes - start_bytes + stored_bytes > self.size_bytes
            if not too_large and _steady_ms(each) > _steady_ms(last) - self.duration_ms:
                break
            if base:
                stored_bytes -= base.stored_bytes
            base, start_bytes = each, each.log_bytes
        return base


def _steady_ms(info: SnapshotInfo) -> int:
    """Return a snapshot's time on the cluster's steady clock.

    Ages are not taken from dates, or a wall clock that was set forward would delete the history.
    """
    return info.time_ms - info.clock_offset_ms
