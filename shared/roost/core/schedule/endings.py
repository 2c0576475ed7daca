"""Ends leases, demands, nodes and instances, together with all that they own.

Everything has an owner and ends with it. Each function emits the events that end what its subject
owns, and then those for the subject itself.
"""

from roost.core.fold.turn import Turn
from roost.core.model.causes import (
    SHUTDOWN_EXIT_CODES,
    ActorFailure,
    gave_way,
    has_code,
    without_traceback,
)
from roost.core.model.crash_loops import restart_pause_ms
from roost.core.model.states import GroupState, InstanceState, JobState, LeaseState
from roost.core.state.demands import (
    Actor,
    Backlog,
    BundleKey,
    Demand,
    Floor,
    Group,
    Job,
    LeaseDemand,
)
from roost.core.state.nodes import Instance, Lease, Node
from roost.internal import events_pb2 as events
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Ended, Event, LeaseChanged
from roost.internal.types_pb2 import BundleRef

_TASKS_DONE = Cause(code=Cause.TASKS_DONE)
# The causes of a lease that ends because its node is gone or must go.
_NODE_LOSSES = (
    Cause.NODE_GONE,
    Cause.PREEMPTED,
    Cause.DRAIN_DEADLINE_PASSED,
    Cause.STOPPED,
    Cause.CLUSTER_SHUT_DOWN,
)


def revoke_lease(turn: Turn, lease_id: int, cause: Cause | None) -> None:
    """Have the host end a lease. Its resources stay taken until the host reports it gone."""
    turn.emit(Event(lease_revoked=LeaseChanged(id=lease_id, cause=cause)))


def end_lease(
    turn: Turn,
    lease: Lease,
    cause: Cause | None,
    exit_code: int | None = None,
    final: bool = False,
    failure: str = "",
    crashed: bool = False,
    crashed_early: bool = False,
) -> None:
    """Record that a lease's processes are gone, which frees its resources.

    Unless the lease was revoked, its actor or job has ended too. `final` rules out a restart.
    """
    state = turn.state
    revoked = lease.state is LeaseState.REVOKED
    ended = LeaseChanged(id=lease.id)
    # A home gives up a lease as soon as its worker crashes, and its report may come first.
    if not revoked or (crashed and lease.kind == Backlog.kind):
        ended = LeaseChanged(
            id=lease.id, cause=cause, task_name=state.leader_local.of(lease).task_name
        )
    actor = state.actors.get(lease.demand_id) if revoked and crashed else None
    # With another cause, the actor's record is about a later ending.
    if actor and actor.cause == lease.cause:
        ended.crash.CopyFrom(events.ActorStopped(id=actor.id, cause=cause, failure=failure))
    turn.emit(Event(lease_ended=ended))
    demand = None if revoked else state.lease_demand(lease.demand_id)
    if isinstance(demand, Actor):
        end_actor(turn, demand, cause, not final, failure, crashed_early)
    elif isinstance(demand, Job):
        _end_command(turn, demand, cause, exit_code)
    group = state.groups.live.get(lease.bundle.group_id) if lease.bundle else None
    if lease.bundle and group:
        _free_if_empty(turn, group, lease.bundle.position)


def end_backlog(turn: Turn, backlog: Backlog, cause: Cause | None = None) -> None:
    """End a backlog. With a cause it is refused, and its home fails the tasks that are left."""
    clear_reasons_and_leases(turn, backlog, cause or _TASKS_DONE)
    ended = events.BacklogEnded(
        id=backlog.id, home_id=backlog.home_id, cause=cause, job_id=backlog.job_id
    )
    turn.emit(Event(backlog_ended=ended))


def end_actor(
    turn: Turn,
    actor: Actor,
    cause: Cause | None,
    may_restart: bool = False,
    failure: str = "",
    crashed_early: bool = False,
) -> None:
    """Revoke an actor's lease, and restart it if `may_restart` and it gave way or has one left."""
    clear_reasons_and_leases(turn, actor, cause)
    stopped = events.ActorStopped(id=actor.id, cause=cause, failure=failure)
    if may_restart and (actor.may_restart or gave_way(cause)):
        stopped.crashed_early = crashed_early
        if crashed_early and (pause_ms := restart_pause_ms(actor.early_crashes + 1)):
            stopped.restart_at_ms = turn.now_ms + pause_ms
        turn.emit(Event(actor_restarting=stopped))
        return
    turn.emit(Event(actor_died=stopped))
    if own_job := turn.state.jobs.live.get(actor.id):
        end_job(turn, own_job, JobState.ENDED, cause)


