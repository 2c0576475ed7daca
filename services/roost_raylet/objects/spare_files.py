"""Keeps the files of freed blobs for a moment, so that new blobs can take over their pages.

Writing over pages of shared memory is much faster than having the kernel free them and find new
ones. A file is reused only once no process has it open or mapped, which `blob_files` can tell. The
object store calls this module.
"""

import asyncio
import contextlib
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

from roost.protocol import ObjectId, blob_files

KEPT_S = 1.0
MAX_SPARE_BYTES = 512 * 2**20
_MAX_SPARES = 32
# A blob takes no spare that is more than this many times its size, as the rest would be wasted.
_MAX_OVERSIZE = 2


class _Spare(NamedTuple):
    """A spare file's size, and the timer that deletes it."""

    size_bytes: int
    expiry: asyncio.TimerHandle


class SpareFiles:
    """The files in the memory tier that belong to no blob. They give way to whatever needs room."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.size_bytes = 0
        self._folder = folder
        self._max_bytes = max_bytes
        self._numbers = itertools.count()
        # By a name in the form of a blob's. The oldest comes first.
        self._spares: dict[ObjectId, _Spare] = {}

    def keep(self, blob: ObjectId, size_bytes: int) -> bool:
        """Make a freed blob's file a spare. Return False if the caller must delete it instead."""
        is_full = len(self._spares) >= _MAX_SPARES or self.size_bytes + size_bytes > self._max_bytes
        name = f"/spare{next(self._numbers)}"
        try:
            if is_full or not self._can_see_readers:
                return False
            self._path(blob).rename(self._path(name))
        except OSError:
            return False
        expiry = asyncio.get_running_loop().call_later(KEPT_S, self._delete, name)
        self._spares[name] = _Spare(size_bytes, expiry)
        self.size_bytes += size_bytes
        return True

    def reuse(self, blob: ObjectId, size_bytes: int) -> int:
        """Give a new blob the unread spare that is nearest in size. Return that size, or 0."""
        sizes = {name: spare.size_bytes for name, spare in self._spares.items()}
        suitable = [name for name in sizes if sizes[name] <= size_bytes * _MAX_OVERSIZE]
        for name in sorted(suitable, key=lambda name: abs(sizes[name] - size_bytes)):
            with contextlib.suppress(OSError):
                if not blob_files.has_readers(self._path(name)):
                    self._path(name).rename(self._path(blob))
                    self._forget(name)
                    return sizes[name]
        return 0

    def give_way(self, size_bytes: int) -> None:
        """Delete the oldest spares, until this much is freed or none is left."""
        kept_bytes = self.size_bytes - size_bytes
        while self._spares and self.size_bytes > kept_bytes:
            self._delete(next(iter(self._spares)))

    @functools.cached_property
    def _can_see_readers(self) -> bool:
        return blob_files.mappings_keep_locks(self._folder)

    def _path(self, name: ObjectId) -> Path:
        return blob_files.path_of(self._folder, blob_files.MEMORY, name)

    def _delete(self, name: ObjectId) -> None:
        self._forget(name)
        asyncio.get_running_loop().run_in_executor(None, blob_files.remove, self._folder, name)

    def _forget(self, name: ObjectId) -> None:
        size_bytes, expiry = self._spares.pop(name)
        self.size_bytes -= size_bytes
        expiry.cancel()
