"""Checks that a node which was cut off from a peer can reach it again, before it rejoins.

Otherwise the node would be given work, and lose it, again and again. The check is the CallBack
call, which has the other raylet connect in the opposite direction.
"""

import asyncio
import contextlib
from typing import Any

import grpc
import structlog

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.core.model.states import NodeState
from roost.internal.raylet_pb2 import CallBackRequest
from roost.internal.raylet_pb2_grpc import RayletStub
from roost_raylet.links.peers import Peers

_CALL_TIMEOUT_S = 2.0
_RETRY_S = 1.0

log = structlog.get_logger()


async def is_reachable(peers: Peers, address: str, call_back: str = "") -> bool:
    """True if a raylet answers at this address, and can itself reach `call_back` if that is set."""
    async with peers.open_channel(address) as channel:
        stub: Any = RayletStub(channel)
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S * (2 if call_back else 1)):
                await stub.CallBack(CallBackRequest(address=call_back), metadata=peers.metadata)
        except (grpc.aio.AioRpcError, TimeoutError):
            return False
    return True


async def until_reachable(peers: Peers, peer_address: str) -> None:
    """Return once this raylet and that peer reach each other. If it is gone, try the head."""
    own_address = p.address_of(peers.me)
    log.warning(
        "cut off from another node; this one joins again once each can reach the other",
        address=own_address,
        peer=peer_address,
    )
    while True:
        with contextlib.suppress(Refused, TimeoutError):
            live = [node for node in await peers.list_nodes() if node.state != NodeState.DEAD]
            targets = [node for node in live if node.address == peer_address]
            if not targets:
                targets = [node for node in live if node.head]
            for node in targets:
                if await is_reachable(peers, node.address, own_address):
                    return
        await asyncio.sleep(_RETRY_S)
