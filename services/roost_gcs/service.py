"""Assembles the GCS process: a gRPC server with both services, and the replica behind them."""

from roost.internal.calls_pb2_grpc import add_GcsServicer_to_server
from roost.rpc.leader_client import CONTROL_PLANE, GCS
from roost.rpc.server import Server
from roost.state_dir.folder import TOKEN, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.service_list import GCS_ROLE, announce
from roost.system.concurrency import first_to_end
from roost.v1.control_plane_pb2_grpc import add_ControlPlaneServicer_to_server
from roost_gcs.call_streams import CallStreams
from roost_gcs.control_plane import ControlPlane
from roost_gcs.replica import GcsReplica


async def serve(host: str, port: int) -> None:
    """Run one GCS replica until cancelled. gRPC's health checks pass only while it leads."""
    state_dir = StateDir.current()
    token = state_dir.require(TOKEN)
    server = Server(token, host, port)
    store = await ClusterStore.of_state_dir(state_dir)

    async def set_leading(leading: bool) -> None:
        for name in (CONTROL_PLANE, GCS):
            await server.set_serving(name, leading)

    try:
        await store.redis.check_version()
        replica = GcsReplica(store, server.address, state_dir, set_leading)
        add_ControlPlaneServicer_to_server(ControlPlane(store, replica, token), server.grpc)
        add_GcsServicer_to_server(CallStreams(store, replica), server.grpc)
        await server.start(CONTROL_PLANE, GCS)
        await set_leading(False)
        await first_to_end(
            replica.run(), announce(store, GCS_ROLE, server.address, lag_s=replica.lag_s)
        )
    finally:
        await server.stop()
        await store.close()
