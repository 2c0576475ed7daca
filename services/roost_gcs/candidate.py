"""Follows the log as a standby, and stands for election whenever that is safe.

It is safe if a leader has been seen at work on this very connection to Redis, as that leader has
checked the log. Otherwise Redis may have lost data that only another process knows of, and a roll
call comes first.
"""

import time
from collections.abc import Collection

import structlog

from roost.store.cluster_store import ClusterStore
from roost.store.data_loss import HighWaterMark, check_log_reaches, declare_loss
from roost.store.healing import was_checked
from roost.store.leadership import Leadership, follow_clock, needed_position, take_leadership
from roost.store.log import Log
from roost.store.positions import Position
from roost.system.clock import cluster_clock
from roost_gcs.log_copy import LogCopy
from roost_gcs.roll_call import RollCall

_ELECTION_INTERVAL_MS = 100
# After a roll call, a replica that could heal has this much longer to say so.
_HEALER_TIMEOUT_S = 1.0

log = structlog.get_logger()


class ElectionCandidate:
    """One replica's wait to be elected, on one unbroken connection.

    `others` are the addresses of the other replicas, which the caller keeps up to date.
    """

    def __init__(
        self,
        store: ClusterStore,
        address: str,
        copy: LogCopy,
        mark: HighWaterMark,
        others: Collection[str],
    ) -> None:
        self._store, self._log, self._address = store, Log(store), address
        self._copy, self._high_water_mark, self._others = copy, mark, others
        # The roll call that is under way, or that came before the election.
        self.roll_call: RollCall | None = None
        self.trusts_redis = False
        self._blocked_since_s: float | None = None
        self._last_problem = ""

    async def until_elected(self) -> Leadership:
        """Keep the copy up to date with the log until this replica wins an election."""
        has_all = await self._copy.catch_up(self._log)
        is_new = self._high_water_mark.is_new_cluster and not self._copy.position.sequence
        self.trusts_redis = is_new or await was_checked(self._store)
        await follow_clock(self._store)
        connected_s = time.monotonic()
        while True:
            if not has_all:
                await check_log_reaches(self._store, self._copy.position)
            self._high_water_mark.advance_to(self._copy.position)
            needed = await needed_position(self._store)
            if needed:
                self.trusts_redis, connected_s = False, time.monotonic()
            elif cluster_clock.changed_s > connected_s:
                self.trusts_redis = True
            if leadership := await self._stand(needed):
                return leadership
            has_all = await self._copy.catch_up(self._log, _ELECTION_INTERVAL_MS)

    async def _stand(self, needed: Position | None) -> Leadership | None:
        """Try once to be elected, unless a roll call has yet to end."""
        copy = self._copy
        if self.trusts_redis:
            self.roll_call = self._blocked_since_s = None
            return await take_leadership(
                self._store, self._address, copy.position, copy.position.epoch
            )
        if copy.unconfirmed and copy.unconfirmed.position == needed:
            # Someone has read that batch, so Redis did store it.
            copy.fold_in(copy.unconfirmed.data)
        if not await self._roll_call_is_over():
            await follow_clock(self._store)
            return None
        if needed and copy.position < needed:
            await self._declare_loss_if_due(needed)
            await follow_clock(self._store)
            return None
        # Redis may have lost epochs that nobody here has seen. Those counted up from 1, or from an
        # earlier reading of the clock. A log that is begun afresh must never outrank a lost one.
        past_epoch = max(copy.position.epoch, cluster_clock.now_ms()) if copy.position.epoch else 0
        return await take_leadership(self._store, self._address, copy.position, past_epoch)

    async def _roll_call_is_over(self) -> bool:
        copy = self._copy
        if self.roll_call is None:
            self.roll_call = RollCall(self._store, self._address, self._others)
        await self.roll_call.poll(copy.position)
        # This is asked first, so that all who count by then are included below.
        is_over = self.roll_call.is_over(copy.state, copy.position)
        mark = self._high_water_mark.read()
        mark = Position(mark.epoch or copy.position.epoch, mark.sequence)
        furthest = max(mark, self.roll_call.furthest_raylet(copy.state, copy.position))
        if furthest > copy.position:
            await check_log_reaches(self._store, furthest)
        return is_over

    async def _declare_loss_if_due(self, needed: Position) -> None:
        self._blocked_since_s = self._blocked_since_s or time.monotonic()
        if time.monotonic() >= self._blocked_since_s + _HEALER_TIMEOUT_S:
            problem = await declare_loss(self._store, needed)
            if problem and problem != self._last_problem:
                log.warning("not leading", cause=problem)
            self._last_problem = problem
