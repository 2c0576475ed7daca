"""Apply the events that take resources and give them back: those of leases, bundles and holds.

Each handler is named after its kind of event. It keeps the free resources of nodes, bundles and job
caps exact, and marks as dirty whatever the scheduler should look at again.
"""

from copy import copy

from roost.core.fit.resources import FreeResources
from roost.core.fold.demands import retire_if_freed
from roost.core.fold.nodes import use_changed
from roost.core.fold.table import applies
from roost.core.model.causes import cause_of, copy_of
from roost.core.model.errors import InvariantError
from roost.core.model.quantities import CPU
from roost.core.model.states import ActorState, GroupState, JobState, LeaseState
from roost.core.state.cluster import BusyHold, Preemption, State
from roost.core.state.demands import Actor, Backlog, BundleKey, Group, Job, LeaseDemand, Reservation
from roost.core.state.failures import is_failure
from roost.core.state.job_limits import allowances, charge
from roost.core.state.nodes import Lease
from roost.core.state.placement import allocation_of, nomination_of
from roost.core.state.usage import Amounts
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.causes_pb2 import Cause


@applies
def group_placed(state: State, event: events.GroupPlaced) -> None:
    """Reserve each placed bundle on its node. The group is CREATED once it has them all."""
    group = state.groups.live[event.id]
    for placed in event.bundles:
        node = state.nodes.live[placed.node_id]
        allocation = allocation_of(group.bundles[placed.index].amounts, placed.devices)
        node.resources.take(allocation)
        node.bundles.add(BundleKey(group.id, placed.index))
        state.holder_counts.add(node, group, allocation, 1)
        node.granted_ms = state.time_ms
        use_changed(state, node)
        free = FreeResources.within(allocation, node.resources.labels)
        group.placed[placed.index] = Reservation(node.id, allocation, free, *state.moment)
        _charge(state, group, allocation.amounts)
    # A GCS places all that is unplaced at once, but a group that is read from Ray may lack some.
    is_whole = len(group.placed) == len(group.bundles)
    group.state = GroupState.CREATED if is_whole else GroupState.RESCHEDULING
    if group.placed_ms is None:
        group.placed_ms = state.time_ms
    state.earmarked_instances.pop(group.id, None)
    state.dirty.groups.add(group.id)
    state.requeue(group)


@applies
def bundle_freed(state: State, bundle: types.BundleRef) -> None:
    """Give a bundle's resources back. Unless its group was removed, it is placed again."""
    group = state.groups.live[bundle.group_id]
    reservation = group.placed.pop(bundle.index)
    if reservation.leases:
        raise InvariantError(f"bundle {bundle.index} of {group.title} was freed with leases in it")
    node = state.nodes.live[reservation.node_id]
    node.resources.give(reservation.allocation)
    node.bundles.remove(BundleKey(group.id, bundle.index))
    state.holder_counts.add(node, group, reservation.allocation, -1)
    use_changed(state, node)
    _charge(state, group, reservation.allocation.amounts, -1)
    _note_progress(state, node.id, group.accounts, reservation.sequence)
    state.dirty.nodes.add(node.id)
    if group.state is not GroupState.REMOVED:
        group.state, group.lost_node_id = GroupState.RESCHEDULING, node.id
        state.requeue(group)
        if reservation.ending:
            # Its ask is the same as while it waited for this bundle to end.
            state.dirty.asks.add(group.ask)
    retire_if_freed(state, group)


@applies
def lease_granted(state: State, event: events.LeaseGranted) -> None:
    """Take the lease's resources from its node or bundle, and record it as its demand's."""
    demand = state.lease_demand(event.demand_id)
    if demand is None or not demand.unmet:
        raise InvariantError(f"lease {event.id} is for {event.demand_id}, which wants none")
    node, lease = state.nodes.live[event.node_id], granted_lease(state, demand, event)
    allocation, bundle = lease.allocation, lease.bundle
    state.resources_of(lease).take(allocation)
    _charge(state, lease, lease.amounts_in_use)
    if lease.spread:
        node.spread_leases, node.last_spread = node.spread_leases + 1, lease.id
    state.leases[lease.id], state.last_lease = lease, lease.id
    if bundle:
        state.reservation(bundle).leases.add(lease.id)
    else:
        node.granted_ms = state.time_ms
        state.holder_counts.add(node, demand, allocation, 1)
        if demand.preemptible:
            state.note_preemptible(lease.id, demand, True)
    node.leases.add(lease.id)
    use_changed(state, node)
    demand.leases.add(lease.id)
    demand.passed_since, demand.gave_way = state.moment, None
    if (hold := state.busy_hold) and hold.demand_id == demand.id:
        state.retry_what_is_held()
        state.busy_hold = hold.after_grant(node.id, allocation)
    if demand.id in state.nominations:
        _use_nomination(state, demand, lease)
    state.jobs.live[demand.job_id].used_node_ids.add(node.id)
    if isinstance(demand, Actor):
        demand.state, demand.node_id = ActorState.STARTING, node.id
        demand.incarnation += 1
    elif isinstance(demand, Job):
        demand.state, demand.node_id = JobState.RUNNING, node.id
    state.requeue(demand)


