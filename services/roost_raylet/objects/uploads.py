"""Receives the blobs of drivers on other machines, each over as many gRPC calls as it takes.

An upload outlasts the call that began it. It lasts while its blob is a draft, and so ends when the
driver names the blob in a message, gives it up or leaves.
"""

import asyncio
import errno
from collections.abc import AsyncIterator

from roost.internal.raylet_pb2 import BlobChunk
from roost.protocol import ObjectId
from roost.protocol.resumable import StreamReceiver
from roost_raylet.objects.blobs import Blobs

_MAX_QUEUED_CHUNKS = 2
_CHECK_DRAFT_S = 0.2


class _Upload:
    """One blob that is being written, from chunks that may come twice or on two calls at once."""

    def __init__(self, blobs: Blobs, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._receiver = StreamReceiver()
        self._chunks: asyncio.Queue[BlobChunk] = asyncio.Queue()
        self._has_space = asyncio.Event()
        self._error: OSError | None = None
        self.writing = asyncio.ensure_future(self._write(blobs))

    async def add(self, chunk: BlobChunk) -> None:
        """Queue a chunk if it is the next. Raises OSError if the upload has failed."""
        while self._chunks.qsize() >= _MAX_QUEUED_CHUNKS and not self.writing.done():
            self._has_space.clear()
            await self._has_space.wait()
        self._check()
        if self._receiver.accept(chunk.offset, chunk.data):
            self._chunks.put_nowait(chunk)

    async def received_bytes(self) -> int:
        """Return how much has come. If that is all, wait until it is stored, or raise OSError."""
        offset = self._receiver.offset
        if offset >= self._size_bytes:
            await asyncio.wait([self.writing])
        self._check()
        return offset

    def _check(self) -> None:
        if self._error:
            raise self._error
        if self.writing.done():
            if self.writing.cancelled():
                raise _given_up()
            self.writing.result()

    async def _write(self, blobs: Blobs) -> None:
        try:
            await blobs.write_draft(self._in_order())
        except OSError as error:
            self._error = error
        finally:
            self._has_space.set()

    async def _in_order(self) -> AsyncIterator[BlobChunk]:
        while self._receiver.offset < self._size_bytes or not self._chunks.empty():
            chunk = await self._chunks.get()
            self._has_space.set()
            yield chunk


class Uploads:
    """The uploads to one raylet, by blob."""

    def __init__(self) -> None:
        self._uploads: dict[ObjectId, tuple[_Upload, asyncio.Task[None]]] = {}

    async def receive(self, blobs: Blobs, chunks: AsyncIterator[BlobChunk]) -> int:
        """Take one call's chunks, and return how much of their blob has come. Raises OSError."""
        upload = None
        async for chunk in chunks:
            if upload is None:
                upload = self._find_or_begin(blobs, chunk)
            await upload.add(chunk)
        return await upload.received_bytes() if upload else 0

    def _find_or_begin(self, blobs: Blobs, first: BlobChunk) -> _Upload:
        blob = first.blob
        if not blobs.is_draft(blob):
            raise _given_up()
        if blob not in self._uploads:
            upload = _Upload(blobs, first.size_bytes)
            self._uploads[blob] = upload, asyncio.ensure_future(self._keep(blobs, blob, upload))
        return self._uploads[blob][0]

    async def _keep(self, blobs: Blobs, blob: ObjectId, upload: _Upload) -> None:
        """Keep an upload while its blob is a draft. Even a whole one's answer may be lost."""
        try:
            while blobs.is_draft(blob):
                await asyncio.sleep(_CHECK_DRAFT_S)
        finally:
            upload.writing.cancel()
            del self._uploads[blob]


def _given_up() -> OSError:
    return FileNotFoundError(errno.ENOENT, "no process is writing that value")
