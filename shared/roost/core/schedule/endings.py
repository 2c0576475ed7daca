"""Everything has an owner and ends with it. Each function ends what its subject owns, then it."""

from roost.core.fold.turn import Turn
from roost.core.model.crash_loops import restart_pause_ms
from roost.core.state.demands import (
    Actor,
    Backlog,
    BundleKey,
    Demand,
    Floor,
    Group,
    GroupState,
    Job,
    JobState,
    LeaseDemand,
)
from roost.core.state.nodes import Instance, InstanceState, Lease, LeaseState, Node
from roost.internal import events_pb2 as events
from roost.internal.events_pb2 import Ended, Event, LeaseChanged
from roost.internal.types_pb2 import BundleRef

# The GCS's own values of an actor's `failure`.
GROUP_REMOVED = "group_removed"
NODE_PREEMPTED = "preempted"
REFUSED = "refused"


def revoke_lease(turn: Turn, lease_id: int, detail: str) -> None:
    turn.emit(Event(lease_revoked=LeaseChanged(id=lease_id, detail=detail)))


def end_lease(
    turn: Turn,
    lease: Lease,
    detail: str,
    exit_code: int | None = None,
    final: bool = False,
    failure: str = "",
    crashed: bool = False,
    crashed_early: bool = False,
) -> None:
    """Its processes are gone. Unless the GCS asked for that, its actor or job has ended too."""
    state = turn.state
    revoked = lease.state is LeaseState.REVOKED
    ended = LeaseChanged(id=lease.id)
    # A home gives up a lease as soon as its worker crashes, and its report may come first.
    if not revoked or (crashed and lease.kind == Backlog.kind):
        ended.detail, ended.task_name = detail, state.leader_local.of(lease).task_name
    actor = state.actors.get(lease.demand_id) if revoked and crashed else None
    # With another detail, the actor's record is about a later ending.
    if actor and actor.detail == lease.detail:
        ended.crash.id, ended.crash.detail, ended.crash.failure = actor.id, detail, failure
    turn.emit(Event(lease_ended=ended))
    demand = None if revoked else state.leasing(lease.demand_id)
    if isinstance(demand, Actor):
        end_actor(turn, demand, detail, not final, failure, crashed_early)
    elif isinstance(demand, Job):
        outcome = JobState.SUCCEEDED if exit_code == 0 else JobState.FAILED
        end_job(turn, demand, outcome, detail, exit_code)
    group = state.groups.live.get(lease.bundle.group_id) if lease.bundle else None
    if lease.bundle and group:
        _free_if_empty(turn, group, lease.bundle.position)


def end_backlog(
    turn: Turn, backlog: Backlog, refusal: str = "", group_removed: bool = False
) -> None:
    _let_go(turn, backlog, refusal or "its tasks are done")
    ended = events.BacklogEnded(
        id=backlog.id,
        home_id=backlog.home_id,
        refusal=refusal,
        group_removed=group_removed,
        job_id=backlog.job_id,
    )
    turn.emit(Event(backlog_ended=ended))


def end_actor(
    turn: Turn,
    actor: Actor,
    detail: str,
    may_restart: bool = False,
    failure: str = "",
    crashed_early: bool = False,
) -> None:
    _let_go(turn, actor, detail)
    stopped = events.ActorStopped(id=actor.id, detail=detail, failure=failure)
    if may_restart and actor.may_restart:
        stopped.crashed_early = crashed_early
        if crashed_early and (pause_ms := restart_pause_ms(actor.early_crashes + 1)):
            stopped.restart_at_ms = turn.now_ms + pause_ms
        turn.emit(Event(actor_restarting=stopped))
        return
    turn.emit(Event(actor_died=stopped))
    if own_job := turn.state.jobs.live.get(actor.id):
        end_job(turn, own_job, JobState.ENDED, detail)


def end_job(
    turn: Turn, job: Job, outcome: JobState, detail: str, exit_code: int | None = None
) -> None:
    state, because = turn.state, f"its job ended: {detail}" if detail else "its job ended"
    for id in sorted(job.owned):
        _end_demand(turn, state.demand(id), because)
    # Ending a detached actor has just ended its job.
    if job.id in state.jobs.live:
        _let_go(turn, job, detail)
        ended = events.JobEnded(id=job.id, state=outcome, exit_code=exit_code, detail=detail)
        turn.emit(Event(job_ended=ended))


