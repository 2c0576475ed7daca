"""Hands over what a leaving node has that others need, for the length of one drain.

It moves the objects and actors that the node owns, and then each primary copy of a blob, to nodes
that stay. `Departure` starts it, and reports its progress to the GCS.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import NoReturn

import structlog

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.core.model.states import NodeState
from roost.protocol import NodeRef, ObjectId
from roost.v1.status_pb2 import Node
from roost_raylet.background import Background
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.leaving.ownership_transfer import HandoverFailed, OwnershipTransfer
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.owner_search import NO_OWNER
from roost_raylet.objects.table import ObjectTable

POLL_S = 0.02
_TRY_AGAIN_S = 2.0
# An attempt looks at every object that must stay for now. With many, it is made less often.
_PAUSE_PER_COST, _MAX_PAUSE_S = 10, 0.5
_BLOBS_AT_ONCE = 8
_OTHERS_TRIED = 4
_COPY_TIMEOUT_S = 600.0
_UNREADY = "it owns objects that other nodes need, and that have no value yet"

log = structlog.get_logger()


class Handover:
    """One drain's handover. It repeats until cancelled, as running work makes more objects."""

    def __init__(
        self,
        transfer: OwnershipTransfer,
        peers: Peers,
        blobs: Blobs,
        objects: ObjectTable,
        reporter: Reporter,
        background: Background,
    ) -> None:
        # Why the last try left something behind, if it did.
        self.failure = ""
        self._transfer = transfer
        self._peers = peers
        self._blobs = blobs
        self._objects = objects
        self._reporter = reporter
        self._background = background
        self._attempting = asyncio.Lock()
        # The GCS is asked for the other nodes only if they are needed, and once in each try.
        self._listing: asyncio.Task[list[Node]] | None = None
        self._task = background.spawn(self._keep_trying())
        blobs.leaving = True

    @property
    def is_complete(self) -> bool:
        """True once nothing that others need is only here. Objects with no value are ignored.

        A pin is a reference that is still on its way to another node, which has yet to borrow it.
        So the node waits for its pins too.
        """
        return (
            self._transfer.is_complete and not any(self._blobs_to_move()) and not self._objects.pins
        )

    @property
    def obstacle(self) -> str:
        """Why more time for copying would not complete the handover, or "" if it would."""
        return self.failure or (_UNREADY if self._transfer.has_unready else "")

    def cancel(self) -> None:
        """Stop, as the node is staying. What has moved stays where it is."""
        self._task.cancel()
        self._blobs.leaving = False

    async def finish(self) -> None:
        """Return once nothing is left that can be handed over."""
        await self._attempt()
        while not (self.is_complete or self.failure):
            await asyncio.sleep(POLL_S)

    async def _keep_trying(self) -> NoReturn:
        """Make one attempt after another, and report each change in progress."""
        reported = None
        while True:
            began_s = self._background.cpu_s()
            await self._attempt()
            progress = self.is_complete, self.obstacle
            if progress != reported:
                reported = progress
                self._reporter.urgent()
            pause_s = min(_PAUSE_PER_COST * (self._background.cpu_s() - began_s), _MAX_PAUSE_S)
            await asyncio.sleep(_TRY_AGAIN_S if self.failure else max(pause_s, POLL_S))

    async def _attempt(self) -> None:
        """Move every object, actor and blob that is due, and set `failure`."""
        failures: list[str] = []

        async def move_each(blobs: Iterator[ObjectId]) -> None:
            for blob in blobs:
                try:
                    await self._move_blob(blob)
                except HandoverFailed as failure:
                    failures.append(str(failure))

        async with self._attempting:
            self._listing = None
            try:
                await self._transfer.update(self._others)
            except HandoverFailed as failure:
                failures.append(str(failure))
            if due := sorted(self._blobs_to_move()):
                blobs = iter(due)
                await asyncio.gather(*(move_each(blobs) for _ in range(_BLOBS_AT_ONCE)))
        if failures and not self.failure:
            log.warning("cannot hand everything over", cause=failures[0])
        self.failure = failures[0] if failures else ""

    def _blobs_to_move(self) -> Iterator[ObjectId]:
        """Yield the primary copies here, less those of the objects that this node still owns."""
        return (blob for blob in self._blobs.primary_copies if not self._objects.owns(blob))

    async def _move_blob(self, blob: ObjectId) -> None:
        """Offer a blob to one node after another. Raises HandoverFailed if none takes it."""
        refusal, tried = "", {NO_OWNER, self._peers.me}
        async for node in self._candidates(blob):
            if node not in tried and blob in self._blobs.primary_copies:
                tried.add(node)
                if not (cause := await self._offer(blob, node)):
                    self._blobs.primary_copies.pop(blob, None)
                refusal = refusal or cause
            if blob not in self._blobs.primary_copies:
                return
        raise HandoverFailed(f"no node took a large object: {refusal or 'no other node is left'}")

    async def _candidates(self, blob: ObjectId) -> AsyncIterator[NodeRef]:
        """Yield the nodes to offer a blob to: its owner, those with a copy, and others.

        The owner comes first, as no other node's crash then takes the object.
        """
        # The owner must have handled the message that named this blob, or it would refuse a copy.
        await self._blobs.sync_owner(blob)
        yield self._objects.owners.owner_of(blob)
        found = await self._blobs.copies_at_owner(blob)
        for node in found.nodes if isinstance(found, p.BlobCopies) else ():
            yield node
        for node in await self._others():
            yield node

    async def _others(self) -> list[NodeRef]:
        """Return a few of the workers that are staying, and then the head."""
        self._listing = self._listing or self._background.spawn(self._list_staying())
        nodes = await asyncio.shield(self._listing)
        workers = [node for node in nodes if not node.head]
        chosen = self._background.surroundings.random.sample(
            workers, min(len(workers), _OTHERS_TRIED)
        )
        return [p.node_ref(n.id, n.address) for n in (*chosen, *(n for n in nodes if n.head))]

    async def _list_staying(self) -> list[Node]:
        """Return the other nodes that are staying, or none if the GCS is away."""
        with contextlib.suppress(Refused, TimeoutError):
            nodes, my_id = await self._peers.list_nodes(), p.id_of(self._peers.me)
            return [node for node in nodes if node.state == NodeState.ALIVE and node.id != my_id]
        return []

    async def _offer(self, blob: ObjectId, node: NodeRef) -> str:
        """Ask a node to take a blob's primary copy. Return why it did not, or "" if it did."""
        try:
            async with asyncio.timeout(_COPY_TIMEOUT_S):
                answer = await self._peers.ask(node, p.TakePrimaryCopy(blob, self._peers.me))
        except (NodeGone, TimeoutError) as error:
            return str(error) or f"node {p.id_of(node)} does not answer"
        return answer.detail if isinstance(answer, p.Refusal) else ""
