"""Takes in the files that jobs bring, and deletes those that no job needs, for the GCS leader.

An upload is kept while a live job names it, and for a time after its last use. Those times are only
in this process, so a new leader gives every upload its full time again.
"""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.state.cluster import State
from roost.store.cluster_store import ClusterStore
from roost.store.jobs import uploads
from roost.store.outages import MemoryFull
from roost.system.ids import new_id

KEPT_UNUSED_S = 600.0
# To make room, an upload may go after this long. Its client needs some time to submit the job.
KEPT_UNDER_PRESSURE_S = 60.0
# Each upload counts as at least this much of the budget, which bounds their number too. Only an
# upload's last chunk may be smaller.
MIN_CHUNK_BYTES = 64 * 1024
_SWEEP_EVERY_S = 15.0


class UploadKeeper:
    """The keeper of the uploads for one term of leadership. `budget` gives their most bytes."""

    def __init__(
        self,
        store: ClusterStore,
        state: State,
        epoch: int,
        budget: Callable[[], int],
        now_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._state, self._epoch = store, state, epoch
        self._budget, self._now_s = budget, now_s
        self._used_s: dict[str, float] = {}
        # Without it, a job could be given an upload whose deletion is on its way to Redis.
        self._lock = asyncio.Lock()

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_EVERY_S)
            await self.sweep()

    async def sweep(self) -> None:
        """Delete the uploads whose time is up, and unused ones that exceed the budget."""
        async with self._lock:
            await self._trim(await uploads.upload_sizes(self._store))

    async def find(self, name: str) -> str:
        """Return the id of the upload with this name, which counts as a use. Raises `Refused`."""
        async with self._lock:
            if not (id := await uploads.find_upload(self._store, name)):
                message = (
                    f"there is no upload {name!r}: one that no job uses is kept for up to "
                    f"{KEPT_UNUSED_S / 60:g} minutes"
                )
                raise Refused(RefusalCode.NOT_FOUND, message)
            self._used_s[id] = self._now_s()
            return id

    async def write(self, id: str, offset: int, data: bytes, name: str) -> str:
        """Add a chunk to an upload, or begin one if `id` is empty, and return its id.

        Only the last chunk has a `name`. Raises `Refused` or `InvalidInput`.
        """
        _check_chunk(offset, len(data), is_last=bool(name))
        async with self._lock:
            sizes = await uploads.upload_sizes(self._store)
            if (id or offset) and id not in sizes:
                raise Refused(RefusalCode.NOT_FOUND, "this upload is not kept: begin it again")
            id = id or new_id()
            self._used_s[id] = self._now_s()
            sizes[id] = max(sizes.get(id, 0), offset + len(data))
            if not await self._trim(sizes):
                await uploads.delete_upload(self._store, self._epoch, id)
                message = (
                    f"the files of all jobs may take {self._budget() / 2**20:,.1f} MiB of Redis, "
                    "and these do not fit: leave files out, give a URL, or wait for jobs to end"
                )
                raise Refused(RefusalCode.RESOURCE_EXHAUSTED, message)
            try:
                if not await uploads.write_chunk(self._store, id, offset, data, name):
                    raise InvalidInput(f"this upload does not go on at offset {offset:,}")
            except MemoryFull as full:
                raise Refused(RefusalCode.RESOURCE_EXHAUSTED, str(full)) from None
            return id

    async def _trim(self, sizes: dict[str, int]) -> bool:
        """Delete what may go of these uploads, oldest first. True if the rest fits the budget."""
        now_s = self._now_s()
        self._used_s = used_s = {id: self._used_s.get(id, now_s) for id in sizes}
        for job in self._state.jobs.live.values() if sizes else ():
            used_s |= {id: now_s for id in job.spec.uploads.values() if id in sizes}
        charged = {id: max(size_bytes, MIN_CHUNK_BYTES) for id, size_bytes in sizes.items()}
        excess_bytes = sum(charged.values()) - self._budget()
        for id in sorted(sizes, key=used_s.__getitem__):
            if now_s - used_s[id] < (KEPT_UNDER_PRESSURE_S if excess_bytes > 0 else KEPT_UNUSED_S):
                break
            await uploads.delete_upload(self._store, self._epoch, id)
            excess_bytes -= charged[id]
        return excess_bytes <= 0


def _check_chunk(offset: int, size_bytes: int, is_last: bool) -> None:
    least_bytes = 1 if is_last else MIN_CHUNK_BYTES
    if not least_bytes <= size_bytes <= uploads.MAX_CHUNK_BYTES:
        raise InvalidInput(
            f"this chunk of an upload must have from {least_bytes:,} to "
            f"{uploads.MAX_CHUNK_BYTES:,} bytes, and has {size_bytes:,}"
        )
    if offset + size_bytes > uploads.MAX_UPLOAD_BYTES:
        raise InvalidInput(uploads.TOO_LARGE)
