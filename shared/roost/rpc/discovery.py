"""Lets a joining raylet find the cluster's Redis, by asking the GCS through another raylet."""

import asyncio

import grpc

from roost.internal import calls_pb2, calls_pb2_grpc
from roost.rpc.call_errors import timeout_error, to_cluster_error
from roost.rpc.channels import open_aio_channel, token_metadata
from roost.rpc.leader_client import RELAY_TIMEOUT_S
from roost.store.cluster_store import ClusterStore


async def discover_store(address: str, token: str) -> ClusterStore:
    """Connect to a cluster's Redis, knowing only the address of one of its raylets."""
    async with open_aio_channel(address) as channel:
        try:
            # gRPC's own timeout is worked out from the wall clock, which can be set.
            async with asyncio.timeout(2 * RELAY_TIMEOUT_S):
                found = await calls_pb2_grpc.GcsStub(channel).Discover(
                    calls_pb2.DiscoverRequest(), metadata=token_metadata(token)
                )
        except TimeoutError:
            raise timeout_error(address) from None
        except grpc.aio.AioRpcError as error:
            raise to_cluster_error(error, address) from None
    return await ClusterStore.connect(found.redis_url, found.cluster_id)