def granted_lease(state: State, demand: LeaseDemand, event: events.LeaseGranted) -> Lease:
    """Return the record of the lease that an event grants."""
    ask = demand.ask
    bundle = BundleKey(event.bundle.group_id, event.bundle.index) if ask.bundle else None
    allocation = allocation_of(ask.to_run.amounts, event.devices, ask.to_run.counts())
    return Lease(
        event.id,
        state.sequence,
        event.node_id,
        allocation,
        bundle,
        demand.id,
        demand.kind,
        demand.home_id,
        ask.accounts,
        ask.spread,
        demand.share_key,
        started_ms=state.time_ms,
    )


@applies
def lease_lent(state: State, event: events.LeaseLent) -> None:
    """Lend out a blocked task's CPU, or take it back. Taking it back may overdraw the node."""
    lease = state.leases[event.id]
    # 1 if it lends its CPU, -1 if it takes it back, and 0 if nothing changes.
    change = int(event.lent) - int(lease.lent)
    state.resources_of(lease).lend(CPU, lease.cpu * change)
    _charge(state, lease, [(CPU, lease.cpu)], -change)
    lease.lent = event.lent
    state.node_index.note_change(state.nodes.live[lease.node_id])
    if lease.lent:
        _capacity_appeared(state, lease)


@applies
def lease_preparing(state: State, event: events.LeasePreparing) -> None:
    if event.preparing:
        state.preparing[event.id] = state.time_ms
    else:
        del state.preparing[event.id]


@applies
def lease_blocked(state: State, event: events.LeaseBlocked) -> None:
    """Record what a lease's process waits for, or that it no longer waits."""
    if not event.HasField("awaited"):
        del state.awaited[event.id]
        return
    state.awaited[event.id] = event.awaited
    # What it waits for may now be exempt from the hold.
    state.retry_what_is_held()


@applies
def hold_started(state: State, event: events.HoldStarted) -> None:
    if state.busy_hold or (demand := state.demand(event.id)) is None:
        raise InvariantError(f"a hold for {event.id}, which does not wait or is not the only one")
    ask = demand.ask
    hold = state.busy_hold = BusyHold(demand.id, {}, ask.accounts, state.moment, state.time_ms)
    # A hold that is only on job caps has no places.
    shapes = ask.shapes if isinstance(demand, Group) else [*ask.shapes] * len(event.places)
    for place, shape in zip(event.places, shapes, strict=bool(event.places)):
        hold.allocations.setdefault(place.node_id, []).append(
            allocation_of(shape.amounts, place.devices)
        )


@applies
def hold_ended(state: State, event: events.HoldEnded) -> None:
    """End the hold. If it lapsed, other work may pass its demand for a time again."""
    state.drop_hold(event.id)
    if event.lapsed and (demand := state.demand(event.id)):
        demand.passed_since = state.moment


@applies
def preemption_started(state: State, event: events.PreemptionChanged) -> None:
    state.preemptions[event.id or event.group_id] = Preemption(copy(event.cause), event.deadline_ms)
    if event.group_id:
        state.groups.live[event.group_id].is_warned = True


@applies
def preemption_called_off(state: State, event: events.PreemptionChanged) -> None:
    del state.preemptions[event.id or event.group_id]
    if event.group_id:
        state.groups.live[event.group_id].is_warned = False
        state.dirty.groups.add(event.group_id)


