"""Carries out the calls that change the state, such as creating an actor or applying a spec.

Each handler makes all its checks before its first event, so a refused call has no effect of its
own. Each is safe to repeat, as a raylet sends its unanswered calls again to a new leader.
`views.answers` makes the answers, and handles the calls that only read.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace

from roost.core.decide.demand_limits import check_demand_limit
from roost.core.decide.job_tries import check_not_lost, check_retries
from roost.core.fit.resources import check_fits_group
from roost.core.fold.demands import ask_of
from roost.core.fold.turn import Turn
from roost.core.model.causes import driver_gone, from_raylet, has_code
from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.model.phrases import listed
from roost.core.model.providers import PROCESS_PROVIDER, PROVIDERS, ProviderTraits
from roost.core.model.quantities import (
    BYTE_RESOURCES,
    CPU,
    DEVICE_RESOURCES,
    ONE,
    check_cap,
    format_amount,
)
from roost.core.model.shapes import MAX_SHAPES, Shape, Strategy, check_bundles
from roost.core.model.spec import MAX_WORKERS, NO_FILE, ClusterSpec
from roost.core.model.spelling import closest
from roost.core.model.states import ActorState, GroupState, JobState
from roost.core.schedule.drains import request_drain, shed_excess
from roost.core.schedule.endings import clear_reasons_and_leases, end_actor, end_job, remove_group
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Ask, Group, GroupAsk, Job
from roost.core.state.job_limits import accounts_of, queue_of
from roost.core.state.submitted_jobs import job_known_as
from roost.core.state.usage import cost_of
from roost.internal import calls_pb2 as calls
from roost.internal import types_pb2 as types
from roost.internal.calls_pb2 import Call
from roost.internal.causes_pb2 import Cause, CauseSubject, JobCapExcess
from roost.internal.events_pb2 import ActorAdopted, BacklogChanged, Ended, Event, FloorSet, Subject

# The most bytes in one call. The specs in calls are logged, so they are kept small.
MAX_SPEC_BYTES = 2**20
_MAX_SUBMISSION_ID_CHARS = 256
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")


class RefusedWithCause(Refused):
    """A refusal that may also end a backlog, and so be logged.

    Its message is made only when a caller is answered, so that deciding needs no words.
    """

    def __init__(self, code: str, cause: Cause) -> None:
        super().__init__(code, Cause.Code.Name(cause.code))
        self.cause = cause


def on_call(turn: Turn, call: Call) -> None:
    """Carry out a call, or raise `Refused` or `InvalidInput` before any event for it."""
    if call.ByteSize() > MAX_SPEC_BYTES:
        raise InvalidInput(f"the request is {call.ByteSize():,} bytes; at most {MAX_SPEC_BYTES:,}")
    _note_unfinished_tasks(turn, call.unfinished_tasks)
    match call.WhichOneof("kind"):
        case "start_job":
            _start_job(turn, call.start_job)
        case "end_job":
            _end_job(turn, call.end_job)
        case "delete_job":
            _delete_job(turn, call.delete_job)
        case "create_actor":
            _create_actor(turn, call.create_actor)
        case "schedule_actor":
            _schedule_actor(turn, call.schedule_actor)
        case "unschedule_actor":
            _unschedule_actor(turn, call.unschedule_actor)
        case "kill_actor":
            _kill_actor(turn, call.kill_actor)
        case "create_group":
            check_not_lost(turn.state, call.create_group.job_id, call.job_try)
            _create_group(turn, call.create_group)
        case "remove_group":
            _remove_group(turn, call.remove_group)
        case "request_resources":
            check_not_lost(turn.state, call.request_resources.job_id, call.job_try)
            _request_resources(turn, call.request_resources)
        case "apply_spec":
            _apply_spec(turn, call.apply_spec)
        case "adopt_actors":
            _adopt_actors(turn, call.adopt_actors)
        case "drain_node":
            _drain_node(turn, call.drain_node)


def check_ask(state: State, id: str, wanted: types.TaskClass | types.ActorSpec) -> None:
    """Raise `Refused` or `InvalidInput` if a new actor or backlog may not ask for this."""
    _check_new_id(state, id)
    _check_job(state, wanted.job_id)
    ask = ask_of(state, wanted)
    _check_under_caps(state, ask)
    if wanted.preference.node_id:
        ask.to_place.pinned_to(wanted.preference.node_id)  # Raises if the id is no label value.
    if ask.bundle:
        group = state.groups.get(ask.bundle.group_id)
        if group is None or group.state is GroupState.REMOVED:
            unknown = CauseSubject(kind=Group.kind, name=ask.bundle.group_id)
            removed = Cause(
                code=Cause.GROUP_REMOVED, subject=group.as_subject() if group else unknown
            )
            raise RefusedWithCause(RefusalCode.FAILED_PRECONDITION, removed)
        check_fits_group(ask.to_place, group.bundles, ask.bundle.position)


def _note_unfinished_tasks(turn: Turn, counts: Mapping[str, int]) -> None:
    """Log which backlogs still have tasks, so that the history can tell done from cut short."""
    for id in sorted(counts):
        backlog = turn.state.backlogs.get(id)
        if backlog and bool(backlog.wanted) != bool(counts[id]):
            now = BacklogChanged(id=id, wanted=counts[id], name=backlog.name, depth=backlog.depth)
            turn.emit(Event(backlog_changed=now))


def _start_job(turn: Turn, spec: types.JobSpec) -> None:
    """Check a new job and start it. A repeat of an earlier call changes nothing."""
    state, turn.trigger_id = turn.state, spec.id
    parent = state.jobs.get(spec.parent_id)
    if parent and not spec.queue:
        spec = copy(spec)
        spec.queue = parent.spec.queue
    if known := state.jobs.get(spec.id):
        _check_repeated(known, known.spec == spec)
        return
    # A job whose queue was removed may still start its drivers.
    if spec.queue and not (parent and parent.queue == spec.queue):
        _check_queue(state.spec, spec.queue)
    _check_new_id(state, spec.id)
    shape = Shape.from_proto(spec.shape)
    check_retries(spec.retries)
    check_not_lost(state, spec.parent_id, spec.parent_try)
    check_cap(spec.max_resources)
    _check_spelling(state, spec.max_resources)
    _check_under_cap(Ask(shape, shape), spec)
    _check_under_caps(state, Ask(shape, shape, accounts=accounts_of(state, spec.parent_id)))
    if spec.home_id:
        _check_home(state, spec.home_id)
    if bool(spec.home_id) == bool(spec.command):
        raise InvalidInput("a job needs a command")
    if any("\0" in text for text in (*spec.command, *spec.env, *spec.env.values())):
        raise InvalidInput("a job's command and environment cannot hold a NUL character")
    if bad := sorted(name for name in spec.env if not name or "=" in name):
        raise InvalidInput(f"{bad[0]!r} cannot be the name of an environment variable")
    if spec.submission_id:
        _check_submission_id(state, spec.submission_id)
    if spec.command:
        check_demand_limit(turn, "")
    turn.emit(Event(job_started=spec))


def _end_job(turn: Turn, request: calls.EndJob) -> None:
    """End a job. Only an exception fails a driver's, as one that just goes may have ended well."""
    job, turn.trigger_id = turn.state.jobs.get(request.id), request.id
    if job is None:
        return
    cause = driver_gone(request)
    has_raised = cause.code == Cause.DRIVER_RAISED
    if job.id not in turn.state.jobs.live:
        if has_raised and has_code(job.cause, Cause.DRIVER_LEFT):
            turn.emit(Event(job_failed=Ended(id=job.id, cause=cause)))
    elif request.cancelled:
        end_job(turn, job, JobState.CANCELLED, Cause(code=Cause.CANCELLED))
    else:
        end_job(turn, job, JobState.FAILED if has_raised else JobState.ENDED, cause)


