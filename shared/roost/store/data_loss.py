"""Detects that Redis has lost the end of the log, by keeping a high-water mark outside Redis.

Each GCS replica keeps the mark, in memory and in its state directory. Whoever finds the log shorter
than the mark declares the loss in Redis, after which no GCS leads on that data.
"""

import contextlib
import time

from roost.state_dir.folder import CLUSTER_ID, LOG_MARK, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import declare_lost, declared_loss
from roost.store.log import Log
from roost.store.outages import store_lost_data
from roost.system.errors import ClusterError

_WRITE_EVERY_S = 1.0


class LostData(ClusterError):
    """Redis has lost batches that it had stored.

    No GCS may go on: deciding on a shorter log would grant again what is in use, and would disown
    running instances.
    """


class HighWaterMark:
    """The sequence number of the last batch known to have been stored, kept outside Redis."""

    def __init__(self, store: ClusterStore, state_dir: StateDir) -> None:
        self._store = store
        # A state directory that was not made for this cluster could hold an earlier one's mark.
        self._state_dir = state_dir if state_dir.stored(CLUSTER_ID) == store.cluster_id else None
        self.sequence = self._written = self._read_file()
        self._written_s = -_WRITE_EVERY_S

    def advance_to(self, sequence: int) -> None:
        """Raise the mark to a stored batch. The file is written at most once a second."""
        self.sequence = max(self.sequence, sequence)
        if self.sequence == self._written or time.monotonic() < self._written_s + _WRITE_EVERY_S:
            return
        self._written, self._written_s = self.sequence, time.monotonic()
        if self._state_dir:
            with contextlib.suppress(OSError):
                self._state_dir.store(LOG_MARK, f"{self._store.cluster_id} {self.sequence}")

    async def check_redis(self) -> None:
        """Raise `LostData` if the log in Redis ends before the mark, or a loss was declared.

        It asks Redis where the log ends, as a follower's state can be ahead of a Redis that has
        lost data.
        """
        await self.check(await Log(self._store).end(), self.sequence)
        if problem := await declared_loss(self._store):
            raise LostData(str(store_lost_data(problem)))

    async def check(self, log_end: int, reached: int) -> None:
        """Declare a loss and raise `LostData` if the log ends before the batch `reached`.

        That batch must have been seen before `log_end` was read, or an append in between would look
        like a loss.
        """
        if log_end < reached:
            self.advance_to(reached)
            problem = (
                f"Redis has lost data: its log ends at {log_end}, and had reached {reached}. "
                "Running work goes on, but nothing is placed or launched"
            )
            await declare_lost(self._store, problem)
            raise LostData(str(store_lost_data(problem)))

    def _read_file(self) -> int:
        """Return the mark in the state directory, or 0 if it has none for this cluster."""
        mark = self._state_dir.stored(LOG_MARK) if self._state_dir else None
        cluster_id, _, sequence = (mark or "").rpartition(" ")
        if cluster_id != self._store.cluster_id or not sequence.isdecimal():
            return 0
        return int(sequence)
