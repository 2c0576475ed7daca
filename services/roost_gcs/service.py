"""The GCS process: its gRPC server, and the replica behind it."""

from roost.bus.home import TOKEN, Home
from roost.bus.leader_client import CONTROL_PLANE, GCS
from roost.bus.server import Server
from roost.bus.service import first_to_end
from roost.bus.service_list import announce
from roost.bus.streams import Bus
from roost.internal.calls_pb2_grpc import add_GcsServicer_to_server
from roost.v1.control_plane_pb2_grpc import add_ControlPlaneServicer_to_server
from roost_gcs.call_streams import CallStreams
from roost_gcs.control_plane import ControlPlane
from roost_gcs.replica import Replica


async def serve(host: str, port: int) -> None:
    home = Home.current()
    server = Server(home.require(TOKEN), host, port)
    bus = await Bus.of_home(home)

    async def set_leading(leading: bool) -> None:
        for name in (CONTROL_PLANE, GCS):
            await server.set_serving(name, leading)

    try:
        replica = Replica(bus, server.address, home, set_leading)
        add_ControlPlaneServicer_to_server(ControlPlane(bus, replica), server.grpc)
        add_GcsServicer_to_server(CallStreams(bus, replica), server.grpc)
        await server.start(CONTROL_PLANE, GCS)
        await set_leading(False)
        await first_to_end(replica.run(), announce(bus, "gcs", server.address, lag_s=replica.lag_s))
    finally:
        await server.stop()
        await bus.close()