def _delete_job(turn: Turn, id: str) -> None:
    job, turn.trigger_id = turn.state.jobs.get(id), id
    if job is None or not job.spec.command:
        raise Refused(RefusalCode.NOT_FOUND, f"there is no submitted job {id!r}")
    if id in turn.state.jobs.live:
        message = f"{job.title} is {job.state}: stop it before you delete it"
        raise Refused(RefusalCode.FAILED_PRECONDITION, message)
    if not job.deleted:
        turn.emit(Event(job_deleted=Subject(id=id)))


def _create_actor(turn: Turn, spec: types.ActorSpec) -> None:
    """Check a new actor and create it. A detached one also gets a job of its own."""
    state, turn.trigger_id = turn.state, spec.job_id
    if state.actors.get(spec.id):
        return
    check_ask(state, spec.id, spec)
    _check_home(state, spec.home_id)
    _check_name(state, Actor.kind, spec.namespace, spec.name)
    check_demand_limit(turn, "" if spec.detached else spec.job_id)
    if spec.detached:
        creator = state.jobs.live[spec.job_id].spec
        own_job = types.JobSpec(
            id=spec.id,
            name=spec.class_name,
            namespace=spec.namespace,
            payload=creator.payload,
            parent_id=creator.id,
            queue=creator.queue,
        )
        turn.emit(Event(job_started=own_job))
    turn.emit(Event(actor_created=spec))


