"""A raylet's report: bring the state in line with the levels that it states."""

from collections.abc import Sequence

from roost.core.decide.calls import check_ask
from roost.core.decide.cut_offs import note_unreachable
from roost.core.decide.demand_limits import check_room_to_wait
from roost.core.fold.turn import Turn
from roost.core.model.errors import InvalidInput, Refused
from roost.core.model.labels import checked_labels, node_labels
from roost.core.model.quantities import checked_offer
from roost.core.schedule.drains import PREEMPTED, follow_drain, request_drain
from roost.core.schedule.endings import end_backlog, end_job, end_lease, end_node, revoke_lease
from roost.core.state.cluster import LastHeartbeat, State
from roost.core.state.demands import Actor, ActorState, Backlog, JobState, functions_of
from roost.core.state.nodes import InstanceState, Lease, LeaseState, Node
from roost.internal import events_pb2 as events
from roost.internal import reports_pb2 as reports
from roost.internal.events_pb2 import Ended, Event
from roost.internal.reports_pb2 import HostedLease, NodeReport
from roost.internal.types_pb2 import NodeInfo

MAX_DETAIL_CHARS = 16_000
_UNDER_WAY = (reports.LEASE_PHASE_PREPARING, reports.LEASE_PHASE_STARTING)


def on_node_report(turn: Turn, report: NodeReport) -> None:
    state, turn.cause = turn.state, report.info.id
    node = state.nodes.live.get(report.info.id) or _join(turn, report)
    if node is None:
        return
    if (heard := state.leader_local.nodes.get(node.id)) is None:
        heard = state.leader_local.nodes[node.id] = LastHeartbeat(turn.now_ms)
    elif report.number <= heard.number:
        return
    heard.time_ms, heard.number, heard.cleared = turn.now_ms, report.number, False
    unparsed = reports.UnparsedNodeReport.FromString(report.SerializeToString())
    unparsed.number = 0
    # All else that gives a report a new meaning also sends a notice, and so changes the next one.
    if (levels := unparsed.SerializeToString()) == heard.settled and not node.drain:
        return
    events_before = len(turn.events)
    _follow(turn, node, report, _note_hosted(node, heard, unparsed.hosted))
    heard.settled = levels if len(turn.events) == events_before else None


def _note_hosted(node: Node, heard: LastHeartbeat, entries: Sequence[bytes]) -> set[int]:
    """Returns the ids of the leases whose entries are new or have changed."""
    stated, changed = set(entries), set()
    for data in heard.hosted_ids.keys() - stated:
        heard.hosted.pop(heard.hosted_ids.pop(data), None)
    for data in sorted(stated.difference(heard.hosted_ids)):
        if (entry := HostedLease.FromString(data)).id in node.leases:
            heard.hosted[entry.id], heard.hosted_ids[data] = entry, entry.id
            changed.add(entry.id)
    return changed


def _follow(turn: Turn, node: Node, report: NodeReport, changed_leases: set[int]) -> None:
    heard = turn.state.leader_local.nodes[node.id]
    heard.obstacle = report.obstacle[:MAX_DETAIL_CHARS]
    if report.HasField("task_waits"):
        heard.task_waits, heard.task_waits_ms = report.task_waits.entries, turn.now_ms
    note_unreachable(turn, node, report.unreachable)
    preempted = report.HasField("preempted_within_ms")
    if report.leaving:
        # An actor that crashed just before its node left is recorded with its crash.
        for lease_id in sorted(changed_leases):
            if heard.hosted[lease_id].crashed:
                _follow_lease(turn, turn.state.leases[lease_id], heard.hosted[lease_id])
        end_node(turn, node, PREEMPTED if preempted else node.detail or "its raylet shut down")
        return
    if preempted and not node.info.head and node.detail != PREEMPTED:
        request_drain(turn, node, PREEMPTED, report.preempted_within_ms)
    if node.drivers:
        _follow_drivers(turn, node, report)
    if node.backlogs or report.backlogs:
        _follow_backlogs(turn, node, report)
    _follow_hosted(turn, node, report, changed_leases)
    pinned = bool(report.pinned or report.drivers or report.backlogs)
    if pinned != node.pinned:
        turn.emit(Event(node_use_changed=events.NodeUseChanged(id=node.id, pinned=pinned)))
    if node.drain and report.applied_sequence >= node.drain.sequence:
        follow_drain(turn, node, report.holds_objects)


def _join(turn: Turn, report: NodeReport) -> Node | None:
    if report.leaving or not report.info.id:
        return None
    try:
        info = _admit(turn, report)
    except InvalidInput as error:
        turn.emit(Event(node_refused=Ended(id=report.info.id, detail=str(error))))
        return None
    for old in _predecessors(turn.state, info):
        if old.id in turn.state.nodes.live:
            end_node(turn, old, "its raylet started again")
    turn.emit(Event(node_joined=info))
    return turn.state.nodes.live[info.id]


