"""Takes workers out of the cluster on purpose, by draining them.

A drain stops grants on a node, and ends the node once its raylet reports that nothing needs it.
The hosts of a replica drain and leave together. `decide` calls these for calls, reports and the
autoscaler's proposals.
"""

from collections.abc import Sequence

from roost.core.fold.turn import Turn
from roost.core.model.causes import has_code
from roost.core.model.states import InstanceState
from roost.core.plan.caps import Headroom, makes_room_for_group
from roost.core.schedule.endings import end_node, stop_instance
from roost.core.state.cluster import State
from roost.core.state.nodes import Instance, Node
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import DrainStarted, Ended, Event


def start_drain(turn: Turn, replica: Sequence[Instance], cause: Cause, idle: bool) -> None:
    """Drain a replica. An `idle` drain is called off if a node turns out to be needed."""
    for node in _nodes(turn.state, replica):
        if node.drain is None or node.drain.idle != idle:
            turn.emit(Event(drain_started=DrainStarted(id=node.id, cause=cause, idle=idle)))


def request_drain(turn: Turn, node: Node, cause: Cause, within_ms: int | None) -> None:
    """Start a drain that a user or the node has asked for, which nothing calls off.

    A deadline only ever comes closer, so a repeated request has no second effect.
    """
    for host in hosts_of(turn.state, node):
        drain, why = host.drain, cause
        if host.cause and host.cause.code == Cause.PREEMPTED:
            why = host.cause
        elif host is not node:
            why = Cause(code=Cause.GOES_WITH_NODE, subject=node.as_subject(), behind=cause)
        deadlines = [
            drain.deadline_ms if drain else None,
            None if within_ms is None else turn.now_ms + max(within_ms, 0),
        ]
        deadline_ms = min((each for each in deadlines if each is not None), default=None)
        if drain and drain.requested and (drain.deadline_ms, host.cause) == (deadline_ms, why):
            continue
        started = DrainStarted(id=host.id, cause=why, requested=True, deadline_ms=deadline_ms)
        turn.emit(Event(drain_started=started))


def drain_with_replica(turn: Turn, node: Node) -> None:
    """Drain a node that has just joined, if another host of its replica has been asked to.

    That drain ends only when every host is cleared, so the replica would otherwise stay for ever.
    """
    for host in hosts_of(turn.state, node):
        if host.drain and host.drain.requested and not node.drain:
            why = host.cause
            if why is None or why.code != Cause.GOES_WITH_NODE:
                why = Cause(code=Cause.GOES_WITH_NODE, subject=host.as_subject(), behind=why)
            deadline_ms = host.drain.deadline_ms
            started = DrainStarted(id=node.id, cause=why, requested=True, deadline_ms=deadline_ms)
            turn.emit(Event(drain_started=started))


def follow_drain(turn: Turn, node: Node, has_objects: bool) -> None:
    """End a draining replica once nothing needs it, or call off an idle drain if it is in use.

    Call this only once the raylet has applied its drain, when no grant is still on its way there.
    """
    state = turn.state
    # A move ends its nodes itself, once it has seen that no work has to wait for them.
    is_moving = has_code(node.cause, Cause.CONSOLIDATED)
    if node.in_use and node.drain and node.drain.idle and not is_moving:
        call_off_drain(turn, node, Cause(code=Cause.NODE_IN_USE, subject=node.as_subject()))
    elif not node.in_use and not has_objects:
        state.leader_local.nodes[node.id].cleared = True
        if not is_moving:
            end_if_cleared(turn, node)


def end_if_cleared(turn: Turn, node: Node) -> None:
    """End a draining replica if nothing needs its hosts, or those that leave with it."""
    state = turn.state
    together = _leaving_together(state, node)
    if all(_is_cleared(state, host) for each in together for host in hosts_of(state, each)):
        for each in together:
            if each.id in state.nodes.live:
                end_node(turn, each, each.cause)


def call_off_drain(turn: Turn, node: Node, cause: Cause) -> None:
    for host in hosts_of(turn.state, node):
        if host.drain:
            turn.emit(Event(drain_called_off=Ended(id=host.id, cause=cause)))
            if heartbeat := turn.state.leader_local.nodes.get(host.id):
                heartbeat.cleared = False


def shed_excess(turn: Turn) -> None:
    """Stop or drain the workers that a new spec does not allow, and keep the rest."""
    state, spec = turn.state, turn.state.spec
    replicas = [state.replica(id) for id in state.replicas]
    replicas = [r for r in replicas if not _is_leaving_for_good(state, r)]
    kept = Headroom(spec)
    for replica in sorted(replicas, key=lambda replica: _keeping_order(state, replica)):
        if objection := _objection(kept, replica[0]):
            if any(host.state is InstanceState.LAUNCHING for host in replica):
                stop_instance(turn, replica[0], objection)
            else:
                start_drain(turn, replica, objection, idle=False)
        else:
            kept.add(replica[0].node_type.name, len(replica))
            for node in _nodes(state, replica)[:1]:
                call_off_drain(turn, node, Cause(code=Cause.ALLOWED_BY_FILE))


def _objection(kept: Headroom, instance: Instance) -> Cause | None:
    """Return why the spec does not allow a replica beside those `kept`, or None if it does."""
    name = instance.node_type.name
    node_type = kept.spec.types.get(name)
    if node_type is None:
        return Cause(code=Cause.TYPE_REMOVED, node_type=name)
    if node_type.suspended:
        return Cause(code=Cause.TYPE_SUSPENDED, node_type=name)
    if not node_type.same_machine(instance.node_type):
        return Cause(code=Cause.TYPE_CHANGED, node_type=name)
    return None if kept.may_launch(name) else Cause(code=Cause.MAX_WORKERS_LOWERED)


def _keeping_order(state: State, replica: Sequence[Instance]) -> tuple[bool, bool, bool]:
    """Return a sort key that has replicas which run, are in use and do not drain first."""
    nodes = _nodes(state, replica)
    return len(nodes) < len(replica), not any(n.in_use for n in nodes), any(n.drain for n in nodes)


def _leaving_together(state: State, node: Node) -> list[Node]:
    """Return a node, with any others that make room for the same group.

    If they left one by one, other work would take each place before the group could use them all.
    """
    if not makes_room_for_group(node.cause):
        return [node]
    return [each for each in state.nodes.live.values() if each.cause == node.cause]


def _is_cleared(state: State, node: Node) -> bool:
    """True if a node is unused, and its raylet has reported that nothing needs it."""
    heartbeat = state.leader_local.nodes.get(node.id)
    return heartbeat is not None and heartbeat.cleared and not node.in_use


def _nodes(state: State, replica: Sequence[Instance]) -> list[Node]:
    return [state.nodes.live[host.node_id] for host in replica if host.node_id in state.nodes.live]


def hosts_of(state: State, node: Node) -> list[Node]:
    """Return the node, and the others of its replica."""
    instance = state.instances.live.get(node.info.instance_id)
    return _nodes(state, state.replica(instance.replica_id)) if instance else [node]


def _is_leaving_for_good(state: State, replica: Sequence[Instance]) -> bool:
    requested = (node.drain and node.drain.requested for node in _nodes(state, replica))
    return replica[0].state is InstanceState.STOPPING or any(requested)