def _schedule_actor(turn: Turn, id: str) -> None:
    actor, turn.trigger_id = turn.state.actors.live.get(id), id
    if actor and actor.awaits_inputs:
        turn.emit(Event(actor_scheduled=Subject(id=id)))


def _unschedule_actor(turn: Turn, id: str) -> None:
    """Keep an actor from holding resources that it may take to make its lost input again.

    A first start that is under way goes on, as its constructor may have begun.
    """
    actor, turn.trigger_id = turn.state.actors.live.get(id), id
    if actor is None or actor.awaits_inputs or actor.state is ActorState.ALIVE:
        return
    if actor.restarts or actor.preemptions or not actor.leases:
        clear_reasons_and_leases(turn, actor, Cause(code=Cause.CONSTRUCTOR_INPUT_LOST))
        turn.emit(Event(actor_unscheduled=Subject(id=id)))


def _kill_actor(turn: Turn, request: calls.KillActor) -> None:
    """End an actor for good, or restart the one incarnation that the request names."""
    actor, turn.trigger_id = turn.state.actors.live.get(request.id), request.id
    if actor is None:
        return
    cause = from_raylet(request.cause) or Cause(code=Cause.KILL_REQUESTED)
    if not request.restart_incarnation:
        end_actor(turn, actor, cause)
    elif actor.leases and actor.incarnation == request.restart_incarnation:
        end_actor(turn, actor, cause, may_restart=True)
    elif request.restart_incarnation > actor.incarnation and not (
        actor.leases or actor.may_restart
    ):
        # The call names an incarnation that is not placed yet, and no restart is left after it.
        end_actor(turn, actor, cause)


def _adopt_actors(turn: Turn, request: calls.AdoptActors) -> None:
    """Make a raylet the new home of these actors."""
    state, turn.trigger_id = turn.state, request.home_id
    _check_home(state, request.home_id)
    for id in request.actor_ids:
        if (actor := state.actors.live.get(id)) and actor.home_id != request.home_id:
            turn.emit(Event(actor_adopted=ActorAdopted(id=id, home_id=request.home_id)))


def _drain_node(turn: Turn, request: calls.DrainNode) -> None:
    node, turn.trigger_id = turn.state.nodes.live.get(request.id), request.id
    if node and node.info.head:
        raise Refused(
            RefusalCode.FAILED_PRECONDITION, "the head cannot be drained; `roost down` stops it"
        )
    if node:
        within_ms = request.deadline_in_ms if request.HasField("deadline_in_ms") else None
        request_drain(turn, node, Cause(code=Cause.DRAIN_REQUESTED), within_ms)


