"""Write the state as a `Snapshot`, without changing it.

The GCS leader does so a step at a time, so that a large cluster's snapshot does not delay its
turns. What `restore` can work out again is left out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from roost.core.fit.resources import Allocation
from roost.core.model.shapes import Shape
from roost.core.state.cluster import BusyHold, State, Table
from roost.core.state.demands import (
    Actor,
    Ask,
    BundleKey,
    Demand,
    Group,
    Job,
    LeaseDemand,
    ShareKey,
)
from roost.core.state.nodes import Instance, Lease, Node
from roost.core.state.placement import device_shares, nominations_set
from roost.internal import snapshot_pb2 as records
from roost.internal.events_pb2 import BundlePlaced, TypeBackedOff
from roost.internal.snapshot_pb2 import Snapshot
from roost.internal.types_pb2 import Awaited, BundleRef, FunctionCount, ShapeCount

SNAPSHOT_FORMAT = 2
RECORDS_PER_STEP = 200

T = TypeVar("T")
# The index of each distinct ask in the snapshot's `asks`.
AskIndexes = dict[Ask, int]


class Capture:
    """A snapshot in the making, of the state as it was when this was made.

    Making one is quick, as it only takes shallow copies. The state may then change while `steps`
    builds `snapshot`.
    """

    def __init__(self, state: State) -> None:
        asks: AskIndexes = {}
        self._asks, self.snapshot = asks, _start_snapshot(state, asks)
        preparing, awaited = dict(state.preparing), dict(state.awaited)
        actors, leases = (
            _shallow_copies(Actor, _all(state.actors)),
            _shallow_copies(Lease, state.leases.values()),
        )
        self._parts: list[tuple[Any, Iterator[Message]]] = [
            (self.snapshot.nodes, map(_node, _shallow_copies(Node, _all(state.nodes)))),
            (
                self.snapshot.instances,
                map(_instance, _shallow_copies(Instance, _all(state.instances))),
            ),
            (self.snapshot.actors, (_actor(actor, asks) for actor in actors)),
            (self.snapshot.leases, (_lease(lease, preparing, awaited) for lease in leases)),
        ]

    def steps(self) -> Iterator[None]:
        """Build the snapshot, yielding after each full step. A small state yields nothing."""
        for field, part in self._parts:
            while step := list(islice(part, RECORDS_PER_STEP)):
                field.extend(step)
                if len(step) == RECORDS_PER_STEP:
                    yield
        self.snapshot.asks.extend(map(_ask, self._asks))


def capture(state: State) -> Snapshot:
    """Return a snapshot of the state, built without a pause."""
    capturing = Capture(state)
    for _ in capturing.steps():
        pass
    return capturing.snapshot


def _shallow_copies(kind: type[T], originals: Iterable[T]) -> Iterator[T]:
    """Read the records' fields at once, and return an iterator that builds copies from them.

    Shallow copies suffice because the fold replaces the values that a snapshot stores, and never
    edits them.
    """
    names = [field.name for field in fields(cast(Any, kind))]
    rows = list(map(attrgetter(*names), originals))
    return (kind(**dict(zip(names, row, strict=True))) for row in rows)


def _start_snapshot(state: State, asks: AskIndexes) -> Snapshot:
    """Return a snapshot of all but the nodes, instances, actors and leases, which may be many."""
    snapshot = Snapshot(
        format=SNAPSHOT_FORMAT,
        sequence=state.sequence,
        time_ms=state.date_ms,
        clock_offset_ms=state.clock_offset_ms,
        spec=state.spec.to_proto(),
        autoscaler_up=state.autoscaler_up,
        last_ordinal=state.last_ordinal,
        last_lease=state.last_lease,
        launches=state.launches,
        launch_sequence=state.launch_sequence,
        jobs=(_job(job, asks) for job in _all(state.jobs)),
        groups=(_group(group, asks) for group in _all(state.groups)),
        deferred_groups=sorted(state.deferred),
        moves=state.moves.values(),
        busy_hold=_busy_hold(state.busy_hold) if state.busy_hold else None,
        usual_shapes=records.UsualShapesRecord(
            counts=_shape_counts(state.usual_shapes.counts.items()),
            recent=_shape_counts(state.usual_shapes.recent.items()),
            due_in=state.usual_shapes.due_in,
        ),
    )
    for backlog in state.backlogs.values():
        snapshot.backlogs.add(
            demand=_demand(backlog, asks),
            environment=backlog.environment,
            wanted=backlog.wanted,
            depth=backlog.depth,
            streaming=backlog.streaming,
            functions=[FunctionCount(name=name, count=n) for name, n in backlog.functions],
        )
    for floor in state.floors.values():
        snapshot.floors.add(demand=_demand(floor, asks), shapes=_shape_counts(floor.shapes))
    for name, each in state.back_offs.items():
        last = TypeBackedOff(
            node_type=name,
            cause=each.cause,
            retry_at_ms=each.retry_at_ms,
            avoid_until_ms=each.avoid_until_ms,
        )
        snapshot.back_offs.add(last=last, failures=each.failures, failed_ms=each.failed_ms)
    for group_id, instance_ids in state.earmarked_instances.items():
        snapshot.earmarked_instances.add(group_id=group_id, instance_ids=sorted(instance_ids))
    for id, (cause, deadline_ms) in state.preemptions.items():
        preemption = snapshot.preemptions.add(cause=cause, deadline_ms=deadline_ms)
        setattr(preemption, "id" if isinstance(id, int) else "group_id", id)
    snapshot.nominations.extend(nominations_set(*each) for each in state.nominations.items())
    return snapshot


def _all(table: Table[T]) -> Iterator[T]:
    yield from table.live.values()
    yield from table.past.values()


def _shape_counts(counts: Iterable[tuple[Shape, int]]) -> list[ShapeCount]:
    return [ShapeCount(shape=shape.to_proto(), count=count) for shape, count in counts]


def _ask(ask: Ask) -> records.AskRecord:
    return records.AskRecord(
        to_place=ask.to_place.to_proto(),
        to_run=ask.to_run.to_proto(),
        bundle=_bundle(ask.bundle),
        accounts=ask.accounts,
        spread=ask.spread,
        preferred_node_id=ask.preferred_node_id,
    )


def _bundle(key: BundleKey | None) -> BundleRef | None:
    return BundleRef(group_id=key.group_id, index=key.position) if key else None


@lru_cache(maxsize=256)
def _share_key(key: ShareKey) -> records.ShareKeyRecord:
    return records.ShareKeyRecord(queue=key.queue, job_id=key.job_id)


@lru_cache(maxsize=256)
def _allocation(allocation: Allocation) -> records.AllocationRecord:
    amounts, devices = dict(allocation.amounts), device_shares(allocation)
    return records.AllocationRecord(
        amounts=amounts, devices=devices, counts=dict(allocation.counts)
    )


def _node(node: Node) -> records.NodeRecord:
    return records.NodeRecord(
        info=node.info,
        order=node.order,
        idle_since_ms=node.idle_since_ms,
        state=node.state,
        drain=records.DrainRecord(**node.drain._asdict()) if node.drain else None,
        pinned=node.pinned,
        cause=node.cause,
        last_spread=node.last_spread,
        changed_ms=node.changed_ms,
        granted_ms=node.granted_ms,
        moves_called_off=node.moves_called_off,
    )


def _instance(instance: Instance) -> records.InstanceRecord:
    return records.InstanceRecord(
        id=instance.id,
        node_type=instance.node_type.to_proto(),
        replica_id=instance.replica_id,
        launched_ms=instance.launched_ms,
        earmarks=instance.earmarks,
        state=instance.state,
        node_id=instance.node_id,
        cause=instance.cause,
        stop_failure=instance.stop_failure,
        ended_ms=instance.ended_ms,
    )


def _demand(demand: Demand, asks: AskIndexes) -> records.DemandRecord:
    record = records.DemandRecord(
        id=demand.id,
        name=demand.name,
        job_id=demand.job_id,
        home_id=demand.home_id,
        priority=demand.priority,
        age=demand.age,
        waiting_since_ms=demand.waiting_since_ms,
        passed_since_sequence=demand.passed_since.sequence,
        passed_since_ms=demand.passed_since.time_ms,
        reasons=demand.reasons,
        share_key=_share_key(demand.share_key),
        preemptible=demand.preemptible,
        gave_way=demand.gave_way,
    )
    if isinstance(demand, LeaseDemand):
        record.ask = asks.setdefault(demand.ask, len(asks))
        if demand.fallback:
            record.fallback = asks.setdefault(demand.fallback, len(asks))
    return record


def _job(job: Job, asks: AskIndexes) -> records.JobRecord:
    return records.JobRecord(
        demand=_demand(job, asks),
        spec=job.spec,
        state=job.state,
        sequence=job.sequence,
        created_ms=job.created_ms,
        node_id=job.node_id,
        exit_code=job.exit_code,
        cause=job.cause,
        used_node_ids=sorted(job.used_node_ids),
        ended_ms=job.ended_ms,
        deleted=job.deleted,
        lost_tries=job.lost_tries,
        preemptions=job.preemptions,
        try_started=job.try_started,
        lost_lease_ids=job.lost_lease_ids,
    )


def _actor(actor: Actor, asks: AskIndexes) -> records.ActorRecord:
    return records.ActorRecord(
        demand=_demand(actor, asks),
        spec=actor.spec,
        awaits_inputs=actor.awaits_inputs,
        state=actor.state,
        incarnation=actor.incarnation,
        restarts=actor.restarts,
        preemptions=actor.preemptions,
        node_id=actor.node_id,
        cause=actor.cause,
        failure=actor.failure,
        early_crashes=actor.early_crashes,
        restart_at_ms=actor.restart_at_ms,
        ended_ms=actor.ended_ms,
    )


def _group(group: Group, asks: AskIndexes) -> records.GroupRecord:
    record = records.GroupRecord(
        demand=_demand(group, asks),
        spec=group.spec,
        created_ms=group.created_ms,
        accounts=group.accounts,
        state=group.state,
        placed_ms=group.placed_ms,
        lost_node_id=group.lost_node_id,
    )
    for index, each in group.placed.items():
        devices = device_shares(each.allocation)
        bundle = BundlePlaced(index=index, node_id=each.node_id, devices=devices)
        record.placed.add(
            bundle=bundle, sequence=each.sequence, started_ms=each.started_ms, ending=each.ending
        )
    return record


def _lease(
    lease: Lease, preparing: dict[int, int], awaited: dict[int, Awaited]
) -> records.LeaseRecord:
    return records.LeaseRecord(
        id=lease.id,
        sequence=lease.sequence,
        node_id=lease.node_id,
        allocation=_allocation(lease.allocation),
        bundle=_bundle(lease.bundle),
        demand_id=lease.demand_id,
        kind=lease.kind,
        home_id=lease.home_id,
        accounts=lease.accounts,
        spread=lease.spread,
        share_key=_share_key(lease.share_key),
        state=lease.state,
        lent=lease.lent,
        started_ms=lease.started_ms,
        cause=lease.cause,
        preparing_since_ms=preparing.get(lease.id),
        awaited=awaited.get(lease.id),
    )


def _busy_hold(hold: BusyHold) -> records.BusyHoldRecord:
    return records.BusyHoldRecord(
        demand_id=hold.demand_id,
        held=[
            records.HeldRecord(node_id=node_id, allocation=_allocation(allocation))
            for node_id, allocations in hold.allocations.items()
            for allocation in allocations
        ],
        started_sequence=hold.started.sequence,
        started_ms=hold.started.time_ms,
        progress_ms=hold.progress_ms,
        accounts=hold.accounts,
    )
