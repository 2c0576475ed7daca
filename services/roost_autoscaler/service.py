"""The autoscaler's main loops: follow the log, plan launches and stops, and send heartbeats.

It keeps its own copy of the cluster's state and never writes to the log. It sends proposals to the
GCS as reports, and its `Reconciler` acts only on what the GCS has logged.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import NoReturn

import structlog

from roost.core.autoscale.propose import ScalingDecision, propose
from roost.core.consolidation.search import MoveSearch
from roost.core.fold import apply_batch
from roost.core.model.providers import PROCESS_PROVIDER
from roost.core.model.spec import ClusterSpec
from roost.core.plan.earmarks import PlannedLaunch
from roost.core.state.cluster import State
from roost.internal.reports_pb2 import AutoscalerReport, Report
from roost.rpc.server import Server
from roost.state_dir.folder import TOKEN, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import follow_clock, leader_address
from roost.store.log import Log
from roost.store.log_errors import Trimmed
from roost.store.positions import Position
from roost.store.service_list import announce
from roost.system.clock import cluster_clock
from roost.system.concurrency import backoff_delays, first_to_end, wait_for_event
from roost.system.errors import Unavailable
from roost_autoscaler.kits.listener import open_kit_port
from roost_autoscaler.provider_factory import provider_for
from roost_autoscaler.providers.interface import Provider
from roost_autoscaler.reconciler import Reconciler

# A burst of changes is planned for as a whole, once it pauses this long or has lasted the maximum.
BURST_PAUSE_S = 0.05
MAX_BURST_S = 1.0
# After a round of planning comes a pause of this many times the CPU time that it took, so that
# planning takes at most a fifth of a core.
_PAUSE_PER_ROUND_TIME = 4
# The pause is capped, because a launch that waits matters more than that share of a core.
_MAX_PAUSE_S = 2.0
HEARTBEAT_S = 0.5
# A proposal that led to no event was lost, or came too early for the GCS's clock.
PROPOSE_AGAIN_S = 1.0
_MAX_SLEEP_S = 60.0
_CATCH_UP_TIMEOUT_S = 5.0
_CATCH_UP_POLL_S = 0.005

log = structlog.get_logger()


async def serve(host: str, port: int) -> None:
    """Run the autoscaler for the current state directory's cluster, until it is cancelled."""
    state_dir = StateDir.current()
    server = Server(state_dir.require(TOKEN), host, port)
    store = await ClusterStore.of_state_dir(state_dir)
    kit_port: asyncio.Future[socket.socket] = asyncio.Future()

    def start_provider(spec: ClusterSpec) -> Provider:
        # Local processes need no kit. Any other instance is told this port at its launch.
        if spec.provider != PROCESS_PROVIDER and not kit_port.done():
            kit_port.set_result(open_kit_port(state_dir, host))
        return provider_for(spec, state_dir, host)

    async def serve_kits() -> None:
        listener = await kit_port
        from roost_autoscaler.kits.server import KitServer
        from roost_autoscaler.kits.tickets import Tickets

        tickets = Tickets(state_dir, store, autoscaler.current_state)
        await KitServer(state_dir, tickets, autoscaler.head_versions).run_on(listener)

    try:
        await server.start()
        autoscaler = Autoscaler(store, start_provider)
        announcing = announce(store, "autoscaler", server.address, lag_s=autoscaler.lag_s)
        await first_to_end(autoscaler.run(), announcing, serve_kits())
    finally:
        await server.stop()
        await store.close()


def _timed_proposal(
    state: State, planned_launches: list[PlannedLaunch], search: MoveSearch
) -> tuple[ScalingDecision, float]:
    """Run one round of planning, and return its decision with the CPU seconds that it took."""
    started_s = time.thread_time()
    now_ms = max(cluster_clock.now_ms(), state.time_ms)
    decision = search.added_to(propose(state, now_ms, planned_launches), state, now_ms)
    return decision, time.thread_time() - started_s


