"""Moves the objects and actors that a leaving node owns, and that others need, to those others.

An object goes to one of its borrowers, its *receiver*, which owns it from the moment that it
answers. The leaving node is then a borrower like any other, and sends the rest on to the receiver.
It may go once nobody borrows from it. So a drain that is called off has nothing to undo, and a
receiver that leaves in its turn does just the same.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId, Value
from roost_raylet.background import called_back
from roost_raylet.home.creations import Creations, OwnedActor
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.copy_tracker import CopyTracker
from roost_raylet.objects.spill import load, size_of
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import SLICE

_BATCH_BYTES = 4 * 2**20
_DESCRIBE_TIMEOUT_S = 2.0

# Returns some nodes that are staying, the head last.
ListOthers = Callable[[], Awaitable[list[NodeRef]]]


class HandoverFailed(Exception):
    """No node took something that must be handed over. The message says why."""


def by_preference(roles: dict[NodeRef, p.NodeRole]) -> list[NodeRef]:
    """Return borrowers in the order in which they are offered what they borrow.

    A driver's home comes first, as it lives as long as the job. Among equals the head comes last,
    as it has the most work that is unrelated to the object.
    """
    return sorted(roles, key=lambda node: (not roles[node].has_drivers, roles[node].is_head, node))


class OwnershipTransfer:
    """The moves that this node has begun. It outlasts a drain, as a move cannot be taken back."""

    def __init__(
        self,
        peers: Peers,
        objects: ObjectTable,
        blobs: CopyTracker,
        creations: Creations,
        is_too_early: Callable[[], bool],
    ) -> None:
        # True if the last update left an object that another node needs, for want of a value.
        self.has_unready = False
        self._peers = peers
        self._objects = objects
        self._blobs = blobs
        self._creations = creations
        self._is_too_early = is_too_early
        # The objects and actors that a node has been offered, until it answers.
        self._offered: set[ObjectId] = set()
        # How many nodes have yet to answer a ConfirmMoves.
        self._unconfirmed = 0

    @property
    def is_complete(self) -> bool:
        """True once other nodes need nothing of this one, but for objects with no value yet."""
        if self._offered or self._unconfirmed or self._creations.actors:
            return False
        return all(self._is_unready(key) for ids in self._objects.lent.values() for key in ids)

    async def update(self, list_others: ListOthers) -> None:
        """Move all that can be moved. Raises HandoverFailed if no node took some of it."""
        if self._is_too_early():
            return
        try:
            await self._move_all(list_others)
        finally:
            lent = self._objects.lent.values()
            self.has_unready = any(self._is_unready(key) for ids in lent for key in ids)

    async def _move_all(self, list_others: ListOthers) -> None:
        actors = [actor for actor in self._creations.actors.values() if actor.can_move]
        lent = self._objects.lent
        due = {node: list(ids) for node, ids in lent.items() if any(map(self._is_due, ids))}
        handles = [actor.request.actor for actor in actors]
        if not (due or actors):
            return
        # Why each node that was tried took no more.
        refusals: dict[NodeRef, str] = {}
        # An actor that is not detached ends with its job, so only its job's home cannot fail it.
        for home in sorted({_home_of(actor) for actor in actors} - {"", self._peers.me}):
            ids = [actor.request.actor for actor in actors if _home_of(actor) == home]
            await self._move(home, ids, refusals)
        for node in by_preference(await self._roles_of(list(due), refusals)):
            await self._move(node, due[node], refusals)
        # An object that became due only after its borrower's turn goes there in the next attempt.
        refused = [key for node in refusals for key in due.get(node, ())]
        left = await self._due_among([*handles, *refused])
        for node in await list_others() if left else ():
            await self._move(node, left, refusals)
        if await self._due_among(left):
            cause = next(iter(refusals.values()), "no other node is left")
            raise HandoverFailed(f"no node took its objects: {cause}")

    def _is_unready(self, key: ObjectId) -> bool:
        return self._objects.owns(key) and not self._objects.has_value(key)

    def _is_due(self, key: ObjectId) -> bool:
        """True if this node owns an object or an actor, and could offer it now."""
        if key in self._offered:
            return False
        if actor := self._creations.actors.get(key):
            return actor.can_move
        objects = self._objects
        return objects.is_referenced(key) and objects.owns(key) and objects.has_value(key)

    async def _due_among(self, ids: list[ObjectId]) -> list[ObjectId]:
        """Return the ids that are due. Millions are looked at in slices, to keep the heartbeat."""
        due: list[ObjectId] = []
        for start in range(0, len(ids), SLICE):
            due += filter(self._is_due, ids[start : start + SLICE])
            await asyncio.sleep(0)
        return due

    async def _roles_of(
        self, nodes: list[NodeRef], refusals: dict[NodeRef, str]
    ) -> dict[NodeRef, p.NodeRole]:
        """Return the role of each of these nodes that answers soon."""
        roles: dict[NodeRef, p.NodeRole] = {}

        async def ask(node: NodeRef) -> None:
            with contextlib.suppress(NodeGone, TimeoutError):
                async with asyncio.timeout(_DESCRIBE_TIMEOUT_S):
                    roles[node] = await self._peers.ask(node, p.DescribeRole())
                    return
            refusals[node] = f"node {p.id_of(node)} does not answer"

        await asyncio.gather(*map(ask, nodes))
        return roles

    async def _move(self, node: NodeRef, ids: list[ObjectId], refusals: dict[NodeRef, str]) -> None:
        """Offer a node those of these ids that are still due, in batches, until it refuses."""
        left = iter(await self._due_among(ids))
        while node not in refusals and (batch := self._next_batch(left)):
            if cause := await self._offer(node, batch):
                refusals[node] = cause

    def _next_batch(self, ids: Iterator[ObjectId]) -> list[ObjectId]:
        """Return the next ids that are due, with the objects that others reach only through them.

        Any of those that do not fit are borrowed by the receiver, and so move in a later attempt.
        """
        batch: dict[ObjectId, None] = {}
        inner: list[ObjectId] = []
        size_bytes = 0
        while len(batch) < SLICE and size_bytes < _BATCH_BYTES:
            if not (key := inner.pop() if inner else next(ids, "")):
                break
            if key in batch or not self._is_due(key):
                continue
            batch[key] = None
            if value := self._objects.value_of(key):
                size_bytes += size_of(value)
            inner += filter(self._is_only_inner, self._refs_of(key))
        return list(batch)

    def _is_only_inner(self, key: ObjectId) -> bool:
        """True if no node has a better claim to an object than the one that gets what holds it."""
        lent = self._objects.lent.values()
        return key not in self._creations.actors and not any(key in ids for ids in lent)

    def _refs_of(self, key: ObjectId) -> tuple[ObjectId, ...]:
        """Return the objects that a value contains, or that an actor is built from."""
        if actor := self._creations.actors.get(key):
            return actor.refs
        return value.refs if (value := self._objects.value_of(key)) else ()

    async def _offer(self, node: NodeRef, batch: list[ObjectId]) -> str:
        """Ask a node to take over a batch. Return why it did not, or "" if it did."""
        objects, actors = self._objects, self._creations.actors
        kept = {key: value for key in batch if (value := objects.value_of(key))}
        loaded = dict(zip(kept, await load([*kept.values()]), strict=True))
        # Some may have been freed while the values were read from disk.
        batch = list(filter(self._is_due, batch))
        values = {key: loaded[key] for key in batch if key in loaded and objects.owns(key)}
        values = {key: value for key, value in values.items() if objects.value_of(key) is kept[key]}
        offer = p.TakeOwnership(
            self._peers.me,
            values,
            {each.blob: self._blobs.copies_of(each.blob) for each in values.values() if each.blob},
            [actors[key].as_transferred() for key in batch if key in actors],
        )
        # Both nodes count themselves the owner until the answer is here, so neither may free
        # anything. This node has these references, and the receiver counts it as a borrower.
        objects.add_refs([*values, *offer.refs()])
        self._offered.update(batch)

        def ask(then: Callable[[str], None]) -> None:
            self._peers.request(node, offer, partial(self._on_answer, node, offer, batch, then))

        return await called_back(ask)

    def _on_answer(
        self,
        node: NodeRef,
        offer: p.TakeOwnership,
        batch: list[ObjectId],
        then: Callable[[str], None],
        answer: p.Ack | p.Refusal | None,
    ) -> None:
        """Conclude an offer. This runs even if the drain was called off meanwhile.

        It must run as the answer arrives, since the receiver's next message may be a Moved.
        """
        self._offered.difference_update(batch)
        try:
            if isinstance(answer, p.Ack):
                self._let_go(node, offer)
                then("")
            elif answer:
                then(answer.detail)
            else:
                then(self._peers.death_of(node) or f"node {p.id_of(node)} does not answer")
        finally:
            self._objects.remove_refs([*offer.values, *offer.refs()])

    def _let_go(self, receiver: NodeRef, offer: p.TakeOwnership) -> None:
        """Stop owning what a node has taken over, and tell the others that have any of it."""
        objects = self._objects
        if refs := offer.refs():
            objects.pins.pin(receiver, tuple(refs))
        for actor in offer.actors:
            self._creations.let_go(actor.request.actor)
        told = {node: _common(offer.values, ids) for node, ids in objects.lent.items() if ids}
        uncopied = dict(offer.values)
        others = [node for node in told if node not in (receiver, self._peers.me)]
        to_copy = {node: _take_with_contents(uncopied, told[node]) for node in others}
        for blob in offer.copies:
            for node in self._blobs.let_go(blob, receiver):
                told.setdefault(node, []).append(blob)
        objects.let_go(offer.values, receiver)
        for node, ids in told.items():
            if ids and node not in (receiver, self._peers.me):
                self._peers.send(node, p.Moved(ids, receiver))
                self._confirm(node, to_copy.get(node, []))
        self._confirm(receiver, [])

    def _confirm(self, node: NodeRef, to_copy: list[ObjectId]) -> None:
        def on_answer(_: p.Ack | None) -> None:
            self._unconfirmed -= 1

        self._unconfirmed += 1
        self._peers.request(node, p.ConfirmMoves(to_copy), on_answer)


def _home_of(actor: OwnedActor) -> NodeRef:
    """Return the home of the job that an actor ends with, or "" if that job has no driver."""
    return "" if actor.spec.detached else actor.job.home


def _common(one: Mapping[ObjectId, object], other: Mapping[ObjectId, object]) -> list[ObjectId]:
    """Return the keys that both have, at the cost of the smaller."""
    smaller, larger = sorted((one, other), key=len)
    return [key for key in smaller if key in larger]


def _take_with_contents(values: dict[ObjectId, Value], ids: Iterable[ObjectId]) -> list[ObjectId]:
    """Remove these objects from `values`, with those that they contain, and return their ids."""
    taken, left = [], list(ids)
    while left:
        key = left.pop()
        if value := values.pop(key, None):
            taken.append(key)
            left += value.refs
    return taken
