"""As owner: the actors that this node's processes create, and the groups that they wait for."""

import asyncio
import contextlib

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.internal import calls_pb2 as calls
from roost.internal.calls_pb2 import Call
from roost.internal.causes_pb2 import Cause
from roost.internal.types_pb2 import ActorSpec
from roost.protocol import Failure, ObjectId, Value, failed
from roost.rpc.leader_client import LeaderClient
from roost.system.service import now_us
from roost_raylet.background import Background
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.gcs.waits import GcsWaits, ignore_refusal
from roost_raylet.home.actor_backups import ActorBackups, needs_spare
from roost_raylet.home.withdrawals import Withdrawals
from roost_raylet.objects.table import ObjectTable


class OwnedActor:
    """The maker of the object that an actor's handles refer to."""

    def __init__(self, request: p.CreateActor, job: p.JobInfo, leader: LeaderClient) -> None:
        self.request = request
        self.job = job
        # What it needs in order to start, until it has started for the last time.
        self.held: tuple[ObjectId, ...] = (request.constructor, *request.inputs)
        self.created = False
        self.spec = ActorSpec.FromString(request.spec)
        self.spec.submitted_us = now_us()
        self.over = False
        self._leader = leader

    def willed(self) -> p.TransferredActor:
        return p.TransferredActor(self.request, self.job, self.held)

    def unwanted(self) -> None:
        if not (self.spec.detached or self.over):
            kill = calls.KillActor(id=self.spec.id, cause=Cause(code=Cause.NO_HANDLE_LEFT))
            self._leader.call(Call(kill_actor=kill)).add_done_callback(ignore_refusal)


class GroupWait:
    """The maker of the object that `ready()` returns."""

    def __init__(self, group_id: str, answer: asyncio.Future[calls.Answer]) -> None:
        self.group_id = group_id
        self.answer = answer

    def unwanted(self) -> None:
        self.answer.cancel()


class Creations:
    def __init__(
        self,
        leader: LeaderClient,
        waits: GcsWaits,
        objects: ObjectTable,
        spares: ActorBackups,
        withdrawals: Withdrawals,
        reporter: Reporter,
        background: Background,
    ) -> None:
        self._leader = leader
        self._waits = waits
        self._objects = objects
        self._spares = spares
        self._withdrawals = withdrawals
        self._reporter = reporter
        self._background = background
        # Those that die with this node, or whose constructors it must keep.
        self.actors: dict[ObjectId, OwnedActor] = {}

    def create_actor(self, request: p.CreateActor, job: p.JobInfo) -> None:
        actor = self.actors[request.actor] = OwnedActor(request, job, self._leader)
        self._objects.create(request.actor, actor)
        self._objects.hold(actor.held)
        if needs_spare(actor.spec):
            # Its host waits for this object, even if the last handle goes at once.
            self._objects.hold([request.actor])
        actor.spec.awaits_inputs = not all(map(self._objects.has_value, request.inputs))
        # Queued here and now, so that it is ahead of any call to kill this actor.
        created = self._leader.call(self._reporter.not_overtaking(Call(create_actor=actor.spec)))
        self._background.spawn(self._own(actor, created))
        self._reporter.changed()

    def inherit(self, willed: p.TransferredActor) -> None:
        request = willed.request
        actor = self.actors[request.actor] = OwnedActor(request, willed.job, self._leader)
        actor.held, actor.created = willed.refs, True
        actor.spec.awaits_inputs = bool(actor.held and request.inputs)
        self._objects.set_maker(request.actor, actor)
        self._objects.hold(actor.held)
        self._background.spawn(self._own(actor, None))

    def watch_group(self, request: p.WatchGroup, job: p.JobInfo) -> None:
        wait = GroupWait(request.group_id, self._waits.group(request.group_id))
        self._objects.create(request.id, wait)
        self._background.spawn(self._fulfil_when_placed(request, job, wait))

    async def _own(self, actor: OwnedActor, creation: asyncio.Future[calls.Answer] | None) -> None:
        spec = actor.spec
        try:
            if creation and not await self._is_created(actor, creation):
                return
            if spec.awaits_inputs:
                self._schedule_when_ready(actor)
            incarnation = 0
            while incarnation := await self._next_incarnation(spec.id, incarnation):
                if not spec.max_restarts:
                    self._objects.release(actor.held)
                    actor.held = ()
                    if spec.detached:
                        return
            actor.over = True
        finally:
            self._objects.release(actor.held)
            del self.actors[actor.request.actor]
            self._reporter.changed()

    async def _is_created(self, actor: OwnedActor, creation: asyncio.Future[calls.Answer]) -> bool:
        try:
            await creation
        except Refused as refusal:
            actor.over = True
            failure = await self._refused(actor.spec, actor.job, refusal)
            self._objects.fulfil(actor.request.actor, failure)
        else:
            # Its host and its callers wait for the object, and so for this.
            if needs_spare(actor.spec) and not actor.spec.awaits_inputs:
                await self._spares.store(actor.spec, actor.request.constructor, actor.job)
            actor.created = True
            self._objects.fulfil(actor.request.actor, Value(), keep_maker=True)
        if needs_spare(actor.spec):
            self._objects.release([actor.request.actor])
        return actor.created

    async def _next_incarnation(self, actor_id: str, after: int) -> int:
        """0 once it is dead."""
        with contextlib.suppress(Refused):
            answer = (await self._waits.actor(actor_id, after)).actor
            return 0 if answer.actor.state == "DEAD" else answer.incarnation
        return 0

    def _schedule_when_ready(self, actor: OwnedActor) -> None:
        """An input that failed is ready too: the constructor then fails with its error."""
        missing = set(actor.request.inputs)

        def on_ready(input_id: ObjectId, value: Value) -> None:
            missing.remove(input_id)
            if missing:
                return
            if needs_spare(actor.spec) and actor.held and not actor.over:
                self._objects.hold([actor.request.constructor])
                self._background.spawn(store_and_schedule())
            else:
                schedule()

        async def store_and_schedule() -> None:
            try:
                await self._spares.store(actor.spec, actor.request.constructor, actor.job)
            finally:
                self._objects.release([actor.request.constructor])
            schedule()

        def schedule() -> None:
            scheduled = self._leader.call(Call(schedule_actor=actor.spec.id))
            scheduled.add_done_callback(ignore_refusal)

        for input_id in list(missing):
            self._objects.when_ready(input_id, on_ready)

    async def _refused(self, spec: ActorSpec, job: p.JobInfo, refusal: Refused) -> Value:
        if refusal.code == "ALREADY_EXISTS":
            return failed(Failure.NAME_TAKEN, str(refusal))
        detail = f"the actor {spec.class_name} could not be created: {refusal}"
        withdrawal = await self._withdrawals.failure(job, [spec.bundle.group_id])
        return withdrawal or failed(Failure.ACTOR_DIED, detail)

    async def _fulfil_when_placed(
        self, request: p.WatchGroup, job: p.JobInfo, wait: GroupWait
    ) -> None:
        value: Value | None = None
        with contextlib.suppress(Refused):
            if (await wait.answer).group.state != "REMOVED":
                value = request.value
        value = value or await self._withdrawals.failure(job, [request.group_id])
        removed = failed(Failure.GROUP_REMOVED, f"group {request.group_id} was removed")
        self._objects.fulfil(request.id, value or removed)
