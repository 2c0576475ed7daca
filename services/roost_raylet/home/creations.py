"""Creates the actors of this node's processes at the GCS, and looks after them as their owner.

An actor is named by an object that its handles refer to. That object gets its value when the GCS
has logged the actor, and its freeing kills the actor unless that is detached. The objects that a
group's `ready()` returns are made here too.
"""

import asyncio
import contextlib
import functools

from roost import protocol as p
from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.states import ActorState, GroupState
from roost.internal import calls_pb2 as calls
from roost.internal.calls_pb2 import Call
from roost.internal.causes_pb2 import Cause
from roost.internal.types_pb2 import ActorSpec
from roost.protocol import Failure, ObjectId, Value, failed
from roost.rpc.leader_client import LeaderClient
from roost_raylet.background import Background, called_back
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.gcs.waits import GcsWaits, ignore_refusal
from roost_raylet.home.actor_backups import ActorBackups, needs_backup
from roost_raylet.home.withdrawals import Withdrawals
from roost_raylet.objects.table import ObjectTable


class OwnedActor:
    """An actor that this node owns. It is the producer of the object behind its handles."""

    def __init__(self, request: p.CreateActor, job: p.JobInfo, leader: LeaderClient) -> None:
        self.request = request
        self.job = job
        # The objects that it is built from. Emptied once an actor with no restarts has started.
        self.refs: tuple[ObjectId, ...] = (request.constructor, *request.inputs)
        self.created = False
        self.spec = ActorSpec.FromString(request.spec)
        self.ended = False
        self._leader = leader

    def as_transferred(self) -> p.TransferredActor:
        return p.TransferredActor(self.request, self.job, self.refs)

    def on_freed(self) -> None:
        """Kill the actor, unless it is detached, as no handle to it is left."""
        if not (self.spec.detached or self.ended):
            kill = calls.KillActor(id=self.spec.id, cause=Cause(code=Cause.NO_HANDLE_LEFT))
            self._leader.call(Call(kill_actor=kill)).add_done_callback(ignore_refusal)


class GroupWait:
    """The producer of the object that a group's `ready()` returns."""

    def __init__(self, group_id: str, answer: asyncio.Future[calls.Answer]) -> None:
        self.group_id = group_id
        self.answer = answer

    def on_freed(self) -> None:
        self.answer.cancel()


