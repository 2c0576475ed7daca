"""Writes small values to disk when they are past the object store's cap, and reads them back.

A thread does the writing, so that the loop never waits. Values share a file up to a small size,
since a file for each would cost more than the value. A file is removed when the last `Spilled` that
lies in it is gone, so a value that is on its way to a slow reader stays readable after its object
has been freed.
"""

import asyncio
import contextlib
import os
import weakref
from collections import deque
from pathlib import Path

from msgspec.structs import astuple

from roost.protocol import Failure, Value, blob_files, failed
from roost.system.ids import new_id
from roost_raylet.machine.folder import restore

_FULL_SEGMENT_BYTES = 32 * 1024
# With more than this still to write, the raylet stops reading from those who send it values.
_MAX_UNWRITTEN_BYTES = 8 * 2**20
_WRITE_AGAIN_S = 1.0
_VALUE_FIELDS = len(Value.__struct_fields__)


class _Segment:
    """The values that share one file."""

    __slots__ = ("__weakref__", "path", "unwritten")

    def __init__(self, path: str) -> None:
        self.path = path
        # The values' data, or None once it is in the file.
        self.unwritten: bytearray | None = bytearray()


class Spilled(Value, kw_only=True):
    """Stands for a small value, and says where its data is. Its own `data` is empty."""

    segment: _Segment
    offset: int
    size_bytes: int

    def peek(self) -> Value | None:
        """Return the whole value if its data has not left memory yet, and otherwise None."""
        if (data := self.segment.unwritten) is None:
            return None
        return self._with(bytes(data[self.offset : self.offset + self.size_bytes]))

    def read(self) -> Value:
        """Return the whole value, or a failure if it is lost. This blocks: call it in a thread."""
        if value := self.peek():
            return value
        try:
            with open(self.segment.path, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), self.size_bytes, self.offset)
        except OSError as error:
            return failed(Failure.OBJECT_LOST, f"the object's file cannot be read: {error}")
        if len(data) < self.size_bytes:
            return failed(Failure.OBJECT_LOST, f"the object's file was cut short: {file.name}")
        return self._with(data)

    def _with(self, data: bytes) -> Value:
        return Value(data, *astuple(self)[1:_VALUE_FIELDS])


class Spill:
    """The queue of segments to write and to remove.

    A write that fails loses nothing: it is tried again, and new values are refused meanwhile.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The segment that small values are being added to.
        self._open: _Segment | None = None
        # Full segments with their sizes. The references are weak, as a segment that is freed first
        # need not be written.
        self._to_write: deque[tuple[weakref.ref[_Segment], int]] = deque()
        self._to_remove: deque[str] = deque()
        self._unwritten_bytes = 0
        self._working = False
        self._error: OSError | None = None

    @property
    def is_behind(self) -> bool:
        """True while so much is unwritten that those who send values should be paused."""
        return self._unwritten_bytes > _MAX_UNWRITTEN_BYTES and not self._error

    def add(self, value: Value) -> Spilled:
        """Take a value's data. Raises OSError if the disk has no space for it."""
        if self._error:
            raise OSError(self._error.errno, self._error.strerror)
        size_bytes = len(value.data)
        if size_bytes >= _FULL_SEGMENT_BYTES:
            segment = self._new_segment(size_bytes)
        else:
            segment = self._open = self._open or self._new_segment(_FULL_SEGMENT_BYTES)
        data = segment.unwritten = segment.unwritten or bytearray()
        others = astuple(value)[1:]
        spilled = Spilled(b"", *others, segment=segment, offset=len(data), size_bytes=size_bytes)
        data += value.data
        if len(data) >= _FULL_SEGMENT_BYTES:
            if segment is self._open:
                self._open = None
            self._to_write.append((weakref.ref(segment), len(data)))
            self._unwritten_bytes += len(data)
            self._start_work()
        return spilled

    def _new_segment(self, size_bytes: int) -> _Segment:
        restore(self._folder)
        blob_files.check_disk(self._folder, self._unwritten_bytes + size_bytes)
        segment = _Segment(os.path.join(self._folder, blob_files.DISK, f"small-{new_id()}"))
        loop = asyncio.get_running_loop()
        weakref.finalize(segment, self._remove_later, loop, segment.path).atexit = False
        return segment

    def _remove_later(self, loop: asyncio.AbstractEventLoop, path: str) -> None:
        """Queue the file of a segment that has been garbage collected for removal.

        This runs on whichever thread dropped the segment, perhaps after the loop has closed.
        """
        self._to_remove.append(path)
        if not self._working:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._start_work)

    def _start_work(self) -> None:
        if not self._working and (self._to_write or self._to_remove):
            # The loop's threads have ended if it is closing.
            with contextlib.suppress(RuntimeError):
                segments = [segment for segment, _ in self._to_write]
                work = asyncio.get_running_loop().run_in_executor(None, self._work, segments)
                work.add_done_callback(self._on_work_done)
                self._working = True

    def _work(self, segments: list[weakref.ref[_Segment]]) -> tuple[int, OSError | None]:
        """Remove and write files, in a thread. Return how many segments are done, and any error."""
        for _ in range(len(self._to_remove)):
            with contextlib.suppress(OSError):
                os.unlink(self._to_remove.popleft())
        for count, reference in enumerate(segments):
            if (segment := reference()) and segment.unwritten:
                try:
                    Path(segment.path).write_bytes(segment.unwritten)
                except OSError as error:
                    return count, OSError(error.errno, error.strerror)
                segment.unwritten = None
        return len(segments), None

    def _on_work_done(self, work: asyncio.Future[tuple[int, OSError | None]]) -> None:
        count, self._error = work.result()
        for _ in range(count):
            self._unwritten_bytes -= self._to_write.popleft()[1]
        if self._error:
            asyncio.get_running_loop().call_later(_WRITE_AGAIN_S, self._continue_work)
        else:
            self._continue_work()

    def _continue_work(self) -> None:
        if self._error:
            restore(self._folder)
        self._working = False
        self._start_work()


def size_of(value: Value) -> int:
    """Return the size of a value's data, whether that is in memory or spilled."""
    return value.size_bytes if type(value) is Spilled else len(value.data)


async def load(values: list[Value]) -> list[Value]:
    """Return the same values, with each Spilled read back from disk."""
    if not any(type(value) is Spilled for value in values):
        return values
    return await asyncio.to_thread(
        lambda: [value.read() if type(value) is Spilled else value for value in values]
    )
