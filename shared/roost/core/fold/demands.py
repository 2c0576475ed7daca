"""Apply the events that start, change and end jobs, backlogs, actors, groups and floors.

Each handler is named after its kind of event. It changes the demand, and keeps the indexes of the
state in step: the queues, the names, and what each job, group and home node has.
"""

from copy import copy

from roost.core.fit.resources import FreeResources
from roost.core.fold.table import applies
from roost.core.model.causes import copy_of, gave_way
from roost.core.model.crash_loops import CRASHES_IN_A_LOOP
from roost.core.model.errors import InvariantError
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.spec import DEFAULT_QUEUE
from roost.core.model.states import ActorState, GroupState, JobState
from roost.core.state.cluster import State
from roost.core.state.demands import (
    Actor,
    Ask,
    Backlog,
    BundleKey,
    Demand,
    Floor,
    Group,
    Job,
    LeaseDemand,
    ObservedWork,
    ShareKey,
    functions_of,
)
from roost.core.state.failures import is_failure
from roost.core.state.job_limits import accounts_of, in_queue
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types


def ask_of(state: State, wanted: types.TaskClass | types.ActorSpec) -> Ask:
    """Return what one lease of a task class or actor asks for, leaving out any soft pin."""
    to_run = to_place = Shape.from_proto(wanted.shape)
    if isinstance(wanted, types.ActorSpec) and wanted.needs_cpu_to_place:
        to_place = to_run.with_placement_cpu()
    bundle, preference = wanted.bundle, wanted.preference
    if bundle.group_id:
        return Ask(to_place, to_run, BundleKey(bundle.group_id, bundle.index))
    preferred_node_id = preference.node_id if preference.spills else ""
    return Ask(
        to_place,
        to_run,
        None,
        accounts_of(state, wanted.job_id),
        preference.spread,
        preferred_node_id,
    )


def _pin_softly(demand: LeaseDemand, preference: types.Preference) -> None:
    """Pin a demand to the node that it prefers, keeping its unpinned ask as the fallback."""
    ask, id = demand.lease_ask, preference.node_id
    if id and not preference.spills and not ask.bundle:
        demand.fallback = ask
        demand.lease_ask = ask._replace(
            to_place=ask.to_place.pinned_to(id), to_run=ask.to_run.pinned_to(id)
        )


def _note_shape(state: State, demand: LeaseDemand, times: int) -> None:
    """Count requests among the usual shapes. Those inside a group were counted with it."""
    if not demand.ask.bundle:
        state.usual_shapes.note(demand.ask.to_run, times)


@applies
def job_started(state: State, spec: types.JobSpec) -> None:
    """Add a job. One with a command waits for a lease, and any other runs at once."""
    shape, cap = Shape.from_proto(spec.shape), dict(sorted(spec.max_resources.items()))
    accounts = accounts_of(state, spec.parent_id)
    if cap:
        accounts += (spec.id,)
    queue, parent = spec.queue or DEFAULT_QUEUE, state.jobs.live.get(spec.parent_id)
    job = state.jobs.live[spec.id] = Job(
        id=spec.id,
        name=spec.name,
        job_id=spec.id,
        home_id=spec.home_id,
        priority=spec.priority,
        preemptible=spec.preemptible and bool(spec.command),
        share_key=parent.share_key
        if parent and parent.queue == queue
        else ShareKey(queue, spec.id),
        lease_ask=Ask(shape, shape, accounts=in_queue(state, accounts, queue)),
        allowance=FreeResources(cap, {}, {}) if cap else None,
        spec=spec,
        state=JobState.PENDING if spec.command else JobState.RUNNING,
        sequence=state.sequence,
        created_ms=state.time_ms,
        node_id=spec.home_id,
        age=state.next_ordinal(),
    )
    if spec.home_id:
        state.nodes.live[spec.home_id].drivers.add(job.id)
        if parent:
            parent.driver_ids.add(job.id)
    state.usual_shapes.note(shape)
    state.requeue(job)


