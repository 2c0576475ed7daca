"""Rebuild the state from a `Snapshot`.

A snapshot has only the records. The free resources, the queues and the other indexes are worked out
again here, to be just what the fold would have made them.
"""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from typing import Any, TypeVar

from google.protobuf.message import Message

from roost.core.fit.resources import Allocation, FreeResources
from roost.core.fit.usual_shapes import UsualShapes
from roost.core.model.causes import copy_of
from roost.core.model.crash_loops import CRASHES_IN_A_LOOP
from roost.core.model.quantities import CPU
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.model.states import (
    ActorState,
    GroupState,
    InstanceState,
    JobState,
    LeaseState,
    NodeState,
)
from roost.core.state.cluster import BusyHold, Preemption, State, Table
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
    Moment,
    Queued,
    Reservation,
    ShareKey,
    functions_of,
)
from roost.core.state.failures import is_failure
from roost.core.state.job_limits import allowances, charge, queue_allowances
from roost.core.state.nodes import BackOff, Drain, Instance, Lease, Node
from roost.core.state.order import (
    rank,
)
from roost.core.state.placement import allocation_of, nomination_of
from roost.internal import snapshot_pb2 as records
from roost.internal.snapshot_pb2 import Snapshot
from roost.internal.types_pb2 import BundleRef, ShapeCount

T = TypeVar("T")
M = TypeVar("M", bound=Message)


def restore(snapshot: Snapshot) -> State:
    """Return the state that a snapshot of today's format stands for."""
    state = State(
        sequence=snapshot.sequence,
        time_ms=snapshot.time_ms - snapshot.clock_offset_ms,
        clock_offset_ms=snapshot.clock_offset_ms,
        spec=ClusterSpec.from_proto(snapshot.spec),
        autoscaler_up=snapshot.autoscaler_up,
        last_ordinal=snapshot.last_ordinal,
        last_lease=snapshot.last_lease,
        launches=snapshot.launches,
        launch_sequence=snapshot.launch_sequence,
        back_offs={each.last.node_type: _back_off(each) for each in snapshot.back_offs},
        earmarked_instances={
            each.group_id: set(each.instance_ids) for each in snapshot.earmarked_instances
        },
        deferred=frozenset(snapshot.deferred_groups),
        moves={move.id: _copied(move) for move in snapshot.moves},
        busy_hold=_busy_hold(snapshot.busy_hold) if snapshot.HasField("busy_hold") else None,
        usual_shapes=UsualShapes(
            dict(_shape_counts(snapshot.usual_shapes.counts)),
            Counter(dict(_shape_counts(snapshot.usual_shapes.recent))),
            snapshot.usual_shapes.due_in,
        ),
    )
    for node in map(_node, snapshot.nodes):
        if _add(state.nodes, node.id, node, node.state is not NodeState.DEAD):
            state.usage.add_capacity(node.empty.amounts.items())
    for instance in map(_instance, snapshot.instances):
        if _add(state.instances, instance.id, instance, instance.state is not InstanceState.ENDED):
            state.replicas.setdefault(instance.replica_id, []).append(instance.id)
    demands = _add_demands(state, snapshot)
    for lease in snapshot.leases:
        _add_lease(state, lease)
    for warned in snapshot.preemptions:
        preemption = Preemption(_copied(warned.cause), warned.deadline_ms)
        state.preemptions[warned.id or warned.group_id] = preemption
        if warned.group_id:
            state.groups.live[warned.group_id].is_warned = True
    state.queue_allowances = queue_allowances(state)
    for demand in sorted(demands, key=rank):
        _index(state, demand)
    for stored in snapshot.nominations:
        if nominee := state.demand(stored.id):
            nominations = [nomination_of(nominee.ask, each) for each in stored.nominations]
            state.set_nominations(nominee, nominations)
    # The scheduler has yet to look at this state, so every queue is dirty.
    state.dirty.asks.update(state.queues)
    state.dirty.departures = True
    return state


