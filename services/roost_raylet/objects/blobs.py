"""Stores large values as files, and copies them in chunks to the nodes that read them.

Each copy is reported to the blob's owner, whose `copy_tracker` says when to drop it and which one
is the primary. A node must hand its primary copies on before it leaves.
"""

import asyncio
import contextlib
import errno
import functools
import itertools
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar
from weakref import WeakValueDictionary

import grpc
from msgspec.structs import replace

from roost import protocol as p
from roost.internal.raylet_pb2 import BlobChunk
from roost.protocol import Failure, NodeRef, ObjectId, Value, blob_files, failed
from roost.system.concurrency import backoff_delays
from roost_raylet.background import Background, called_back
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.machine.folder import restore
from roost_raylet.objects.copy_tracker import CopyTracker
from roost_raylet.objects.owner_search import NO_OWNER
from roost_raylet.objects.owners import Owners
from roost_raylet.objects.spill import Spilled
from roost_raylet.objects.store import ObjectStore
from roost_raylet.objects.table import owner_died

A = TypeVar("A")
T = TypeVar("T")

# A reader gives up on a blob that has moved on this often while it was asked for.
_MAX_OWNERS_ASKED = 16
# The most blobs that are copied from one node at a time. Each has a few chunks in memory at both
# ends, outside the store's cap.
_PULLS_AT_ONCE = 8
# These say nothing about the file that was to be read.
_PASSING_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_NO_OWNER_FOUND = "it was handed over by a node that was leaving, and no live node has it"
LEAVING = p.Refusal("it is leaving too")


