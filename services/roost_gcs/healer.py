"""Stores in Redis again what it has lost, from the copy of a replica that has just been elected.

The batches go back as they were, with their numbers and their notices, so whoever follows the log
or a node's stream only sees a pause. A last batch under the new epoch records the loss. If the
healer dies halfway, Redis still names the position that is needed, and only a replica that has it
can be elected to finish.
"""

import asyncio
from typing import NoReturn

import structlog

from roost.core.decide.notices import notices_for
from roost.internal.events_pb2 import Batch, StoreHealed
from roost.store.cluster_store import ClusterStore
from roost.store.healing import (
    LogWriter,
    begin_log_at,
    can_append_after,
    delete_log,
    finish_healing,
)
from roost.store.leadership import Leadership, renew_leadership
from roost.store.log import LOG_FORMAT, Log
from roost.store.log_errors import Fenced
from roost.store.output.logs import write_output
from roost.system.clock import cluster_clock
from roost.system.concurrency import first_to_end
from roost_gcs.leader import TICK_S, leadership_lifetime_ms
from roost_gcs.log_copy import RECENT_MS, KeptBatch, LogCopy

# More leases than a leader can have granted in the batches that a standby has yet to read.
SKIPPED_LEASES = 1_000_000
_OUTPUT_NOTE = b"roost: Redis lost data, so some of this job's earlier output may be missing\n"

log = structlog.get_logger()


class Healer:
    """One attempt to heal. Its methods raise `Fenced` if a later state turns up meanwhile."""

    def __init__(self, store: ClusterStore, copy: LogCopy, leadership: Leadership) -> None:
        self._store, self._copy, self._leadership = store, copy, leadership
        self._log = Log(store)

    async def heal(self, skips_leases: bool) -> None:
        """Make the log whole and record that, renewing the leadership meanwhile."""
        self._copy.keeps_all = True
        try:
            await first_to_end(self._heal(skips_leases), self._renew())
        finally:
            self._copy.keeps_all = False

    async def record(self, healed: StoreHealed | None, skips_leases: bool) -> None:
        """Append a batch with no events.

        `skips_leases` is for when a raylet that was not heard may know of leases that the copy
        lacks. Their numbers must not be given to others.
        """
        state = self._copy.state
        cluster_clock.advance_to(state.time_ms)
        now_ms = cluster_clock.now_ms()
        date_ms = max(now_ms + cluster_clock.date_offset_ms(), state.date_ms)
        batch = Batch(
            format=LOG_FORMAT,
            sequence=state.sequence + 1,
            epoch=self._leadership.epoch,
            time_ms=date_ms,
            clock_offset_ms=date_ms - now_ms,
            store_healed=healed,
            skipped_leases=SKIPPED_LEASES if skips_leases else 0,
        )
        data = batch.SerializeToString()
        self._copy.unconfirmed = KeptBatch.of(batch, data)
        await self._log.append(batch, {})
        self._copy.fold_in(data)

    async def _heal(self, skips_leases: bool) -> None:
        last = await self._log.last()
        healed = StoreHealed(last_kept_ms=last.time_ms if last else 0)
        if last and await self._continues(last):
            await self._store_batches(last.sequence)
        else:
            healed.history_lost = bool(self._copy.base.info.sequence)
            await self._store_batches(await self._begin_again())
        await self.record(healed, skips_leases)
        await finish_healing(self._store, self._leadership.epoch)
        log.warning(
            "Redis had lost data, which is stored again", its_end=last.sequence if last else 0
        )
        for job in list(self._copy.state.jobs.live.values()):
            if job.spec.command and job.leases:
                await write_output(self._store, job.id, _OUTPUT_NOTE, True, try_number=job.tries)

    async def _continues(self, last: Batch) -> bool:
        """True if the copy's later batches can simply be appended to the log's last one."""
        kept = self._copy.batch(last.sequence)
        is_same = kept == KeptBatch.of(last, kept.data) if kept else False
        return is_same and await can_append_after(self._store, last.sequence)

    async def _begin_again(self) -> int:
        """Replace the log by the copy's oldest snapshot, and return the number of its batch."""
        epoch, (info, packed) = self._leadership.epoch, self._copy.base
        await delete_log(self._store, epoch)
        if first := self._copy.batch(info.sequence):
            await begin_log_at(self._store, epoch, info, packed, first.data)
        return info.sequence

    async def _store_batches(self, after: int) -> None:
        """Append the batches that follow `after`, with the notices of the recent ones."""
        recent_ms = self._copy.state.time_ms - RECENT_MS
        writer = LogWriter(self._store, self._leadership.epoch)
        async for kept, batch, state in self._copy.replay(after):
            notices, dead = notices_for(state, batch.events if kept.steady_ms >= recent_ms else ())
            await writer.add(kept.position, kept.data, notices, dead)
        await writer.flush()

    async def _renew(self) -> NoReturn:
        lifetime_ms = leadership_lifetime_ms(self._copy.state)
        # To cancel a command would break the connection, which the leader is about to need.
        while await asyncio.shield(renew_leadership(self._store, self._leadership, lifetime_ms)):
            await asyncio.sleep(TICK_S)
        raise Fenced("a later state has turned up, or Redis has lost data again")