def _add_demands(state: State, snapshot: Snapshot) -> list[Demand]:
    """Add every demand to the state, and return those that have not ended."""
    asks, demands = [_ask(each) for each in snapshot.asks], list[Demand]()
    for job in (_job(each, asks) for each in snapshot.jobs):
        if _add(state.jobs, job.id, job, job.state in (JobState.PENDING, JobState.RUNNING)):
            cap = dict(sorted(job.spec.max_resources.items()))
            job.allowance = FreeResources(cap, {}, {}) if cap else None
            demands.append(job)
        elif job.state is JobState.FAILED:
            state.jobs.failed.add(job.id)
    for actor in (_actor(each, asks) for each in snapshot.actors):
        if _add(state.actors, actor.id, actor, actor.state is not ActorState.DEAD):
            demands.append(actor)
        elif is_failure(actor.cause):
            state.actors.failed.add(actor.id)
    for group in (_placed_group(state, each) for each in snapshot.groups):
        removed = group.state is GroupState.REMOVED
        _add(state.groups, group.id, group, not removed or bool(group.placed))
        if not removed:
            demands.append(group)
    for each in snapshot.backlogs:
        state.backlogs[each.demand.id] = Backlog(
            **_leasing(each.demand, asks),
            environment=each.environment,
            wanted=each.wanted,
            depth=each.depth,
            streaming=each.streaming,
            functions=functions_of(each.functions),
        )
    for floor in snapshot.floors:
        shapes = _shape_counts(floor.shapes)
        state.floors[floor.demand.id] = Floor(**_demand(floor.demand), shapes=shapes)
    return [*demands, *state.backlogs.values(), *state.floors.values()]


def _shape_counts(counts: Sequence[ShapeCount]) -> tuple[tuple[Shape, int], ...]:
    return tuple((Shape.from_proto(each.shape), each.count) for each in counts)


def _index(state: State, demand: Demand) -> None:
    """Enter a live demand in the indexes and queues. Call it in the order of their ranks."""
    home = state.nodes.live.get(demand.home_id)
    if isinstance(demand, Job):
        if home:
            home.drivers.add(demand.id)
            if parent := state.jobs.live.get(demand.spec.parent_id):
                parent.driver_ids.add(demand.id)
    elif demand.job_id:
        state.jobs.live[demand.job_id].owned.add(demand.id)
    if home and isinstance(demand, Actor):
        home.actors.add(demand.id)
    elif home and isinstance(demand, Backlog):
        home.backlogs.add(demand.id)
    if isinstance(demand, Actor | Group) and demand.spec.name:
        state.names[demand.kind, demand.spec.namespace, demand.spec.name] = demand.id
    if isinstance(demand, LeaseDemand) and demand.ask.bundle:
        state.groups.live[demand.ask.bundle.group_id].members.add(demand.id)
    if isinstance(demand, Actor) and demand.state is not ActorState.ALIVE:
        state.unready_actors.add(demand.id)
        if demand.early_crashes >= CRASHES_IN_A_LOOP:
            state.crashing_actors.add(demand.id)
    if isinstance(demand, Group) and demand.preemptible:
        state.note_preemptible(demand.id, demand, True)
    if demand.reasons:
        state.explained.add(demand.id)
    if demand.unmet:
        demand.queued = Queued(demand.ask, rank(demand))
        state.queues.setdefault(demand.queued.ask, []).append(demand)
        state.waiting.add(demand, demand.queued.ask)


