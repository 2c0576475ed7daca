"""Works out what the events of a batch mean for each raylet.

Raylets do not fold the log, so each notice has all that its raylet needs to act on it. Notices are
made from the state after the batch, so several events about one lease give one notice.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any

from roost.core.explain.cause_words import cause_words
from roost.core.model.event_kinds import for_every_kind
from roost.core.model.states import LeaseState, NodeState
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Demand, Job
from roost.core.state.nodes import Lease
from roost.core.state.placement import device_shares
from roost.core.views.waiting_list import entries_of
from roost.internal import notices_pb2 as notices
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Event
from roost.internal.notices_pb2 import NodeBatch, Notice


class _News(Enum):
    """What an event tells raylets about."""

    LEASE = auto()
    NODE = auto()
    NODE_DEATH = auto()
    NODE_REFUSAL = auto()
    JOB_START = auto()
    JOB_END = auto()
    BACKLOG_END = auto()
    REASON = auto()


_NEWS = for_every_kind(
    {
        "lease_granted": _News.LEASE,
        "lease_recalled": _News.LEASE,
        "lease_revoked": _News.LEASE,
        "lease_ended": _News.LEASE,
        "try_started": _News.LEASE,
        "preemption_started": _News.LEASE,
        "preemption_called_off": _News.LEASE,
        "node_joined": _News.NODE,
        "drain_started": _News.NODE,
        "drain_called_off": _News.NODE,
        "node_died": _News.NODE_DEATH,
        "node_refused": _News.NODE_REFUSAL,
        "job_started": _News.JOB_START,
        "job_ended": _News.JOB_END,
        "backlog_ended": _News.BACKLOG_END,
        "reason_changed": _News.REASON,
    },
    # A raylet learns of actors and groups from the answers to its calls, and from their leases.
    ignored="""nominations_set move_planned move_ended
        spec_applied autoscaler_changed node_use_changed floor_set backlog_changed
        preference_dropped hold_started hold_ended actor_created actor_scheduled actor_started
        actor_restarting actor_died actor_adopted group_created group_placed group_removed
        bundle_freed group_yielded lease_lent lease_preparing lease_blocked instance_launched
        instance_earmarked instance_stopping instance_stop_failed instance_ended instance_delayed
        type_backed_off launches_deferred actor_unscheduled job_requeued job_deleted job_failed
        work_observed""",
)
_LAST_NEWS = (_News.NODE_DEATH, _News.NODE_REFUSAL)
_LEASE_STATES = {
    LeaseState.GRANTED: notices.LEASE_STATE_GRANTED,
    LeaseState.RECALLED: notices.LEASE_STATE_RECALLED,
    LeaseState.REVOKED: notices.LEASE_STATE_REVOKED,
    LeaseState.ENDED: notices.LEASE_STATE_ENDED,
}

# The ids of some nodes, and a notice for each of them.
Addressed = tuple[Iterable[str], Notice]


def notices_for(state: State, events: Sequence[Event]) -> tuple[dict[str, NodeBatch], set[str]]:
    """Return the notices by node id, and the ids of the nodes for which they are the last."""
    relevant: list[tuple[_News, Any]] = []
    for event in events:
        kind = event.WhichOneof("kind")
        if kind in _NEWS:
            relevant.append((_NEWS[kind], getattr(event, kind)))
    dead = {body.id for news, body in relevant if news in _LAST_NEWS}
    batches: dict[str, NodeBatch] = {}
    for node_ids, notice in _addressed(state, relevant):
        for id in node_ids:
            if id in state.nodes.live or id in dead:
                if id not in batches:
                    batches[id] = NodeBatch(sequence=state.sequence)
                batches[id].notices.append(notice)
    # A report's applied sequence shows that its raylet knows of a job only if a batch told it.
    for news, body in relevant:
        if news is _News.JOB_START and body.home_id in state.nodes.live:
            batches.setdefault(body.home_id, NodeBatch(sequence=state.sequence))
    return batches, dead


def _addressed(state: State, events: Sequence[tuple[_News, Any]]) -> Iterator[Addressed]:
    """Yield the notices for a batch's events, each with the ids of the nodes that get it."""
    lease_ids: set[int] = set()
    for news, body in events:
        if news is _News.LEASE:
            # The preemption of a group names no lease.
            if (id := body.id) and id not in lease_ids:
                lease_ids.add(id)
                yield _lease(state, state.leases.get(id) or state.ended_leases[id])
        elif news is _News.NODE:
            yield _node(state, body.id, everyone=False)
        elif news is _News.NODE_DEATH:
            node_ids, death = _node(state, body.id, everyone=state.leader_local.announces_deaths)
            was_cut_off = body.cause.code in (Cause.UNREACHABLE, Cause.CUT_OFF)
            if was_cut_off and (peer := state.nodes.get(body.cause.subject.id)):
                death.node.cut_off_from = peer.info.address
            yield node_ids, death
        elif news is _News.NODE_REFUSAL:
            notice = notices.NodeNotice(id=body.id, state=NodeState.DEAD, cause=body.cause)
            notice.refusal_words = cause_words(body.cause)
            yield [body.id], Notice(node=notice)
        elif news is _News.JOB_END:
            job = state.jobs[body.id]
            ended = notices.JobEndedNotice(id=job.id, cause=job.cause)
            yield {job.home_id, *job.used_node_ids}, Notice(job_ended=ended)
        elif news is _News.BACKLOG_END and body.HasField("cause"):
            refusal = notices.BacklogRefusedNotice(id=body.id, cause=body.cause)
            yield [body.home_id], Notice(backlog_refused=refusal)
        elif news is _News.REASON:
            id = body.id
            if demand := state.demand(id) or state.actors.get(id) or state.groups.get(id):
                yield _reason(state, demand)