def remove_group(turn: Turn, group: Group, detail: str) -> None:
    for id in sorted(group.members):
        _end_demand(turn, turn.state.demand(id), f"{group.title} was removed", group_removed=True)
    if group.state is GroupState.REMOVED:  # It belonged to a detached actor inside it.
        return
    _let_go(turn, group, detail)
    turn.emit(Event(group_removed=Ended(id=group.id, detail=detail)))
    for position in sorted(group.placed):
        _free_if_empty(turn, group, position)


def yield_group(turn: Turn, group: Group, detail: str) -> None:
    """It gives up the bundles that it has, as if their nodes had died, and waits for all again."""
    state, because = turn.state, f"{group.title} let go of its bundles, as {detail}"
    turn.emit(Event(group_yielded=Ended(id=group.id, detail=detail)))
    for id in sorted(group.members):
        member = state.leasing(id)
        if isinstance(member, Actor) and member.leases:
            end_actor(turn, member, because, may_restart=True)
        elif member:
            for lease_id in sorted(member.leases):
                revoke_lease(turn, lease_id, because)
    for position in sorted(group.placed):
        _free_if_empty(turn, group, position)


def end_node(turn: Turn, node: Node, detail: str, cut_off_from: str = "") -> None:
    """Only this node's bundles are lost: their groups keep the rest."""
    state, because = turn.state, f"{node.title} is gone: {detail}"
    for id in sorted(node.drivers):
        end_job(turn, state.jobs.live[id], JobState.FAILED, because)
    for id in sorted(node.backlogs):
        _end_demand(turn, state.backlogs.get(id), because)
    for id in sorted(node.actors):
        actor = state.actors.live.get(id)
        # Only its home would ever have said that its inputs are ready.
        if actor and (actor.awaits_inputs or not (actor.spec.name or actor.spec.detached)):
            end_actor(turn, actor, f"its owner was lost, as {because}")
    failure = NODE_PREEMPTED if node.drain and node.drain.deadline_ms is not None else ""
    for lease_id in sorted(node.leases):
        end_lease(turn, state.leases[lease_id], because, failure=failure)
    for bundle in sorted(node.bundles):
        _free_bundle(turn, bundle)
    turn.emit(Event(node_died=Ended(id=node.id, detail=detail, cut_off_from=cut_off_from)))
    if instance := state.instances.live.get(node.info.instance_id):
        stop_instance(turn, instance, detail)


def stop_instance(turn: Turn, instance: Instance, detail: str) -> None:
    """The hosts of a replica go together."""
    stopped = []
    for host in turn.state.replica(instance.replica_id):
        if host.state is not InstanceState.STOPPING:
            because = detail if host is instance else f"it goes with {instance.id}: {detail}"
            turn.emit(Event(instance_stopping=Ended(id=host.id, detail=because)))
            stopped.append(host)
    for host in stopped:
        if node := turn.state.nodes.live.get(host.node_id):
            end_node(turn, node, host.detail)


def _end_demand(
    turn: Turn, demand: Demand | None, detail: str, group_removed: bool = False
) -> None:
    """None, or a removed group, is one that an earlier ending in this turn took with it."""
    if isinstance(demand, Backlog):
        end_backlog(turn, demand, detail, group_removed)
    elif isinstance(demand, Actor):
        end_actor(turn, demand, detail, failure=GROUP_REMOVED if group_removed else "")
    elif isinstance(demand, Group):
        remove_group(turn, demand, detail)
    elif isinstance(demand, Floor):
        _let_go(turn, demand, detail)
        turn.emit(Event(floor_set=events.FloorSet(job_id=demand.job_id)))


def _let_go(turn: Turn, demand: Demand, detail: str) -> None:
    if demand.reasons:
        turn.emit(Event(reason_changed=events.ReasonChanged(id=demand.id)))
    if isinstance(demand, LeaseDemand):
        for lease_id in sorted(demand.leases):
            revoke_lease(turn, lease_id, detail)


def _free_if_empty(turn: Turn, group: Group, position: int) -> None:
    reservation = group.placed.get(position)
    if reservation and reservation.ending and not reservation.leases:
        _free_bundle(turn, BundleKey(group.id, position))


def _free_bundle(turn: Turn, bundle: BundleKey) -> None:
    turn.emit(Event(bundle_freed=BundleRef(group_id=bundle.group_id, index=bundle.position)))
