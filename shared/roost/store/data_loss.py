"""Detects that Redis has lost the end of the log, from positions that are known outside Redis.

A GCS replica knows its own, the raylets' and a high-water mark in its state directory. Whoever
finds the log short of one records it in Redis, after which only a GCS that has reached it can lead.
If there is none, the loss is declared, and the cluster stops deciding.
"""

import contextlib
import time

from roost.state_dir.folder import CLUSTER_ID, LOG_MARK, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import declare_lost, require_position
from roost.store.log import Log
from roost.store.positions import Position

_WRITE_EVERY_S = 1.0


async def check_log_reaches(store: ClusterStore, position: Position) -> bool:
    """Return whether the log has reached a position, and if not, require it of the next leader.

    The position must have been seen before this call, or an append in between would look like a
    loss. One with no epoch, as an earlier release wrote it, is compared by its sequence.
    """
    last = await Log(store).last()
    end = Position(last.epoch, last.sequence) if last else Position()
    position = Position(position.epoch or end.epoch, position.sequence)
    if position > end:
        await require_position(store, position)
    return position <= end


async def declare_loss(store: ClusterStore, needed: Position) -> str:
    """Declare that no GCS has a position. Return the words for that, or "" if one has it."""
    problem = (
        f"Redis has lost data: its log ends at {await Log(store).end()}, and had reached "
        f"{needed.sequence}. Running work goes on, but nothing is placed or launched"
    )
    return problem if await declare_lost(store, problem) else ""


class HighWaterMark:
    """The position of a batch that Redis has stored, in a file that replicas may share."""

    def __init__(self, cluster_id: str, state_dir: StateDir) -> None:
        self._cluster_id = cluster_id
        # A state directory that was not made for this cluster could hold an earlier one's mark.
        self._state_dir = state_dir if state_dir.stored(CLUSTER_ID) == cluster_id else None
        self._written = Position()
        self._written_s = -_WRITE_EVERY_S

    @property
    def is_new_cluster(self) -> bool:
        """True if the state directory was made for this cluster, which has stored nothing yet."""
        return self._state_dir is not None and not self.read().sequence

    def read(self) -> Position:
        """Return the mark, which is zero if the state directory has none for this cluster."""
        mark = self._state_dir.stored(LOG_MARK) if self._state_dir else None
        prefix = f"{self._cluster_id} "
        words = mark.removeprefix(prefix).split() if mark and mark.startswith(prefix) else []
        if len(words) not in (1, 2) or not all(word.isdecimal() for word in words):
            return Position()
        # An earlier release wrote only the sequence.
        return Position(int(words[1]) if len(words) == 2 else 0, int(words[0]))

    def advance_to(self, position: Position) -> None:
        """Raise the mark to a stored batch. The file is written at most once a second."""
        if position <= self._written or time.monotonic() < self._written_s + _WRITE_EVERY_S:
            return
        self._written, self._written_s = position, time.monotonic()
        # A standby that lags must not lower the leader's mark.
        if self._state_dir and position > self.read():
            with contextlib.suppress(OSError):
                mark = f"{self._cluster_id} {position.sequence} {position.epoch}"
                self._state_dir.store(LOG_MARK, mark)
