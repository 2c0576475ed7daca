"""As heir: the wills of nodes that are leaving, which take effect when those nodes have gone.

Until then the leaving node stays the owner, so a drain that is called off has nothing to undo.
docs/data-plane.md lists the races.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.protocol import NodeRef, ObjectId, Value, blob_files
from roost.system.service import pauses
from roost_raylet.background import Background
from roost_raylet.home.creations import Creations
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.table import ObjectTable


@dataclass
class _PendingTransfer:
    """All that these refer to is held."""

    # As the store keeps them.
    values: dict[ObjectId, Value] = field(default_factory=dict)
    actors: dict[ObjectId, p.TransferredActor] = field(default_factory=dict)


class TransferReceiver:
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
        self._estates: dict[NodeRef, _PendingTransfer] = {}
        peers.answer(p.TransferUpdate, self._on_bequeath)
        # First: the others release holds, and must not free an object that has just become ours.
        peers.on_death(self._on_death, first=True)

    async def _on_bequeath(self, will: p.TransferUpdate) -> p.Ack | p.Refusal:
        if self._peers.death_of(will.node):
            return p.Ack()
        if will.reset and (earlier := self._estates.pop(will.node, None)):
            self._discard(earlier)
        estate = self._estates.setdefault(will.node, _PendingTransfer())
        self._discard(
            _PendingTransfer(
                {key: estate.values.pop(key) for key in will.freed if key in estate.values},
                {key: estate.actors.pop(key) for key in will.ended if key in estate.actors},
            )
        )
        for actor in will.actors:
            self._objects.hold(actor.refs)
            estate.actors[actor.request.actor] = actor
        try:
            for object_id, value in will.values.items():
                estate.values[object_id] = self._blobs.store.keep_small(value)
                self._objects.hold(value.refs)
        except OSError as error:
            failure = blob_files.not_stored(error, p.id_of(self._peers.me), self._blobs.folder)
            return p.Refusal(failure.data.decode())
        await self._objects.settle(will.refs())
        return p.Ack()

    def _on_death(self, node: NodeRef, detail: str) -> None:
        if (estate := self._estates.pop(node, None)) is None:
            return
        if estate.values and self._peers.owner_of(next(iter(estate.values))) == self._peers.me:
            values, estate.values = estate.values, {}
            self._objects.inherit(values)
            claims = self._background.spawn(self._await_claims(node, list(values)))
            self._blobs.claims[node] = claims
            claims.add_done_callback(lambda _: self._blobs.claims.pop(node))
        for actor in estate.actors.values():
            self._creations.inherit(actor)
        self._discard(estate)

    async def _await_claims(self, node: NodeRef, inherited: list[ObjectId]) -> None:
        """Hold everything until each node has borrowed again what it still refers to."""

        async def claim(other: NodeRef) -> None:
            self._peers.tell_of_death(other, node)
            with contextlib.suppress(NodeGone):
                await self._peers.ask(other, p.Ping())

        await asyncio.gather(*map(claim, await self._live_nodes()))
        self._background.in_slices(inherited, self._objects.release)

    async def _live_nodes(self) -> list[NodeRef]:
        retry = pauses()
        while True:
            with contextlib.suppress(Refused, TimeoutError):
                nodes = await self._peers.list_nodes()
                return [p.node_ref(n.id, n.address) for n in nodes if n.state != "DEAD"]
            await asyncio.sleep(next(retry))

    def _discard(self, estate: _PendingTransfer) -> None:
        for value in estate.values.values():
            self._blobs.store.free_small(value)
            self._objects.release(value.refs)
        for actor in estate.actors.values():
            self._objects.release(actor.refs)
