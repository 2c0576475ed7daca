"""Runs one GCS replica: it follows the log as a standby, leads when elected, and starts over after.

Every replica folds the log into a state of its own, so that it can take over at once. It keeps that
through any failure, so that it can also heal a Redis that has lost data.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog

from roost.core.model.errors import RefusalCode, Refused
from roost.state_dir.first_spec import first_spec
from roost.state_dir.folder import StateDir
from roost.store.actor_backups import ActorBackupStore
from roost.store.cluster_store import ClusterStore
from roost.store.data_loss import HighWaterMark
from roost.store.leadership import Leadership, needed_position, resign
from roost.store.log import Log
from roost.store.log_errors import Fenced, Trimmed
from roost.store.metric_totals import Totals, load_totals, store_totals
from roost.store.outages import MemoryFull
from roost.store.service_list import replica_addresses
from roost.system.concurrency import backoff_delays, first_to_end
from roost.system.errors import Unavailable
from roost_gcs.candidate import ElectionCandidate
from roost_gcs.healer import Healer
from roost_gcs.leader import NOT_LEADING, Leader
from roost_gcs.log_copy import LogCopy
from roost_gcs.retention import Retention

_RESIGN_TIMEOUT_S = 1.0
# A replica must be back in time for another's roll call, though that one may not know of it.
_LONGEST_RETRY_S = 0.2
_REMEMBER_EVERY_S = 1.0
# Another replica is expected at a roll call until this many lists of services have lacked it.
_LISTS_UNTIL_FORGOTTEN = 3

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
        self._high_water_mark = HighWaterMark(store.cluster_id, state_dir)
        self._retention = Retention.from_environment()
        self._leader: Leader | None = None
        self._candidate: ElectionCandidate | None = None
        self._copy = LogCopy()
        self._totals: Totals = {}
        # By address: how many lists of services in a row have lacked another replica.
        self._others: dict[str, int] = {}

    @property
    def leader(self) -> Leader:
        """The running leader. Raises `Refused` while this replica does not lead."""
        if self._leader is None:
            raise Refused(RefusalCode.UNAVAILABLE, NOT_LEADING)
        return self._leader

    async def lag_s(self) -> float | None:
        """Return how far this standby lags the log, or None if it leads or has read nothing."""
        sequence = self._copy.position.sequence
        return await self._log.lag_s(sequence) if sequence and not self._leader else None

    async def run(self) -> None:
        """Take part in the cluster until cancelled."""
        await first_to_end(self._stand_by_and_lead(), self._remember())

    async def _stand_by_and_lead(self) -> NoReturn:
        """Stand by, lead, and start again on a new connection after each failure."""
        retry, last_problem = backoff_delays(longest_s=_LONGEST_RETRY_S), ""
        while True:
            unbroken, has_led = self._store.unbroken(), False
            candidate = self._candidate = ElectionCandidate(
                unbroken, self.address, self._copy, self._high_water_mark, self._others
            )
            try:
                leadership = await candidate.until_elected()
                retry, last_problem = backoff_delays(longest_s=_LONGEST_RETRY_S), ""
                try:
                    await self._take_over(unbroken, candidate, leadership)
                    has_led = True
                    await self._lead(unbroken, leadership)
                finally:
                    with contextlib.suppress(Unavailable, TimeoutError):
                        async with asyncio.timeout(_RESIGN_TIMEOUT_S):
                            await resign(self._store, leadership)
            except (Fenced, Unavailable, Trimmed) as error:
                if str(error) != last_problem:
                    last_problem = str(error)
                    log.warning("not leading", cause=last_problem)
            finally:
                self._candidate = None
                await unbroken.close()
            if has_led:
                # A leader's state may be ahead of the log, and has notes that last for one term.
                self._copy.state = await self._copy.refolded()
            await asyncio.sleep(next(retry))

    async def _take_over(
        self, unbroken: ClusterStore, candidate: ElectionCandidate, leadership: Leadership
    ) -> None:
        """Bring the copy and Redis level with each other, whichever is behind."""
        copy, roll_call = self._copy, candidate.roll_call
        if roll_call:
            # A host that waits for a lost backup gives up once a leader is named without this.
            await ActorBackupStore(unbroken).expect_again()
        # The new epoch fences the old leader, so after this nobody else adds to the log.
        has_all = await copy.catch_up(Log(unbroken))
        skips_leases = roll_call is not None and not roll_call.has_heard_every_node(copy.state)
        healer = Healer(unbroken, copy, leadership)
        if await needed_position(unbroken):
            if copy.unconfirmed:
                # Redis may have stored it, and a follower may have read it, before the loss.
                copy.fold_in(copy.unconfirmed.data)
            await healer.heal(skips_leases)
        elif not has_all:
            raise Fenced("Redis has lost data")
        elif skips_leases and copy.position.sequence:
            await healer.record(None, skips_leases)
        copy.unconfirmed = None
        if roll_call:
            # A full Redis needs a leader more than it needs the counters.
            with contextlib.suppress(MemoryFull):
                stored = await load_totals(unbroken)
                if (totals := _highest(self._totals, stored)) != stored:
                    await store_totals(unbroken, leadership.epoch, totals)

    async def _lead(self, unbroken: ClusterStore, leadership: Leadership) -> None:
        """Run as the leader until that fails or is cancelled."""
        sequence = self._copy.position.sequence
        log.info("leading", epoch=leadership.epoch, sequence=sequence, address=self.address)
        leader = self._leader = Leader(
            self._store, unbroken, self._copy, leadership, self._high_water_mark, self._retention
        )
        try:
            await self._set_leading(True)
            await leader.run(self._first_spec)
        finally:
            self._leader = None
            self._totals = _highest(self._totals, leader.counters.shown)
            await self._set_leading(False)

    async def _remember(self) -> NoReturn:
        """Keep reading what a heal needs besides batches: snapshots, counters and the replicas."""
        while True:
            with contextlib.suppress(Unavailable, Trimmed):
                await self._copy.follow_snapshots(self._log)
                self._totals = _highest(self._totals, await load_totals(self._store))
                listed = await replica_addresses(self._store)
                # Before a leader is seen, the list may be empty, or have a dead predecessor.
                if self._leader or (self._candidate and self._candidate.trusts_redis):
                    self._note_others(listed - {self.address})
            await asyncio.sleep(_REMEMBER_EVERY_S)

    def _note_others(self, listed: set[str]) -> None:
        for address in self._others.keys() - listed:
            self._others[address] += 1
            if self._others[address] >= _LISTS_UNTIL_FORGOTTEN:
                del self._others[address]
        self._others.update(dict.fromkeys(listed, 0))


def _highest(one: Totals, other: Totals) -> Totals:
    """Return each counter's higher value, which is its later one."""
    return {key: max(one.get(key, 0), other.get(key, 0)) for key in one | other}
