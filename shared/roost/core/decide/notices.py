"""What a batch means for each raylet. Raylets do not fold the log, so a notice stands alone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Demand
from roost.core.state.nodes import Lease, LeaseState, NodeState
from roost.core.state.placement import device_shares
from roost.core.views.waiting_list import entries_of
from roost.internal import notices_pb2 as notices
from roost.internal.events_pb2 import Event
from roost.internal.notices_pb2 import NodeBatch, Notice

_LEASE_EVENTS = ("lease_granted", "lease_recalled", "lease_revoked", "lease_ended")
_NODE_EVENTS = ("node_joined", "drain_started", "drain_called_off", "node_died")
_OTHER_EVENTS = ("node_refused", "job_started", "job_ended", "backlog_ended", "reason_changed")
_TOLD = frozenset((*_LEASE_EVENTS, *_NODE_EVENTS, *_OTHER_EVENTS))
_LEASE_STATES = {
    LeaseState.GRANTED: notices.LEASE_STATE_GRANTED,
    LeaseState.RECALLED: notices.LEASE_STATE_RECALLED,
    LeaseState.REVOKED: notices.LEASE_STATE_REVOKED,
    LeaseState.ENDED: notices.LEASE_STATE_ENDED,
}

Addressed = tuple[Iterable[str], Notice]


def notices_for(state: State, events: Sequence[Event]) -> tuple[dict[str, NodeBatch], set[str]]:
    """By node id, given the state after the events; and the ids of those that get their last."""
    kinds = [(kind, getattr(e, kind)) for e in events if (kind := e.WhichOneof("kind")) in _TOLD]
    dead = {body.id for kind, body in kinds if kind in ("node_died", "node_refused")}
    batches: dict[str, NodeBatch] = {}
    for node_ids, notice in _addressed(state, kinds):
        for id in node_ids:
            if id in state.nodes.live or id in dead:
                if id not in batches:
                    batches[id] = NodeBatch(sequence=state.sequence)
                batches[id].notices.append(notice)
    # A report's applied sequence shows that its raylet knows of a job only if a batch told it.
    for kind, body in kinds:
        if kind == "job_started" and body.home_id in state.nodes.live:
            batches.setdefault(body.home_id, NodeBatch(sequence=state.sequence))
    return batches, dead


def _addressed(state: State, events: Sequence[tuple[str, Any]]) -> Iterator[Addressed]:
    told: set[int] = set()
    for kind, body in events:
        if kind in _LEASE_EVENTS:
            if (id := body.id) not in told:
                told.add(id)
                yield _lease(state, state.leases.get(id) or state.ended_leases[id])
        elif kind in _NODE_EVENTS:
            node_ids, told_of_node = _node(state, body.id, everyone=kind == "node_died")
            if kind == "node_died" and (peer := state.nodes.get(body.cut_off_from)):
                told_of_node.node.cut_off_from = peer.info.address
            yield node_ids, told_of_node
        elif kind == "node_refused":
            notice = notices.NodeNotice(id=body.id, state=NodeState.DEAD, detail=body.detail)
            yield [body.id], Notice(node=notice)
        elif kind == "job_ended":
            job = state.jobs[body.id]
            ended = notices.JobEndedNotice(id=job.id, detail=job.detail)
            yield {job.home_id, *job.visited}, Notice(job_ended=ended)
        elif kind == "backlog_ended" and body.refusal:
            refusal = notices.BacklogRefusedNotice(
                id=body.id, detail=body.refusal, group_removed=body.group_removed
            )
            yield [body.home_id], Notice(backlog_refused=refusal)
        elif kind == "reason_changed":
            id = body.id
            if demand := state.demand(id) or state.actors.get(id) or state.groups.get(id):
                yield _reason(state, demand)


def _node(state: State, id: str, everyone: bool) -> Addressed:
    node = state.nodes[id]
    notice = notices.NodeNotice(
        id=id, state=node.state, detail=node.detail, address=node.info.address
    )
    if node.drain:
        notice.idle = node.drain.idle
        if node.drain.deadline_ms is not None:
            notice.deadline_in_ms = max(node.drain.deadline_ms - state.time_ms, 0)
    if heir := state.head():
        notice.heir_id, notice.heir_address = heir.id, heir.info.address
    return [id, *(state.nodes.live if everyone else ())], Notice(node=notice)


def _lease(state: State, lease: Lease) -> Addressed:
    """It fills the message in place, since this is done for every placement."""
    whole, home_id = Notice(), lease.home_id if lease.kind == Backlog.kind else ""
    notice = whole.lease
    notice.id, notice.state, notice.kind = lease.id, _LEASE_STATES[lease.state], lease.kind
    notice.demand_id, notice.home_id, notice.detail = lease.demand_id, home_id, lease.detail
    notice.node_id, notice.node_address = lease.node_id, state.nodes[lease.node_id].info.address
    demand = state.leasing(lease.demand_id)
    if demand and lease.id in demand.leases:
        amounts = notice.amounts
        for name, units in lease.allocation.amounts:
            amounts[name] = units
        if lease.allocation.shares:
            notice.devices.extend(device_shares(lease.allocation))
        notice.job.CopyFrom(state.jobs.live[demand.job_id].spec)
        if lease.bundle:
            notice.bundle.group_id, notice.bundle.index = lease.bundle
        if isinstance(demand, Actor):
            notice.actor.CopyFrom(demand.spec)
            notice.incarnation = demand.incarnation
        elif isinstance(demand, Backlog):
            notice.environment = demand.environment
    return {lease.node_id, home_id}, whole


def _reason(state: State, demand: Demand) -> Addressed:
    job = state.jobs.get(demand.creator_id)
    waiting = entries_of(demand, demand.reasons, state.time_ms)
    notice = notices.ReasonNotice(demand_id=demand.id, job_id=demand.creator_id, waiting=waiting)
    notice.of_backlog = isinstance(demand, Backlog)
    return {demand.home_id, job.home_id if job else ""}, Notice(reason=notice)
