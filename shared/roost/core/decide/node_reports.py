"""Brings the state in line with a raylet's report, which is also its heartbeat.

A report states how things are on the node, not what has changed, so a lost one does no harm. It
may be older than the latest grants: that a lease or job is missing from it counts only if its
`applied_sequence` shows that the raylet had heard of them.
"""

from collections.abc import Sequence, Set

from roost.core.decide.calls import RefusedWithCause, check_ask
from roost.core.decide.cut_offs import note_unreachable
from roost.core.decide.demand_limits import check_demand_limit
from roost.core.fold.turn import Turn
from roost.core.model.causes import MAX_RAYLET_TEXT_CHARS, from_raylet, has_code
from roost.core.model.errors import InvalidInput, Refused
from roost.core.model.labels import checked_labels, node_labels
from roost.core.model.quantities import checked_offer
from roost.core.model.states import ActorState, InstanceState, JobState, LeaseState
from roost.core.schedule.drains import drain_with_replica, follow_drain, request_drain
from roost.core.schedule.endings import end_backlog, end_job, end_lease, end_node, revoke_lease
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Job, functions_of
from roost.core.state.leader_local import LastHeartbeat
from roost.core.state.nodes import Lease, Node
from roost.internal import events_pb2 as events
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Ended, Event
from roost.internal.reports_pb2 import HostedLease, NodeReport
from roost.internal.types_pb2 import NodeInfo

_HOME_GAVE_UP = Cause(code=Cause.HOME_GAVE_UP)
_PROCESS_GONE = Cause(code=Cause.PROCESS_GONE)
_PREEMPTED = Cause(code=Cause.PREEMPTED)
# An actor is blocked only before its constructor has begun.
_NOT_YET_RUNNING = (
    reports.LEASE_PHASE_PREPARING,
    reports.LEASE_PHASE_STARTING,
    reports.LEASE_PHASE_BLOCKED,
)


def on_node_report(turn: Turn, report: NodeReport, only: Set[str] | None = None) -> None:
    """Let an unknown node join, note the heartbeat, and follow whatever is new in the report.

    With `only`, the report says nothing of the node's drivers, or of backlogs with other ids.
    """
    state, turn.trigger_id = turn.state, report.info.id
    node = state.nodes.live.get(report.info.id) or _join(turn, report)
    if node is None:
        return
    if (heartbeat := state.leader_local.nodes.get(node.id)) is None:
        heartbeat = state.leader_local.nodes[node.id] = LastHeartbeat(turn.now_ms)
    elif report.number <= heartbeat.number:
        return
    heartbeat.time_ms, heartbeat.number, heartbeat.cleared = turn.now_ms, report.number, False
    unparsed = reports.UnparsedNodeReport.FromString(report.SerializeToString())
    if use := unparsed.use:
        heartbeat.use, heartbeat.use_ms = use, turn.now_ms
    unparsed.number, unparsed.use = 0, b""
    # A repeat of a report that changed nothing is skipped. Whatever else could give it a new
    # meaning, but for a drain, sends the raylet a notice, and so changes its next report.
    contents = unparsed.SerializeToString()
    if contents == heartbeat.settled and not node.drain and only is None:
        return
    events_before = len(turn.events)
    _follow(turn, node, report, _note_hosted(node, heartbeat, unparsed.hosted), only)
    heartbeat.settled = contents if len(turn.events) == events_before else None


def _note_hosted(node: Node, heartbeat: LastHeartbeat, entries: Sequence[bytes]) -> set[int]:
    """Update the heartbeat's `hosted`, and return the ids of the leases that are new or changed.

    `entries` are serialised, so that only those that differ from the last report's are parsed.
    """
    stated, changed = set(entries), set()
    for data in heartbeat.hosted_ids.keys() - stated:
        heartbeat.hosted.pop(heartbeat.hosted_ids.pop(data), None)
    for data in sorted(stated.difference(heartbeat.hosted_ids)):
        if (entry := HostedLease.FromString(data)).id in node.leases:
            heartbeat.hosted[entry.id], heartbeat.hosted_ids[data] = entry, entry.id
            changed.add(entry.id)
    return changed