def end_job(
    turn: Turn, job: Job, outcome: JobState, cause: Cause | None, exit_code: int | None = None
) -> None:
    state, because = turn.state, Cause(code=Cause.JOB_ENDED, behind=without_traceback(cause))
    for id in sorted(job.owned):
        _end_demand(turn, state.demand(id), because)
    # Ending a detached actor has just ended its job.
    if job.id in state.jobs.live:
        clear_reasons_and_leases(turn, job, cause)
        ended = events.JobEnded(id=job.id, state=outcome, exit_code=exit_code, cause=cause)
        turn.emit(Event(job_ended=ended))


def remove_group(turn: Turn, group: Group, cause: Cause) -> None:
    """End the work inside a group, and free each bundle once its last lease has gone."""
    because = Cause(code=Cause.GROUP_REMOVED, subject=group.as_subject())
    for id in sorted(group.members):
        _end_demand(turn, turn.state.demand(id), because)
    # If a detached actor inside the group owned it, ending that actor has removed it.
    if group.state is GroupState.REMOVED:
        return
    clear_reasons_and_leases(turn, group, cause)
    turn.emit(Event(group_removed=Ended(id=group.id, cause=cause)))
    for position in sorted(group.placed):
        _free_if_empty(turn, group, position)


def yield_group(turn: Turn, group: Group, cause: Cause) -> None:
    """Have a group give up its bundles, as if their nodes had died, and wait for all again."""
    state = turn.state
    because = cause
    if not gave_way(cause):
        because = Cause(code=Cause.GROUP_YIELDED, subject=group.as_subject(), behind=cause)
    turn.emit(Event(group_yielded=Ended(id=group.id, cause=cause)))
    for id in sorted(group.members):
        member = state.lease_demand(id)
        if isinstance(member, Actor) and member.leases:
            end_actor(turn, member, because, may_restart=True)
        elif member:
            for lease_id in sorted(member.leases):
                revoke_lease(turn, lease_id, because)
    for position in sorted(group.placed):
        _free_if_empty(turn, group, position)


def end_node(turn: Turn, node: Node, cause: Cause | None) -> None:
    """Declare a node dead, with the work that it hosts or is home to, and stop its instance.

    A group loses only its bundles on this node, and keeps the rest.
    """
    state = turn.state
    because = Cause(code=Cause.NODE_GONE, subject=node.as_subject(), behind=cause)
    # Jobs with retries go first, so that each knows which leases were revoked with its drivers.
    for lease in [state.leases[id] for id in sorted(node.leases)]:
        job = state.lease_demand(lease.demand_id)
        if isinstance(job, Job) and job.spec.retries:
            end_lease(turn, lease, because)
    for id in sorted(node.drivers):
        end_job(turn, state.jobs.live[id], JobState.FAILED, because)
    for id in sorted(node.backlogs):
        _end_demand(turn, state.backlogs.get(id), because)
    for id in sorted(node.actors):
        actor = state.actors.live.get(id)
        # Only its home would ever have said that its inputs are ready.
        if actor and (actor.awaits_inputs or not (actor.spec.name or actor.spec.detached)):
            end_actor(turn, actor, Cause(code=Cause.OWNER_LOST, behind=because))
    had_deadline = node.drain is not None and node.drain.deadline_ms is not None
    failure = ActorFailure.NODE_PREEMPTED if had_deadline else ""
    for lease_id in sorted(node.leases):
        end_lease(turn, state.leases[lease_id], because, failure=failure)
    for bundle in sorted(node.bundles):
        _free_bundle(turn, bundle)
    turn.emit(Event(node_died=Ended(id=node.id, cause=cause)))
    if instance := state.instances.live.get(node.info.instance_id):
        stop_instance(turn, instance, cause)


def end_tries_on_head(turn: Turn) -> None:
    """End the head's tries of jobs with retries, as the cluster is being stopped.

    The head goes last. A command there would first see its work on the instances die, and a command
    that fails is not run again.
    """
    state, head = turn.state, turn.state.head()
    for lease_id in sorted(head.leases) if head else ():
        job = state.lease_demand(state.leases[lease_id].demand_id)
        if isinstance(job, Job) and job.spec.retries and lease_id in job.leases:
            _end_command(turn, job, Cause(code=Cause.CLUSTER_SHUT_DOWN), None)


