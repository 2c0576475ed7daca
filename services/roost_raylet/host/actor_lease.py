"""As host: a lease that runs an actor."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec import msgpack

from roost import protocol as p
from roost.core.model.causes import has_code
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.protocol import Failure, NodeRef, ObjectId, Value
from roost_raylet.environments.preparation import SetupFailed
from roost_raylet.home.actor_backups import needs_backup
from roost_raylet.host.lease import HostParts, announced_cause
from roost_raylet.host.memory_monitor import Stake
from roost_raylet.host.worker_lease import WorkerLease
from roost_raylet.host.workers import Exit

# An idle actor that crashes within this time of its start counts towards a crash loop.
_EARLY_S = 10.0


class ActorLease(WorkerLease):
    """One incarnation of an actor, always in a new worker."""

    def __init__(
        self, site: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(site, notice, on_freed)
        self.status.phase = reports.LEASE_PHASE_STARTING
        # How many calls of each concurrency group run at once. Empty until its class is at hand.
        self.limits: dict[str, int] = {}
        self._last_word: p.Exiting | None = None
        # It gave its last word before anything else had begun to end it.
        self._ended_itself = False
        self._has_answered = False
        self._began_s = time.monotonic()
        # Its environment's archives, which the work that it submits inherits.
        self._archives: tuple[ObjectId, ...] = ()
        self._payload = msgpack.decode(notice.actor.payload, type=p.ActorPayload)
        self._constructor = self._payload.constructor
        # What was made from its spare, which it may refer to for as long as it lives.
        self._restored: list[ObjectId] = []
        # What it is being built from, if its spare could make up for their loss.
        self._originals: tuple[ObjectId, ...] = ()
        self._constructed = asyncio.Event()
        self._starting = site.home.background.spawn(self._start())

    @property
    def is_busy(self) -> bool:
        return bool(self.visits) or not (self.exited or self._constructed.is_set())

    def run(self, home: NodeRef, task: p.Task) -> None:
        if self.worker:
            self._send(self.worker, home, task, 0)

    def stake(self) -> tuple[Stake, float]:
        return Stake.ACTOR, self._began_s

    def stop(self) -> None:
        self._starting.cancel()
        if self.worker is None:
            self.end(0, self.ending)
        elif _is_dying(self.worker.pid):
            # Left alone, so that its exit is seen to be a crash.
            return
        elif self.evicted or not has_code(self.revoked, Cause.NO_HANDLE_LEFT):
            self.worker.kill()
        elif self._last_word:
            # It is cleaning up already.
            return
        elif self.is_busy:
            # Its constructor, or a call of a caller that has died, may never end.
            self.worker.kill()
        else:
            self.site.workers.retire(self.worker)

    def end(self, exit_code: int = 0, cause: Cause | None = None) -> None:
        restored, self._restored = self._restored, []
        self.site.home.objects.remove_refs(restored)
        super().end(exit_code, cause)

    def on_message(self, message: p.Message) -> None:
        if type(message) is p.Finished:
            self._has_answered = True
            self._finished(message)
        elif type(message) is p.ActorConstructed and self.worker:
            self.worker.title = message.title
            self._constructed.set()
        elif type(message) is p.Exiting and not self._last_word and self.worker:
            self._last_word, self._ended_itself = message, not self.ending
            raised = message.kind is p.ExitKind.CONSTRUCTOR_RAISED
            # An owner may die while the constructor reads its objects. That start counts as a crash
            # and uses a restart, and the next one is built from the backup.
            lost_its_class = raised and self._has_lost_an_owner(self._originals)
            self.status.final = not lost_its_class
            if not self.ending:
                # Its clean-up may block, and its callers hear nothing until it has exited.
                self.site.workers.retire(self.worker)

    def on_exit(self, ended: Exit) -> None:
        cause, failure, crashed = self._cause_of(ended)
        status, is_young = self.status, time.monotonic() - self._began_s < _EARLY_S
        status.failure, status.crashed = failure or "", crashed
        status.crashed_early = crashed and not self._has_answered and (self.is_busy or is_young)
        self.worker = None
        self._starting.cancel()
        ended_for_good = self.revoked is not None and self.revoked.code != Cause.KILLED_TO_RESTART
        final = status.final or ended_for_good
        self._lose(list(self.visits.values()), cause, final, failure)
        self.site.home.objects.remove_refs(self._archives)
        self.end(ended.code, cause)

    def _cause_of(self, ended: Exit) -> tuple[Cause | None, Failure | None, bool]:
        """What ended it first: the cause, its callers' kind of error, and whether it crashed."""
        if word := self._last_word:
            if self._ended_itself:
                raised = word.kind is p.ExitKind.CONSTRUCTOR_RAISED
                return announced_cause(word), Failure.ACTOR_INIT_FAILED if raised else None, raised
        elif not (self.ending and self._was_killed_by_roost(ended)):
            return ended.cause, ended.failure, True
        preempted = self.evicted and self.revoked is None
        return self.ending, Failure.ACTOR_PREEMPTED if preempted else None, False

    def _was_killed_by_roost(self, ended: Exit) -> bool:
        """A kill for lack of memory does not count, as that is a crash."""
        killed = self.worker is not None and self.worker.killed
        return killed and ended.code == -signal.SIGKILL and not ended.failure

    async def _start(self) -> None:
        if problem := self._payload.why_unreadable():
            self.status.final = True
            self.end(1, Cause(code=Cause.ACTOR_UNREADABLE, text=problem))
            return
        objects = self.site.home.objects
        objects.add_refs([self._constructor])
        try:
            value, copies = await objects.ready(self._constructor), {}
            if has_backup := needs_backup(self.notice.actor):
                copies = await self._restore_if_lost(value)
            if copies:
                value = await objects.ready(copies[self._constructor])
            if value.failure:
                self.status.final = True
                self.end(1, Cause(code=Cause.CONSTRUCTOR_LOST, text=value.data.decode()))
                return
            constructor = msgpack.decode(value.data, type=p.Constructor)
            self.limits = constructor.limits()
            await self._construct(constructor, copies)
            await self._constructed.wait()
            if has_backup:
                # The actor must not count as running before its backup is stored. The object behind
                # its handles has no value until then.
                await objects.ready(constructor.task.id)
            # The owner drops the arguments when it hears that the actor is alive, and the actor may
            # have kept one. So the owners must first count this node's references.
            await objects.sync_refs(value.refs)
            self.status.phase = reports.LEASE_PHASE_RUNNING
            self.site.reporter.urgent()
        except SetupFailed as error:
            self.status.final = not self._has_lost_an_owner(self._originals)
            self.status.failure = Failure.ENVIRONMENT_FAILED
            self.end(1, error.cause)
        except OSError as error:
            self.end(1, Cause(code=Cause.WORKER_NOT_STARTED, text=error.strerror or ""))
        finally:
            objects.remove_refs([self._constructor])

    async def _restore_if_lost(self, constructor: Value) -> dict[ObjectId, ObjectId]:
        originals = (self._constructor, *constructor.refs)
        if not constructor.failure:
            # A node that joined after an owner's death learns of it by asking.
            await self.site.home.objects.sync_refs(originals)
            if not self._has_lost_an_owner(originals):
                self._originals = originals
                return {}
        return await self.site.home.actor_backups.restore(self.demand_id, self._restored)

    def _has_lost_an_owner(self, ids: tuple[ObjectId, ...]) -> bool:
        return any(self.site.peers.death_of(p.owner_of(key)) for key in ids)

    async def _construct(
        self, constructor: p.Constructor, copies: dict[ObjectId, ObjectId]
    ) -> None:
        if copies and constructor.task.environment:
            constructor.task.environment = constructor.task.environment.with_copies(copies)
        environment, workers = constructor.task.environment, self.site.workers
        # A detached actor's own job has no driver, to be asked for the modules of its script.
        prepared = workers.environments.at_once(constructor.creator, environment)
        prepared = prepared or await self._prepare(constructor.creator, environment)
        worker = self.worker = workers.start(self.job(), self._kind(environment), prepared)
        self._archives = environment.refs() if environment else ()
        self.site.home.objects.add_refs(self._archives)
        worker.employer, worker.title = self, constructor.task.name
        worker.send_output_to(constructor.creator)
        worker.send(self.assignment())
        worker.send(p.ConstructActor(constructor, self.notice.actor.name, self.grant > 1, copies))


def _is_dying(pid: int) -> bool:
    """Whether a process has gone or been sent SIGKILL, which the fork server has yet to report."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"ShdPnd:"):
                return bool(int(line.split()[1], 16) >> (signal.SIGKILL - 1) & 1)
    return bool(pid) and not psutil.pid_exists(pid)
