"""The raylet process: finds the cluster, joins it, and joins again after being declared dead.

It owns what outlasts a node id: the gRPC server, the unix socket, the private folder, the fork
server and the connections to Redis and the GCS. A head stores its address in the state directory.
"""

import asyncio
import contextlib
import functools
import os
import signal
import socket
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import structlog

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import GPU, format_amounts
from roost.internal.calls_pb2 import Call
from roost.internal.raylet_pb2_grpc import add_RayletServicer_to_server
from roost.internal.types_pb2 import NodeInfo
from roost.net.addresses import TOWARD_HEAD, host_toward
from roost.protocol.wire import VERSIONS
from roost.rpc import introduction
from roost.rpc.discovery import discover_store
from roost.rpc.leader_client import CONTROL_PLANE, GCS, LeaderClient
from roost.rpc.server import Server
from roost.state_dir.folder import ADDRESS, REDIS_URL, TOKEN, StateDir
from roost.store.actor_backups import ActorBackupStore
from roost.store.cluster_store import ClusterStore
from roost.store.output.logs import write_logs
from roost.store.task_records import write_batch
from roost.system.concurrency import backoff_delays, first_to_end
from roost.system.errors import ClusterError, Unavailable
from roost.system.ids import new_id
from roost.system.log_setup import copying_lines
from roost.system.open_files import raise_open_file_limit
from roost_raylet.inspection.use_meter import UseMeter
from roost_raylet.logs.keeper import LogKeeper
from roost_raylet.machine.detect import DetectedResources
from roost_raylet.machine.folder import private_folder
from roost_raylet.node import MachineParts, RayletNode
from roost_raylet.processes.forks import ForkClient
from roost_raylet.reasons.why import NO_DEMAND
from roost_raylet.servicer import RAYLET, Servicer

_WARN_NO_LEADER_AFTER_S = 3.0
_INSTANCE_JOIN_TIMEOUT_S = 30.0
# An orderly stop sends SIGINT and SIGTERM together, and either may be handled first.
_SIGNALS_TOGETHER_S = 0.05

T = TypeVar("T")

log = structlog.get_logger()


@dataclass(frozen=True)
class RayletSettings:
    """What a raylet's flags and environment variables ask for."""

    head: bool
    node_type: str
    instance_id: str
    labels: dict[str, str]
    offer: DetectedResources
    host: str
    port: int
    join_through: str | None
    store_cap_bytes: int
    spill_dir: Path | None
    preemption_grace_s: float
    # How long the raylet goes on when its cluster does not answer. Zero is for ever.
    give_up_after_s: int


class _Preemption:
    """Handles SIGTERM: the first one drains a worker node, and any other stops the raylet."""

    def __init__(self, grace_s: float) -> None:
        # Set while the raylet is a worker node that has joined.
        self.node: RayletNode | None = None
        self._grace_s = grace_s
        self._signalled = False
        self._serving = asyncio.current_task()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self) -> None:
        if self._serving is None or self._serving.cancelling():
            return
        if self.node and not self._signalled:
            asyncio.get_running_loop().call_later(_SIGNALS_TOGETHER_S, self._preempt, self._serving)
        else:
            self._serving.cancel()
        self._signalled = True

    def _preempt(self, serving: asyncio.Task[object]) -> None:
        if self.node and not serving.cancelling():
            log.warning("preempted; signal again to stop at once", grace_s=self._grace_s)
            self.node.departure.preempt(self._grace_s)


async def serve(settings: RayletSettings) -> None:
    """Run a raylet until it leaves the cluster for good, or is cancelled."""
    # Each worker takes five descriptors here.
    raise_open_file_limit()
    preemption = _Preemption(settings.preemption_grace_s)
    state_dir = StateDir.current()
    token = state_dir.require(TOKEN)
    join_through = _raylet_to_join(state_dir, settings)
    if join_through:
        introduce = functools.partial(introduction.join_through, join_through, token, to_serve=True)
        await _retry_while_unavailable(settings, lambda: asyncio.to_thread(introduce))
    server, servicer = Server(token, await _listen_address(settings), settings.port), Servicer()
    async with contextlib.AsyncExitStack() as stack:
        folder, listener = stack.enter_context(private_folder(server.address, settings.spill_dir))
        # First, so that it loads while the raylet joins.
        forks = ForkClient(folder)
        stack.push_async_callback(forks.close)
        cluster_store = await _retry_while_unavailable(
            settings, lambda: _find_cluster_store(state_dir, join_through, token)
        )
        stack.push_async_callback(cluster_store.close)
        logs = LogKeeper(functools.partial(write_logs, cluster_store), folder)
        stack.push_async_callback(logs.flush)
        stack.enter_context(copying_lines(logs.add_own_line))
        leader = LeaderClient(cluster_store, token)
        add_RayletServicer_to_server(servicer, server.grpc)  # type: ignore[arg-type]
        server.grpc.add_generic_rpc_handlers([leader.relay()])
        await server.start(RAYLET, CONTROL_PLANE, GCS)
        stack.push_async_callback(server.stop)
        machine = MachineParts(
            cluster_store,
            ActorBackupStore(cluster_store),
            functools.partial(write_batch, cluster_store),
            leader,
            forks,
            logs,
            folder,
            token,
            settings.offer.devices,
            settings.store_cap_bytes,
            UseMeter(settings.offer.devices.offered_ids(GPU)),
        )
        give_up_after_s = settings.give_up_after_s
        try:
            await first_to_end(
                leader.run(),
                logs.run(),
                _run_nodes(settings, machine, servicer, preemption, server.address),
                *([servicer.accept_drivers(listener)] if listener else []),
                *([leader.give_up_after(give_up_after_s)] if give_up_after_s else []),
            )
        except Exception:
            # Python prints this only once the log has been stored for the last time.
            logs.add_own_line(traceback.format_exc().rstrip())
            raise


