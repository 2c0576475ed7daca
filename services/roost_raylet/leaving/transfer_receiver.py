"""Takes over the objects and actors of a node that is leaving, on a node that stays.

A moved object cannot be made again, as its lineage stays behind. So its new owner copies its blob,
and the two share one fate. One other borrower copies the value too, as does every driver's home
that refers to it, and each takes the object over if the owner dies. A crash of one job's node
therefore takes nothing from another job.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.internal.calls_pb2 import AdoptActors, Answer, Call
from roost.protocol import Failure, NodeRef, ObjectId, Value
from roost_raylet.clients.client import HomeParts
from roost_raylet.objects.blobs import LEAVING
from roost_raylet.ports import Gcs

_COPIES_AT_ONCE = 4
# A leaving node waits so long for the copies here. They go on without it.
_COPIES_TIMEOUT_S = 30.0


class TransferReceiver:
    """Answers a leaving node's questions, and keeps copies of moved objects. An OwnerListener."""

    def __init__(
        self, home: HomeParts, gcs: Gcs, has_drivers: Callable[[], bool], is_head: bool
    ) -> None:
        self._home = home
        self._objects = home.objects
        self._owners = home.objects.owners
        self._gcs = gcs
        self._has_drivers = has_drivers
        self._is_head = is_head
        # The actors of which the GCS has yet to log that this node is their home.
        self._adoptions = _Unfinished()
        # The objects whose value or blob is on its way here. Each has a reference until then.
        self._copies = _Unfinished()
        self._blobs_to_copy: deque[tuple[ObjectId, Value]] = deque()
        self._copiers = 0
        # The creators of the objects that a leaving node has asked this one to copy.
        self._copied_creators: set[NodeRef] = set()

    def creator_ids(self) -> list[str]:
        """Return the ids of the nodes whose objects this one owns, or would take over."""
        creators = self._owners.creators(only_owned=False)
        self._copied_creators.intersection_update(creators)
        if not self._has_drivers():
            creators = sorted({*self._owners.creators(only_owned=True), *self._copied_creators})
        return [p.id_of(node) for node in creators]

    async def describe_role(self, question: p.DescribeRole) -> p.NodeRole:
        return p.NodeRole(self._has_drivers(), self._is_head)

    async def take_ownership(self, offer: p.TakeOwnership) -> p.Ack | p.Refusal:
        """Become the owner of all that is offered, or of none of it.

        Nothing is awaited, so the answer is ahead of any message that this node sends as the owner.
        """
        home, objects = self._home, self._objects
        # Two leaving nodes could otherwise hand an object back and forth.
        if home.blobs.leaving or objects.is_dead(offer.node):
            return LEAVING
        kept: dict[ObjectId, Value] = {}
        for key, value in offer.values.items():
            kept[key] = objects.values.keep(value)
            if kept[key].failure is not value.failure:
                refusal = p.Refusal(kept.pop(key).data.decode())
                for each in kept.values():
                    objects.values.free(each)
                return refusal
        for blob, nodes in offer.copies.items():
            home.blobs.tracker.take_ownership(blob, nodes)
        objects.take_ownership(kept, offer.node)
        self._copy([key for key, value in kept.items() if value.blob])
        if offer.actors:
            self._adopt(offer.actors)
        return p.Ack()

    async def confirm_moves(self, question: p.ConfirmMoves) -> p.Ack:
        """Answer once this node needs nothing more of one that has moved objects."""
        to_copy = [] if self._home.blobs.leaving else question.to_copy
        self._copy(to_copy)
        await self._adoptions.none_left.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_COPIES_TIMEOUT_S):
                await self._copies.none_left.wait()
        self._copied_creators.update(map(p.owner_of, to_copy))
        # All nodes report on one stream. So by the time that the GCS ends the leaving node, and
        # others search for its objects, the GCS lists this node for them.
        await self._home.reporter.report_now()
        return p.Ack()

    def on_owner_changed(self, ids: Sequence[ObjectId]) -> None:
        if self._has_drivers():
            self._copy([key for key in ids if self._objects.is_referenced(key)])

    def on_owner_lost(self, ids: Sequence[ObjectId], death: str) -> None:
        pass

    def on_orphaned(self, ids: list[ObjectId]) -> None:
        """Take over each of these moved objects, whose owner has died, if its whole value is here.

        Several nodes may do so. A value never changes, so each then serves its own borrowers.
        """
        blobs = self._home.blobs
        for key in ids:
            value = self._objects.value_of(key)
            if value is None or value.failure not in (None, Failure.RAISED):
                continue
            if value.blob:
                if not blobs.has(value.blob):
                    continue
                blobs.tracker.take_ownership(value.blob, [])
                blobs.make_primary(value.blob)
            self._objects.become_owner(key, value)
            self._home.reporter.urgent()

    def _adopt(self, actors: list[p.TransferredActor]) -> None:
        """Become the owner of some actors, and tell the GCS, which ends them with their home.

        This node makes the call, and moves no actor on before it is answered. So the calls of one
        receiver after another reach the GCS in their order.
        """
        creations = self._home.creations
        owned = [creations.take_ownership(actor) for actor in actors]

        def on_answer(_: Answer | Refused) -> None:
            for actor in owned:
                actor.is_being_adopted = False
            self._adoptions.add(-1)

        adopt = AdoptActors(
            home_id=p.id_of(self._home.me), actor_ids=[actor.spec.id for actor in owned]
        )
        self._adoptions.add(1)
        self._gcs.call(Call(adopt_actors=adopt), on_answer)

    def _copy(self, ids: list[ObjectId]) -> None:
        """Fetch the values of these objects, and their blobs, as far as there is space."""
        self._objects.add_refs(ids)
        self._copies.add(len(ids))
        for key in ids:
            self._objects.when_ready(key, self._on_value)

    def _on_value(self, key: ObjectId, value: Value) -> None:
        if not value.blob or self._home.blobs.has(value.blob):
            self._on_copied(key)
            return
        self._blobs_to_copy.append((key, value))
        if self._copiers < _COPIES_AT_ONCE:
            self._copiers += 1
            self._home.background.spawn(self._copy_blobs())

    async def _copy_blobs(self) -> None:
        try:
            while self._blobs_to_copy:
                key, value = self._blobs_to_copy.popleft()
                try:
                    await self._home.blobs.fetch(value)
                finally:
                    self._on_copied(key)
        finally:
            self._copiers -= 1

    def _on_copied(self, key: ObjectId) -> None:
        self._copies.add(-1)
        self._objects.remove_refs([key])


class _Unfinished:
    """A count of work in progress, whose end can be awaited."""

    def __init__(self) -> None:
        self.none_left = asyncio.Event()
        self.none_left.set()
        self._count = 0

    def add(self, change: int) -> None:
        self._count += change
        if self._count:
            self.none_left.clear()
        else:
            self.none_left.set()