@applies
def job_ended(state: State, event: events.JobEnded) -> None:
    """Retire a job. All that it owns must have been ended by earlier events."""
    job = state.jobs.live[event.id]
    if job.owned:
        raise InvariantError(f"{job.title} ended before what it owns: {sorted(job.owned)}")
    job.state, job.cause = JobState(event.state), copy_of(event.cause)
    job.exit_code = event.exit_code if event.HasField("exit_code") else None
    job.ended_ms = state.time_ms
    if job.home_id:
        state.nodes.live[job.home_id].drivers.remove(job.id)
    if parent := state.jobs.live.get(job.spec.parent_id):
        parent.driver_ids.discard(job.id)
    job.driver_ids.clear()
    _end(state, job)
    state.jobs.retire(job.id)
    if job.state is JobState.FAILED:
        state.jobs.failed.add(job.id)
    if job.allowance:
        job.allowance = None
        state.dirty.accounts.add(job.id)


@applies
def job_failed(state: State, event: events.Ended) -> None:
    job = state.jobs.past[event.id]
    job.state, job.cause = JobState.FAILED, copy_of(event.cause)
    state.jobs.failed.add(job.id)


@applies
def job_deleted(state: State, event: events.Subject) -> None:
    state.jobs.past[event.id].deleted = True


@applies
def try_started(state: State, event: events.TryStarted) -> None:
    job = state.jobs.live[event.job_id]
    job.try_started, job.lost_lease_ids = True, ()


@applies
def job_requeued(state: State, event: events.JobRequeued) -> None:
    """Queue a job that has lost its node or given way. It keeps its age, and so its rank."""
    job = state.jobs.live[event.id]
    job.state, job.node_id, job.cause = JobState.PENDING, "", copy_of(event.cause)
    if event.lost_try:
        job.lost_tries, job.try_started = event.lost_try, False
        job.lost_lease_ids = tuple(event.lease_ids)
        job.preemptions += gave_way(job.cause)
    job.gave_way = job.cause if gave_way(job.cause) else None
    state.requeue(job)


@applies
def floor_set(state: State, event: events.FloorSet) -> None:
    """Replace a job's floor. An event with no shapes only withdraws it."""
    id = Floor.id_of(event.job_id)
    if old := state.floors.pop(id, None):
        state.verdicts.pop(id, None)
        _end(state, old)
    if event.shapes:
        state.floors[id] = Floor(
            id=id,
            name="request_resources",
            job_id=event.job_id,
            waiting_since_ms=state.time_ms,
            shapes=tuple((Shape.from_proto(each.shape), each.count) for each in event.shapes),
        )
        _start(state, state.floors[id])


@applies
def backlog_changed(state: State, event: events.BacklogChanged) -> None:
    """Add a backlog that is new, and take in its counts."""
    if event.id not in state.backlogs:
        state.backlogs[event.id] = Backlog(
            id=event.id,
            name=event.name,
            job_id=event.task_class.job_id,
            home_id=event.home_id,
            priority=event.task_class.priority,
            preemptible=event.task_class.preemptible,
            lease_ask=ask_of(state, event.task_class),
            environment=event.task_class.environment,
        )
        _pin_softly(state.backlogs[event.id], event.task_class.preference)
        state.nodes.live[event.home_id].backlogs.add(event.id)
        _start(state, state.backlogs[event.id])
    backlog = state.backlogs[event.id]
    # A backlog's age counts from its present wait. Otherwise a long-lived one would always be the
    # oldest demand, and go first.
    if not backlog.queued:
        backlog.age = state.next_ordinal()
    _note_shape(state, backlog, event.wanted - backlog.wanted)
    backlog.wanted, backlog.name, backlog.depth = event.wanted, event.name, event.depth
    backlog.functions, backlog.streaming = functions_of(event.functions), event.streaming
    state.requeue(backlog)


@applies
def work_observed(state: State, event: events.WorkObserved) -> None:
    """Add work that runs in a Ray cluster as a backlog that wants one lease, or rename it."""
    if known := state.backlogs.get(event.id):
        known.name = event.title
        return
    # `Shape.from_proto` would refuse a sum such as 1.8 GPUs.
    shape = Shape(tuple(sorted(event.amounts.items())))
    bundle = BundleKey(event.bundle.group_id, event.bundle.index) if event.bundle.group_id else None
    state.backlogs[event.id] = ObservedWork(
        id=event.id,
        name=event.title,
        job_id=event.job_id,
        lease_ask=Ask(shape, shape, bundle),
        environment="",
        wanted=1,
    )