def _add_lease(state: State, record: records.LeaseRecord) -> None:
    """Add a lease, and take its resources from its node or bundle and its job caps."""
    demand = state.lease_demand(record.demand_id)
    lease = state.leases[record.id] = Lease(
        id=record.id,
        sequence=record.sequence,
        node_id=record.node_id,
        allocation=_allocation(record.allocation),
        bundle=_bundle(record.bundle),
        demand_id=record.demand_id,
        kind=record.kind,
        home_id=record.home_id,
        accounts=tuple(record.accounts),
        spread=record.spread,
        share_key=_share_key(record.share_key, demand.share_key.job_id if demand else ""),
        state=LeaseState(record.state),
        lent=record.lent,
        started_ms=record.started_ms,
        cause=copy_of(record.cause),
    )
    node, free = state.nodes.live[lease.node_id], state.resources_of(lease)
    # The CPU may be overdrawn, which `take` would refuse, so it is taken as a negative loan.
    others = tuple(each for each in lease.amounts_in_use if each[0] != CPU)
    free.take(Allocation(others, lease.allocation.shares, lease.allocation.counts))
    free.lend(CPU, 0 if lease.lent else -lease.cpu)
    charge(allowances(state, lease.accounts), lease.amounts_in_use)
    node.leases.add(lease.id)
    if lease.spread:
        node.spread_leases += 1
    if lease.bundle:
        state.reservation(lease.bundle).leases.add(lease.id)
    else:
        state.usage.add(lease.share_key, lease.amounts_in_use)
    if lease.state is LeaseState.REVOKED:
        state.revoked.add(lease.id)
    elif demand:
        demand.leases.add(lease.id)
        if not lease.bundle:
            state.holder_counts.add(node, demand, lease.allocation, 1)
            if demand.preemptible:
                state.note_preemptible(lease.id, demand, True)
    if record.HasField("preparing_since_ms"):
        state.preparing[lease.id] = record.preparing_since_ms
    if record.HasField("awaited"):
        state.awaited[lease.id] = _copied(record.awaited)


def _placed_group(state: State, record: records.GroupRecord) -> Group:
    """Return a group, having reserved its placed bundles on their nodes."""
    group = Group(
        **_demand(record.demand),
        spec=_copied(record.spec),
        bundles=tuple(map(Shape.from_proto, record.spec.bundles)),
        strategy=Strategy(record.spec.strategy),
        created_ms=record.created_ms,
        accounts=tuple(record.accounts),
        state=GroupState(record.state),
        placed_ms=_optional(record, "placed_ms"),
        lost_node_id=record.lost_node_id,
    )
    for each in record.placed:
        node, index = state.nodes.live[each.bundle.node_id], each.bundle.index
        allocation = allocation_of(group.bundles[index].amounts, each.bundle.devices)
        node.resources.take(allocation)
        node.bundles.add(BundleKey(group.id, index))
        state.holder_counts.add(node, group, allocation, 1)
        charge(allowances(state, group.accounts), allocation.amounts)
        state.usage.add(group.share_key, allocation.amounts)
        free = FreeResources.within(allocation, node.resources.labels)
        group.placed[index] = Reservation(node.id, allocation, free, each.sequence, each.started_ms)
        group.placed[index].ending = each.ending
    return group


def _job(record: records.JobRecord, asks: Sequence[Ask]) -> Job:
    return Job(
        **_leasing(record.demand, asks),
        spec=_copied(record.spec),
        state=JobState(record.state),
        sequence=record.sequence,
        created_ms=record.created_ms,
        node_id=record.node_id,
        exit_code=_optional(record, "exit_code"),
        cause=copy_of(record.cause),
        used_node_ids=set(record.used_node_ids),
        ended_ms=_optional(record, "ended_ms"),
        deleted=record.deleted,
        lost_tries=record.lost_tries,
        preemptions=record.preemptions,
        try_started=record.try_started,
        lost_lease_ids=tuple(record.lost_lease_ids),
    )


def _actor(record: records.ActorRecord, asks: Sequence[Ask]) -> Actor:
    return Actor(
        **_leasing(record.demand, asks),
        spec=_copied(record.spec),
        awaits_inputs=record.awaits_inputs,
        state=ActorState(record.state),
        incarnation=record.incarnation,
        restarts=record.restarts,
        preemptions=record.preemptions,
        node_id=record.node_id,
        cause=copy_of(record.cause),
        failure=record.failure,
        early_crashes=record.early_crashes,
        restart_at_ms=record.restart_at_ms if record.HasField("restart_at_ms") else None,
        ended_ms=record.ended_ms if record.HasField("ended_ms") else None,
    )


