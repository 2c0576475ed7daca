"""Asks raylets for the stacks of their processes, all at once, and puts the answers together."""

import asyncio
from typing import Any

import grpc

from roost.core.model.errors import Refused
from roost.internal.raylet_pb2 import NodeStacksRequest, NodeStacksResponse
from roost.internal.raylet_pb2_grpc import RayletStub
from roost.rpc.channels import open_aio_channel, token_metadata
from roost.rpc.message_limits import MAX_MESSAGE_BYTES
from roost.store.cluster_store import ClusterStore
from roost.v1.stacks_pb2 import GetStacksResponse, UnansweredNode
from roost_gcs.leader import Leader
from roost_gcs.stacks.targets import (
    DRIVER,
    StackTargets,
    targets_of,
    targets_of_alias,
    targets_of_holder,
)
from roost_gcs.tasks.lookup import resolve

_TIMEOUT_S = 8.0
# A raylet stops reading this much sooner, and sends what it has.
_REPLY_S = 1.5
_MAX_BYTES = MAX_MESSAGE_BYTES // 4


async def gather_stacks(
    store: ClusterStore, leader: Leader, token: str, query: str
) -> GetStacksResponse:
    """Return the stacks of all that runs for a query. Raises `Refused` or `InvalidInput`."""
    targets = await _find_targets(store, leader, query)
    parts = await asyncio.gather(
        *(_ask(*node, request, token) for node, request in targets.requests.items())
    )
    reply, size_bytes = GetStacksResponse(omitted=targets.omitted), 0
    for part in parts:
        reply.unanswered.extend(part.unanswered)
        reply.omitted += part.omitted
    processes = (process for part in parts for process in part.processes)
    for process in sorted(processes, key=lambda each: each.kind != DRIVER):
        if (size_bytes := size_bytes + process.ByteSize()) <= _MAX_BYTES:
            reply.processes.append(process)
        else:
            reply.omitted += 1
    return reply


async def _find_targets(store: ClusterStore, leader: Leader, query: str) -> StackTargets:
    """Try a holder's whole id, then the resolver, and last a group's name or an id's start."""
    if targets := await leader.read(lambda reader: targets_of_holder(reader.state, query)):
        return targets
    try:
        subject = await resolve(store, leader, query)
    except Refused:
        if targets := await leader.read(lambda reader: targets_of_alias(reader.state, query)):
            return targets
        raise
    return await leader.read(lambda reader: targets_of(reader.state, subject))


async def _ask(
    node_id: str, address: str, request: NodeStacksRequest, token: str
) -> GetStacksResponse:
    """Return one node's answer, or one that says why there is none."""
    request.node_id, request.timeout_s = node_id, _TIMEOUT_S - _REPLY_S
    async with open_aio_channel(address) as channel:
        stub: Any = RayletStub(channel)
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                reply: NodeStacksResponse = await stub.GetStacks(
                    request, metadata=token_metadata(token)
                )
                return reply.stacks
        except TimeoutError:
            error = f"its raylet at {address} did not answer in {_TIMEOUT_S:.0f} s"
        except grpc.aio.AioRpcError as failure:
            error = f"the GCS could not ask its raylet at {address}: {failure.details()}"
    return GetStacksResponse(unanswered=[UnansweredNode(node_id=node_id, error=error)])