def _create_group(turn: Turn, spec: types.GroupSpec) -> None:
    """Check a new group and create it. A repeat of an earlier call changes nothing."""
    state, turn.trigger_id = turn.state, spec.creator_id or spec.id
    if known := state.groups.get(spec.id):
        again = copy(spec)
        again.submitted_us = known.spec.submitted_us
        _check_repeated(known, known.spec == again)
        return
    _check_new_id(state, spec.id)
    bundles = tuple(Shape.from_proto(bundle) for bundle in spec.bundles)
    check_bundles(bundles)
    accounts = accounts_of(state, spec.creator_id or spec.job_id)
    _check_under_caps(state, GroupAsk(bundles, Strategy.parse(spec.strategy), (), accounts))
    if spec.job_id:
        _check_job(state, spec.job_id)
    _check_name(state, Group.kind, spec.namespace, spec.name)
    check_demand_limit(turn, spec.job_id)
    turn.emit(Event(group_created=spec))


def _remove_group(turn: Turn, id: str) -> None:
    group, turn.trigger_id = turn.state.groups.live.get(id), id
    if group:
        remove_group(turn, group, Cause(code=Cause.REMOVED))


def _request_resources(turn: Turn, floor: calls.Floor) -> None:
    """Replace the floor that has this job id. One with no shapes just removes the old one."""
    turn.trigger_id = floor.job_id
    if floor.job_id:
        _check_job(turn.state, floor.job_id)
    counts: Counter[Shape] = Counter()
    if floor.cpus > 0:
        piece = _cpu_piece(turn.state.spec)
        counts[Shape.of({CPU: piece})] = -(-floor.cpus // piece)
    for each in floor.shapes:
        if (shape := Shape.from_proto(each.shape)).amounts and each.count:
            counts[shape] += each.count
    if len(counts) > MAX_SHAPES:
        raise InvalidInput(f"a request has at most {MAX_SHAPES:,} different shapes")
    if counts.total() > MAX_WORKERS:
        raise InvalidInput(f"a request is for at most {MAX_WORKERS:,} shapes in all")
    shapes = [types.ShapeCount(shape=shape.to_proto(), count=n) for shape, n in counts.items()]
    turn.emit(Event(floor_set=FloorSet(job_id=floor.job_id, shapes=shapes)))


def _cpu_piece(spec: ClusterSpec) -> int:
    """Return the CPU of each shape in a floor of CPUs: one, or less if no worker has one."""
    workers = (t for t in spec.node_types if spec.bounds[t.name].maximum)
    largest = max((t.resources.get(CPU, 0) for t in workers), default=0)
    return min(largest, ONE) if largest else ONE


def _apply_spec(turn: Turn, message: types.ClusterSpec) -> None:
    state, turn.trigger_id = turn.state, "apply"
    new, old = ClusterSpec.from_proto(message), state.spec
    if state.sequence:
        new = changed_spec(old, new)
        if new == old:
            return
    turn.emit(Event(spec_applied=new.to_proto()))
    shed_excess(turn)


def changed_spec(old: ClusterSpec, new: ClusterSpec) -> ClusterSpec:
    """Return the spec in force once `new` is applied to a running cluster, or raise `Refused`."""
    new = _on_the_same_provider(new, old)
    head, wanted = old.types[old.head_type], new.types[new.head_type]
    same_head = (head.resources, head.labels) == (wanted.resources, wanted.labels)
    if old != NO_FILE and not same_head:
        raise Refused(
            RefusalCode.FAILED_PRECONDITION,
            f"the resources and labels of the head ({old.head_type}) cannot change while it "
            "runs: leave them as they were, or use `roost down` and `roost up`",
        )
    return new


def _on_the_same_provider(new: ClusterSpec, old: ClusterSpec) -> ClusterSpec:
    """Return `new` on the old spec's provider, or raise `Refused` if it names another place.

    Instances are found through their provider, so changing it would lose them.
    """
    if old.provider == PROCESS_PROVIDER:
        # A local cluster may run any file, whichever provider that names.
        return replace(new, provider=old.provider, provider_config_json=old.provider_config_json)
    keys = PROVIDERS.get(old.provider, ProviderTraits()).locating
    before, after = (
        {"provider": each.provider} | {key: each.provider_settings.get(key) or "" for key in keys}
        for each in (old, new)
    )
    for key, was in before.items():
        if after[key] != was:
            raise Refused(
                RefusalCode.FAILED_PRECONDITION,
                f"the {key} cannot change from {was!r} to {after[key]!r} while the cluster "
                "runs, as its instances would be lost: use `roost down` and `roost up`",
            )
    return new


def _check_under_caps(state: State, ask: Ask | GroupAsk) -> None:
    for id in ask.accounts:
        # A queue's limit may be raised, so work that is larger than it waits with a reason.
        if not queue_of(id):
            _check_under_cap(ask, state.jobs.live[id].spec)


def _check_queue(spec: ClusterSpec, name: str) -> None:
    if name not in spec.queue_specs:
        known = listed(sorted(spec.queue_specs))
        raise InvalidInput(f"there is no queue {name[:100]!r}: the cluster has {known}")


def _check_under_cap(ask: Ask | GroupAsk, job: types.JobSpec) -> None:
    """Refuse an ask that is larger than a job's cap. A cap never changes, so no wait helps."""
    for name, units in cost_of(ask):
        if units > job.max_resources.get(name, units):
            needed, allowed = (
                format_amount(name, units),
                format_amount(name, job.max_resources[name]),
            )
            excess = JobCapExcess(resource=name, needed=needed, allowed=allowed)
            raise RefusedWithCause(
                RefusalCode.INVALID_ARGUMENT, Cause(code=Cause.OVER_JOB_CAP, job_cap=excess)
            )


def _check_spelling(state: State, capped: Iterable[str]) -> None:
    """Refuse a cap on a name that looks misspelt, as it would silently limit nothing."""
    for name in sorted(capped):
        offers = [t.resources for t in state.spec.node_types]
        offers += [node.empty.amounts for node in state.nodes.live.values()]
        known = {CPU, *BYTE_RESOURCES, *DEVICE_RESOURCES}.union(*offers)
        if name not in known and (meant := closest(name, sorted(known))):
            problem = f"max_resources names {name!r}, which no node has"
            raise InvalidInput(f"{problem}: is {meant} meant?")


def _check_new_id(state: State, id: str) -> None:
    if not _ID.fullmatch(id):
        raise InvalidInput(f"{id!r} is not an id: use at most 128 letters, digits and '_.:-'")
    if id in state.backlogs or state.jobs.get(id) or state.actors.get(id) or state.groups.get(id):
        raise Refused(RefusalCode.ALREADY_EXISTS, f"the id {id} is taken")


def _check_submission_id(state: State, id: str) -> None:
    if len(id) > _MAX_SUBMISSION_ID_CHARS or "/" in id or not id.isprintable():
        raise InvalidInput(
            f"a submission id has at most {_MAX_SUBMISSION_ID_CHARS} printable characters, and "
            "no slash"
        )
    if job_known_as(state, id):
        # Some of Ray's users look for "already exists".
        message = f"a job with the submission id {id} already exists: delete it, or choose another"
        raise Refused(RefusalCode.ALREADY_EXISTS, message)


def _check_repeated(known: Job | Group, same: bool) -> None:
    """Refuse a call with a known id, unless it is a repeat of the call that made that record."""
    if not same:
        raise Refused(
            RefusalCode.ALREADY_EXISTS, f"the id {known.id} belongs to a different {known.kind}"
        )


def _check_name(state: State, kind: str, namespace: str, name: str) -> None:
    if (kind, namespace, name) in state.names:
        raise Refused(
            RefusalCode.ALREADY_EXISTS, f"the {kind} name {name!r} is taken in its namespace"
        )


def _check_home(state: State, node_id: str) -> None:
    if node_id not in state.nodes.live:
        raise Refused(RefusalCode.NOT_FOUND, f"node {node_id} is not in the cluster")


def _check_job(state: State, id: str) -> None:
    if id not in state.jobs.live:
        code = Cause.JOB_ALREADY_ENDED if state.jobs.get(id) else Cause.JOB_UNKNOWN
        raise RefusedWithCause(RefusalCode.NOT_FOUND, Cause(code=code, job_id=id))