def _node(state: State, id: str, everyone: bool) -> Addressed:
    """Return the notice of a node's state, for the node itself or for `everyone`."""
    node = state.nodes[id]
    notice = notices.NodeNotice(
        id=id, state=node.state, cause=node.cause, address=node.info.address
    )
    if node.drain:
        notice.idle = node.drain.idle
        if node.drain.deadline_ms is not None:
            notice.deadline_in_ms = max(node.drain.deadline_ms - state.time_ms, 0)
    return [id, *(state.nodes.live if everyone else ())], Notice(node=notice)


def _lease(state: State, lease: Lease) -> Addressed:
    """Return the notice of a lease, for its host and, if it is for tasks, its home.

    The message is filled in place, since this runs for every grant.
    """
    whole, home_id = Notice(), lease.home_id if lease.kind == Backlog.kind else ""
    notice = whole.lease
    notice.id, notice.state, notice.kind = lease.id, _LEASE_STATES[lease.state], lease.kind
    notice.demand_id, notice.home_id = lease.demand_id, home_id
    if lease.cause is not None:
        notice.cause.CopyFrom(lease.cause)
    notice.node_id, notice.node_address = lease.node_id, state.nodes[lease.node_id].info.address
    demand = state.lease_demand(lease.demand_id)
    if demand and lease.id in demand.leases:
        amounts = notice.amounts
        for name, units in lease.allocation.amounts:
            amounts[name] = units
        if lease.allocation.shares:
            notice.devices.extend(device_shares(lease.allocation))
        notice.job.CopyFrom(state.jobs.live[demand.job_id].spec)
        if preemption := state.preemptions.get(lease.id):
            notice.preemption.CopyFrom(preemption.cause)
        if lease.bundle:
            notice.bundle.group_id, notice.bundle.index = lease.bundle
        if isinstance(demand, Actor):
            notice.actor.CopyFrom(demand.spec)
            notice.incarnation = demand.incarnation
        elif isinstance(demand, Backlog):
            notice.environment = demand.environment
        elif isinstance(demand, Job) and demand.tries > demand.lost_tries:
            notice.try_number = demand.tries
            if demand.cause:
                notice.last_loss.CopyFrom(demand.cause)
    return {lease.node_id, home_id}, whole


def _reason(state: State, demand: Demand) -> Addressed:
    """Return the notice of a demand's reasons, for its home and that of its creator."""
    job = state.jobs.get(demand.creator_id)
    waiting = entries_of(demand, demand.reasons, state.time_ms)
    notice = notices.ReasonNotice(demand_id=demand.id, job_id=demand.creator_id, waiting=waiting)
    notice.of_backlog = isinstance(demand, Backlog)
    return {demand.home_id, job.home_id if job else ""}, Notice(reason=notice)
