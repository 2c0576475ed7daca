"""Keeps a GCS replica's own copy of the log's recent part, and the state that it folds to.

The copy is what lets a replica heal a Redis that has lost data, and lets a leader fold its state
again without Redis. It is given up only for a log in Redis that is newer. This module only reads
Redis.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator
from typing import NamedTuple

import structlog
from google.protobuf.message import DecodeError

from roost.core.fold import apply_batch
from roost.core.snapshot import restore
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch
from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.store.log import Log, parse_batch, unpack
from roost.store.log_errors import Trimmed
from roost.store.positions import Position, Standing

# A live raylet has read every notice that is this much older than the last batch, so the copy
# reaches back at least this far, unless that takes more than `_MAX_RECENT_BYTES`.
RECENT_MS = 30_000
_MAX_RECENT_BYTES = 64 * 2**20
_EVENTS_PER_STEP = 1000

log = structlog.get_logger()


class KeptBatch(NamedTuple):
    """A batch as Redis stores it, with its position and its time on the steady clock."""

    position: Position
    steady_ms: int
    data: bytes

    @classmethod
    def of(cls, batch: Batch, data: bytes) -> "KeptBatch":
        position = Position(batch.epoch, batch.sequence)
        return cls(position, batch.time_ms - batch.clock_offset_ms, data)


class KeptSnapshot(NamedTuple):
    """A snapshot as Redis stores it. One with sequence 0 stands for the empty state."""

    info: SnapshotInfo
    packed: bytes

    def restore(self) -> State:
        return restore(unpack(self.packed)) if self.info.sequence else State()


_EMPTY_STATE = KeptSnapshot(SnapshotInfo(), b"")


class LogCopy:
    """Some snapshots, oldest first, and every batch from the oldest one's on.

    While the replica leads, the leader changes `state` and adds its own batches.
    """

    def __init__(self) -> None:
        self.state = State()
        self._snapshots = [_EMPTY_STATE]
        self._batches: list[KeptBatch] = []
        # The reader of the log that last found the copy's position there.
        self._on_log: Log | None = None
        # The batch that this replica was appending when it last led. Redis may have stored it, and
        # raylets may have acted on it, though no caller was answered.
        self.unconfirmed: KeptBatch | None = None
        # True during a heal, which picks a batch to start from and then waits for Redis.
        self.keeps_all = False

    @property
    def position(self) -> Position:
        return self._batches[-1].position if self._batches else Position()

    @property
    def base(self) -> KeptSnapshot:
        return self._snapshots[0]

    def batch(self, sequence: int) -> KeptBatch | None:
        """Return the batch with this number, if the copy reaches it."""
        index = sequence - self._batches[0].position.sequence if self._batches else -1
        return self._batches[index] if 0 <= index < len(self._batches) else None

    def supersedes(self, position: Position) -> bool:
        """True if the copy shows that a position, which is not after its own, is off the log."""
        kept = self.batch(position.sequence)
        return kept.position != position if kept else position.sequence > self.position.sequence

    def add(self, batch: KeptBatch) -> None:
        """Add the next batch, which Redis has stored and `state` already reflects."""
        self._batches.append(batch)
        self.unconfirmed = None

    def fold_in(self, data: bytes) -> None:
        """Add the next batch, and apply it to `state`."""
        batch = parse_batch(data)
        apply_batch(self.state, batch)
        self.add(KeptBatch.of(batch, data))

    async def catch_up(self, stored_log: Log, block_ms: int = 0) -> bool:
        """Fold to the end of the log, and return False if Redis lacks batches that the copy has.

        With `block_ms`, it waits that long for a first batch. `stored_log` must be on an unbroken
        connection.
        """
        if not self._batches:
            await self._load(stored_log)
        while True:
            sequence = self.position.sequence
            page = await stored_log.stored_batches(sequence, block_ms)
            standing = await self._standing(stored_log, page)
            if standing is Standing.AHEAD:
                return False
            is_trimmed = bool(page) and Position.of(page[0]).sequence != sequence + 1
            if standing is Standing.SUPERSEDED:
                log.warning("a newer leader went on without this GCS's last batches", at=sequence)
            if standing is Standing.SUPERSEDED or is_trimmed:
                await self._load(stored_log)
            elif not page:
                return True
            else:
                for data in page:
                    self.fold_in(data)
            block_ms = 0

    async def replay(self, after: int) -> AsyncIterator[tuple[KeptBatch, Batch, State]]:
        """Yield each batch that follows `after`, with a state of its own as of that batch.

        The caller must have set `keeps_all`.
        """
        start = next(each for each in reversed(self._snapshots) if each.info.sequence <= after)
        state = await asyncio.to_thread(start.restore)
        async for kept, batch in _fold(state, self._batches):
            if batch.sequence > after:
                yield kept, batch, state

    async def refolded(self) -> State:
        """Return a new state that has the copy's batches, and nothing that a leader added since."""
        return await _state_of(self._snapshots[-1], list(self._batches))

    async def follow_snapshots(self, stored_log: Log) -> None:
        """Take the newest snapshot from Redis, and drop what that makes needless."""
        for info in (await stored_log.snapshots())[-1:]:
            if self._can_add(info):
                packed = await stored_log.packed_snapshot(info.sequence)
                # The copy may have been replaced during either wait.
                if await asyncio.to_thread(_is_intact, packed) and self._can_add(info):
                    self._snapshots.append(KeptSnapshot(info, packed))
        if self.keeps_all:
            return
        while len(self._snapshots) > 1 and _is_old_enough(
            self._snapshots[1].info, self._snapshots[-1].info, self._batches[-1].steady_ms
        ):
            del self._snapshots[0]
            del self._batches[: self.base.info.sequence - self._batches[0].position.sequence]

    async def _standing(self, stored_log: Log, page: list[bytes]) -> Standing:
        """Return the copy's standing, given the page that follows its last batch's number.

        Redis is not asked about more of the same leader's batches on the same connection. If it
        died before it answered, the standby would lack a page that raylets may have acted on.
        """
        epoch, sequence = self.position
        if page and stored_log is self._on_log and Position.of(page[0]) == (epoch, sequence + 1):
            return Standing.ON_LOG
        last = self._batches[-1].data if self._batches else b""
        standing = await stored_log.standing(self.position, last)
        self._on_log = stored_log if standing is Standing.ON_LOG else None
        return standing

    def _can_add(self, info: SnapshotInfo) -> bool:
        """True if a snapshot is newer than the copy's last, and is of one of the copy's batches."""
        batch = self.batch(info.sequence)
        if batch is None or info.sequence <= self._snapshots[-1].info.sequence:
            return False
        return batch.steady_ms == info.time_ms - info.clock_offset_ms

    async def _load(self, stored_log: Log) -> None:
        """Replace the copy by the log in Redis. If that fails, the copy stays as it was."""
        snapshots = await self._read_snapshots(stored_log)
        batches: list[KeptBatch] = []
        after = max(snapshots[0].info.sequence - 1, 0)
        while page := await stored_log.stored_batches(after):
            if (first := Position.of(page[0]).sequence) != after + 1:
                raise Trimmed(f"the log is kept from batch {first}, and not {after + 1}")
            batches += (KeptBatch.of(parse_batch(data), data) for data in page)
            after = batches[-1].position.sequence
        # Redis may lose data again while it is read.
        if after < snapshots[-1].info.sequence or self._is_newer_than(batches):
            raise Trimmed("the log lost its end as it was read")
        self.state = await _state_of(snapshots[-1], batches)
        self._snapshots, self._batches, self.unconfirmed = snapshots, batches, None

    def _is_newer_than(self, batches: list[KeptBatch]) -> bool:
        return self.position > (batches[-1].position if batches else Position())

    async def _read_snapshots(self, stored_log: Log) -> list[KeptSnapshot]:
        """Return the newest snapshot that is intact, after an older one if it is too recent."""
        infos, first = await stored_log.snapshots(), await stored_log.first()
        if first is None:
            return [_EMPTY_STATE]
        last = await stored_log.last() or first
        last_ms = last.time_ms - last.clock_offset_ms
        has_start = first.sequence == 1
        found: list[KeptSnapshot] = []
        for info in reversed(infos):
            is_base = _is_old_enough(info, infos[-1], last_ms)
            is_base = is_base or (info is infos[0] and not has_start)
            if found and not is_base:
                continue
            packed = await stored_log.packed_snapshot(info.sequence)
            if not await asyncio.to_thread(_is_intact, packed):
                log.error("a snapshot is damaged; trying the one before", at=info.sequence)
                continue
            found.insert(0, KeptSnapshot(info, packed))
            if is_base:
                return found
        return [_EMPTY_STATE, *found] if has_start or not found else found


def _is_old_enough(info: SnapshotInfo, newest: SnapshotInfo, last_batch_ms: int) -> bool:
    """True if a copy need not reach back beyond this snapshot."""
    age_ms = last_batch_ms - (info.time_ms - info.clock_offset_ms)
    return age_ms >= RECENT_MS or newest.log_bytes - info.log_bytes >= _MAX_RECENT_BYTES


def _is_intact(packed: bytes) -> bool:
    try:
        unpack(packed)
    except (DecodeError, zlib.error):
        return False
    return True


async def _state_of(snapshot: KeptSnapshot, batches: list[KeptBatch]) -> State:
    state = await asyncio.to_thread(snapshot.restore)
    async for _ in _fold(state, batches):
        pass
    return state


async def _fold(state: State, batches: list[KeptBatch]) -> AsyncIterator[tuple[KeptBatch, Batch]]:
    """Apply the batches that a state lacks and yield each, letting other tasks run meanwhile."""
    events = 0
    for kept in [each for each in batches if each.position.sequence > state.sequence]:
        batch = parse_batch(kept.data)
        apply_batch(state, batch)
        yield kept, batch
        events += 1 + len(batch.events)
        if events >= _EVENTS_PER_STEP:
            events = 0
            await asyncio.sleep(0)
