"""The autoscaler: fold the log, propose what the demand calls for, and carry out what is logged."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

import structlog

from roost.core.autoscale.propose import ScalingDecision, propose
from roost.core.fold import apply_batch
from roost.core.model.spec import ClusterSpec
from roost.core.plan.earmarks import Intent
from roost.core.state.cluster import State
from roost.internal.reports_pb2 import AutoscalerReport, Report
from roost.rpc.server import Server
from roost.state_dir.folder import TOKEN, StateDir
from roost.store.leadership import follow_clock, leader_address
from roost.store.log import Log
from roost.store.service_list import announce
from roost.store.streams import ClusterStore
from roost.system.clock import cluster_clock
from roost.system.errors import Trimmed, Unavailable
from roost.system.service import first_to_end, pauses, wait_for_event
from roost_autoscaler.providers import provider_for
from roost_autoscaler.providers.interface import Provider
from roost_autoscaler.reconciler import Reconciler

BURST_PAUSE_S = 0.05
LONGEST_BURST_S = 1.0
# In a large cluster the rounds come less often, so that they take a fifth of a core at most.
_PAUSE_PER_ROUND_TIME = 4
# Past this, a launch that waits matters more than the fifth.
_LONGEST_PAUSE_S = 2.0
HEARTBEAT_S = 0.5
# A proposal that led to no event was lost, or came too early for the GCS's clock.
PROPOSE_AGAIN_S = 1.0
_LONGEST_SLEEP_S = 60.0
_CATCH_UP_PATIENCE_S = 5.0
_CATCH_UP_POLL_S = 0.005

log = structlog.get_logger()


async def serve(host: str, port: int) -> None:
    state_dir = StateDir.current()
    server = Server(state_dir.require(TOKEN), host, port)
    store = await ClusterStore.of_state_dir(state_dir)
    try:
        await server.start()
        autoscaler = Autoscaler(store, lambda spec: provider_for(spec, state_dir, host))
        presence = announce(store, "autoscaler", server.address, lag_s=autoscaler.lag_s)
        await first_to_end(autoscaler.run(), presence)
    finally:
        await server.stop()
        await store.close()


def _timed_round(state: State, intents: list[Intent]) -> tuple[ScalingDecision, float]:
    started_s = time.thread_time()
    now_ms = max(cluster_clock.now_ms(), state.time_ms)
    return propose(state, now_ms, intents), time.thread_time() - started_s


class Autoscaler:
    def __init__(
        self, store: ClusterStore, provider_for: Callable[[ClusterSpec], Provider]
    ) -> None:
        self._store, self._provider_for = store, provider_for
        self._log, self._state = Log(store), State()
        self._changed = asyncio.Event()
        # The planner reads the state from another thread, so the fold waits for it.
        self._planning = asyncio.Lock()

    async def run(self) -> NoReturn:
        retry, last_problem = pauses(), ""
        while True:
            try:
                await self._fold_afresh()
                log.info("following the log", sequence=self._state.sequence)
                provider = self._provider_for(self._state.spec)
                reconciler = Reconciler(self._state, provider, self._send, self._catch_up)
                try:
                    await first_to_end(
                        self._follow(reconciler), self._plan(), self._beat(), reconciler.run()
                    )
                finally:
                    await provider.close()
            except (Trimmed, Unavailable) as error:
                if str(error) != last_problem:
                    log.info("waiting for the log", cause=(last_problem := str(error)))
            await asyncio.sleep(next(retry))

    async def lag_s(self) -> float | None:
        return await self._log.lag_s(self._state.sequence) if self._state.sequence else None

    async def _fold_afresh(self) -> None:
        """Acting on part of the log would end the instances that the rest of it accounts for.

        So would acting on a log that Redis has lost the end of, and no GCS leads on such a log.
        """
        self._state = state = await self._log.start()
        await self._log.catch_up(state, block_ms=0 if state.sequence else 1000)
        if not state.sequence:
            raise Unavailable("no GCS has written to it")
        await leader_address(self._store)

    async def _catch_up(self) -> bool:
        """False also while no GCS leads, since the log may then be one that has lost its end."""
        folded = self._state.sequence
        try:
            async with asyncio.timeout(_CATCH_UP_PATIENCE_S):
                end, _ = await self._log.end(), await leader_address(self._store)
                while self._state.sequence < end:
                    await asyncio.sleep(_CATCH_UP_POLL_S)
        except (Unavailable, TimeoutError):
            return False
        return folded <= end

    async def _follow(self, reconciler: Reconciler) -> None:
        async for batches in self._log.follow(self._state.sequence):
            async with self._planning:
                for batch in batches:
                    apply_batch(self._state, batch)
            kinds = {event.WhichOneof("kind") for batch in batches for event in batch.events}
            if kinds - {"reason_changed"}:
                self._changed.set()
            if kinds & {"instance_launched", "instance_stopping", "spec_applied"}:
                reconciler.wake()

    async def _plan(self) -> NoReturn:
        intents: list[Intent] = []
        while True:
            async with self._planning:
                advice, took_s = await asyncio.to_thread(_timed_round, self._state, intents)
            proposal, again_ms, intents = advice
            rested_s = time.monotonic() + min(took_s * _PAUSE_PER_ROUND_TIME, _LONGEST_PAUSE_S)
            sleep_s = (
                _LONGEST_SLEEP_S if again_ms is None else (again_ms - cluster_clock.now_ms()) / 1000
            )
            if proposal:
                await self._send(AutoscalerReport(proposal=proposal))
            longest_s = PROPOSE_AGAIN_S if proposal else _LONGEST_SLEEP_S
            if await wait_for_event(self._changed, min(sleep_s, longest_s)):
                await self._until_burst_pauses()
                await asyncio.sleep(rested_s - time.monotonic())
                self._changed.clear()

    async def _until_burst_pauses(self) -> None:
        deadline = time.monotonic() + LONGEST_BURST_S
        while await wait_for_event(self._changed, BURST_PAUSE_S) and time.monotonic() < deadline:
            pass

    async def _beat(self) -> NoReturn:
        while True:
            await self._send(AutoscalerReport())
            with contextlib.suppress(Unavailable):
                await follow_clock(self._store)
            await asyncio.sleep(HEARTBEAT_S)

    async def _send(self, report: AutoscalerReport) -> None:
        # Whatever it says is worked out again, and sent again, until the log shows it.
        with contextlib.suppress(Unavailable):
            await self._store.send_report(Report(autoscaler=report))
