"""Keeps this node's copies of actor backups, and stores each again if Redis loses it.

An actor's owner, its host and the head each keep a copy, so one is left whichever of them has gone.
`ActorBackups` says which are wanted. Redis can lose data only across a change of epoch, so that is
all that is polled, and only while there are copies.
"""

import asyncio
import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import structlog

from roost.store.actor_backups import ActorBackupStore
from roost.system.errors import ClusterError
from roost_raylet.background import Background

# A larger copy is a file with no name, which takes a descriptor.
_MAX_IN_MEMORY_BYTES = 128 * 1024
_POLL_S = 0.5
# A proxy in front of Redis can hide a failover from the leader, so copies are also checked by time.
_CHECK_EVERY_S = 60.0

log = structlog.get_logger()


@dataclass
class _Copy:
    """One wanted backup. It has no file until it has been read from Redis."""

    max_restarts: int
    file: IO[bytes] | None = None
    is_checked: bool = False


class BackupCopies:
    """The copies of one node. Large ones lie in `folder`."""

    def __init__(self, store: ActorBackupStore, folder: Path, background: Background) -> None:
        self._store, self._folder, self._background = store, folder, background
        self._copies: dict[str, _Copy] = {}
        self._watching: asyncio.Task[None] | None = None

    def add(self, actor_id: str, max_restarts: int, data: bytes | None = None) -> None:
        """Keep a copy until `drop`. Without `data`, it is read from Redis."""
        copy = self._copies.setdefault(actor_id, _Copy(max_restarts))
        if data and not copy.file:
            self._fill(actor_id, copy, data)
        if self._watching is None or self._watching.done():
            self._watching = self._background.spawn(self._watch())

    def drop(self, actor_id: str) -> None:
        if (copy := self._copies.pop(actor_id, None)) and copy.file:
            copy.file.close()

    def max_restarts(self, actor_id: str) -> int | None:
        copy = self._copies.get(actor_id)
        return copy.max_restarts if copy else None

    def read(self, actor_id: str) -> bytes | None:
        copy = self._copies.get(actor_id)
        if copy is None or copy.file is None:
            return None
        copy.file.seek(0)
        return copy.file.read()

    def _fill(self, actor_id: str, copy: _Copy, data: bytes) -> None:
        """Give a copy its content. With no room on the disk, this node does without it."""
        with contextlib.ExitStack() as unless_written:
            try:
                file = unless_written.enter_context(
                    tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES, dir=str(self._folder))
                )
                file.write(data)
                file.flush()
            except OSError as error:
                log.warning("cannot copy an actor's backup", actor=actor_id, error=error.strerror)
                self.drop(actor_id)
            else:
                copy.file = file
                unless_written.pop_all()

    async def _watch(self) -> None:
        """Read the copies that are missing, and check the others after each change of epoch."""
        checked_epoch, checked_s = None, self._background.now_s()
        while self._copies:
            with contextlib.suppress(ClusterError):
                epoch, now_s = await self._store.epoch(), self._background.now_s()
                if epoch != checked_epoch or now_s >= checked_s + _CHECK_EVERY_S:
                    checked_epoch, checked_s = epoch, now_s
                    for copy in self._copies.values():
                        copy.is_checked = False
                for actor_id, copy in list(self._copies.items()):
                    if not copy.is_checked:
                        await self._check(actor_id, copy)
            await asyncio.sleep(_POLL_S)

    async def _check(self, actor_id: str, copy: _Copy) -> None:
        """Copy a backup in whichever direction it is missing. It may be dropped during any wait."""
        if copy.file is None:
            data = await self._store.read(actor_id)
            if data and self._copies.get(actor_id) is copy and copy.file is None:
                self._fill(actor_id, copy, data)
            return
        if not await self._store.is_whole(actor_id) and (data := self.read(actor_id)):
            if await self._store.write(actor_id, copy.max_restarts, data):
                log.info("stored an actor's backup again", actor=actor_id)
            else:
                log.warning("there is no room to store an actor's backup again", actor=actor_id)
        copy.is_checked = True
