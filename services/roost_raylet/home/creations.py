"""Creates the actors of this node's processes at the GCS, and looks after them as their owner.

An actor is named by an object that its handles refer to. That object gets its value when the GCS
has logged the actor, and its freeing kills the actor unless that is detached. The objects that a
group's `ready()` returns are made here too.

An actor that ended for lack of handles gets a *replacement*, a new actor from the same constructor,
if one of its results has to be made again.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from roost import protocol as p
from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.states import ActorState, GroupState
from roost.internal import calls_pb2 as calls
from roost.internal.calls_pb2 import Call
from roost.internal.causes_pb2 import Cause
from roost.internal.types_pb2 import ActorSpec
from roost.protocol import Failure, ObjectId, Value, failed
from roost_raylet.home.faults import fault, guarded
from roost_raylet.home.withdrawals import Withdrawals
from roost_raylet.objects.lineage import ActorRecord
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import BackupKeeper, Cancellable, Gcs, Loop, Reports

T = TypeVar("T")


def may_start_again(spec: ActorSpec) -> bool:
    """True if an actor's constructor may run more than once."""
    return bool(spec.max_restarts) or spec.preemptible


def needs_backup(spec: ActorSpec) -> bool:
    """True if an actor may have to start after its owner's node has gone."""
    return spec.detached or bool(spec.name and may_start_again(spec))


class OwnedActor:
    """An actor that this node owns. It is the producer of the object behind its handles."""

    outlasts_references = False

    def __init__(self, request: p.CreateActor, job: p.JobInfo, gcs: Gcs) -> None:
        self.request = request
        self.job = job
        # The objects that it is built from. Emptied at its start, unless it may start again.
        self.refs: tuple[ObjectId, ...] = (request.constructor, *request.inputs)
        self.created = False
        self.spec = ActorSpec.FromString(request.spec)
        self.ended = False
        # True from its move to this node until the GCS has logged that.
        self.is_being_adopted = False
        # True once the GCS has been asked to kill it, as no handle to it is left.
        self._is_being_killed = False
        # The wait for its next start or its death.
        self.wait: Cancellable | None = None
        # What lineage keeps of it, if it may restart and was created on this node.
        self.record: ActorRecord | None = None
        # The actor that takes its place, which is created once this one's end is known.
        self.replacement: OwnedActor | None = None
        # True for a replacement until one of its calls has its inputs. Making those may take the
        # resources that it would hold.
        self.awaits_call = False
        # The inputs of a replacement's first call, which its reason names meanwhile.
        self.call_inputs: tuple[ObjectId, ...] = ()
        # True while this node waits for its inputs, in order to have it placed.
        self.is_watching_inputs = False
        self.was_unscheduled = False
        self._gcs = gcs

    @property
    def can_move(self) -> bool:
        """True once the GCS has this node as the actor's home, so that another may replace it.

        One that is being killed stays. The kill may be lost with this node, and a new owner would
        have no handle whose freeing repeats it.
        """
        is_unsettled = self.is_being_adopted or self.awaits_call or self._is_being_killed
        return self.created and not is_unsettled

    def as_transferred(self) -> p.TransferredActor:
        return p.TransferredActor(self.request, self.job, self.refs)

    def set_restarts_left(self, restarts: int) -> None:
        if self.record:
            self.record.restarts = restarts

    def on_freed(self) -> None:
        """Kill the actor, unless it is detached, as no handle to it is left."""
        if not (self.spec.detached or self.ended):
            self._is_being_killed = True
            kill = calls.KillActor(id=self.spec.id, cause=Cause(code=Cause.NO_HANDLE_LEFT))
            self._gcs.send(Call(kill_actor=kill))


class GroupWait:
    """The producer of the object that a group's `ready()` returns."""

    outlasts_references = False

    def __init__(self, group_id: str, answer: Cancellable) -> None:
        self.group_id = group_id
        self.answer = answer

    def on_freed(self) -> None:
        self.answer.cancel()


