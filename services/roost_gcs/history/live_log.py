"""Gives a history reader blocking access to the log in Redis, as `roost.history` does not await."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Iterator

from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch
from roost.internal.snapshot_pb2 import SnapshotInfo
from roost.state_dir.folder import StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.log import Log
from roost.store.positions import Position, Standing
from roost.system.clock import wall_ms
from roost.system.errors import Unavailable

_EMPTY = "the log is empty"


class LiveLog:
    """A `Record` of the log in Redis, up to where it ended when this was made."""

    def __init__(self, stored_log: Log, runner: asyncio.Runner, gcs_pid: int) -> None:
        self._log, self._run, self._gcs_pid = stored_log, runner.run, gcs_pid
        self._end = self._run(stored_log.end())
        if not self._end:
            raise Unavailable(_EMPTY)
        self.last_ms, self.position = wall_ms(), Position()
        # The log's times do not go back when the clock does.
        for last in self._run(stored_log.read(self._end - 1))[:1]:
            self.last_ms = max(self.last_ms, last.time_ms)
            self.position = Position(last.epoch, last.sequence)

    def has_reached(self, position: Position) -> bool:
        """True unless Redis has lost the batch at a position."""
        return self._run(self._log.standing(position)) is Standing.ON_LOG

    @property
    def first_ms(self) -> int:
        if (first := self._run(self._log.first())) is None:
            raise Unavailable(_EMPTY)
        return first.time_ms

    def start(self, by_ms: int) -> State:
        return self._run(self._log.start(by_ms))

    def batches(self, after: int) -> Iterator[Batch]:
        """Yield the batches after a sequence number. The process exits if its GCS has gone."""
        while after < self._end:
            if os.getppid() != self._gcs_pid:
                sys.exit()
            page = self._run(self._log.read(after))
            if not page:
                raise Unavailable("Redis has lost the end of the log")
            yield from page[: self._end - after]
            after = page[-1].sequence

    def starts(self) -> list[SnapshotInfo]:
        """Return where a fold can start: each snapshot, after the empty state if nothing is
        trimmed.
        """
        snapshots, first = self._run(self._log.snapshots()), self._run(self._log.first())
        if first and first.sequence == 1:
            return [SnapshotInfo(time_ms=first.time_ms), *snapshots]
        return snapshots


@contextlib.contextmanager
def open_log(runner: asyncio.Runner, gcs_pid: int) -> Iterator[LiveLog]:
    """Connect to Redis, and give the log as it stands at this moment."""
    # A reader inherits the environment of its GCS, and so finds the same Redis.
    store = runner.run(ClusterStore.of_state_dir(StateDir.current()))
    try:
        yield LiveLog(Log(store), runner, gcs_pid)
    finally:
        runner.run(store.close())
