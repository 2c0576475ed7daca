"""Room for values on this node: memory up to one cap, and disk for whatever comes after.

Nothing moves once it is stored. A mapped file keeps its pages even when it is removed, so
moving a blob out of memory under its readers would free nothing.
"""

import asyncio
import contextlib
import itertools
import shutil
from pathlib import Path

from msgspec.structs import astuple, replace

from roost.sdk import blob_files
from roost.sdk.blob_files import DISK, MEMORY
from roost.sdk.protocol import Failure, ObjectId, Value, failed
from roost_raylet.machine.folder import restore

# A value below this size is no larger than its own bookkeeping, and is not counted.
COUNTED_FROM_BYTES = 1024
# /dev/shm may be small, as in Docker, and other programs need some of it.
_SHARE_LEFT_FREE = 0.25


class Spilled(Value):
    """Stands for a small value whose data is on disk. Its own `data` is the file's name."""


class Store:
    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self.folder = folder
        self._cap_bytes = cap_bytes
        self._used_bytes = 0
        self._in_memory: dict[ObjectId, int] = {}
        self._numbers = itertools.count()

    def reserve(self, blob: ObjectId, size_bytes: int) -> bool:
        """Whether the blob may be written to memory. If so, it counts until it is removed."""
        restore(self.folder)
        if blob not in self._in_memory and self._has_room(size_bytes):
            self._in_memory[blob] = size_bytes
            self._used_bytes += size_bytes
        return blob in self._in_memory

    def written(self, blob: ObjectId) -> None:
        """It went to disk after all if /dev/shm filled up in the meantime."""
        if blob in self._in_memory and not blob_files.path_of(self.folder, MEMORY, blob).exists():
            self._used_bytes -= self._in_memory.pop(blob)

    def remove(self, blob: ObjectId) -> asyncio.Future[None]:
        """Off the loop, as a large file takes long to remove."""
        size_bytes = self._in_memory.pop(blob, 0)

        def uncount(_: object) -> None:
            self._used_bytes -= size_bytes

        loop = asyncio.get_running_loop()
        removed = loop.run_in_executor(None, blob_files.remove, self.folder, blob)
        removed.add_done_callback(uncount)
        return removed

    def keep_small(self, value: Value) -> Value:
        """What to hold in its place, until `free_small`. Raises OSError if there is no room."""
        if (size_bytes := len(value.data)) < COUNTED_FROM_BYTES:
            return value
        if self._used_bytes + size_bytes <= self._cap_bytes:
            self._used_bytes += size_bytes
            return value
        restore(self.folder)
        blob_files.check_disk(self.folder, size_bytes)
        name = f"small-{next(self._numbers)}"
        spilled = replace(Spilled(*astuple(value)), data=name.encode())
        try:
            self._path(spilled).write_bytes(value.data)
        except OSError:
            self.free_small(spilled)
            raise
        return spilled

    def read_small(self, spilled: Spilled) -> Value:
        try:
            return replace(Value(*astuple(spilled)), data=self._path(spilled).read_bytes())
        except OSError as error:
            return failed(Failure.OBJECT_LOST, f"the object's file cannot be read: {error}")

    def free_small(self, value: Value) -> None:
        if type(value) is Spilled:
            with contextlib.suppress(OSError):
                self._path(value).unlink()
        elif (size_bytes := len(value.data)) >= COUNTED_FROM_BYTES:
            self._used_bytes -= size_bytes

    def clear(self) -> None:
        for tier in (MEMORY, DISK):
            for path in (self.folder / tier).glob("*"):
                with contextlib.suppress(OSError):
                    path.unlink()

    def _has_room(self, size_bytes: int) -> bool:
        if self._used_bytes + size_bytes > self._cap_bytes:
            return False
        try:
            shared = shutil.disk_usage(self.folder / MEMORY)
        except OSError:
            return False
        return shared.free - size_bytes >= shared.total * _SHARE_LEFT_FREE

    def _path(self, spilled: Spilled) -> Path:
        return self.folder / DISK / spilled.data.decode()