def _demand(record: records.DemandRecord) -> dict[str, Any]:
    """Return the constructor arguments that every kind of demand takes."""
    return {
        "id": record.id,
        "name": record.name,
        "job_id": record.job_id,
        "home_id": record.home_id,
        "share_key": _share_key(record.share_key, record.job_id),
        "priority": record.priority,
        "preemptible": record.preemptible,
        "gave_way": copy_of(record.gave_way),
        "age": record.age,
        "waiting_since_ms": record.waiting_since_ms,
        "passed_since": Moment(record.passed_since_sequence, record.passed_since_ms),
        "reasons": [_copied(reason) for reason in record.reasons],
    }


def _share_key(record: records.ShareKeyRecord, job_id: str) -> ShareKey:
    """Return the key. In a snapshot from before there were queues, each job has its own."""
    return ShareKey(record.queue, record.job_id) if record.queue else ShareKey(job_id=job_id)


def _leasing(record: records.DemandRecord, asks: Sequence[Ask]) -> dict[str, Any]:
    """Return the constructor arguments of a demand that is served with leases."""
    fallback = asks[record.fallback] if record.HasField("fallback") else None
    return _demand(record) | {"lease_ask": asks[record.ask], "fallback": fallback}


def _ask(record: records.AskRecord) -> Ask:
    return Ask(
        Shape.from_proto(record.to_place),
        Shape.from_proto(record.to_run),
        _bundle(record.bundle),
        tuple(record.accounts),
        record.spread,
        record.preferred_node_id,
    )


def _node(record: records.NodeRecord) -> Node:
    info, drain = _copied(record.info), record.drain
    node = Node.of(info, record.order, _optional(record, "idle_since_ms"))
    node.state, node.cause = NodeState(record.state), copy_of(record.cause)
    node.pinned, node.last_spread = record.pinned, record.last_spread
    node.changed_ms, node.moves_called_off = record.changed_ms, record.moves_called_off
    node.granted_ms = record.granted_ms
    if record.HasField("drain"):
        deadline_ms = _optional(drain, "deadline_ms")
        node.drain = Drain(drain.sequence, drain.idle, drain.requested, deadline_ms)
    return node


def _instance(record: records.InstanceRecord) -> Instance:
    return Instance(
        id=record.id,
        node_type=NodeType.from_proto(record.node_type),
        replica_id=record.replica_id,
        launched_ms=record.launched_ms,
        earmarks=[_copied(earmark) for earmark in record.earmarks],
        state=InstanceState(record.state),
        node_id=record.node_id,
        cause=copy_of(record.cause),
        stop_failure=copy_of(record.stop_failure),
        ended_ms=_optional(record, "ended_ms"),
    )


def _back_off(record: records.BackOffRecord) -> BackOff:
    last = record.last
    return BackOff(
        record.failures,
        copy_of(last.cause),
        record.failed_ms,
        last.retry_at_ms,
        last.avoid_until_ms,
    )


def _busy_hold(record: records.BusyHoldRecord) -> BusyHold:
    started = Moment(record.started_sequence, record.started_ms)
    hold = BusyHold(record.demand_id, {}, tuple(record.accounts), started, record.progress_ms)
    for each in record.held:
        hold.allocations.setdefault(each.node_id, []).append(_allocation(each.allocation))
    return hold


def _allocation(record: records.AllocationRecord) -> Allocation:
    return allocation_of(
        tuple(sorted(record.amounts.items())), record.devices, record.counts.items()
    )


def _bundle(bundle: BundleRef) -> BundleKey | None:
    return BundleKey(bundle.group_id, bundle.index) if bundle.group_id else None


def _add(table: Table[T], id: str, record: T, live: bool) -> bool:
    """Put a record among a table's live or ended ones, and return `live`."""
    (table.live if live else table.past)[id] = record
    return live


def _optional(record: Message, field: str) -> int | None:
    return int(getattr(record, field)) if record.HasField(field) else None


def _copied(part: M) -> M:
    """Return a copy to keep, as a part of a message keeps all of it in memory."""
    return copy(part)
