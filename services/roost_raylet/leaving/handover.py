"""Hands over what a leaving node has that others need, for the length of one drain.

It keeps the ownership transfer up to date at the head, and moves each primary copy of a blob to a
node that stays. `Departure` starts it, and reports its progress to the GCS.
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
from roost_raylet.background import Background
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.leaving.ownership_transfer import HandoverFailed, OwnershipTransfer
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.table import ObjectTable

POLL_S = 0.02
_TRY_AGAIN_S = 2.0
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
        self._listing: asyncio.Task[list[NodeRef]] | None = None
        self._task = background.spawn(self._keep_trying())
        blobs.leaving = True

    @property
    def is_complete(self) -> bool:
        """True once nothing that others need is only here. Objects with no value are ignored.

        A pin is a reference that is still on its way to another node, which has yet to borrow it.
        So the node waits for its pins too.
        """
        return (
            self._transfer.is_complete
            and not any(self._blobs_to_move())
            and not self._objects.has_pins
        )

    @property
    def obstacle(self) -> str:
        """Why more time for copying would not complete the handover, or "" if it would."""
        return self.failure or (_UNREADY if self._transfer.unready else "")

    def cancel(self) -> None:
        """Stop, and withdraw the ownership transfer, as the node is staying."""
        self._task.cancel()
        self._blobs.leaving = False
        self._transfer.revoke()

    async def finish(self) -> None:
        """Return once nothing is left that can be handed over."""
        await self._attempt()
        while not (self.is_complete or self.failure):
            await asyncio.sleep(POLL_S)

    async def _keep_trying(self) -> NoReturn:
        """Make one attempt after another, and report each change in progress."""
        reported = None
        while True:
            await self._attempt()
            progress = self.is_complete, self.obstacle
            if progress != reported:
                reported = progress
                self._reporter.urgent()
            await asyncio.sleep(_TRY_AGAIN_S if self.failure else POLL_S)

    async def _attempt(self) -> None:
        """Update the ownership transfer and move every blob that is due, and set `failure`."""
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
                await self._transfer.update()
            except HandoverFailed as failure:
                failures.append(str(failure))
            if due := list(self._blobs_to_move()):
                blobs = iter(due)
                await asyncio.gather(*(move_each(blobs) for _ in range(_BLOBS_AT_ONCE)))
        if failures and not self.failure:
            log.warning("cannot hand everything over", cause=failures[0])
        self.failure = failures[0] if failures else ""

    def _blobs_to_move(self) -> Iterator[ObjectId]:
        """Yield the primary copies here, less this node's own blobs that no other needs."""
        needed, owns = self._transfer.blobs, self._objects.owns
        return (blob for blob in self._blobs.primary_copies if blob in needed or not owns(blob))

    async def _move_blob(self, blob: ObjectId) -> None:
        """Offer a blob to one node after another. Raises HandoverFailed if none takes it."""
        peers, refusal = self._peers, ""
        tried = {"", peers.me}
        async for node in self._candidates(blob):
            if node not in tried and blob in self._blobs.primary_copies:
                tried.add(node)
                if not (cause := await self._offer(blob, node)):
                    self._blobs.primary_copies.discard(blob)
                if not refusal or node == peers.transfer_receiver:
                    refusal = cause
            if blob not in self._blobs.primary_copies:
                return
        raise HandoverFailed(f"no node took a large object: {refusal or 'no other node is left'}")

    async def _candidates(self, blob: ObjectId) -> AsyncIterator[NodeRef]:
        """Yield the nodes to offer a blob to: those with a copy, its owner, the head, others."""
        peers = self._peers
        with contextlib.suppress(NodeGone):
            found = await peers.ask_owner(blob, p.FindCopies(blob))
            if isinstance(found, p.BlobCopies):
                for node in found.nodes:
                    yield node
        yield peers.owner_of(blob)
        yield peers.transfer_receiver
        self._listing = self._listing or self._background.spawn(self._list_others())
        others = await asyncio.shield(self._listing)
        random = self._background.surroundings.random
        for node in random.sample(others, min(len(others), _OTHERS_TRIED)):
            yield node

    async def _list_others(self) -> list[NodeRef]:
        """Return the worker nodes that are staying, or none if the GCS is away."""
        with contextlib.suppress(Refused, TimeoutError):
            nodes = await self._peers.list_nodes()
            return [
                p.node_ref(n.id, n.address)
                for n in nodes
                if n.state == NodeState.ALIVE and not n.head
            ]
        return []

    async def _offer(self, blob: ObjectId, node: NodeRef) -> str:
        """Ask a node to take a blob's primary copy. Return why it did not, or "" if it did."""
        try:
            async with asyncio.timeout(_COPY_TIMEOUT_S):
                answer = await self._peers.ask(node, p.TakePrimaryCopy(blob, self._peers.me))
        except (NodeGone, TimeoutError) as error:
            return str(error) or f"node {p.id_of(node)} does not answer"
        return answer.detail if isinstance(answer, p.Refusal) else ""