class Creations:
    """The actors that this node owns, and its waits for groups.

    An actor goes from `create_actor` to `_on_accepted` or `_on_refused`. An accepted one is
    followed in `_on_state` until it needs no owner. Each ends in `_release`.
    """

    def __init__(
        self,
        gcs: Gcs,
        objects: ObjectTable,
        actor_backups: BackupKeeper,
        withdrawals: Withdrawals,
        reporter: Reports,
        loop: Loop,
    ) -> None:
        self._gcs = gcs
        self._objects = objects
        self._actor_backups = actor_backups
        self._withdrawals = withdrawals
        self._reporter = reporter
        self._loop = loop
        # The actors that die with this node, or whose constructors it must keep.
        self.actors: dict[ObjectId, OwnedActor] = {}

    def create_actor(self, request: p.CreateActor, job: p.JobInfo) -> None:
        """Ask the GCS for a new actor, and keep references to what it is built from."""
        actor = OwnedActor(request, job, self._gcs)
        if actor.spec.max_restarts and not actor.spec.detached:
            actor.record = ActorRecord(request, job, actor.spec.max_restarts, request.actor)
        self._own(actor)
        self._create(actor)

    @contextlib.contextmanager
    def actor_for_rerun(self, record: ActorRecord, call: p.Task) -> Iterator[ObjectId]:
        """Yield the actor that takes a call's rerun, which the block must add a reference to.

        That is a replacement, at the cost of a restart, if the last one has no handle left.
        """
        if not record.restarts or self._objects.producer_of(record.current):
            yield record.current
            return
        last = self.actors.get(record.current)
        record.current = actor_id = f"{p.owner_of(record.current)}/{self._loop.new_id()}"
        spec = ActorSpec.FromString(record.request.spec)
        # Another actor may have taken its name since.
        spec.id, spec.name = p.hex_of(actor_id), ""
        request = replace(record.request, actor=actor_id, spec=spec.SerializeToString())
        actor = OwnedActor(request, record.job, self._gcs)
        actor.record, actor.awaits_call, actor.call_inputs = record, True, call.inputs
        self._own(actor)
        # This reference lasts until the GCS is called, so that no kill is sent ahead of that.
        self._objects.add_refs([actor_id])
        if last:
            # The last one may have used restarts, or been killed, unknown to this node so far.
            last.replacement = actor
        else:
            self._create_replacement(actor)
        try:
            yield actor_id
        finally:
            self._objects.remove_refs([actor_id])

    def on_call_ready(self, actor_id: ObjectId) -> None:
        """Let a replacement be placed, as one of its calls has its inputs."""
        if (actor := self.actors.get(actor_id)) and actor.awaits_call:
            actor.awaits_call = False
            if actor.created:
                self._schedule_when_ready(actor)

    def _own(self, actor: OwnedActor) -> None:
        """Create the object behind a new actor's handles, with one reference."""
        self.actors[actor.request.actor] = actor
        actor.spec.submitted_us = self._loop.now_us()
        self._objects.create(actor.request.actor, actor)
        self._objects.add_refs(actor.refs)

    def _create_replacement(self, actor: OwnedActor) -> None:
        """Spend a restart on a replacement, or fail it if the last actor has left none."""
        record, spec = actor.record, actor.spec
        if record and record.restarts:
            if record.restarts > 0:
                record.restarts -= 1
            spec.max_restarts = record.restarts
            actor.request = replace(actor.request, spec=spec.SerializeToString())
            self._create(actor)
        else:
            actor.ended = True
            detail = f"the actor {spec.class_name} has ended, and has no restart left"
            self._on_refused(actor, failed(Failure.ACTOR_DIED, detail))
        self._objects.remove_refs([actor.request.actor])

    def _create(self, actor: OwnedActor) -> None:
        """Ask the GCS to create an actor."""
        request = actor.request
        if needs_backup(actor.spec):
            # The actor's host waits for this object, even if the last handle goes at once.
            self._objects.add_refs([request.actor])
        has_inputs = all(map(self._objects.has_value, request.inputs))
        actor.spec.awaits_inputs = actor.awaits_call or not has_inputs
        # Queued here and now, so that it is ahead of any call to kill this actor.
        call = self._reporter.order_after_backlogs(Call(create_actor=actor.spec))
        self._gcs.call(call, self._guarded(request.actor, partial(self._on_created, actor)))
        self._reporter.changed()

    def take_ownership(self, transferred: p.TransferredActor) -> OwnedActor:
        """Become the owner of an actor that a leaving node has moved here."""
        request = transferred.request
        actor = self.actors[request.actor] = OwnedActor(request, transferred.job, self._gcs)
        actor.refs, actor.created, actor.is_being_adopted = transferred.refs, True, True
        actor.spec.submitted_us = self._loop.now_us()
        actor.spec.awaits_inputs = bool(actor.refs and request.inputs)
        self._objects.set_producer(request.actor, actor)
        self._objects.add_refs(actor.refs)
        self._follow(actor)
        return actor

    def let_go(self, actor_id: ObjectId) -> None:
        """Stop following an actor that another node has taken over, unless it has ended since."""
        if actor := self.actors.get(actor_id):
            if actor.wait:
                actor.wait.cancel()
            if actor.was_unscheduled and actor.is_watching_inputs:
                # The new owner's call to schedule it may have overtaken this node's to unschedule.
                self._gcs.send(Call(schedule_actor=actor.spec.id))
            actor.set_restarts_left(0)
            self._release(actor)

    def watch_group(self, request: p.WatchGroup, job: p.JobInfo) -> None:
        """Create an object that gets its value when a group is placed, or fails on its removal."""

        def on_answer(answer: calls.Answer | Refused) -> None:
            if isinstance(answer, Refused) or answer.group.state == GroupState.REMOVED:
                self._withdrawals.find_failure(
                    job, [request.group_id], self._guarded(request.id, fail)
                )
            else:
                self._objects.fulfil(request.id, request.value)

        def fail(withdrawal: Value | None) -> None:
            removed = failed(Failure.GROUP_REMOVED, f"group {request.group_id} was removed")
            self._objects.fulfil(request.id, withdrawal or removed)

        answer = self._gcs.wait_group(request.group_id, self._guarded(request.id, on_answer))
        self._objects.create(request.id, GroupWait(request.group_id, answer))

    def _guarded(self, object_id: ObjectId, step: Callable[[T], None]) -> Callable[[T], None]:
        """Return a callback that runs a step towards an object's value, or else fails it."""

        def fail(error: Exception) -> None:
            kind = Failure.ACTOR_DIED if object_id in self.actors else Failure.OBJECT_LOST
            self._objects.fulfil(object_id, fault(kind, error), keep_producer=True)

        return guarded(step, fail)

    def _on_created(self, actor: OwnedActor, answer: calls.Answer | Refused) -> None:
        """Take the GCS's answer to an actor's creation."""
        spec = actor.spec
        if isinstance(answer, Refused):
            actor.ended = True
            if answer.code == RefusalCode.ALREADY_EXISTS:
                self._on_refused(actor, failed(Failure.NAME_TAKEN, str(answer)))
                return
            detail = f"the actor {spec.class_name} could not be created: {answer}"
            failure = failed(Failure.ACTOR_DIED, detail)

            def refuse(withdrawal: Value | None) -> None:
                self._on_refused(actor, withdrawal or failure)

            on_found = self._guarded(actor.request.actor, refuse)
            self._withdrawals.find_failure(actor.job, [spec.bundle.group_id], on_found)
        elif needs_backup(spec) and not spec.awaits_inputs:
            # The actor may start before its backup is stored. Its host and its callers wait for the
            # handles' object, so that gets its value only afterwards.
            accept = partial(self._guarded(actor.request.actor, self._on_accepted), actor)
            self._actor_backups.start_storing(spec, actor.request.constructor, actor.job, accept)
        else:
            self._on_accepted(actor)

    def _on_accepted(self, actor: OwnedActor) -> None:
        actor.created = True
        self._fulfil_handles(actor, Value())
        self._follow(actor)

    def _on_refused(self, actor: OwnedActor, failure: Value) -> None:
        actor.set_restarts_left(0)
        self._fulfil_handles(actor, failure)
        self._release(actor)

    def _fulfil_handles(self, actor: OwnedActor, value: Value) -> None:
        self._objects.fulfil(actor.request.actor, value, keep_producer=actor.created)
        if needs_backup(actor.spec):
            self._objects.remove_refs([actor.request.actor])

    def _follow(self, actor: OwnedActor) -> None:
        """Begin to follow an actor that the GCS has logged."""
        if actor.spec.awaits_inputs and not actor.awaits_call:
            self._schedule_when_ready(actor)
        actor.wait = self._gcs.wait_actor(actor.spec.id, 0, partial(self._on_state, actor))

    def _on_state(self, actor: OwnedActor, answer: calls.Answer | Refused) -> None:
        """Take the news that an actor has started or died."""
        spec = actor.spec
        if spec.max_restarts > 0 and not isinstance(answer, Refused):
            actor.set_restarts_left(max(spec.max_restarts - answer.actor.actor.restarts, 0))
        if isinstance(answer, Refused) or answer.actor.actor.state == ActorState.DEAD:
            actor.ended = True
            if isinstance(answer, Refused) or answer.actor.cause_code != Cause.NO_HANDLE_LEFT:
                actor.set_restarts_left(0)
            self._release(actor)
            return
        if not may_start_again(spec):
            self._objects.remove_refs(actor.refs)
            actor.refs = ()
            if spec.detached:
                self._release(actor)
                return
        on_state = partial(self._on_state, actor)
        actor.wait = self._gcs.wait_actor(spec.id, answer.actor.incarnation, on_state)

    def _release(self, actor: OwnedActor) -> None:
        """Forget an actor that needs no owner any more."""
        self._objects.remove_refs(actor.refs)
        del self.actors[actor.request.actor]
        self._reporter.changed()
        if actor.replacement:
            self._create_replacement(actor.replacement)

    def on_values_lost(self, ids: list[ObjectId]) -> None:
        """Have each actor whose constructor needs a lost object wait for it without resources.

        An actor with a backup is left alone, as one that awaits its inputs dies with its owner.
        """
        lost = set(ids)
        for actor in list(self.actors.values()):
            if lost.isdisjoint(actor.request.inputs) or not actor.refs:
                continue
            if actor.can_move and not (actor.is_watching_inputs or needs_backup(actor.spec)):
                actor.was_unscheduled = True
                self._gcs.send(Call(unschedule_actor=actor.spec.id))
                self._schedule_when_ready(actor)

    def _schedule_when_ready(self, actor: OwnedActor) -> None:
        """Tell the GCS to place an actor once its inputs have values and it is backed up.

        An input that failed is ready too: the constructor then fails with its error.
        """
        inputs, constructor = actor.request.inputs, actor.request.constructor
        missing, actor.is_watching_inputs = set(inputs or [constructor]), True

        def on_ready(input_id: ObjectId, value: Value) -> None:
            missing.remove(input_id)
            if missing or self.actors.get(actor.request.actor) is not actor:
                return
            actor.is_watching_inputs = False
            if actor.refs and any(key in self._objects.lost for key in inputs):
                # One that had come was lost during the wait for the others.
                self._schedule_when_ready(actor)
            elif needs_backup(actor.spec) and actor.refs:
                self._objects.add_refs([constructor])
                self._actor_backups.start_storing(actor.spec, constructor, actor.job, on_stored)
            else:
                self._gcs.send(Call(schedule_actor=actor.spec.id))

        def on_stored() -> None:
            self._gcs.send(Call(schedule_actor=actor.spec.id))
            self._objects.remove_refs([constructor])

        for input_id in sorted(missing):
            self._objects.when_ready(input_id, on_ready)