def _follow(
    turn: Turn, node: Node, report: NodeReport, changed_leases: set[int], only: Set[str] | None
) -> None:
    """Emit the events for all in which a report differs from the state."""
    heartbeat = turn.state.leader_local.nodes[node.id]
    heartbeat.obstacle = report.obstacle[:MAX_RAYLET_TEXT_CHARS]
    heartbeat.moved_from = frozenset(report.moved_from)
    if report.HasField("task_waits"):
        heartbeat.task_waits, heartbeat.task_waits_ms = report.task_waits.entries, turn.now_ms
    note_unreachable(turn, node, report.unreachable)
    preempted = report.HasField("preempted_within_ms")
    if report.leaving:
        # An actor that crashed just before its node left is recorded with its crash.
        for lease_id in sorted(changed_leases):
            if heartbeat.hosted[lease_id].crashed:
                _follow_lease(turn, turn.state.leases[lease_id], heartbeat.hosted[lease_id])
        cause = _PREEMPTED if preempted else node.cause
        end_node(turn, node, cause or Cause(code=Cause.RAYLET_SHUT_DOWN))
        return
    if preempted and not node.info.head and not has_code(node.cause, Cause.PREEMPTED):
        request_drain(turn, node, _PREEMPTED, report.preempted_within_ms)
    if node.drivers and only is None:
        _follow_drivers(turn, node, report)
    if node.backlogs or report.backlogs:
        _follow_backlogs(turn, node, report, only)
    _follow_hosted(turn, node, report, changed_leases)
    pinned = bool(report.pinned or report.drivers or report.backlogs)
    if pinned != node.pinned:
        turn.emit(Event(node_use_changed=events.NodeUseChanged(id=node.id, pinned=pinned)))
    if node.drain and report.applied_sequence >= node.drain.sequence:
        follow_drain(turn, node, report.has_objects)


def _join(turn: Turn, report: NodeReport) -> Node | None:
    """Admit the node of a report and return it, or return None if it does not join."""
    if report.leaving or not report.info.id:
        return None
    admitted = _admit(turn.state, report)
    if isinstance(admitted, Cause):
        turn.emit(Event(node_refused=Ended(id=report.info.id, cause=admitted)))
        return None
    info = admitted
    for old in _predecessors(turn.state, info):
        if old.id in turn.state.nodes.live:
            end_node(turn, old, Cause(code=Cause.RAYLET_RESTARTED))
    turn.emit(Event(node_joined=info))
    node = turn.state.nodes.live[info.id]
    drain_with_replica(turn, node)
    return node


def _predecessors(state: State, info: NodeInfo) -> list[Node]:
    """Return the nodes at a joining node's address, whose raylets must therefore be gone.

    If an instance joins, none is returned, as ending one could stop that instance's own replica.
    """
    if not (address := info.address) or info.instance_id:
        return []
    return [node for node in state.nodes.live.values() if node.info.address == address]


def _admit(state: State, report: NodeReport) -> NodeInfo | Cause:
    """Return the description under which a node joins, or else why it may not."""
    info = NodeInfo()
    info.CopyFrom(report.info)
    if dead := state.nodes.get(info.id):
        return dead.cause or Cause(code=Cause.FORGOTTEN)
    if report.applied_sequence:
        return Cause(code=Cause.FORGOTTEN)
    # A new head sets the versions, or a cluster could not be resumed after an upgrade.
    if not info.head and (head := state.head()) and info.versions != head.info.versions:
        return Cause(
            code=Cause.VERSIONS_DIFFER, versions=info.versions, head_versions=head.info.versions
        )
    if info.instance_id:
        instance = state.instances.get(info.instance_id)
        if instance is None or instance.state is not InstanceState.LAUNCHING:
            return Cause(code=Cause.INSTANCE_NOT_EXPECTED, instance_id=info.instance_id)
        info.node_type = instance.node_type.name
    try:
        resources, labels = checked_offer(info.resources), checked_labels(info.labels)
        labels = node_labels(labels, info.node_type, info.id, resources)
    except InvalidInput as error:
        return _refusal_cause(error)
    info.resources.clear()
    info.resources.update(resources)
    info.labels.update(labels)
    return info


def _refusal_cause(error: InvalidInput | Refused) -> Cause:
    if isinstance(error, RefusedWithCause):
        return error.cause
    return Cause(code=Cause.INVALID, text=str(error))


def _follow_drivers(turn: Turn, node: Node, report: NodeReport) -> None:
    """End the jobs whose drivers the raylet no longer reports."""
    turn.state.leader_local.nodes[node.id].drivers_away = tuple(report.drivers_away)
    for id in sorted(node.drivers.difference(report.drivers)):
        job = turn.state.jobs.live[id]
        if job.sequence <= report.applied_sequence:
            end_job(turn, job, JobState.ENDED, Cause(code=Cause.DRIVER_LEFT))


def _follow_backlogs(turn: Turn, node: Node, report: NodeReport, only: Set[str] | None) -> None:
    """Add, update and end a home's backlogs, and revoke the leases that it has given up."""
    state, still_used = turn.state, set(report.kept_leases)
    stated = {reported.id: reported for reported in report.backlogs}
    oldest_us = state.leader_local.nodes[node.id].oldest_us
    for id in list(oldest_us if only is None else only):
        oldest_us.pop(id, None)
    for id, each in stated.items():
        if each.HasField("oldest_submitted_us"):
            oldest_us[id] = each.oldest_submitted_us
    for id in sorted(node.backlogs if only is None else node.backlogs & only):
        backlog = state.backlogs[id]
        for lease_id in sorted(backlog.leases - still_used):
            if state.leases[lease_id].sequence <= report.applied_sequence:
                revoke_lease(turn, lease_id, _HOME_GAVE_UP)
        if id in stated:
            _update_backlog(turn, backlog, stated.pop(id))
        elif backlog.leases:
            # The report is older than these grants, and may be older than the backlog itself.
            _update_backlog(turn, backlog, reports.Backlog(id=id, name=backlog.name))
        else:
            end_backlog(turn, backlog)
    for reported in stated.values():
        _add_backlog(turn, node, reported)


