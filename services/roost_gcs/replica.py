"""Runs one GCS replica: it follows the log as a standby, leads when elected, and starts over after.

Every replica folds the log into a state of its own, so that it can take over at once.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog

from roost.core.model.errors import RefusalCode, Refused
from roost.core.state.cluster import State
from roost.state_dir.first_spec import first_spec
from roost.state_dir.folder import StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.data_loss import HighWaterMark, LostData
from roost.store.leadership import Leadership, resign, take_leadership
from roost.store.log import Log
from roost.store.log_errors import Fenced, Trimmed
from roost.system.concurrency import backoff_delays
from roost.system.errors import Unavailable
from roost_gcs.leader import NOT_LEADING, Leader
from roost_gcs.retention import Retention

_ELECTION_INTERVAL_MS = 100
_RESIGN_TIMEOUT_S = 1.0

log = structlog.get_logger()


class GcsReplica:
    """One GCS process's part in the cluster, as a standby or as the leader.

    `set_leading` is called whenever that changes.
    """

    def __init__(
        self,
        store: ClusterStore,
        address: str,
        state_dir: StateDir,
        set_leading: Callable[[bool], Awaitable[None]],
    ) -> None:
        self.address = address
        self._store = store
        self._first_spec = first_spec(state_dir)
        self._set_leading = set_leading
        self._log = Log(store)
        self._high_water_mark = HighWaterMark(store, state_dir)
        self._retention = Retention.from_environment()
        self._leader: Leader | None = None
        self._state = State()

    @property
    def leader(self) -> Leader:
        """The running leader. Raises `Refused` while this replica does not lead."""
        if self._leader is None:
            raise Refused(RefusalCode.UNAVAILABLE, NOT_LEADING)
        return self._leader

    async def lag_s(self) -> float | None:
        """Return how far this standby lags the log, or None if it leads or has read nothing."""
        is_following = self._state.sequence and not self._leader
        return await self._log.lag_s(self._state.sequence) if is_following else None

    async def run(self) -> NoReturn:
        """Stand by, lead, and start again from the log after each loss of leadership."""
        retry, last_problem = backoff_delays(), ""
        while True:
            try:
                # A leader's state may be ahead of the log, so each round folds it afresh.
                state = self._state = await self._log.start()
                leadership = await self._stand_by(state)
                retry, last_problem = backoff_delays(), ""
                await self._lead(state, leadership)
            except (Fenced, Unavailable, Trimmed, LostData) as error:
                if str(error) != last_problem:
                    last_problem = str(error)
                    log.warning("not leading", cause=last_problem)
            await asyncio.sleep(next(retry))

    async def _stand_by(self, state: State) -> Leadership:
        """Keep the state up to date with the log until this replica wins an election."""
        await self._catch_up(state)
        while (leadership := await take_leadership(self._store, self.address)) is None:
            await self._catch_up(state, _ELECTION_INTERVAL_MS)
        # The new epoch fences the old leader, so after this nobody else adds to the log.
        await self._catch_up(state)
        return leadership

    async def _catch_up(self, state: State, block_ms: int = 0) -> None:
        await self._log.catch_up(state, block_ms)
        await self._high_water_mark.check_redis()
        self._high_water_mark.advance_to(state.sequence)

    async def _lead(self, state: State, leadership: Leadership) -> None:
        """Run as the leader until that fails or is cancelled, and then resign."""
        log.info("leading", epoch=leadership.epoch, sequence=state.sequence, address=self.address)
        leader = self._leader = Leader(
            self._store, state, leadership, self._high_water_mark, self._retention
        )
        try:
            await self._set_leading(True)
            await leader.run(self._first_spec)
        finally:
            self._leader = None
            await self._set_leading(False)
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(_RESIGN_TIMEOUT_S):
                    await resign(self._store, leadership)
