"""Give the state at one past moment after another quickly, as the dashboard's time slider asks.

The log's own snapshots are some 40,000 events apart. The GCS's history process keeps closer ones
here, compressed in memory, as checkpoints.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from roost.core.fold import apply_batch
from roost.core.snapshot import capture, restore
from roost.core.state.cluster import State
from roost.history.log_source import LogSource
from roost.internal.snapshot_pb2 import Snapshot, SnapshotInfo

MAX_CACHE_BYTES = 64 * 2**20
EVENTS_PER_CHECKPOINT = 2000
# A large state gets fewer checkpoints, so that taking them never costs much more than folding.
_CHECKPOINT_BYTES_PER_EVENT = 8


class SnapshottedLog(LogSource, Protocol):
    """A `LogSource` that can list its snapshots, as the live log can."""

    def starts(self) -> Sequence[SnapshotInfo]:
        """Return the sequence and time of each state that `start` can give, oldest first."""


class _Checkpoint(NamedTuple):
    """A compressed snapshot, and its date."""

    time_ms: int
    packed: bytes


class StateCache:
    """The checkpoints of one log. They stay valid as that log grows and is trimmed."""

    def __init__(
        self, max_bytes: int = MAX_CACHE_BYTES, spacing: int = EVENTS_PER_CHECKPOINT
    ) -> None:
        self._max_bytes, self._least_spacing, self._spacing = max_bytes, spacing, spacing
        # The checkpoints by sequence, with the least recently used first.
        self._checkpoints: dict[int, _Checkpoint] = {}
        self.size_bytes = 0
        # The state that `state_at` last returned. A slider that moves forward folds on from it.
        self._last: State | None = None

    def state_at(self, source: SnapshottedLog, time_ms: int) -> State:
        """Return the state at a date. It is valid only until the next call."""
        # `_last` is unset during the fold, so that a fault halfway through a batch spoils nothing.
        state, self._last = self._nearest(source, time_ms), None
        for _ in self._fold(source, state, time_ms):
            pass
        self._last = state
        return state

    def prepare(self, source: SnapshottedLog) -> Iterator[None]:
        """Take checkpoints ahead of need, newest first, until they fill half of the cache.

        It yields after each batch, so that the caller can answer a question in between.
        """
        until_ms = source.last_ms
        for start in reversed(source.starts()):
            for _ in self._fold(source, source.start(start.time_ms), until_ms):
                if self.size_bytes > self._max_bytes // 2:
                    return
                yield
            until_ms = start.time_ms

    def _nearest(self, source: SnapshottedLog, time_ms: int) -> State:
        """Return the latest state at or before a date that needs no folding."""
        starts = (each.sequence for each in source.starts() if each.time_ms <= time_ms)
        checkpoints = (
            sequence
            for sequence, checkpoint in self._checkpoints.items()
            if checkpoint.time_ms <= time_ms
        )
        stored, cached, last = max(starts, default=0), max(checkpoints, default=-1), self._last
        if last and last.date_ms <= time_ms and last.sequence >= max(stored, cached):
            return last
        if cached < stored:
            return source.start(time_ms)
        # Taking it out and putting it back makes it the most recently used.
        checkpoint = self._checkpoints[cached] = self._checkpoints.pop(cached)
        return restore(Snapshot.FromString(zlib.decompress(checkpoint.packed)))

    def _fold(self, source: LogSource, state: State, until_ms: int) -> Iterator[None]:
        """Fold a state up to a date, taking checkpoints on the way. It yields after each batch."""
        events = 0
        for batch in source.batches(state.sequence):
            if batch.time_ms > until_ms:
                return
            apply_batch(state, batch)
            events = 0 if batch.sequence in self._checkpoints else events + len(batch.events)
            if events >= self._spacing:
                self._add_checkpoint(state)
                events = 0
            yield

    def _add_checkpoint(self, state: State) -> None:
        packed = zlib.compress(capture(state).SerializeToString(), level=1)
        self._spacing = max(self._least_spacing, len(packed) // _CHECKPOINT_BYTES_PER_EVENT)
        self._checkpoints[state.sequence] = _Checkpoint(state.date_ms, packed)
        self.size_bytes += len(packed)
        while self.size_bytes > self._max_bytes:
            self.size_bytes -= len(self._checkpoints.pop(next(iter(self._checkpoints))).packed)