@applies
def nominations_set(state: State, event: events.NominationsSet) -> None:
    demand = state.demand(event.id)
    if demand is None or len(event.nominations) > demand.unmet:
        raise InvariantError(f"nominations for {event.id}, which does not wait for so much")
    state.set_nominations(demand, [nomination_of(demand.ask, each) for each in event.nominations])


@applies
def lease_recalled(state: State, event: events.LeaseChanged) -> None:
    lease = state.leases[event.id]
    lease.state, lease.cause = LeaseState.RECALLED, copy_of(event.cause)


@applies
def lease_revoked(state: State, event: events.LeaseChanged) -> None:
    _detach(state, state.leases[event.id], LeaseState.REVOKED, cause_of(event))
    state.revoked.add(event.id)


@applies
def lease_ended(state: State, event: events.LeaseChanged) -> None:
    """Give a lease's resources back, and keep the lease until the next batch for its notices."""
    lease = state.ended_leases[event.id] = state.leases.pop(event.id)
    lease.give_back(state.resources_of(lease))
    if lease.bundle:
        state.reservation(lease.bundle).leases.remove(lease.id)
    node = state.nodes.live[lease.node_id]
    node.leases.remove(lease.id)
    state.revoked.discard(lease.id)
    if lease.spread:
        node.spread_leases -= 1
    if node.drain is not None:
        state.dirty.departures = True
    _charge(state, lease, lease.amounts_in_use, -1)
    if not lease.bundle:
        _note_progress(state, node.id, lease.accounts, lease.sequence)
    use_changed(state, node)
    _capacity_appeared(state, lease)
    _detach(state, lease, LeaseState.ENDED, cause_of(event) or lease.cause)
    if event.HasField("crash"):
        actor = state.actors[event.crash.id]
        actor.cause, actor.failure = copy_of(event.crash.cause), event.crash.failure
        if actor.id in state.actors.past:
            failed = state.actors.failed
            (failed.add if is_failure(actor.cause) else failed.discard)(actor.id)


def _use_nomination(state: State, demand: LeaseDemand, lease: Lease) -> None:
    """Drop the nomination whose place a new lease has taken, if there is one."""
    nominations = state.nominations[demand.id]
    for at, nomination in enumerate(nominations):
        ((node_id, allocation),) = nomination.places
        if (node_id, allocation.shares) == (lease.node_id, lease.allocation.shares):
            state.set_nominations(demand, nominations[:at] + nominations[at + 1 :])
            return


def _detach(state: State, lease: Lease, new_state: LeaseState, cause: Cause | None) -> None:
    """Take a revoked or ended lease from its demand, which may then wait for another."""
    lease.state, lease.cause = new_state, cause
    state.preparing.pop(lease.id, None)
    state.awaited.pop(lease.id, None)
    preemption = state.preemptions.pop(lease.id, None)
    if demand := state.lease_demand(lease.demand_id):
        if lease.id in demand.leases and not lease.bundle:
            state.holder_counts.add(state.nodes.live[lease.node_id], demand, lease.allocation, -1)
        if demand.preemptible:
            state.note_preemptible(lease.id, demand, False)
        demand.leases.discard(lease.id)
        state.requeue(demand)
        if preemption and isinstance(demand, Backlog) and demand.unmet:
            demand.gave_way = preemption.cause


def _capacity_appeared(state: State, lease: Lease) -> None:
    """Mark as dirty the group or node to which a lease's resources went back."""
    if lease.bundle:
        state.dirty.groups.add(lease.bundle.group_id)
    else:
        state.dirty.nodes.add(lease.node_id)


def _charge(state: State, holder: Lease | Group, amounts: Amounts, times: int = 1) -> None:
    """Count amounts towards the holder's shares and caps. A negative `times` gives them back."""
    if isinstance(holder, Lease) and holder.bundle:
        return
    state.usage.add(holder.share_key, amounts, times)
    state.waiting.note_use(holder.share_key)
    if accounts := holder.accounts:
        charge(allowances(state, accounts), amounts, times)
        if times < 0:
            state.dirty.accounts.update(accounts)


def _note_progress(state: State, node_id: str, accounts: tuple[str, ...], sequence: int) -> None:
    """Count it as progress for the hold if work older than it has ended in its way.

    `sequence` is that of the batch which placed the work.
    """
    hold = state.busy_hold
    if hold is None or sequence >= hold.started.sequence:
        return
    if node_id in hold.allocations or any(id in hold.accounts for id in accounts):
        hold.progress_ms = state.time_ms
