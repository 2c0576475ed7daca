"""Keeps the ownership transfers of leaving nodes, and applies each when its node has gone.

Every raylet has a receiver, but only the head's is sent anything. Until a leaving node has gone it
stays the owner, so a drain that is cancelled has nothing to undo.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.core.model.states import NodeState
from roost.protocol import NodeRef, ObjectId, Value, blob_files
from roost.system.concurrency import backoff_delays
from roost_raylet.background import Background
from roost_raylet.home.creations import Creations
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.awaiting import refs_synced
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.table import ObjectTable


@dataclass
class _PendingTransfer:
    """What one leaving node has sent. This node has a reference to all that it refers to."""

    # The values as the store keeps them, which may be Spilled.
    values: dict[ObjectId, Value] = field(default_factory=dict)
    actors: dict[ObjectId, p.TransferredActor] = field(default_factory=dict)


class TransferReceiver:
    """Answers TransferUpdate, and on a node's death takes over its objects and actors."""

    def __init__(
        self,
        peers: Peers,
        blobs: Blobs,
        objects: ObjectTable,
        creations: Creations,
        background: Background,
    ) -> None:
        self._peers = peers
        self._blobs = blobs
        self._objects = objects
        self._creations = creations
        self._background = background
        self._transfers: dict[NodeRef, _PendingTransfer] = {}

    async def on_update(self, update: p.TransferUpdate) -> p.Ack | p.Refusal:
        """Apply a change to a pending transfer, and answer once the owners count its references."""
        if self._peers.death_of(update.node):
            return p.Ack()
        if update.reset and (earlier := self._transfers.pop(update.node, None)):
            self._discard(earlier)
        transfer = self._transfers.setdefault(update.node, _PendingTransfer())
        self._discard(
            _PendingTransfer(
                {key: transfer.values.pop(key) for key in update.freed if key in transfer.values},
                {key: transfer.actors.pop(key) for key in update.ended if key in transfer.actors},
            )
        )
        for actor in update.actors:
            self._objects.add_refs(actor.refs)
            transfer.actors[actor.request.actor] = actor
        try:
            for object_id, value in update.values.items():
                transfer.values[object_id] = self._blobs.object_store.keep_small(value)
                self._objects.add_refs(value.refs)
        except OSError as error:
            failure = blob_files.not_stored(error, p.id_of(self._peers.me), self._blobs.folder)
            return p.Refusal(failure.data.decode())
        await refs_synced(self._objects, update.refs())
        return p.Ack()

    def on_death(self, node: NodeRef, detail: str) -> None:
        """Become the owner of what a dead node had transferred."""
        if (transfer := self._transfers.pop(node, None)) is None:
            return
        if transfer.values and self._peers.owner_of(next(iter(transfer.values))) == self._peers.me:
            values, transfer.values = transfer.values, {}
            self._objects.take_ownership(values)
            reborrowing = self._background.spawn(self._await_reborrowing(node, list(values)))
            self._blobs.reborrow_waits[node] = reborrowing
            reborrowing.add_done_callback(lambda _: self._blobs.reborrow_waits.pop(node))
        for actor in transfer.actors.values():
            self._creations.take_ownership(actor)
        self._discard(transfer)

    async def _await_reborrowing(self, node: NodeRef, taken_over: list[ObjectId]) -> None:
        """Keep the objects that were taken over until every node has borrowed again.

        Otherwise the first node to borrow one could drop it before the others have borrowed, and it
        would be freed under them.
        """

        async def await_node(other: NodeRef) -> None:
            # The GCS's notice may reach that node after the Ping. With the death sent first, the
            # answer comes behind all its new Borrows and BlobCopieds.
            self._peers.announce_death(other, node)
            with contextlib.suppress(NodeGone):
                await self._peers.ask(other, p.Ping())

        await asyncio.gather(*map(await_node, await self._live_nodes()))
        self._background.in_slices(taken_over, self._objects.remove_refs)

    async def _live_nodes(self) -> list[NodeRef]:
        retry = backoff_delays()
        while True:
            with contextlib.suppress(Refused, TimeoutError):
                nodes = await self._peers.list_nodes()
                return [p.node_ref(n.id, n.address) for n in nodes if n.state != NodeState.DEAD]
            await asyncio.sleep(next(retry))

    def _discard(self, transfer: _PendingTransfer) -> None:
        """Give back the space and the references that a transfer, or a part of one, takes."""
        for value in transfer.values.values():
            self._blobs.object_store.free_small(value)
            self._objects.remove_refs(value.refs)
        for actor in transfer.actors.values():
            self._objects.remove_refs(actor.refs)
