"""The state at one moment after another, as a time slider asks for it.

The log's own snapshots are some 40,000 events apart. This keeps closer ones in memory, as marks.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from roost.core.fold import apply_batch
from roost.core.snapshot import capture, restore
from roost.core.state.cluster import State
from roost.history.record import LogSource
from roost.internal.snapshot_pb2 import Snapshot, SnapshotInfo

MAX_MARK_BYTES = 64 * 2**20
EVENTS_PER_MARK = 2000
# A large state is marked less often, so that marking never costs much more than folding.
_MARK_BYTES_PER_EVENT = 8


class Snapshotted(LogSource, Protocol):
    def starts(self) -> Sequence[SnapshotInfo]:
        """The sequence and time of each state that `start` can give, oldest first."""


class _Mark(NamedTuple):
    time_ms: int
    packed: bytes


class Moments:
    """Ask it about one log, as that grows and is trimmed."""

    def __init__(self, max_bytes: int = MAX_MARK_BYTES, spacing: int = EVENTS_PER_MARK) -> None:
        self._max_bytes, self._least_spacing, self._spacing = max_bytes, spacing, spacing
        # By sequence, and least recently used first.
        self._marks: dict[int, _Mark] = {}
        self.size_bytes = 0
        self._last: State | None = None

    def state_at(self, record: Snapshotted, time_ms: int) -> State:
        """It is good until the next call."""
        # Left out while it folds, so that a fault halfway through a batch leaves nothing wrong.
        state, self._last = self._nearest(record, time_ms), None
        for _ in self._fold(record, state, time_ms):
            pass
        self._last = state
        return state

    def prepare(self, record: Snapshotted) -> Iterator[None]:
        """Lay marks ahead of need, newest first, until they fill their room. It yields often."""
        until_ms = record.last_ms
        for start in reversed(record.starts()):
            for _ in self._fold(record, record.start(start.time_ms), until_ms):
                if self.size_bytes > self._max_bytes // 2:
                    return
                yield
            until_ms = start.time_ms

    def _nearest(self, record: Snapshotted, time_ms: int) -> State:
        starts = (each.sequence for each in record.starts() if each.time_ms <= time_ms)
        marks = (sequence for sequence, mark in self._marks.items() if mark.time_ms <= time_ms)
        stored, marked, last = max(starts, default=0), max(marks, default=-1), self._last
        if last and last.date_ms <= time_ms and last.sequence >= max(stored, marked):
            return last
        if marked < stored:
            return record.start(time_ms)
        mark = self._marks[marked] = self._marks.pop(marked)
        return restore(Snapshot.FromString(zlib.decompress(mark.packed)))

    def _fold(self, record: LogSource, state: State, until_ms: int) -> Iterator[None]:
        events = 0
        for batch in record.batches(state.sequence):
            if batch.time_ms > until_ms:
                return
            apply_batch(state, batch)
            events = 0 if batch.sequence in self._marks else events + len(batch.events)
            if events >= self._spacing:
                self._mark(state)
                events = 0
            yield

    def _mark(self, state: State) -> None:
        packed = zlib.compress(capture(state).SerializeToString(), level=1)
        self._spacing = max(self._least_spacing, len(packed) // _MARK_BYTES_PER_EVENT)
        self._marks[state.sequence] = _Mark(state.date_ms, packed)
        self.size_bytes += len(packed)
        while self.size_bytes > self._max_bytes:
            self.size_bytes -= len(self._marks.pop(next(iter(self._marks))).packed)