@applies
def backlog_ended(state: State, event: events.BacklogEnded) -> None:
    # A backlog that is refused at its first report was never in the state.
    if backlog := state.backlogs.pop(event.id, None):
        backlog.wanted = 0
        state.nodes.live[backlog.home_id].backlogs.remove(backlog.id)
        _end(state, backlog)


@applies
def reason_changed(state: State, event: events.ReasonChanged) -> None:
    demand = state.demand(event.id)
    if demand is None:
        raise InvariantError(f"a reason for {event.id}, which is no live demand")
    demand.reasons = list(event.reasons)
    if event.reasons:
        state.explained.add(demand.id)
    else:
        state.explained.discard(demand.id)


@applies
def preference_dropped(state: State, event: events.Ended) -> None:
    """Drop a demand's soft pin."""
    demand = state.lease_demand(event.id)
    if demand is None or demand.fallback is None:
        raise InvariantError(f"{event.id} has no soft pin to drop")
    demand.lease_ask, demand.fallback = demand.fallback, None
    state.requeue(demand)


@applies
def actor_created(state: State, spec: types.ActorSpec) -> None:
    """Add an actor under its home and its name. A detached one is its own job."""
    actor = state.actors.live[spec.id] = Actor(
        id=spec.id,
        name=spec.name or spec.class_name,
        job_id=spec.id if spec.detached else spec.job_id,
        home_id=spec.home_id,
        priority=spec.priority,
        preemptible=spec.preemptible,
        lease_ask=ask_of(state, spec),
        spec=spec,
        awaits_inputs=spec.awaits_inputs,
        waiting_since_ms=state.time_ms,
    )
    _pin_softly(actor, spec.preference)
    _note_shape(state, actor, 1)
    state.unready_actors.add(actor.id)
    state.nodes.live[spec.home_id].actors.add(actor.id)
    if spec.name:
        state.names[actor.kind, spec.namespace, spec.name] = actor.id
    _start(state, actor)


@applies
def actor_scheduled(state: State, event: events.Subject) -> None:
    """Let an actor be placed, as its inputs are ready or its restart pause is over."""
    actor = state.actors.live[event.id]
    actor.awaits_inputs, actor.restart_at_ms = False, None
    state.requeue(actor)


@applies
def actor_unscheduled(state: State, event: events.Subject) -> None:
    """Have an actor wait for its inputs again. A start that was under way has been revoked."""
    actor = state.actors.live[event.id]
    if actor.state is ActorState.STARTING:
        # Raylets tell that an incarnation has ended by `restarts`, so it counts there. It is no
        # fault of the actor's, which is allowed one more.
        actor.state, actor.node_id, actor.restarts = ActorState.RESTARTING, "", actor.restarts + 1
        if 0 < actor.spec.max_restarts < 2**31 - 1:
            actor.spec = copy(actor.spec)
            actor.spec.max_restarts += 1
    actor.awaits_inputs, actor.restart_at_ms = True, None
    state.requeue(actor)


@applies
def actor_started(state: State, event: events.Subject) -> None:
    state.actors.live[event.id].state = ActorState.ALIVE
    state.unready_actors.discard(event.id)
    state.crashing_actors.discard(event.id)


@applies
def actor_restarting(state: State, event: events.ActorStopped) -> None:
    actor = state.actors.live[event.id]
    actor.state, actor.node_id, actor.cause = ActorState.RESTARTING, "", copy_of(event.cause)
    actor.failure = event.failure
    if gave_way(actor.cause):
        actor.preemptions, actor.gave_way = actor.preemptions + 1, actor.cause
    else:
        actor.restarts += 1
    actor.early_crashes = actor.early_crashes + 1 if event.crashed_early else 0
    actor.restart_at_ms = event.restart_at_ms if event.HasField("restart_at_ms") else None
    if actor.early_crashes >= CRASHES_IN_A_LOOP:
        state.crashing_actors.add(actor.id)
    else:
        state.crashing_actors.discard(actor.id)
    state.unready_actors.add(actor.id)
    state.requeue(actor)