class Blobs:
    """The blobs that this node stores."""

    def __init__(
        self,
        object_store: ObjectStore,
        peers: Peers,
        owners: Owners,
        reporter: Reporter,
        background: Background,
    ) -> None:
        self.folder = object_store.folder
        self.object_store = object_store
        self.tracker = CopyTracker(peers, owners, background, self.has)
        # The blobs whose primary copy is here. While the node is leaving it takes no more from
        # others.
        self.primary_copies: dict[ObjectId, None] = {}
        self.leaving = False
        self._owners = owners
        self._peers = peers
        self._reporter = reporter
        self._background = background
        # The size that each stored blob's file had when it was written.
        self._stored: dict[ObjectId, int] = {}
        # The removals of damaged files, which a new copy of the same blob must wait for.
        self._removals: dict[ObjectId, asyncio.Future[None]] = {}
        # The blobs that a process has allocated, and has not yet named in a message.
        self._drafts: set[ObjectId] = set()
        self._pulls: dict[ObjectId, asyncio.Task[Value]] = {}
        self._pull_limits: WeakValueDictionary[NodeRef, asyncio.Semaphore] = WeakValueDictionary()

    def allocate(self, request: p.AllocateBlob) -> p.BlobTier:
        """Take space for a blob that a process is about to write. It is a draft until `adopt`."""
        self._drafts.add(request.blob)
        in_memory = self.object_store.allocate(request.blob, request.size_bytes, is_new=True)
        return p.BlobTier(in_memory)

    def abandon(self, blob: ObjectId) -> None:
        """Delete a draft."""
        if blob in self._drafts:
            self._drafts.remove(blob)
            self.object_store.remove(blob)

    def is_draft(self, blob: ObjectId) -> bool:
        return blob in self._drafts

    def remove_drafts(self, prefix: str) -> None:
        """Delete the drafts of a process that has ended. `prefix` starts all of its ids."""
        for blob in sorted(blob for blob in self._drafts if p.hex_of(blob).startswith(prefix)):
            self.abandon(blob)

    def adopt(self, blob: ObjectId) -> None:
        """Make a blob that was written here the primary copy, or drop it if its owner is dead."""
        self._drafts.discard(blob)
        self._add(blob)
        self.make_primary(blob)
        if self._peers.death_of(p.owner_of(blob)):
            self.drop(blob)
        elif not self._owners.owns(blob):
            self._owners.add(blob)

    def has(self, blob: ObjectId) -> bool:
        return blob in self._stored

    def local_value(self, value: Value) -> Value | None:
        """Return a value in the form that this node's processes can read at once, or None."""
        if not value.blob:
            return None if type(value) is Spilled else value
        if value.blob not in self._stored:
            return None
        restore(self.folder)
        return replace(value, node=self._peers.me)

    async def fetch(self, value: Value) -> Value:
        """Copy a value's blob to this node if need be. Return the local value, or a failure."""
        if found := self.local_value(value):
            return found
        if value.blob not in self._pulls:
            pull = self._pulls[value.blob] = self._background.spawn(self._pull(value))
            pull.add_done_callback(lambda _: self._pulls.pop(value.blob))
        pulled: Value = await asyncio.shield(self._pulls[value.blob])
        return pulled if pulled.failure else replace(value, node=self._peers.me)

    async def read(self, blob: ObjectId, offset: int = 0) -> AsyncIterator[BlobChunk]:
        """Yield a stored blob in chunks. Raises OSError, and gives up a copy that is damaged."""
        _reuse_chunk_memory()
        try:
            with _closing(blob_files.open_blob(self.folder, blob)) as file:
                size_bytes = os.fstat(file.fileno()).st_size
                if size_bytes != self._stored.get(blob):
                    raise OSError(errno.EIO, "its file has changed")
                file.seek(offset)
                while data := await _without_stalling(file, file.read, p.CHUNK_BYTES):
                    yield BlobChunk(blob=blob, data=data, size_bytes=size_bytes)
        except OSError as error:
            if error.errno not in _PASSING_ERRNOS:
                self._give_up_copy(blob)
            raise

    def verify(self, blob: ObjectId) -> None:
        """Give up this node's copy of a blob if its file is gone or has changed in size."""
        size_bytes = blob_files.size_of(self.folder, blob)
        if size_bytes < 0 or size_bytes != self._stored.get(blob):
            self._give_up_copy(blob)

    def _give_up_copy(self, blob: ObjectId) -> None:
        if self.has(blob):
            self._owners.send(blob, p.CopyLost(blob))
            self._forget(blob)
            removal = self._removals[blob] = self.object_store.remove(blob)
            removal.add_done_callback(lambda _: self._removals.pop(blob, None))

    async def content(self, value: Value, max_bytes: int) -> bytes | None:
        """Return a blob's bytes: None if it has over `max_bytes`, and empty if it is lost.

        The size is asked for first, so that a blob which is too large is not copied.
        """
        node = self._peers.me if self.has(value.blob) else value.node
        with contextlib.suppress(NodeGone):
            if (await self._peers.ask(node, p.MeasureBlob(value.blob))).size_bytes > max_bytes:
                return None
        await self.fetch(value)
        try:
            with _closing(blob_files.open_blob(self.folder, value.blob)) as file:
                if os.fstat(file.fileno()).st_size > max_bytes:
                    return None
                return await asyncio.to_thread(file.read)
        except OSError:
            return b""

    async def put(self, blob: ObjectId, content: bytes) -> None:
        """Store a blob that this raylet makes itself. Raises OSError if there is no space."""

        async def chunks() -> AsyncIterator[BlobChunk]:
            for at in range(0, len(content), p.CHUNK_BYTES):
                data = content[at : at + p.CHUNK_BYTES]
                yield BlobChunk(blob=blob, data=data, size_bytes=len(content))

        self.adopt(await self._write(chunks()))

    async def write_draft(self, chunks: AsyncIterable[BlobChunk]) -> None:
        """Write a blob for a driver on another machine, or delete it if that driver has left."""
        if (blob := await self._write(chunks)) not in self._drafts and not self.has(blob):
            self.object_store.remove(blob)

    async def _write(self, chunks: AsyncIterable[BlobChunk]) -> ObjectId:
        """Write a blob from its chunks and return its id. After any error, no file is left."""
        _reuse_chunk_memory()
        blob, left_bytes = "", 0
        try:
            with contextlib.ExitStack() as stack:
                async for chunk in chunks:
                    if not blob:
                        blob, left_bytes = chunk.blob, chunk.size_bytes
                        in_memory = self.object_store.allocate(blob, left_bytes)
                        creating = _create(self.folder, blob, left_bytes, in_memory)
                        file = stack.enter_context(_closing(await creating))
                    left_bytes -= await _without_stalling(file, file.write, chunk.data)
                if blob:
                    # A failure to write may show only now.
                    await _without_stalling(file, lambda _: file.close(), None)
            # The file has its full size from the start, so nothing later would notice.
            if left_bytes or not blob:
                raise ConnectionResetError(errno.ECONNRESET, "the value did not arrive whole")
        except BaseException:
            await self.object_store.remove(blob)
            raise
        return blob

    async def _pull(self, value: Value) -> Value:
        """Copy a blob to this node, asking its owner for other copies until one can be read."""
        blob, sources = value.blob, [value.node]
        # The first miss is usual, as a blob moves when the node that wrote it leaves.
        retry = itertools.chain([0.0], backoff_delays())
        if removal := self._removals.get(blob):
            await removal
        try:
            while not await self._copy_from_any(sources, blob):
                await asyncio.sleep(next(retry))
                found = await self.copies_at_owner(blob)
                if isinstance(found, p.Refusal):
                    return owner_died(found.detail)
                if not (sources := list(found.nodes)):
                    cause = found.loss or self._peers.death_of(value.node) or "it was freed"
                    return failed(Failure.OBJECT_LOST, f"the object's last copy is gone: {cause}")
        except OSError as error:
            return blob_files.not_stored(error, p.id_of(self._peers.me), self.folder)
        self._add(blob)
        if self.tracker.tracks(blob):
            self.tracker.on_copied(self._peers.me, p.BlobCopied(blob))
        elif owner := self._owners.add(blob):
            self._peers.send(owner, p.BlobCopied(blob))
        else:
            # The copy is dropped if no owner is found, which must not happen under its reader.
            await self.sync_owner(blob, lead=sources[0])
            if not self.has(blob):
                return owner_died(self._peers.death_of(p.owner_of(blob)) or _NO_OWNER_FOUND)
        return value

    async def sync_owner(self, blob: ObjectId, lead: NodeRef = NO_OWNER) -> None:
        """Return when a stored blob's owner has handled all that this node has sent it."""

        def start(then: Callable[[None], None]) -> None:
            self._owners.sync([blob], lambda: then(None), lead)

        await called_back(start)

    async def copies_at_owner(self, blob: ObjectId) -> p.BlobCopies | p.Refusal:
        """Find a blob's owner, and ask it for the copies. A refusal says how the last one died."""
        owner, death = self._owners.owner_of(blob), _NO_OWNER_FOUND
        for _ in range(_MAX_OWNERS_ASKED):
            if owner:
                try:
                    found = await self._peers.ask(owner, p.FindCopies(blob))
                    if isinstance(found, p.BlobCopies):
                        return found
                except NodeGone as error:
                    death = str(error)
            owner = await called_back(functools.partial(self._owners.finder.find, blob))
            if self.tracker.tracks(blob):
                owner = self._peers.me
            elif not owner:
                break
        return p.Refusal(death)

    async def _copy_from_any(self, sources: list[NodeRef], blob: ObjectId) -> bool:
        """Try each source in turn. One whose file is damaged tells the blob's owner itself."""
        for source in sources:
            with contextlib.suppress(grpc.aio.AioRpcError, ConnectionResetError):
                async with self._pull_limits.setdefault(source, asyncio.Semaphore(_PULLS_AT_ONCE)):
                    if await self._copy_from(source, blob):
                        return True
        return False

    async def _copy_from(self, source: NodeRef, blob: ObjectId) -> bool:
        """Copy a blob from one node. Return False if that node has died."""
        if not (peer := self._peers.connect(source)):
            return False
        chunks = peer.stub.ReadBlob(BlobChunk(blob=blob), metadata=self._peers.metadata)
        peer.transfers += 1
        try:
            await self._write(chunks)
        except asyncio.CancelledError:
            # The source's death closes its channel, which cancels the call but not this task.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return False
        finally:
            peer.transfers -= 1
            chunks.cancel()
        return True

    async def measure(self, question: p.MeasureBlob) -> p.BlobSize:
        with contextlib.suppress(OSError), blob_files.open_blob(self.folder, question.blob) as file:
            return p.BlobSize(os.fstat(file.fileno()).st_size)
        return p.BlobSize(0)

    async def take_primary_copy(self, request: p.TakePrimaryCopy) -> p.Ack | p.Refusal:
        """Take over the primary copy of a blob from a node that is leaving."""
        # Two leaving nodes could hand a blob to each other, and both go. So a leaving node refuses,
        # here and again after the copy. One that accepted before its drain hands the blob on.
        if self.leaving:
            return LEAVING
        value = await self.fetch(Value(blob=request.blob, node=request.source))
        if value.failure:
            return p.Refusal(value.data.decode())
        # The leaving node may go as soon as it has this answer, and a reader then asks the owner
        # where the blob is. So the owner must have handled BlobCopied first.
        await self.sync_owner(request.blob, lead=request.source)
        if self.leaving:
            return LEAVING
        self.make_primary(request.blob)
        return p.Ack()

    def on_owner_changed(self, ids: Sequence[ObjectId]) -> None:
        for blob in filter(self.has, ids):
            self._owners.send(blob, p.BlobCopied(blob))

    def on_owner_lost(self, ids: Sequence[ObjectId], death: str) -> None:
        for blob in ids:
            self.drop(blob)

    def _add(self, blob: ObjectId) -> None:
        self._stored[blob] = blob_files.size_of(self.folder, blob)
        self.object_store.written(blob)

    def make_primary(self, blob: ObjectId) -> None:
        if self.has(blob):
            self.primary_copies[blob] = None
            self._reporter.changed()

    def drop(self, blob: ObjectId) -> None:
        """Delete a copy, unless this node has taken the blob over from an owner that died."""
        if self.has(blob) and not self.tracker.tracks(blob):
            self._forget(blob)
            self.object_store.free(blob)

    def _forget(self, blob: ObjectId) -> None:
        del self._stored[blob]
        if not self.tracker.tracks(blob):
            self._owners.remove(blob)
        self.primary_copies.pop(blob, None)
        self._reporter.changed()