async def _listen_address(settings: RayletSettings) -> str:
    """Return the hostname or address that the raylet's server listens on."""
    if settings.host != TOWARD_HEAD:
        return settings.host
    if not (head := settings.join_through or StateDir.current().get(ADDRESS)):
        raise InvalidInput(f"--host {TOWARD_HEAD} needs --address, to find the route to")
    return await _retry_while_unavailable(settings, lambda: asyncio.to_thread(host_toward, head))


async def _retry_while_unavailable(
    settings: RayletSettings, attempt: Callable[[], Awaitable[T]]
) -> T:
    """Return the result of `attempt`, which an instance retries for a while.

    An instance that gave up during a short outage would count against its node type. A raylet that
    was started by hand fails at once.
    """
    deadline_s = time.monotonic() + (_INSTANCE_JOIN_TIMEOUT_S if settings.instance_id else 0)
    retry = backoff_delays()
    while True:
        try:
            return await attempt()
        except Unavailable:
            if time.monotonic() >= deadline_s:
                raise
        await asyncio.sleep(next(retry))


def _raylet_to_join(state_dir: StateDir, settings: RayletSettings) -> str | None:
    """Return the address of the raylet to join through, if this one does not know its Redis."""
    if settings.join_through or state_dir.get(REDIS_URL):
        return settings.join_through
    return os.environ.get(ADDRESS.variable, "").strip()


async def _find_cluster_store(
    state_dir: StateDir, join_through: str | None, token: str
) -> ClusterStore:
    """Connect to Redis, found through another raylet or in the state directory."""
    return await (
        discover_store(join_through, token)
        if join_through
        else ClusterStore.of_state_dir(state_dir)
    )


async def _run_nodes(
    settings: RayletSettings,
    machine: MachineParts,
    servicer: Servicer,
    preemption: _Preemption,
    address: str,
) -> None:
    """Run one node after another, each with a new id, until one must not join again."""

    def on_joined(node: RayletNode) -> None:
        offer = format_amounts(settings.offer.resources.items())
        log.info("joined the cluster", node=node.info.id, address=address, resources=offer)
        servicer.serve_for(node)
        if not settings.head:
            preemption.node = node
        # A head that restarts on a full disk could not write it again.
        elif (state_dir := StateDir.current()).stored(ADDRESS) != address:
            state_dir.store(ADDRESS, address)

    def on_leaving() -> None:
        servicer.serve_for(None)
        preemption.node = None

    await _reach_leader(machine.leader)
    while True:
        node = RayletNode(_info(settings, address), machine)
        machine.logs.begin_node(node.info.id)
        detail = await node.run(functools.partial(on_joined, node), on_leaving)
        if not node.joined:
            raise ClusterError(f"the cluster refused this node: {detail}")
        if node.departure.is_final:
            log.info("left the cluster", node=node.info.id, detail=detail)
            return
        log.warning("declared dead; its workers have been ended", node=node.info.id, detail=detail)
        if settings.instance_id:
            return


async def _reach_leader(leader: LeaderClient) -> None:
    """Wait until the GCS answers a call, which also checks the token.

    Reports carry no token, so a wrong one must be found out before the first report.
    """
    answered = leader.call(Call(why=NO_DEMAND))
    if not (await asyncio.wait([answered], timeout=_WARN_NO_LEADER_AFTER_S))[0]:
        log.warning("waiting for a GCS to lead the cluster")
    await answered


def _info(settings: RayletSettings, address: str) -> NodeInfo:
    return NodeInfo(
        id=new_id(),
        address=address,
        hostname=socket.gethostname(),
        pid=os.getpid(),
        head=settings.head,
        node_type=settings.node_type,
        instance_id=settings.instance_id,
        resources=settings.offer.resources,
        labels=settings.labels,
        versions=VERSIONS,
        object_store_bytes=settings.store_cap_bytes,
    )
