"""Runs one incarnation of an actor on its host, and works out why it ended.

The lease fetches the constructor, from the actor's backup if an owner has died, prepares the
runtime environment and starts a worker. Its status tells the GCS when the actor runs, and whether
its end was a crash.
"""

import asyncio
import signal
from collections.abc import Callable

from msgspec import msgpack

from roost import protocol as p
from roost.core.model.causes import gave_way, has_code
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.protocol import Failure, NodeRef, ObjectId, Value
from roost.task_records.rows import RecordedState, TaskRow
from roost_raylet.environments.preparation import PreparedEnvironment, SetupFailed
from roost_raylet.home.creations import may_start_again, needs_backup
from roost_raylet.host.lease import HostParts, announced_cause
from roost_raylet.host.memory_monitor import KillCost
from roost_raylet.host.worker_lease import WorkerLease
from roost_raylet.host.workers import ExitInfo, WorkerKey
from roost_raylet.objects.awaiting import ready, refs_synced
from roost_raylet.processes.fork_protocol import READ_AT_START, TemplateSpec

# An idle actor that crashes within this time of its start counts towards a crash loop.
_EARLY_CRASH_S = 10.0
_STARTS_AGAIN = (Cause.KILLED_TO_RESTART, Cause.GAVE_WAY)


class ActorLease(WorkerLease):
    """The lease of one incarnation of an actor. It always gets a new worker."""

    def __init__(
        self, host: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(host, notice, on_freed)
        self.status.phase = reports.LEASE_PHASE_STARTING
        # How many calls of each concurrency group run at once. Empty until the constructor is
        # fetched.
        self.limits: dict[str, int] = {}
        self._runs_calls_in_turn = True
        self._announced_exit: p.Exiting | None = None
        # True if the actor announced its exit before Roost had begun to stop it.
        self._ended_itself = False
        self._has_answered = False
        self._began_s = self._now_s()
        # The archives of its environment. They stay referenced, as the work that it submits
        # inherits them.
        self._archives: tuple[ObjectId, ...] = ()
        self._payload = msgpack.decode(notice.actor.payload, type=p.ActorPayload)
        self._constructor_id = self._payload.constructor
        # The objects that were restored from its backup. It may refer to them for as long as it
        # lives.
        self._restored: list[ObjectId] = []
        # The objects that it is being built from, if its backup could replace them.
        self._originals: tuple[ObjectId, ...] = ()
        self._constructed = asyncio.Event()
        # The constructor's worker, and the task that created the actor, for the record of it.
        self._pid, self._parent_id = 0, ""
        self._starting = host.home.background.spawn(self._start())

    @property
    def is_busy(self) -> bool:
        """True while the actor is starting or has unfinished calls."""
        return bool(self.unfinished) or not (self.exited or self._constructed.is_set())

    def run(self, home: NodeRef, task: p.Task) -> None:
        """Send a call to the actor. Calls are never taken back, so they need no ticket."""
        if self.worker:
            self._send_task(self.worker, home, task, 0)

    def running_task(self, after: ObjectId = "") -> p.Task | None:
        is_known = self._runs_calls_in_turn or len(self.unfinished) == 1
        return super().running_task(after) if is_known else None

    def kill_cost(self) -> tuple[KillCost, float]:
        return KillCost.ACTOR, self._began_s

    def on_notice(self, notice: LeaseNotice) -> None:
        super().on_notice(notice)
        if self.worker and self._announced_exit and not notice.HasField("preemption"):
            # It is leaving already, and no deadline would now end a clean-up that blocks.
            self.host.workers.cancel_timeout(self.worker)
            self.host.workers.retire(self.worker)

    def stop(self) -> None:
        """Stop the actor. Only an idle one whose last handle has gone gets time to clean up."""
        self._starting.cancel()
        if self.worker is None:
            self.end(0, self.stop_cause)
        elif self.worker.is_dying:
            # Something else killed it first. A kill from here would hide that crash.
            return
        elif self.evicted or not has_code(self.revoked, Cause.NO_HANDLE_LEFT):
            self.worker.kill()
        elif self._announced_exit:
            # The actor has announced its exit, and is cleaning up already.
            return
        elif self.is_busy:
            # The actor's constructor, or a call of a caller that has died, may never end.
            self.worker.kill()
        else:
            self.host.workers.retire(self.worker)

    def end(self, exit_code: int = 0, cause: Cause | None = None) -> None:
        restored, self._restored = self._restored, []
        self.host.home.objects.remove_refs(restored)
        if not (self._constructed.is_set() or self.exited):
            is_lost = self.status.crashed or self.evicted or not self.revoked
            has_failed = is_lost and not gave_way(cause)
            state = RecordedState.FAILED if has_failed else RecordedState.CANCELLED
            self._record_constructor(state, cause)
        super().end(exit_code, cause)

    def on_message(self, message: p.Message) -> None:
        """Handle what the worker says: a call has finished, or the actor is built or exiting."""
        if type(message) is p.Finished:
            if self.worker:
                self.worker.output.end_lines(message.task)
            self._has_answered = True
            self._on_finished(message)
        elif type(message) is p.Blocked and not self.exited:
            # Its constructor waits for a lost input, and making that again may need these CPUs.
            blocked, starting = reports.LEASE_PHASE_BLOCKED, reports.LEASE_PHASE_STARTING
            self.status.phase = blocked if message.blocked else starting
            self.host.reporter.urgent()
        elif type(message) is p.ActorConstructed and self.worker:
            self.worker.output.end_lines("")
            self.worker.output.title = message.title
            self._constructed.set()
            self._pid = self.worker.pid
            self._record_constructor(RecordedState.FINISHED)
        elif type(message) is p.Exiting and not self._announced_exit and self.worker:
            self._announced_exit = message
            if message.kind is p.ExitKind.GAVE_WAY:
                self.evicted = self.stop_cause or self.warning
                return
            self._ended_itself = not self.stop_cause
            raised = message.kind is p.ExitKind.CONSTRUCTOR_RAISED
            # An owner may die while the constructor reads its objects. That start counts as a crash
            # and uses a restart, and the next one is built from the backup.
            lost_an_owner = raised and self._has_lost_an_owner(self._originals)
            self.status.final = not lost_an_owner
            if not self.stop_cause:
                # The actor's clean-up may block, and its callers hear nothing until it has exited.
                self.host.workers.retire(self.worker)

    def on_exit(self, ended: ExitInfo) -> None:
        """Record why the worker exited, and tell the homes of unfinished calls that those are lost.

        Each call that reached this host counts as begun, so it fails or uses a retry. Calls that
        were still on their way go to the next incarnation.
        """
        cause, failure, crashed = self._cause_of(ended)
        status = self.status
        if failure is Failure.ENVIRONMENT_FAILED:
            status.final, crashed = True, False
        is_young = self._now_s() - self._began_s < _EARLY_CRASH_S
        status.failure, status.crashed = failure or "", crashed
        status.crashed_early = crashed and not self._has_answered and (self.is_busy or is_young)
        self._pid, self.worker = self.worker.pid if self.worker else 0, None
        self._starting.cancel()
        ended_for_good = self.revoked is not None and self.revoked.code not in _STARTS_AGAIN
        final = status.final or ended_for_good
        self._report_lost(list(self.unfinished.values()), cause, final, failure)
        self.host.home.objects.remove_refs(self._archives)
        self.end(ended.code, cause)

    def _record_constructor(self, state: RecordedState, cause: Cause | None = None) -> None:
        """Record how the constructor ended. Its duration includes the start of its worker."""
        spec, records = self.notice.actor, self.host.home.tasks.records
        row = TaskRow(
            id=spec.id,
            name=f"{spec.class_name}.__init__",
            actor_id=spec.id,
            parent_id=self._parent_id,
            node_id=self.notice.node_id,
            pid=self._pid,
            attempts=self.grant,
            submitted_s=spec.submitted_us,
            changed_s=records.date_s(),
            duration_s=self._now_s() - self._began_s,
            state=state,
            loss=cause.SerializeToString() if cause else b"",
        )
        records.on_constructed(spec.job_id, row, spec.detached)

    def _cause_of(self, ended: ExitInfo) -> tuple[Cause | None, Failure | None, bool]:
        """Return what ended the actor, its callers' kind of error, and whether it crashed.

        A kill, a crash and the actor's own exit can coincide, and then the first counts.
        """
        if announced := self._announced_exit:
            if self._ended_itself:
                raised = announced.kind is p.ExitKind.CONSTRUCTOR_RAISED
                return (
                    announced_cause(announced),
                    Failure.ACTOR_INIT_FAILED if raised else None,
                    raised,
                )
        elif not (self.stop_cause and self._was_killed_by_roost(ended)):
            return ended.cause, ended.failure, True
        preempted = self.evicted and self.revoked is None and not gave_way(self.evicted)
        return self.stop_cause, Failure.ACTOR_PREEMPTED if preempted else None, False

    def _was_killed_by_roost(self, ended: ExitInfo) -> bool:
        """True if the worker died of this raylet's SIGKILL. A kill for memory is a crash."""
        killed = self.worker is not None and self.worker.killed
        return killed and ended.code == -signal.SIGKILL and not ended.failure

    async def _start(self) -> None:
        """Fetch the constructor, run it in a new worker, and report the actor as running."""
        if problem := self._payload.why_unreadable():
            self.status.final = True
            self.end(1, Cause(code=Cause.ACTOR_UNREADABLE, text=problem))
            return
        objects = self.host.home.objects
        objects.add_refs([self._constructor_id])
        try:
            value = await ready(objects, self._constructor_id)
            has_backup = needs_backup(self.notice.actor)
            copies = {}
            if has_backup:
                copies = await self._restore_if_lost(value)
            if copies:
                value = await ready(objects, copies[self._constructor_id])
            if value.failure:
                self.status.final = True
                self.end(1, Cause(code=Cause.CONSTRUCTOR_LOST, text=value.data.decode()))
                return
            constructor = msgpack.decode(value.data, type=p.Constructor)
            if p.hex_of(constructor.task.id) != self.demand_id:
                constructor.rename(f"{p.owner_of(constructor.task.id)}/{self.demand_id}")
            self.limits, self._parent_id = constructor.limits(), p.hex_of(constructor.task.parent)
            self._runs_calls_in_turn = constructor.runs_calls_in_turn()
            await self._construct(constructor, copies)
            await self._constructed.wait()
            if has_backup:
                # The actor must not count as running before its backup is stored. The object behind
                # its handles has no value until then.
                await ready(objects, constructor.task.id)
                if may_start_again(self.notice.actor):
                    self.host.home.actor_backups.track(self.demand_id)
            # The owner drops the arguments when it hears that the actor is alive, and the actor may
            # have kept one. So the owners must first count this node's references.
            await refs_synced(objects, value.refs)
            self.status.phase = reports.LEASE_PHASE_RUNNING
            self.host.reporter.urgent()
        except SetupFailed as error:
            self.status.final = not self._has_lost_an_owner(self._originals)
            self.status.failure = Failure.ENVIRONMENT_FAILED
            self.end(1, error.cause)
        except OSError as error:
            self.end(1, Cause(code=Cause.WORKER_NOT_STARTED, text=error.strerror or ""))
        finally:
            objects.remove_refs([self._constructor_id])

    async def _restore_if_lost(self, constructor: Value) -> dict[ObjectId, ObjectId]:
        """Restore the constructor's objects from the backup, if they or an owner of theirs are
        lost.

        Returns the id of each copy by its original's id. That is empty if the originals will do.
        """
        originals = (self._constructor_id, *constructor.refs)
        if not constructor.failure:
            # A node that joined after an owner's death learns of it by asking.
            await refs_synced(self.host.home.objects, originals)
            if not self._has_lost_an_owner(originals):
                self._originals = originals
                return {}
        return await self.host.home.actor_backups.restore(self.demand_id, self._restored)

    def _has_lost_an_owner(self, ids: tuple[ObjectId, ...]) -> bool:
        return any(self.host.peers.death_of(p.owner_of(object_id)) for object_id in ids)

    async def _construct(
        self, constructor: p.Constructor, copies: dict[ObjectId, ObjectId]
    ) -> None:
        """Prepare the environment, start a worker in it, and have that run the constructor."""
        if copies and constructor.task.environment:
            constructor.task.environment = constructor.task.environment.with_copies(copies)
        environment, workers = constructor.task.environment, self.host.workers
        # The creator's job is used here, as a detached actor's own job has no driver to ask for its
        # script modules.
        prepared = workers.environments.without_building(constructor.creator, environment)
        if prepared is None:
            prepared = await self._prepare(constructor.creator, environment)
        key = self._worker_key(environment)
        template = _template_for(constructor, key, prepared)
        worker = self.worker = workers.start(self.notice, self.job(), key, prepared, template)
        self._archives = environment.refs() if environment else ()
        self.host.home.objects.add_refs(self._archives)
        worker.lease, worker.output.title = self, constructor.task.name
        worker.output.echo_to(constructor.creator)
        worker.send(self.start_message())
        restarted = self.grant > 1
        worker.send(p.ConstructActor(constructor, self.notice.actor.name, restarted, copies))


def _template_for(
    constructor: p.Constructor, key: WorkerKey, prepared: PreparedEnvironment
) -> TemplateSpec | None:
    """Return the template to fork an actor's worker from, or None if it is an ordinary one."""
    # A set-up hook may set what the library reads as it is imported.
    if not constructor.library or prepared.launch.setup_hook:
        return None
    variables, job = prepared.fill_working_dir(key.variables), constructor.creator
    if prepared.launch.py_executable or any(map(READ_AT_START.match, variables)):
        return None
    return TemplateSpec(
        job.id, prepared.launch, variables, constructor.library, job.options.ray_version
    )
