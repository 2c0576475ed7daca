"""Events that take resources and give them back: leases and bundles."""

from collections.abc import Iterable

from roost.core.demands import Actor, ActorState, BundleKey, GroupState, Job, JobState, Reservation
from roost.core.errors import InvariantError
from roost.core.fit import Allocation, Room, Share
from roost.core.fold.demands import retire_if_freed
from roost.core.fold.nodes import use_changed
from roost.core.fold.table import applies
from roost.core.nodes import Lease, LeaseState
from roost.core.quantities import CPU
from roost.core.shapes import Shape
from roost.core.state import State
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types


@applies
def group_placed(state: State, event: events.GroupPlaced) -> None:
    group = state.groups.live[event.id]
    for placed in event.bundles:
        node = state.nodes.live[placed.node_id]
        allocation = _allocation(group.bundles[placed.index], placed.devices)
        node.room.take(allocation)
        node.bundles.add(BundleKey(group.id, placed.index))
        use_changed(state, node)
        room = Room.within(allocation, node.room.labels)
        group.placed[placed.index] = Reservation(node.id, allocation, room)
    group.state = GroupState.CREATED
    if group.placed_ms is None:
        group.placed_ms = state.time_ms
    state.gathering.pop(group.id, None)
    state.agenda.groups.add(group.id)
    state.requeue(group)


@applies
def bundle_freed(state: State, bundle: types.BundleRef) -> None:
    group = state.groups.live[bundle.group_id]
    reservation = group.placed.pop(bundle.index)
    if reservation.leases:
        raise InvariantError(f"bundle {bundle.index} of {group.title} was freed with leases in it")
    node = state.nodes.live[reservation.node_id]
    node.room.give(reservation.allocation)
    node.bundles.remove(BundleKey(group.id, bundle.index))
    use_changed(state, node)
    state.agenda.nodes.add(node.id)
    if group.state is not GroupState.REMOVED:
        group.state = GroupState.RESCHEDULING
        state.requeue(group)
    retire_if_freed(state, group)


@applies
def lease_granted(state: State, event: events.LeaseGranted) -> None:
    demand = state.leasing(event.demand_id)
    if demand is None or not demand.unmet:
        raise InvariantError(f"lease {event.id} is for {event.demand_id}, which wants none")
    node = state.nodes.live[event.node_id]
    bundle = BundleKey(event.bundle.group_id, event.bundle.index) if demand.ask.bundle else None
    allocation = _allocation(demand.ask.hold, event.devices)
    lease = Lease(
        event.id,
        state.sequence,
        node.id,
        allocation,
        bundle,
        demand.id,
        demand.kind,
        demand.home_id,
    )
    state.room_of(lease).take(allocation)
    state.leases[lease.id], state.last_lease = lease, lease.id
    if bundle:
        state.reservation(bundle).leases.add(lease.id)
    node.leases.add(lease.id)
    use_changed(state, node)
    demand.leases.add(lease.id)
    state.jobs.live[demand.job_id].visited.add(node.id)
    if isinstance(demand, Actor):
        demand.state, demand.node_id = ActorState.STARTING, node.id
        demand.incarnation += 1
    elif isinstance(demand, Job):
        demand.state, demand.node_id = JobState.RUNNING, node.id
    state.requeue(demand)


@applies
def lease_lent(state: State, event: events.LeaseLent) -> None:
    lease = state.leases[event.id]
    state.room_of(lease).lend(CPU, lease.cpu * (event.lent - lease.lent))
    lease.lent = event.lent
    if lease.lent:
        _capacity_appeared(state, lease)


@applies
def lease_recalled(state: State, event: events.LeaseChanged) -> None:
    lease = state.leases[event.id]
    lease.state, lease.detail = LeaseState.RECALLED, event.detail


@applies
def lease_revoked(state: State, event: events.LeaseChanged) -> None:
    _detach(state, state.leases[event.id], LeaseState.REVOKED, event.detail)


@applies
def lease_ended(state: State, event: events.LeaseChanged) -> None:
    lease = state.ended_leases[event.id] = state.leases.pop(event.id)
    lease.give_back(state.room_of(lease))
    if lease.bundle:
        state.reservation(lease.bundle).leases.remove(lease.id)
    node = state.nodes.live[lease.node_id]
    node.leases.remove(lease.id)
    use_changed(state, node)
    _capacity_appeared(state, lease)
    _detach(state, lease, LeaseState.ENDED, event.detail or lease.detail)


def _detach(state: State, lease: Lease, to: LeaseState, detail: str) -> None:
    lease.state, lease.detail = to, detail
    if demand := state.leasing(lease.demand_id):
        demand.leases.discard(lease.id)
        state.requeue(demand)


def _capacity_appeared(state: State, lease: Lease) -> None:
    if lease.bundle:
        state.agenda.groups.add(lease.bundle.group_id)
    else:
        state.agenda.nodes.add(lease.node_id)


def _allocation(shape: Shape, devices: Iterable[types.DeviceShare]) -> Allocation:
    return Allocation(shape.amounts, tuple(Share(d.resource, d.index, d.units) for d in devices))
