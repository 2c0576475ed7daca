"""Large values: files in the node's folder, copied in chunks to the nodes that read them.

A blob's owner knows every copy, and drops them all when its object is freed. Only the first
copy keeps its node from leaving. If that node dies, the next copy takes its place.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from pathlib import Path

import grpc
from msgspec.structs import replace

from roost.bus.service import pauses
from roost.internal.raylet_pb2 import BlobChunk
from roost.sdk import protocol as p
from roost.sdk.protocol import CHUNK_BYTES, Failure, NodeRef, ObjectId, Value, failed
from roost_raylet.background import Background
from roost_raylet.peers import NodeGone, Peers
from roost_raylet.reporter import Reporter

_HEX = re.compile("[0-9a-f]+")


class Blobs:
    def __init__(
        self, folder: Path, peers: Peers, reporter: Reporter, background: Background
    ) -> None:
        self.folder = folder
        self._peers = peers
        self._reporter = reporter
        self._background = background
        self._stored: dict[str, ObjectId] = {}
        # First copies that other nodes own.
        self._needed: set[ObjectId] = set()
        self._copies: dict[ObjectId, list[NodeRef]] = {}
        self._pulls: dict[ObjectId, asyncio.Task[Value]] = {}
        peers.handle(p.Copied, self._on_copied)
        peers.handle(p.KeepCopy, lambda _, keep: self._keep(keep.blob))
        peers.handle(p.DropCopy, lambda _, drop: self._drop(drop.blob))
        peers.answer(p.FindCopies, self._find_copies)
        peers.on_death(self._on_death)

    @property
    def needed_elsewhere(self) -> bool:
        return bool(self._needed)

    def adopt(self, blob: ObjectId) -> None:
        """A driver or worker has written it."""
        self._stored[p.hex_of(blob)] = blob
        self._keep(blob)
        if self._peers.death_of(p.owner_of(blob)):
            self._drop(blob)

    def own(self, value: Value) -> None:
        self._copies[value.blob] = [value.node]

    def free(self, value: Value) -> None:
        for node in self._copies.pop(value.blob, [value.node]):
            self._peers.send(node, p.DropCopy(value.blob))

    def at_hand(self, value: Value) -> Value | None:
        """The value as this node's processes can read it, if they can."""
        if not value.blob:
            return value
        return replace(value, node=self._peers.me) if p.hex_of(value.blob) in self._stored else None

    async def fetch(self, value: Value) -> Value:
        """The value once it is at hand, or else a failure."""
        if found := self.at_hand(value):
            return found
        if value.blob not in self._pulls:
            pull = self._pulls[value.blob] = self._background.spawn(self._pull(value))
            pull.add_done_callback(lambda _: self._pulls.pop(value.blob))
        return await asyncio.shield(self._pulls[value.blob])

    def remove_drafts(self, prefix: str) -> None:
        """Of a process that ended between writing a blob and naming it in a message."""
        for path in self.folder.glob(f"{prefix}*"):
            if path.name not in self._stored:
                self._unlink(path)

    def remove_all(self) -> None:
        for blob in list(self._stored.values()):
            self._drop(blob)

    async def read(self, blob: ObjectId) -> AsyncIterator[BlobChunk]:
        """Files are read and written off the loop, as a slow disk must not stop the heartbeat."""
        with self._path(blob).open("rb", buffering=0) as file:
            while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield BlobChunk(data=data)

    async def write(self, chunks: AsyncIterator[BlobChunk], blob: ObjectId = "") -> None:
        """Unless it is given, the first chunk names the blob."""
        with contextlib.ExitStack() as on_error, contextlib.ExitStack() as always:
            file = None
            async for chunk in chunks:
                if file is None:
                    path = self._path(blob or chunk.blob)
                    file = always.enter_context(path.open("xb"))
                    on_error.callback(path.unlink, missing_ok=True)
                await asyncio.to_thread(file.write, chunk.data)
            always.close()
            on_error.pop_all()

    async def _pull(self, value: Value) -> Value:
        blob, owner, sources = value.blob, p.owner_of(value.blob), [value.node]
        retry = pauses()
        try:
            while not await self._copy_from_any(sources, blob):
                await asyncio.sleep(next(retry))
                sources = list((await self._peers.ask(owner, p.FindCopies(blob))).nodes)
                if not sources:
                    cause = self._peers.death_of(value.node) or "it was freed"
                    return failed(Failure.OBJECT_LOST, f"the object's last copy is gone: {cause}")
        except NodeGone as death:
            return failed(Failure.OWNER_DIED, f"the object's owner is gone: {death}")
        except FileNotFoundError as error:
            return failed(Failure.OBJECT_LOST, f"the object's file is gone: {error}")
        except OSError as error:
            detail = f"cannot copy a large object to {self.folder}: {error.strerror}"
            return failed(Failure.STORE_FULL, detail)
        self._stored[p.hex_of(blob)] = blob
        if cause_of_death := self._peers.death_of(owner):
            self._drop(blob)
            return failed(Failure.OWNER_DIED, f"the object's owner is gone: {cause_of_death}")
        self._peers.send(owner, p.Copied(blob))
        return replace(value, node=self._peers.me)

    async def _copy_from_any(self, sources: list[NodeRef], blob: ObjectId) -> bool:
        missing = 0
        for source in sources:
            if not (peer := self._peers.connect(source)):
                continue
            chunks = peer.stub.ReadBlob(BlobChunk(blob=blob), metadata=self._peers.metadata)
            try:
                await self.write(chunks, blob)
            except grpc.aio.AioRpcError as error:
                missing += error.code() == grpc.StatusCode.DATA_LOSS
            except asyncio.CancelledError:
                # The source's death closes its channel, which cancels the call but not this task.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
            else:
                return True
            finally:
                chunks.cancel()
        if missing == len(sources):
            raise FileNotFoundError(f"it was removed from the folder of node {p.id_of(sources[0])}")
        return False

    def has(self, blob: ObjectId) -> bool:
        return p.hex_of(blob) in self._stored

    async def _find_copies(self, question: p.FindCopies) -> p.Answer:
        return p.Answer(nodes=tuple(self._copies.get(question.blob, ())))

    def _on_copied(self, node: NodeRef, copied: p.Copied) -> None:
        if (copies := self._copies.get(copied.blob)) is None:
            self._peers.send(node, p.DropCopy(copied.blob))
            return
        if not copies:
            self._peers.send(node, p.KeepCopy(copied.blob))
        copies.append(node)

    def _on_death(self, node: NodeRef, detail: str) -> None:
        for blob in [blob for blob in self._stored.values() if p.owner_of(blob) == node]:
            self._drop(blob)
        for blob, copies in self._copies.items():
            if node in copies:
                was_first = copies[0] == node
                copies.remove(node)
                if was_first and copies:
                    self._peers.send(copies[0], p.KeepCopy(blob))

    def _keep(self, blob: ObjectId) -> None:
        if p.owner_of(blob) != self._peers.me and self.has(blob):
            self._needed.add(blob)
            self._reporter.changed()

    def _drop(self, blob: ObjectId) -> None:
        if self._stored.pop(p.hex_of(blob), None):
            self._needed.discard(blob)
            self._reporter.changed()
            self._unlink(self._path(blob))

    def _unlink(self, path: Path) -> None:
        asyncio.get_running_loop().run_in_executor(None, lambda: path.unlink(missing_ok=True))

    def _path(self, blob: ObjectId) -> Path:
        if not _HEX.fullmatch(name := p.hex_of(blob)):
            raise FileNotFoundError(f"{blob!r} is not the name of a blob")
        return self.folder / name
