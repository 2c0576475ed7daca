"""Copies an upload of a submitted job from Redis to a zip file on this node.

The file is an artifact of its own. The installer unpacks it, and the job's drivers read it.
"""

import asyncio
import contextlib
import os
import zipfile
from pathlib import Path

from roost import protocol as p
from roost.store.cluster_store import ClusterStore
from roost.store.jobs.uploads import UploadGone, read_upload
from roost.system.concurrency import backoff_delays
from roost.system.errors import Unavailable
from roost_raylet.background import Background

ZIP_FILE = "upload.zip"


class Fetch:
    """One such copy, which the cache treats as a build. It waits while Redis is away."""

    def __init__(
        self, store: ClusterStore, background: Background, archive: p.Archive, folder: str
    ) -> None:
        # Resolves once the copy has ended: to None if it succeeded, and otherwise to why not.
        self.failure: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self.log = self.last_line = ""
        self._store, self._archive, self._folder = store, archive, folder
        self._is_killed = False
        background.spawn(self._run())

    def kill(self) -> None:
        self._is_killed = True

    async def _run(self) -> None:
        try:
            if content := await self._read():
                await asyncio.to_thread(self._write, content)
        except UploadGone:
            self.log = "Redis has lost the upload: submit the job again"
        except OSError as error:
            self.log = f"{self._folder}: {error.strerror}"
        self.failure.set_result(self.log or None)

    async def _read(self) -> bytes:
        """Return the upload's content, or nothing once the fetch is killed."""
        pauses_s = backoff_delays()
        while not self._is_killed:
            with contextlib.suppress(Unavailable):
                chunks = read_upload(self._store, self._archive.digest)
                return b"".join([chunk async for chunk in chunks])
            await asyncio.sleep(next(pauses_s))
        return b""

    def _write(self, content: bytes) -> None:
        """Write the zip file. A wheel goes inside one, as in every other archive."""
        os.mkdir(self._folder)
        path = Path(self._folder, ZIP_FILE)
        if self._archive.is_wheel:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr(self._archive.name, content)
        else:
            path.write_bytes(content)