def _predecessors(state: State, info: NodeInfo) -> list[Node]:
    """Two raylets cannot listen at one address.

    An instance is left to its provider, as ending it could stop the replica of the one that joins.
    """
    if not (address := info.address) or info.instance_id:
        return []
    return [node for node in state.nodes.live.values() if node.info.address == address]


def _admit(turn: Turn, report: NodeReport) -> NodeInfo:
    state, info = turn.state, NodeInfo()
    info.CopyFrom(report.info)
    if dead := state.nodes.get(info.id):
        raise InvalidInput(dead.detail)
    if report.applied_sequence:
        raise InvalidInput("the cluster no longer knows this node")
    # A new head sets the versions, or a cluster could not be resumed after an upgrade.
    if not info.head and (head := state.head()) and info.versions != head.info.versions:
        raise InvalidInput(f"it runs {info.versions}, and the head runs {head.info.versions}")
    if info.instance_id:
        instance = state.instances.get(info.instance_id)
        if instance is None or instance.state is not InstanceState.LAUNCHING:
            raise InvalidInput(f"the cluster does not expect instance {info.instance_id}")
        info.node_type = instance.node_type.name
    resources, labels = checked_offer(info.resources), checked_labels(info.labels)
    info.resources.clear()
    info.resources.update(resources)
    info.labels.update(node_labels(labels, info.node_type, info.id, resources))
    return info


def _follow_drivers(turn: Turn, node: Node, report: NodeReport) -> None:
    for id in sorted(node.drivers.difference(report.drivers)):
        job = turn.state.jobs.live[id]
        if job.sequence <= report.applied_sequence:
            end_job(turn, job, JobState.ENDED, "its driver left")


def _follow_backlogs(turn: Turn, node: Node, report: NodeReport) -> None:
    state, held = turn.state, set(report.held_leases)
    stated = {reported.id: reported for reported in report.backlogs}
    state.leader_local.nodes[node.id].oldest_us = {
        id: each.oldest_submitted_us
        for id, each in stated.items()
        if each.HasField("oldest_submitted_us")
    }
    for id in sorted(node.backlogs):
        backlog = state.backlogs[id]
        for lease_id in sorted(backlog.leases - held):
            if state.leases[lease_id].sequence <= report.applied_sequence:
                revoke_lease(turn, lease_id, "its home gave it up")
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
    try:
        check_ask(turn.state, reported.id, reported.task_class)
        check_room_to_wait(turn, reported.task_class.job_id)
    except (InvalidInput, Refused) as error:
        # Under an id that is taken, the event would end somebody else's backlog.
        if reported.id not in turn.state.backlogs:
            removed = isinstance(error, Refused) and error.code == "FAILED_PRECONDITION"
            ended = events.BacklogEnded(
                id=reported.id, home_id=node.id, refusal=str(error), group_removed=removed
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
    before = backlog.wanted, backlog.name, backlog.depth, backlog.functions
    if before != (reported.wanted, reported.name, reported.depth, functions_of(reported.functions)):
        turn.emit(Event(backlog_changed=_changed(reported)))


def _changed(reported: reports.Backlog) -> events.BacklogChanged:
    return events.BacklogChanged(
        id=reported.id,
        wanted=reported.wanted,
        name=reported.name,
        depth=reported.depth,
        functions=reported.functions,
    )


def _follow_hosted(turn: Turn, node: Node, report: NodeReport, changed: set[int]) -> None:
    hosted = turn.state.leader_local.nodes[node.id].hosted
    for lease_id in sorted(changed | node.leases.difference(hosted)):
        lease = turn.state.leases[lease_id]
        if entry := hosted.get(lease_id):
            _follow_lease(turn, lease, entry)
        elif lease.sequence <= report.applied_sequence:
            end_lease(turn, lease, "its process is gone")


def _follow_lease(turn: Turn, lease: Lease, entry: HostedLease) -> None:
    if entry.phase == reports.LEASE_PHASE_EXITED:
        detail = entry.detail[-MAX_DETAIL_CHARS:]
        end_lease(
            turn,
            lease,
            detail,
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
    if lease.kind == Actor.kind:
        actor = state.actors.live[lease.demand_id]
        if actor.state is ActorState.STARTING and entry.phase not in _UNDER_WAY:
            turn.emit(Event(actor_started=events.Subject(id=actor.id)))
    elif lease.lent != (entry.phase == reports.LEASE_PHASE_BLOCKED) and lease.cpu:
        turn.emit(Event(lease_lent=events.LeaseLent(id=lease.id, lent=not lease.lent)))


def _follow_awaited(turn: Turn, lease: Lease, entry: HostedLease) -> None:
    known, change = turn.state.awaited.get(lease.id), events.LeaseBlocked(id=lease.id)
    if entry.HasField("awaited") and (entry.awaited.demand_ids or entry.awaited.lease_ids):
        change.awaited.CopyFrom(entry.awaited)
        change.awaited.since_ms = known.since_ms if known else turn.now_ms
        if change.awaited != known:
            turn.emit(Event(lease_blocked=change))
    elif known is not None:
        turn.emit(Event(lease_blocked=change))
