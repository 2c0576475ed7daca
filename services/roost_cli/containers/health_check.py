"""A container's health check, for any service that serves gRPC.

An engine's own gRPC probe cannot send the token. This runs every few seconds, so it loads little.
"""

import sys
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from roost.net.addresses import join_address
from roost.rpc.call_errors import to_cluster_error
from roost.rpc.channels import open_channel, token_metadata
from roost.state_dir.folder import LOOPBACK, TOKEN, StateDir
from roost.system.errors import ClusterError

_TIMEOUT_S = 4.0


def probe(port: int, host: str = LOOPBACK) -> None:
    """Raise unless the server answers. It asks about the whole server, so a standby GCS passes."""
    address = join_address(host, port)
    metadata = token_metadata(StateDir.current().require(TOKEN))
    with open_channel(address) as channel:
        # HealthStub's type stubs lack the methods.
        health: Any = health_pb2_grpc.HealthStub(channel)
        try:
            health.Check(health_pb2.HealthCheckRequest(), metadata=metadata, timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            raise to_cluster_error(error, address) from None


def main() -> None:
    if len(sys.argv) not in (2, 3) or not sys.argv[1].isdecimal():
        sys.exit("usage: python -m roost_cli.containers.health_check PORT [HOST]")
    try:
        probe(int(sys.argv[1]), *sys.argv[2:])
    except ClusterError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
