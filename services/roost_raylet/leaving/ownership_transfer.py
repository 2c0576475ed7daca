"""Copies the objects and actors that a leaving node owns, and that others need, to the head.

The head is the transfer's *receiver*, and becomes their owner only when this node has gone. Until
then objects are still lent and freed here, so each change is sent on as a TransferUpdate. The GCS
is told too, so that it does not kill the actors with this node.
"""

import asyncio
from collections.abc import Iterable

from roost import protocol as p
from roost.internal.calls_pb2 import AdoptActors, Answer, Call
from roost.protocol import NodeRef, ObjectId
from roost.rpc.leader_client import LeaderClient
from roost_raylet.gcs.waits import ignore_refusal
from roost_raylet.home.creations import Creations
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.spill import load, size_of
from roost_raylet.objects.table import ObjectTable

_BATCH_OBJECTS = 5000
_BATCH_BYTES = 4 * 2**20
_UPDATE_TIMEOUT_S = 30.0


class HandoverFailed(Exception):
    """No node took something that must be handed over. The message says why."""


class OwnershipTransfer:
    """What has been sent to the receiver, and what has yet to be. It is a LendingWatcher."""

    def __init__(
        self, peers: Peers, leader: LeaderClient, objects: ObjectTable, creations: Creations
    ) -> None:
        self._peers = peers
        self._leader = leader
        self._objects = objects
        self._creations = creations
        # The blobs of the objects that have been sent.
        self.blobs: set[ObjectId] = set()
        # The objects that others need, but that had no value when last looked at.
        self.unready: set[ObjectId] = set()
        # Empty until the receiver has been sent something, and again after a failure.
        self._receiver: NodeRef = ""
        self._unsent: set[ObjectId] = set()
        # The objects that have been sent, each with its blob if it has one.
        self._sent: dict[ObjectId, ObjectId] = {}
        self._freed: list[ObjectId] = []
        self._actors: set[ObjectId] = set()
        # For each actor, the receiver that the GCS was told of.
        self._adopted: dict[ObjectId, NodeRef] = {}
        self._adoption: asyncio.Future[Answer] | None = None
        self._sending = False
        objects.lending_watcher = self
        self.on_lent(objects.lent_out())

    @property
    def is_complete(self) -> bool:
        """True once the head has all that others need. Objects with no value yet are ignored.

        An object may be lent or freed after the last update was made. So this is false again as
        soon as one more is needed, and while an update is on its way.
        """
        return (
            not (self._unsent or self._sending)
            and self._receiver in ("", self._peers.transfer_receiver)
            and not any(map(self._objects.has_value, self.unready))
            and self._creations.actors.keys() <= self._actors
            and (self._adoption is None or self._adoption.done())
        )

    def on_lent(self, ids: Iterable[ObjectId]) -> None:
        self._unsent.update(key for key in ids if key not in self._sent and self._objects.owns(key))

    def on_freed(self, object_id: ObjectId) -> None:
        self._unsent.discard(object_id)
        self.unready.discard(object_id)
        if object_id in self._sent:
            self.blobs.discard(self._sent.pop(object_id))
            self._freed.append(object_id)

    async def update(self) -> None:
        """Bring the receiver's copy up to date. Raises HandoverFailed."""
        if self._receiver not in ("", self._peers.transfer_receiver):
            self._start_over()
        self.on_lent(filter(self._objects.has_value, self.unready))
        self._sending = True
        try:
            while batch := self._next_batch():
                await self._send(batch)
        except HandoverFailed:
            self._start_over()
            raise
        finally:
            self._sending = False
        if new := [key for key in self._actors if self._adopted.get(key) != self._receiver]:
            self._adopted |= dict.fromkeys(new, self._receiver)
            self._adoption = self._adopt(self._receiver, new)

    def revoke(self) -> None:
        """Withdraw the transfer, as the node is staying."""
        self._objects.lending_watcher = None
        if receiver := self._peers.transfer_receiver:
            # No question has the number 0, so its reply is dropped.
            self._peers.send(
                receiver, p.AskQuestion(0, p.TransferUpdate(self._peers.me, reset=True))
            )
        if adopted := self._adopted.keys() & self._creations.actors.keys():
            self._adopt(self._peers.me, adopted)

    def _next_batch(self) -> p.TransferUpdate | None:
        """Return the next update to send, and count it as sent. None if nothing has changed."""
        owned = self._creations.actors
        batch = p.TransferUpdate(self._peers.me, reset=not self._receiver)
        batch.freed, self._freed = self._freed, []
        batch.ended = list(self._actors - owned.keys())
        self._actors -= set(batch.ended)
        for key in owned.keys() - self._actors:
            if owned[key].created:
                self._actors.add(key)
                actor = owned[key].as_transferred()
                batch.actors.append(actor)
                self.on_lent([key, *actor.refs])
        size_bytes = 0
        while self._unsent and len(batch.values) < _BATCH_OBJECTS and size_bytes < _BATCH_BYTES:
            key = self._unsent.pop()
            if value := self._objects.value_of(key):
                self.unready.discard(key)
                batch.values[key], self._sent[key] = value, value.blob
                self.blobs.add(value.blob)
                self.on_lent(value.refs)
                size_bytes += size_of(value)
            elif self._objects.is_referenced(key):
                self.unready.add(key)
        return batch if batch.values or batch.actors or batch.freed or batch.ended else None

    async def _send(self, batch: p.TransferUpdate) -> None:
        """Send one update, and wait for the receiver to accept it. Raises HandoverFailed."""
        self._receiver = self._peers.transfer_receiver
        if not self._receiver:
            raise HandoverFailed("the cluster has no head to take its objects")
        # What the batch refers to must live until the receiver has borrowed it, which is when it
        # answers.
        refs = batch.refs()
        self._objects.add_refs(refs)
        try:
            values = await load([*batch.values.values()])
            batch.values = dict(zip(batch.values, values, strict=True))
            async with asyncio.timeout(_UPDATE_TIMEOUT_S):
                answer = await self._peers.ask(self._receiver, batch)
        except (NodeGone, TimeoutError) as error:
            answer = p.Refusal(str(error) or "it does not answer")
        finally:
            self._objects.remove_refs(refs)
        if isinstance(answer, p.Refusal):
            raise HandoverFailed(f"the head did not take its objects: {answer.detail}")

    def _start_over(self) -> None:
        """Count everything as unsent, after a failure or when another head has taken over."""
        self._unsent.update(self._sent)
        self._receiver, self._sent, self._freed, self._actors = "", {}, [], set()

    def _adopt(self, home: NodeRef, actors: Iterable[ObjectId]) -> asyncio.Future[Answer]:
        """Tell the GCS that `home` owns these actors.

        The leaving node makes this call, and not the head, so that it follows the actors' creation
        on one stream to the GCS.
        """
        adopt = AdoptActors(home_id=p.id_of(home), actor_ids=map(p.hex_of, actors))
        adoption = self._leader.call(Call(adopt_actors=adopt))
        adoption.add_done_callback(ignore_refusal)
        return adoption
