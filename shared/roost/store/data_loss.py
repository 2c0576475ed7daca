"""Noticing that Redis has lost part of the log, and saying so to everyone."""

import contextlib
import time

from roost.state_dir.folder import CLUSTER_ID, LOG_MARK, StateDir
from roost.store.leadership import declare_lost, declared_loss
from roost.store.log import Log
from roost.store.outages import store_lost_data
from roost.store.streams import ClusterStore
from roost.system.errors import ClusterError

_WRITE_EVERY_S = 1.0


class LostData(ClusterError):
    """Deciding on a shorter log would grant again what is in use, and disown instances."""


class HighMark:
    """The last batch known to have been stored, remembered outside Redis."""

    def __init__(self, store: ClusterStore, state_dir: StateDir) -> None:
        self._store = store
        # A state directory that was not made for this cluster could hold an earlier one's mark.
        self._state_dir = state_dir if state_dir.stored(CLUSTER_ID) == store.cluster_id else None
        self.sequence = self._written = self._read()
        self._written_s = -_WRITE_EVERY_S

    def note(self, sequence: int) -> None:
        self.sequence = max(self.sequence, sequence)
        if self.sequence == self._written or time.monotonic() < self._written_s + _WRITE_EVERY_S:
            return
        self._written, self._written_s = self.sequence, time.monotonic()
        if self._state_dir:
            with contextlib.suppress(OSError):
                self._state_dir.store(LOG_MARK, f"{self._store.cluster_id} {self.sequence}")

    async def check_redis(self) -> None:
        """It asks Redis itself, as a follower's state can be ahead of one that has lost data."""
        await self.check(await Log(self._store).end(), self.sequence)
        if problem := await declared_loss(self._store):
            raise LostData(str(store_lost_data(problem)))

    async def check(self, log_end: int, reached: int) -> None:
        """`reached` is a batch that someone had seen before the log was read to `log_end`."""
        if log_end < reached:
            self.note(reached)
            problem = (
                f"Redis has lost data: its log ends at {log_end}, and had reached {reached}. "
                "Running work goes on, but nothing is placed or launched"
            )
            await declare_lost(self._store, problem)
            raise LostData(str(store_lost_data(problem)))

    def _read(self) -> int:
        mark = self._state_dir.stored(LOG_MARK) if self._state_dir else None
        cluster_id, _, sequence = (mark or "").rpartition(" ")
        return int(sequence) if cluster_id == self._store.cluster_id and sequence.isdecimal() else 0
