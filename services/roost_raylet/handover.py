"""One drain's hand-over: the will goes to the heir, and each kept blob to a node that stays."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import NoReturn

import structlog

from roost.sdk import protocol as p
from roost.sdk.protocol import NodeRef, ObjectId
from roost_raylet.background import Background
from roost_raylet.blobs import Blobs
from roost_raylet.objects import Objects
from roost_raylet.peers import NodeGone, Peers
from roost_raylet.reporter import Reporter
from roost_raylet.will import NotTaken, Will

POLL_S = 0.02
_TRY_AGAIN_S = 2.0
_BLOBS_AT_ONCE = 8
_COPY_PATIENCE_S = 600.0

log = structlog.get_logger()


class Handover:
    """It goes on until it is called off, since running work makes and lends more objects."""

    def __init__(
        self,
        will: Will,
        peers: Peers,
        blobs: Blobs,
        objects: Objects,
        reporter: Reporter,
        background: Background,
    ) -> None:
        # Why the last try left something behind, if it did.
        self.failure = ""
        self._will = will
        self._peers = peers
        self._blobs = blobs
        self._objects = objects
        self._reporter = reporter
        self._trying = asyncio.Lock()
        self._task = background.spawn(self._keep_trying())
        blobs.leaving = True

    @property
    def is_complete(self) -> bool:
        """But for objects that have no value yet. A pin is a reference that is still on its way."""
        return self._will.is_complete and not any(self._due_blobs()) and not self._objects.has_pins

    @property
    def awaits_values(self) -> bool:
        return bool(self._will.unready)

    def call_off(self) -> None:
        self._task.cancel()
        self._blobs.leaving = False
        self._will.revoke()

    async def finish(self) -> None:
        """Returns once nothing is left that can be handed over."""
        await self._try()
        while not (self.is_complete or self.failure):
            await asyncio.sleep(POLL_S)

    async def _keep_trying(self) -> NoReturn:
        reported = None
        while True:
            await self._try()
            if reported != (reported := (self.is_complete, self.awaits_values, self.failure)):
                self._reporter.urgent()
            await asyncio.sleep(_TRY_AGAIN_S if self.failure else POLL_S)

    async def _try(self) -> None:
        failures: list[str] = []

        async def pass_on_each(blobs: Iterator[ObjectId]) -> None:
            for blob in blobs:
                try:
                    await self._pass_on(blob)
                except NotTaken as failure:
                    failures.append(str(failure))

        async with self._trying:
            try:
                await self._will.update()
            except NotTaken as failure:
                failures.append(str(failure))
            if due := list(self._due_blobs()):
                blobs = iter(due)
                await asyncio.gather(*(pass_on_each(blobs) for _ in range(_BLOBS_AT_ONCE)))
        if failures and not self.failure:
            log.warning("cannot hand everything over", cause=failures[0])
        self.failure = failures[0] if failures else ""

    def _due_blobs(self) -> Iterator[ObjectId]:
        """One that this node owns is needed only if its object is."""
        needed, owns = self._will.blobs, self._objects.owns
        return (blob for blob in self._blobs.kept if blob in needed or not owns(blob))

    async def _pass_on(self, blob: ObjectId) -> None:
        """To a node that has a copy already, or else to its owner's, or else to the heir."""
        peers, refusal = self._peers, "the cluster has no head"
        copies: tuple[NodeRef, ...] = ()
        with contextlib.suppress(NodeGone):
            copies = (await peers.ask_owner(blob, p.FindCopies(blob))).nodes
        for node in dict.fromkeys([*copies, peers.owner_of(blob), peers.heir]):
            if node in ("", peers.me) or blob not in self._blobs.kept:
                continue
            try:
                async with asyncio.timeout(_COPY_PATIENCE_S):
                    refusal = (await peers.ask(node, p.TakeCopy(blob, peers.me))).refusal
            except (NodeGone, TimeoutError) as error:
                refusal = str(error) or f"node {p.id_of(node)} does not answer"
            if not refusal:
                self._blobs.kept.discard(blob)
        if blob in self._blobs.kept:
            raise NotTaken(f"no node took a large object: {refusal}")
