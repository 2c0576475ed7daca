"""Accounts for a node's object memory: values go there up to one cap, and to disk after that.

Blobs, small values and tasks' arguments all count against the cap. Nothing moves once it is stored.
A mapped file keeps its pages even when it is removed, so moving a blob out of memory under its
readers would free nothing.
"""

import asyncio
import contextlib
import shutil
import time
from pathlib import Path

from roost.protocol import ObjectId, Value, blob_files
from roost.protocol.blob_files import DISK, MEMORY
from roost_raylet.machine.folder import restore
from roost_raylet.objects.spare_files import MAX_SPARE_BYTES, SpareFiles
from roost_raylet.objects.spill import Spill
from roost_raylet.ports import COUNTED_FROM_BYTES

# /dev/shm may be small, as in Docker, and other programs need some of it.
_SHARE_LEFT_FREE = 0.25


class ObjectStore:
    """The count of bytes in memory, and the files in the raylet's two tiers."""

    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self.folder = folder
        self._cap_bytes = cap_bytes
        self._used_bytes = 0
        self._in_memory: dict[ObjectId, int] = {}
        self._spill = Spill(folder)
        self._spares = SpareFiles(folder, min(cap_bytes, MAX_SPARE_BYTES))
        # The totals of the blobs that have gone to disk.
        self.spilled_bytes = 0
        self.spilling_s = 0.0
        # The size of each blob that is being written there, and when that began.
        self._spilling: dict[ObjectId, tuple[int, float]] = {}

    @property
    def is_behind(self) -> bool:
        """True while small values arrive faster than the disk takes them."""
        return self._spill.is_behind

    def allocate(self, blob: ObjectId, size_bytes: int, *, is_new: bool = False) -> bool:
        """Return whether a blob may be written to memory. If so, it counts until it is removed.

        Nobody can open a blob that `is_new` before it is whole, so it may start as a spare file,
        with another blob's bytes.
        """
        restore(self.folder)
        if blob not in self._in_memory and self._has_space(size_bytes):
            self._in_memory[blob] = size_bytes
            self._used_bytes += size_bytes
            reused_bytes = self._spares.reuse(blob, size_bytes) if is_new else 0
            self._spares.give_way(size_bytes - reused_bytes)
        if blob not in self._in_memory:
            self._spilling[blob] = size_bytes, time.monotonic()
        return blob in self._in_memory

    def written(self, blob: ObjectId) -> None:
        """Record where a blob went. That may be the disk after all, if /dev/shm filled up."""
        if spilling := self._spilling.pop(blob, None):
            self.spilled_bytes += spilling[0]
            self.spilling_s += time.monotonic() - spilling[1]
        if blob in self._in_memory and not blob_files.path_of(self.folder, MEMORY, blob).exists():
            self._used_bytes -= self._in_memory.pop(blob)

    def free(self, blob: ObjectId) -> None:
        """Remove a blob whose writer has finished. Its file may stay for a moment, as a spare."""
        if blob in self._in_memory and self._spares.keep(blob, self._in_memory[blob]):
            self.uncount(self._in_memory.pop(blob))
        else:
            self.remove(blob)

    def remove(self, blob: ObjectId) -> asyncio.Future[None]:
        """Delete a blob's file in a thread, as a large one takes long, then stop counting it."""
        size_bytes = self._in_memory.pop(blob, 0)
        self._spilling.pop(blob, None)
        loop = asyncio.get_running_loop()
        removed = loop.run_in_executor(None, blob_files.remove, self.folder, blob)
        removed.add_done_callback(lambda _: self.uncount(size_bytes))
        return removed

    def count(self, size_bytes: int) -> bool:
        """Count data in the raylet's own memory against the cap. False if it does not fit."""
        if self._used_bytes + size_bytes > self._cap_bytes:
            return False
        self._used_bytes += size_bytes
        return True

    def uncount(self, size_bytes: int) -> None:
        self._used_bytes -= size_bytes

    def keep_small(self, value: Value) -> Value:
        """Return a small value as it must be kept until `free_small`: itself, or a Spilled.

        Raises OSError if there is space in neither memory nor disk.
        """
        if (size_bytes := len(value.data)) < COUNTED_FROM_BYTES or self.count(size_bytes):
            return value
        return self._spill.add(value)

    def free_small(self, value: Value) -> None:
        """Stop counting a value that `keep_small` returned. A Spilled has no data to count."""
        if (size_bytes := len(value.data)) >= COUNTED_FROM_BYTES:
            self.uncount(size_bytes)

    def clear(self) -> None:
        """Delete every file in both tiers. This blocks, so it is for a thread."""
        for tier in (MEMORY, DISK):
            for path in (self.folder / tier).glob("*"):
                with contextlib.suppress(OSError):
                    path.unlink()

    def _has_space(self, size_bytes: int) -> bool:
        if self._used_bytes + size_bytes > self._cap_bytes:
            return False
        try:
            shared = shutil.disk_usage(self.folder / MEMORY)
        except OSError:
            return False
        free_bytes = shared.free + self._spares.size_bytes
        return free_bytes - size_bytes >= shared.total * _SHARE_LEFT_FREE