class Creations:
    """The actors that this node owns, and its waits for groups."""

    def __init__(
        self,
        leader: LeaderClient,
        waits: GcsWaits,
        objects: ObjectTable,
        actor_backups: ActorBackups,
        withdrawals: Withdrawals,
        reporter: Reporter,
        background: Background,
    ) -> None:
        self._leader = leader
        self._waits = waits
        self._objects = objects
        self._actor_backups = actor_backups
        self._withdrawals = withdrawals
        self._reporter = reporter
        self._background = background
        # The actors that die with this node, or whose constructors it must keep.
        self.actors: dict[ObjectId, OwnedActor] = {}

    def create_actor(self, request: p.CreateActor, job: p.JobInfo) -> None:
        """Ask the GCS for a new actor, and keep references to what it is built from."""
        actor = self.actors[request.actor] = OwnedActor(request, job, self._leader)
        actor.spec.submitted_us = self._background.now_us()
        self._objects.create(request.actor, actor)
        self._objects.add_refs(actor.refs)
        if needs_backup(actor.spec):
            # The actor's host waits for this object, even if the last handle goes at once.
            self._objects.add_refs([request.actor])
        actor.spec.awaits_inputs = not all(map(self._objects.has_value, request.inputs))
        # Queued here and now, so that it is ahead of any call to kill this actor.
        created = self._leader.call(
            self._reporter.order_after_backlogs(Call(create_actor=actor.spec))
        )
        self._background.spawn(self._own(actor, created))
        self._reporter.changed()

    def take_ownership(self, transferred: p.TransferredActor) -> None:
        """Become the owner of an actor that a node transferred before it left."""
        request = transferred.request
        actor = self.actors[request.actor] = OwnedActor(request, transferred.job, self._leader)
        actor.refs, actor.created = transferred.refs, True
        actor.spec.submitted_us = self._background.now_us()
        actor.spec.awaits_inputs = bool(actor.refs and request.inputs)
        self._objects.set_producer(request.actor, actor)
        self._objects.add_refs(actor.refs)
        self._background.spawn(self._own(actor, None))

    def watch_group(self, request: p.WatchGroup, job: p.JobInfo) -> None:
        """Create an object that gets its value when a group is placed, or fails on its removal."""
        wait = GroupWait(request.group_id, self._waits.group(request.group_id))
        self._objects.create(request.id, wait)
        self._background.spawn(self._fulfil_when_placed(request, job, wait))

    async def _own(self, actor: OwnedActor, creation: asyncio.Future[calls.Answer] | None) -> None:
        """Follow an actor until it needs no owner. `creation` is None if it was transferred."""
        spec = actor.spec
        try:
            if creation and not await self._await_creation(actor, creation):
                return
            if spec.awaits_inputs:
                self._schedule_when_ready(actor)
            incarnation = 0
            while incarnation := await self._next_incarnation(spec.id, incarnation):
                if not spec.max_restarts:
                    self._objects.remove_refs(actor.refs)
                    actor.refs = ()
                    if spec.detached:
                        return
            actor.ended = True
        finally:
            self._objects.remove_refs(actor.refs)
            del self.actors[actor.request.actor]
            self._reporter.changed()

    async def _await_creation(
        self, actor: OwnedActor, creation: asyncio.Future[calls.Answer]
    ) -> bool:
        """Wait for the GCS's answer, and pass it to the handles' object. True if it accepted."""
        try:
            await creation
        except Refused as refusal:
            actor.ended = True
            failure = await self._refused(actor.spec, actor.job, refusal)
            self._objects.fulfil(actor.request.actor, failure)
        else:
            # The actor may start before its backup is stored. Its host and its callers wait for the
            # handles' object, so that gets its value only afterwards.
            if needs_backup(actor.spec) and not actor.spec.awaits_inputs:
                await self._actor_backups.store(actor.spec, actor.request.constructor, actor.job)
            actor.created = True
            self._objects.fulfil(actor.request.actor, Value(), keep_producer=True)
        if needs_backup(actor.spec):
            self._objects.remove_refs([actor.request.actor])
        return actor.created

    async def _next_incarnation(self, actor_id: str, after: int) -> int:
        """Wait until an actor is alive again, and return its incarnation, or 0 if it is dead."""
        with contextlib.suppress(Refused):
            answer = (await self._waits.actor(actor_id, after)).actor
            return 0 if answer.actor.state == ActorState.DEAD else answer.incarnation
        return 0

    def _schedule_when_ready(self, actor: OwnedActor) -> None:
        """Tell the GCS to place an actor once its inputs have values and it is backed up.

        An input that failed is ready too: the constructor then fails with its error.
        """
        missing = set(actor.request.inputs)

        def on_ready(input_id: ObjectId, value: Value) -> None:
            missing.remove(input_id)
            if missing:
                return
            if needs_backup(actor.spec) and actor.refs and not actor.ended:
                self._objects.add_refs([actor.request.constructor])
                self._background.spawn(store_and_schedule())
            else:
                schedule()

        async def store_and_schedule() -> None:
            try:
                await self._actor_backups.store(actor.spec, actor.request.constructor, actor.job)
            finally:
                self._objects.remove_refs([actor.request.constructor])
            schedule()

        def schedule() -> None:
            scheduled = self._leader.call(Call(schedule_actor=actor.spec.id))
            scheduled.add_done_callback(ignore_refusal)

        for input_id in sorted(missing):
            self._objects.when_ready(input_id, on_ready)

    async def _refused(self, spec: ActorSpec, job: p.JobInfo, refusal: Refused) -> Value:
        """Return the failure for the handles of an actor that the GCS would not create."""
        if refusal.code == RefusalCode.ALREADY_EXISTS:
            return failed(Failure.NAME_TAKEN, str(refusal))
        detail = f"the actor {spec.class_name} could not be created: {refusal}"
        withdrawal = await called_back(
            functools.partial(self._withdrawals.find_failure, job, [spec.bundle.group_id])
        )
        return withdrawal or failed(Failure.ACTOR_DIED, detail)

    async def _fulfil_when_placed(
        self, request: p.WatchGroup, job: p.JobInfo, wait: GroupWait
    ) -> None:
        value: Value | None = None
        with contextlib.suppress(Refused):
            if (await wait.answer).group.state != GroupState.REMOVED:
                value = request.value
        if value is None:
            value = await called_back(
                functools.partial(self._withdrawals.find_failure, job, [request.group_id])
            )
        if value is None:
            value = failed(Failure.GROUP_REMOVED, f"group {request.group_id} was removed")
        self._objects.fulfil(request.id, value)