class Autoscaler:
    """Runs the planner and the reconciler over one copy of the cluster's state."""

    def __init__(
        self, store: ClusterStore, provider_for: Callable[[ClusterSpec], Provider]
    ) -> None:
        self._store, self._provider_for = store, provider_for
        self._log, self._state = Log(store), State()
        # The last batch that `_follow` has folded.
        self._position = Position()
        self._changed = asyncio.Event()
        # The planner uses the state from another thread, so the fold waits for it.
        self._planning = asyncio.Lock()

    async def run(self) -> NoReturn:
        """Run the loops, and start again from the log whenever it is trimmed or unavailable."""
        retry, last_problem = backoff_delays(), ""
        while True:
            try:
                await self._load_state()
                log.info("following the log", sequence=self._state.sequence)
                provider = self._provider_for(self._state.spec)
                reconciler = Reconciler(self._state, provider, self._send, self._catch_up)
                try:
                    await first_to_end(
                        self._follow(reconciler),
                        self._plan(),
                        self._send_heartbeats(),
                        reconciler.run(),
                    )
                finally:
                    await provider.close()
            except (Trimmed, Unavailable) as error:
                if str(error) != last_problem:
                    last_problem = str(error)
                    log.info("waiting for the log", cause=last_problem)
            await asyncio.sleep(next(retry))

    async def lag_s(self) -> float | None:
        """Return how far the state is behind the log, or None before any of it has been read."""
        return await self._log.lag_s(self._state.sequence) if self._state.sequence else None

    async def current_state(self) -> State:
        """Return the state once it has all that the log has now, or raise `Unavailable`."""
        if not await self._catch_up():
            raise Unavailable("it is waiting for a GCS to lead the cluster")
        return self._state

    def head_versions(self) -> str:
        """Return the versions of Roost and Python that the head runs, or "" if there is none."""
        head = self._state.head()
        return head.info.versions if head else ""

    async def _load_state(self) -> None:
        """Rebuild the state from the whole log. Raise `Unavailable` unless a GCS leads.

        Acting on part of the log would terminate the instances that the rest of it accounts for. So
        would acting on a log whose end Redis has lost, and no leader is named until that is healed.
        """
        self._state = state = await self._log.start()
        await self._log.catch_up(state, block_ms=0 if state.sequence else 1000)
        if not state.sequence:
            raise Unavailable("no GCS has written to it")
        await leader_address(self._store)

    async def _catch_up(self) -> bool:
        """Wait until the state has all that the log has now, and return whether it does.

        The answer is also False unless a GCS leads both before and after the log's end is read, as
        Redis may otherwise have lost data, or be only partly healed.
        """
        folded = self._state.sequence
        try:
            async with asyncio.timeout(_CATCH_UP_TIMEOUT_S):
                await leader_address(self._store)
                end = await self._log.end()
                await leader_address(self._store)
                while self._state.sequence < end:
                    await asyncio.sleep(_CATCH_UP_POLL_S)
        except (Unavailable, TimeoutError):
            return False
        return folded <= end

    async def _follow(self, reconciler: Reconciler) -> None:
        """Fold each new batch into the state, and wake the planner and the reconciler as needed."""
        async for batches in self._log.follow(self._state.sequence):
            async with self._planning:
                for batch in batches:
                    apply_batch(self._state, batch)
            self._position = Position(batches[-1].epoch, batches[-1].sequence)
            kinds = {event.WhichOneof("kind") for batch in batches for event in batch.events}
            if kinds - {"reason_changed"}:
                self._changed.set()
            if kinds & {"instance_launched", "instance_stopping", "spec_applied"}:
                reconciler.wake()

    async def _plan(self) -> NoReturn:
        """Propose launches and stops whenever the state changes or the planner's timer is due."""
        planned_launches: list[PlannedLaunch] = []
        search = MoveSearch()
        while True:
            async with self._planning:
                decision, took_s = await asyncio.to_thread(
                    _timed_proposal, self._state, planned_launches, search
                )
            proposal, again_ms, planned_launches = decision
            next_round_s = time.monotonic() + min(took_s * _PAUSE_PER_ROUND_TIME, _MAX_PAUSE_S)
            sleep_s = _MAX_SLEEP_S
            if again_ms is not None:
                sleep_s = (again_ms - cluster_clock.now_ms()) / 1000
            if proposal:
                await self._send(AutoscalerReport(proposal=proposal))
            max_sleep_s = PROPOSE_AGAIN_S if proposal else _MAX_SLEEP_S
            if await wait_for_event(self._changed, min(sleep_s, max_sleep_s)):
                await self._wait_for_burst_to_pause()
                await asyncio.sleep(next_round_s - time.monotonic())
                self._changed.clear()

    async def _wait_for_burst_to_pause(self) -> None:
        deadline = time.monotonic() + MAX_BURST_S
        while await wait_for_event(self._changed, BURST_PAUSE_S) and time.monotonic() < deadline:
            pass

    async def _send_heartbeats(self) -> NoReturn:
        """Report that the autoscaler is alive and how far it has read, and follow the clock."""
        while True:
            epoch, sequence = self._position
            await self._send(AutoscalerReport(applied_epoch=epoch, applied_sequence=sequence))
            with contextlib.suppress(Unavailable):
                await follow_clock(self._store)
            await asyncio.sleep(HEARTBEAT_S)

    async def _send(self, report: AutoscalerReport) -> None:
        # A lost report is harmless: its content is worked out and sent again until the log shows
        # it.
        with contextlib.suppress(Unavailable):
            await self._store.send_report(Report(autoscaler=report))