def stop_instance(turn: Turn, instance: Instance, cause: Cause | None) -> None:
    """Stop an instance and the other hosts of its replica, and end their nodes."""
    stopped = []
    goes_with = Cause(code=Cause.GOES_WITH_INSTANCE, instance_id=instance.id, behind=cause)
    for host in turn.state.replica(instance.replica_id):
        if host.state is not InstanceState.STOPPING:
            because = cause if host is instance else goes_with
            turn.emit(Event(instance_stopping=Ended(id=host.id, cause=because)))
            stopped.append(host)
    for host in stopped:
        if node := turn.state.nodes.live.get(host.node_id):
            end_node(turn, node, host.cause)


def _end_command(turn: Turn, job: Job, cause: Cause | None, exit_code: int | None) -> None:
    """End the job whose command is gone, or queue it again if it gave way or may retry."""
    if cause and gave_way(cause):
        requeue_job(turn, job, cause)
        return
    loss = _node_loss(turn.state.nodes[job.node_id], cause, exit_code) if job.spec.retries else None
    if loss is None and exit_code == 0:
        end_job(turn, job, JobState.SUCCEEDED, None, exit_code)
    elif loss is None:
        end_job(turn, job, JobState.FAILED, cause, exit_code)
    elif job.tries - job.preemptions > job.spec.retries:
        _end_drivers(turn, job, Cause(code=Cause.TRY_LOST, behind=loss))
        used_up = Cause(code=Cause.RETRIES_USED_UP, count=job.tries, behind=loss)
        end_job(turn, job, JobState.FAILED, used_up, exit_code or None)
    else:
        requeue_job(turn, job, loss)


def _node_loss(node: Node, cause: Cause | None, exit_code: int | None) -> Cause | None:
    """Return how a command's node took it down, or None if the command ended by itself."""
    if cause and cause.code in _NODE_LOSSES:
        return cause
    # A machine that shuts down signals the command as well as the raylet.
    if exit_code in SHUTDOWN_EXIT_CODES and has_code(node.cause, Cause.PREEMPTED):
        return Cause(code=Cause.PREEMPTED, node_id=node.id)
    return None


def requeue_job(turn: Turn, job: Job, loss: Cause) -> None:
    """End the drivers of a job's try and all that it owns, and have the job wait again."""
    state = turn.state
    requeued = events.JobRequeued(id=job.id, cause=loss, retries=job.spec.retries)
    revoked_before = set(state.revoked)
    clear_reasons_and_leases(turn, job, loss)
    if job.try_started:
        because = Cause(code=Cause.TRY_LOST, behind=loss)
        _end_drivers(turn, job, because)
        for id in sorted(job.owned):
            _end_demand(turn, state.demand(id), because)
        requeued.lost_try = job.tries
        requeued.lease_ids.extend(sorted(state.revoked - revoked_before))
    turn.emit(Event(job_requeued=requeued))


def _end_drivers(turn: Turn, job: Job, cause: Cause) -> None:
    """End the drivers that a job's command has started, on whichever nodes they attached to."""
    for id in sorted(job.driver_ids):
        if driver := turn.state.jobs.live.get(id):
            end_job(turn, driver, JobState.FAILED, cause)


def _end_demand(turn: Turn, demand: Demand | None, cause: Cause) -> None:
    """End a demand of any kind. It is None if an earlier ending in this turn has taken it."""
    if isinstance(demand, Backlog):
        end_backlog(turn, demand, cause)
    elif isinstance(demand, Actor):
        failure = ActorFailure.GROUP_REMOVED if cause.code == Cause.GROUP_REMOVED else ""
        end_actor(turn, demand, cause, failure=failure)
    elif isinstance(demand, Group):
        remove_group(turn, demand, cause)
    elif isinstance(demand, Floor):
        clear_reasons_and_leases(turn, demand, cause)
        turn.emit(Event(floor_set=events.FloorSet(job_id=demand.job_id)))


def clear_reasons_and_leases(turn: Turn, demand: Demand, cause: Cause | None) -> None:
    """Clear a demand's logged reasons, and revoke its leases."""
    if demand.reasons:
        turn.emit(Event(reason_changed=events.ReasonChanged(id=demand.id)))
    if isinstance(demand, LeaseDemand):
        for lease_id in sorted(demand.leases):
            revoke_lease(turn, lease_id, cause)


def _free_if_empty(turn: Turn, group: Group, position: int) -> None:
    reservation = group.placed.get(position)
    if reservation and reservation.ending and not reservation.leases:
        _free_bundle(turn, BundleKey(group.id, position))


def _free_bundle(turn: Turn, bundle: BundleKey) -> None:
    turn.emit(Event(bundle_freed=BundleRef(group_id=bundle.group_id, index=bundle.position)))