def _add_backlog(turn: Turn, node: Node, reported: reports.Backlog) -> None:
    """Log a backlog that a report has for the first time, or its refusal."""
    try:
        check_ask(turn.state, reported.id, reported.task_class)
        check_demand_limit(turn, reported.task_class.job_id)
    except (InvalidInput, Refused) as error:
        # Under an id that is taken, the event would end somebody else's backlog.
        if reported.id not in turn.state.backlogs:
            ended = events.BacklogEnded(
                id=reported.id, home_id=node.id, cause=_refusal_cause(error)
            )
            if reported.wanted:
                ended.name, ended.job_id = reported.name, reported.task_class.job_id
            turn.emit(Event(backlog_ended=ended))
        return
    changed = _changed(reported)
    changed.home_id = node.id
    changed.task_class.CopyFrom(reported.task_class)
    turn.emit(Event(backlog_changed=changed))


def _update_backlog(turn: Turn, backlog: Backlog, reported: reports.Backlog) -> None:
    before = backlog.wanted, backlog.name, backlog.depth, backlog.streaming
    now = reported.wanted, reported.name, reported.depth, reported.streaming
    if before != now or backlog.functions != functions_of(reported.functions):
        turn.emit(Event(backlog_changed=_changed(reported)))


def _changed(reported: reports.Backlog) -> events.BacklogChanged:
    return events.BacklogChanged(
        id=reported.id,
        wanted=reported.wanted,
        name=reported.name,
        depth=reported.depth,
        functions=reported.functions,
        streaming=reported.streaming,
    )


def _follow_hosted(turn: Turn, node: Node, report: NodeReport, changed: set[int]) -> None:
    """Follow the leases whose entries have changed, and end those that the host has dropped."""
    hosted = turn.state.leader_local.nodes[node.id].hosted
    for lease_id in sorted(changed | node.leases.difference(hosted)):
        lease = turn.state.leases[lease_id]
        if entry := hosted.get(lease_id):
            _follow_lease(turn, lease, entry)
        elif lease.sequence <= report.applied_sequence:
            end_lease(turn, lease, _PROCESS_GONE)


def _follow_lease(turn: Turn, lease: Lease, entry: HostedLease) -> None:
    """Log a lease's exit, or a change in its phase or in what it waits for."""
    if entry.phase == reports.LEASE_PHASE_EXITED:
        end_lease(
            turn,
            lease,
            from_raylet(entry.cause),
            entry.exit_code,
            entry.final,
            entry.failure,
            entry.crashed,
            entry.crashed_early,
        )
        return
    if lease.state is LeaseState.REVOKED:
        return
    state, preparing = turn.state, entry.phase == reports.LEASE_PHASE_PREPARING
    if preparing != (lease.id in state.preparing):
        turn.emit(Event(lease_preparing=events.LeasePreparing(id=lease.id, preparing=preparing)))
    _follow_awaited(turn, lease, entry)
    if lease.kind == Job.kind and state.jobs.live[lease.demand_id].may_run_again:
        state.leader_local.ready_job_leases.add(lease.id)
    if lease.kind == Actor.kind:
        actor = state.actors.live[lease.demand_id]
        if actor.state is ActorState.STARTING and entry.phase not in _NOT_YET_RUNNING:
            turn.emit(Event(actor_started=events.Subject(id=actor.id)))
    if lease.lent != (entry.phase == reports.LEASE_PHASE_BLOCKED) and lease.cpu:
        turn.emit(Event(lease_lent=events.LeaseLent(id=lease.id, lent=not lease.lent)))


def _follow_awaited(turn: Turn, lease: Lease, entry: HostedLease) -> None:
    """Log any change in which demands and leases a lease is blocked on."""
    known, change = turn.state.awaited.get(lease.id), events.LeaseBlocked(id=lease.id)
    if entry.HasField("awaited") and (entry.awaited.demand_ids or entry.awaited.lease_ids):
        change.awaited.CopyFrom(entry.awaited)
        change.awaited.since_ms = known.since_ms if known else turn.now_ms
        if change.awaited != known:
            turn.emit(Event(lease_blocked=change))
    elif known is not None:
        turn.emit(Event(lease_blocked=change))