@applies
def actor_died(state: State, event: events.ActorStopped) -> None:
    actor = state.actors.live[event.id]
    actor.state, actor.cause, actor.failure = ActorState.DEAD, copy_of(event.cause), event.failure
    if home := state.nodes.live.get(actor.home_id):
        home.actors.remove(actor.id)
    state.names.pop((actor.kind, actor.spec.namespace, actor.spec.name), None)
    # The payload can be large, and nothing will start this actor again.
    actor.spec = types.ActorSpec(class_name=actor.spec.class_name, name=actor.spec.name)
    _end(state, actor)
    state.unready_actors.discard(actor.id)
    state.crashing_actors.discard(actor.id)
    state.actors.retire(actor.id)
    actor.ended_ms = state.time_ms
    if is_failure(actor.cause):
        state.actors.failed.add(actor.id)


@applies
def actor_adopted(state: State, event: events.ActorAdopted) -> None:
    actor = state.actors.live[event.id]
    if home := state.nodes.live.get(actor.home_id):
        home.actors.remove(actor.id)
    actor.home_id = event.home_id
    state.nodes.live[actor.home_id].actors.add(actor.id)


@applies
def group_created(state: State, spec: types.GroupSpec) -> None:
    """Add a group under its name, with no bundle placed."""
    group = state.groups.live[spec.id] = Group(
        id=spec.id,
        name=spec.name,
        job_id=spec.job_id,
        priority=spec.priority,
        preemptible=spec.preemptible,
        spec=spec,
        bundles=tuple(Shape.from_proto(bundle) for bundle in spec.bundles),
        strategy=Strategy(spec.strategy),
        created_ms=state.time_ms,
        accounts=accounts_of(state, spec.creator_id or spec.job_id),
    )
    if spec.name:
        state.names[group.kind, spec.namespace, spec.name] = group.id
    state.usual_shapes.note_group(group.bundles, group.strategy is Strategy.STRICT_PACK)
    _start(state, group)
    if spec.preemptible:
        state.note_preemptible(group.id, group, True)


@applies
def group_removed(state: State, event: events.Ended) -> None:
    group = state.groups.live[event.id]
    if group.members:
        raise InvariantError(f"{group.title} was removed before its members were ended")
    group.state, group.is_warned = GroupState.REMOVED, False
    state.note_preemptible(group.id, group, False)
    state.preemptions.pop(group.id, None)
    for reservation in group.placed.values():
        reservation.ending = True
    state.earmarked_instances.pop(group.id, None)
    state.names.pop((group.kind, group.spec.namespace, group.name), None)
    _end(state, group)
    retire_if_freed(state, group)


@applies
def group_yielded(state: State, event: events.Ended) -> None:
    """Mark a group's bundles to be freed, each with its last lease, and have it wait for all."""
    group = state.groups.live[event.id]
    for reservation in group.placed.values():
        reservation.ending = True
    group.state, group.is_warned = GroupState.RESCHEDULING, False
    state.preemptions.pop(group.id, None)
    if gave_way(event.cause):
        group.gave_way = copy_of(event.cause)
    state.requeue(group)


def retire_if_freed(state: State, group: Group) -> None:
    """Move a removed group to the ended ones, once its last bundle has been freed."""
    if group.state is GroupState.REMOVED and not group.placed:
        state.groups.retire(group.id)
        state.dirty.groups.discard(group.id)


def _start(state: State, demand: Demand) -> None:
    """Give a new demand its age and share, and enter it with its job, its group and the queues."""
    demand.age, demand.share_key = state.next_ordinal(), state.share_key_of(demand.creator_id)
    if demand.job_id:
        state.jobs.live[demand.job_id].owned.add(demand.id)
    if isinstance(demand, LeaseDemand) and demand.ask.bundle:
        state.groups.live[demand.ask.bundle.group_id].members.add(demand.id)
    state.requeue(demand)


def _end(state: State, demand: Demand) -> None:
    """Take an ended demand out of its job, its group and the queues."""
    if isinstance(demand, LeaseDemand):
        if demand.leases:
            raise InvariantError(f"{demand.title} ended with leases that were not revoked")
        if demand.ask.bundle:
            state.groups.live[demand.ask.bundle.group_id].members.remove(demand.id)
    if demand.job_id:
        state.jobs.live[demand.job_id].owned.discard(demand.id)
    demand.reasons = []
    state.explained.discard(demand.id)
    state.requeue(demand)
