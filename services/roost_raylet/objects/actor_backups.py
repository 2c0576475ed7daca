"""Keeps a copy in Redis of the objects that an actor is built from, in case their owner dies.

The actor's owner stores the backup. A host that finds the originals lost makes new objects of its
own from it. It is deleted once the actor is dead or has used its last restart. Until then
`backup_copies` keeps it on this node too, in case Redis loses it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import NoReturn

import structlog
from msgspec import msgpack
from msgspec.structs import replace

from roost import protocol as p
from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.states import ActorState
from roost.internal.types_pb2 import ActorSpec
from roost.protocol import ObjectId, Value
from roost.protocol.blob_files import DISK
from roost.store.actor_backups import ALL_BACKUPS_BYTES, ActorBackupStore
from roost.system.concurrency import backoff_delays
from roost.system.errors import ClusterError
from roost_raylet.background import Background
from roost_raylet.gcs.waits import GcsWaits
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.awaiting import refs_synced
from roost_raylet.objects.backup_copies import BackupCopies
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.spill import load
from roost_raylet.objects.table import ObjectTable

MAX_BACKUP_BYTES = 64 * 2**20
_BYTES_PER_OBJECT = 1024
# Each backup is in this process's memory until Redis has it, and many actors may share one large
# argument.
_STORED_AT_ONCE = 4
_REDIS_TIMEOUT_S = 30.0
_SWEEP_EVERY_S = 5.0

log = structlog.get_logger()

# By object: its value, and the content of its blob if it has one.
ActorBackup = dict[ObjectId, tuple[Value, bytes]]


class _NotStored(Exception):
    """A backup could not be stored, for a cause that is no fault in Roost. The message says why."""


class ActorBackups:
    """Stores, restores and deletes backups. It writes to Redis, and creates objects here."""

    def __init__(
        self,
        backup_store: ActorBackupStore,
        peers: Peers,
        waits: GcsWaits,
        blobs: Blobs,
        objects: ObjectTable,
        background: Background,
    ) -> None:
        self._backup_store = backup_store
        self._peers = peers
        self._waits = waits
        self._blobs = blobs
        self._objects = objects
        self._background = background
        self._copies = BackupCopies(backup_store, blobs.folder / DISK, background)
        self._tracked_ids: set[str] = set()
        self._storing = asyncio.Semaphore(_STORED_AT_ONCE)

    def start_storing(
        self, spec: ActorSpec, constructor: ObjectId, job: p.JobInfo, then: Callable[[], None]
    ) -> None:
        storing = self._background.spawn(self._store(spec, constructor, job))
        storing.add_done_callback(lambda _: self._background.call(then))

    async def _store(self, spec: ActorSpec, constructor: ObjectId, job: p.JobInfo) -> None:
        """Back up an actor that the GCS has logged. If that fails, tell the driver and go on."""
        try:
            async with self._storing:
                data = msgpack.encode(await self._collect(constructor))
                await self._write(spec, data)
                self._copies.add(spec.id, _most_restarts(spec), data)
        except Exception as error:
            # Even a fault of the raylet's own must not keep the actor from starting.
            is_fault = not isinstance(error, _NotStored)
            cause = f"storing its class and arguments raised {error!r}" if is_fault else str(error)
            log.warning("an actor has no spare", actor=spec.id, cause=cause, exc_info=is_fault)
            text = (
                f"the actor {spec.class_name} cannot start or restart if node "
                f"{p.id_of(self._peers.me)} crashes, as {cause}"
            )
            if job.home:
                self._peers.send(job.home, p.Output(job.id, "roost", text, stderr=True))
                # The script may end as soon as the actor answers.
                with contextlib.suppress(NodeGone):
                    await self._peers.ask(job.home, p.Ping())
        self.track(spec.id)

    async def restore(self, actor_id: str, created: list[ObjectId]) -> dict[ObjectId, ObjectId]:
        """Make a new object for each one in an actor's backup, and return the new id by the old.

        They are new so that they have a live owner, and the actor can pass them to other nodes.
        Each is appended to `created`, and the caller must remove that reference, even after an
        error. The result is empty if there is no backup. Raises OSError if there is no space.
        """
        me, backup = self._peers.me, await self._read(actor_id)
        copies = {key: f"{me}/{self._background.new_id()}" for key in backup}
        for copy in copies.values():
            self._objects.create(copy)
            created.append(copy)
        for key, (value, content) in backup.items():
            copied = replace(value, refs=tuple(copies.get(ref, ref) for ref in value.refs))
            if value.blob:
                copied.blob, copied.node = f"{me}/{self._background.new_id()}", me
                await self._blobs.put(copied.blob, content)
            self._objects.fulfil(copies[key], copied)
        return copies

    async def sweep(self) -> NoReturn:
        """Keep deleting the backups that are not needed, and copy the rest. Only the head does.

        The node that stored a backup may die before it deletes it, or halfway through storing it. A
        backup is listed before its first byte is written, so the head finds both.
        """
        while True:
            with contextlib.suppress(ClusterError):
                for actor_id in await self._backup_store.actor_ids():
                    self.track(actor_id)
            await asyncio.sleep(_SWEEP_EVERY_S)

    async def _collect(self, constructor: ObjectId) -> ActorBackup:
        """Return the values of a constructor and of all that it refers to, directly or not.

        This leaves out what has failed or has no value yet, and the objects behind actor handles.
        """
        backup: ActorBackup = {}
        seen, level, left_bytes = {constructor}, {constructor}, MAX_BACKUP_BYTES
        while level:
            values, level = await self._values_so_far(sorted(level)), set()
            for key, kept in values.items():
                (value,) = await load([kept])
                left_bytes -= _BYTES_PER_OBJECT + len(value.data)
                content = await self._blobs.content(value, left_bytes) if value.blob else b""
                left_bytes -= len(content or b"")
                if content is None or left_bytes < 0:
                    raise _NotStored(
                        "its class, arguments and uploaded files take over "
                        f"{MAX_BACKUP_BYTES // 2**20} MiB. Have its constructor load large data"
                    )
                if (value.data or content) and not value.failure:
                    backup[key] = value, content
                    level.update(value.refs)
            level -= seen
            seen |= level
        return backup

    async def _values_so_far(self, ids: Iterable[ObjectId]) -> dict[ObjectId, Value]:
        """Return the values that these objects have by now, here or at their owners."""
        objects = self._objects
        unknown = [key for key in ids if not (objects.has_value(key) or objects.owns(key))]
        for key in unknown:
            objects.when_ready(key, lambda *_: None)
        # An owner that has the value sends it ahead of this answer.
        await refs_synced(objects, unknown)
        return {key: value for key in ids if (value := objects.value_of(key)) and not value.failure}

    async def _write(self, spec: ActorSpec, data: bytes) -> None:
        """Write a backup, trying again for a while if Redis is away. Raises _NotStored."""
        loop, retry = asyncio.get_running_loop(), backoff_delays()
        deadline_s = loop.time() + _REDIS_TIMEOUT_S
        while True:
            try:
                if await self._write_once(spec, data):
                    return
                raise _NotStored(
                    "the room for actors' classes and arguments in Redis is taken. It is "
                    f"{ALL_BACKUPS_BYTES // 2**20} MiB, or less with a low maxmemory. Kill "
                    "detached actors that are no longer needed"
                )
            except ClusterError as error:
                if loop.time() >= deadline_s:
                    raise _NotStored(f"its class and arguments were not stored: {error}") from None
            await asyncio.sleep(next(retry))

    async def _write_once(self, spec: ActorSpec, data: bytes) -> bool:
        """Try to write a backup. Return False if the space for backups is used up."""
        if await self._backup_store.is_whole(spec.id):
            return True
        try:
            return await self._backup_store.write(spec.id, _most_restarts(spec), data)
        except ClusterError:
            # If this is what filled Redis, nothing is decided until it is gone.
            await self._backup_store.delete(spec.id)
            raise

    async def _read(self, actor_id: str) -> ActorBackup:
        """Return a backup, waiting for one that another node may be about to store again."""
        retry = backoff_delays()
        while True:
            with contextlib.suppress(ClusterError):
                data = self._copies.read(actor_id)
                may_come_back = not data and await self._backup_store.may_come_back()
                if data := data or await self._backup_store.read(actor_id):
                    return msgpack.decode(data, type=ActorBackup)
                if not may_come_back:
                    return {}
            await asyncio.sleep(next(retry))

    def track(self, actor_id: str) -> None:
        """Keep a copy of an actor's backup until it will not be needed, and then delete both."""

        def on_end(_: object) -> None:
            self._tracked_ids.remove(actor_id)
            self._copies.drop(actor_id)

        if actor_id not in self._tracked_ids:
            self._tracked_ids.add(actor_id)
            self._background.spawn(self._delete_when_unneeded(actor_id)).add_done_callback(on_end)

    async def _delete_when_unneeded(self, actor_id: str) -> None:
        # After a failure, the next sweep takes it up again.
        with contextlib.suppress(ClusterError, Refused):
            max_restarts = self._copies.max_restarts(actor_id)
            if max_restarts is None:
                max_restarts = await self._backup_store.max_restarts(actor_id)
            if max_restarts is not None:
                self._copies.add(actor_id, max_restarts)
                await self._until_last_start(actor_id, max_restarts)
                self._copies.drop(actor_id)
                await self._backup_store.delete(actor_id)

    async def _until_last_start(self, actor_id: str, max_restarts: int) -> None:
        """Return when the actor is dead or has used its last restart."""
        incarnation = 0
        try:
            while True:
                answer = (await self._waits.actor(actor_id, incarnation)).actor
                is_last_start = max_restarts >= 0 and answer.actor.restarts >= max_restarts
                if is_last_start or answer.actor.state == ActorState.DEAD:
                    return
                incarnation = answer.incarnation
        except Refused as refusal:
            if refusal.code != RefusalCode.NOT_FOUND:
                raise


def _most_restarts(spec: ActorSpec) -> int:
    """Return for how many restarts an actor's backup is kept. Preemptions have no limit."""
    return -1 if spec.preemptible else spec.max_restarts