@functools.cache
def _reuse_chunk_memory() -> None:
    """Allocate and free one large block, so that glibc reuses memory for chunks.

    Until it has freed a larger block, it maps new pages for each copy of each chunk.
    """
    bytes(8 * p.CHUNK_BYTES)


async def _create(folder: Path, blob: ObjectId, size_bytes: int, in_memory: bool) -> BinaryIO:
    """Create a blob's file in a thread. If cancelled, it still waits for that thread.

    The caller then removes the file, which the thread could otherwise create just afterwards.
    """
    creating = asyncio.get_running_loop().run_in_executor(
        None, blob_files.create, folder, blob, size_bytes, in_memory
    )
    try:
        return await asyncio.shield(creating)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            (await creating).close()
        raise


@contextlib.contextmanager
def _closing(file: BinaryIO) -> Iterator[BinaryIO]:
    """Close a file in a thread. If it has been removed meanwhile, closing frees all its blocks."""
    try:
        yield file
    finally:
        if not file.closed:
            asyncio.get_running_loop().run_in_executor(None, _close, file)


def _close(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):
        file.close()


async def _without_stalling(file: BinaryIO, action: Callable[[A], T], argument: A) -> T:
    """Run an action on a file: in a thread if that is on disk, and otherwise at once.

    A slow disk must not stop the heartbeat. For memory, a thread is not worth its cost.
    """
    if os.path.basename(os.path.dirname(file.name)) == blob_files.MEMORY:
        return action(argument)
    return await asyncio.to_thread(action, argument)
