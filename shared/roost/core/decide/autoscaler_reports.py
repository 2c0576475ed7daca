"""Handles the autoscaler's report: logs what it observed, and accepts or drops what it proposes.

A proposal was planned on an older state, so each launch, cancellation and drain is checked again
here. That is what keeps the cluster under its caps, even with two autoscalers.
"""

import re
from collections.abc import Iterable
from functools import partial

from roost.core.consolidation.moves import start_moves
from roost.core.fold.turn import Turn
from roost.core.model.causes import from_provider
from roost.core.model.states import InstanceState
from roost.core.plan.caps import Headroom, LaunchRateLimit, backed_off, stays
from roost.core.schedule.drains import start_drain
from roost.core.schedule.endings import end_node, end_tries_on_head, stop_instance
from roost.core.state.cluster import State
from roost.core.state.nodes import Instance
from roost.internal import events_pb2 as events
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Ended, Event
from roost.internal.reports_pb2 import AutoscalerReport, Launch, Observation, Proposal, Purpose
from roost.internal.types_pb2 import Earmark

FIRST_BACK_OFF_MS = 5_000
LONGEST_BACK_OFF_MS = 300_000
# A launch that was slow to fail would waste that time again, so other types go first for this many
# times as long as it took.
AVOIDED_PER_WASTED = 10
# After its instances were shut down, a cluster whose GCS is still running places work again once an
# autoscaler reports, or after this long.
STOPPING_TIMEOUT_MS = 120_000


def on_autoscaler_report(turn: Turn, report: AutoscalerReport) -> None:
    state, turn.trigger_id = turn.state, "autoscaler"
    state.leader_local.autoscaler_ms, state.leader_local.stopping_until_ms = turn.now_ms, 0
    if not state.autoscaler_up:
        turn.emit(Event(autoscaler_changed=events.AutoscalerChanged(up=True)))
    for observation in report.observations:
        if instance := state.instances.live.get(observation.instance_id):
            _observe(turn, instance, observation)
    # A repeated proposal, or one from a second autoscaler, was planned before the last launch.
    if report.HasField("proposal") and report.proposal.sequence >= state.launch_sequence:
        if report.proposal.moves:
            start_moves(turn, report.proposal.moves, partial(_launch_replacement, turn))
        else:
            _accept_proposal(turn, report.proposal)


def fail_launch(turn: Turn, instance: Instance, cause: Cause | None) -> None:
    """Stop an instance that did not start, and back off its node type."""
    back_off(turn, instance, cause, wasted_ms=turn.now_ms - instance.launched_ms)
    stop_instance(turn, instance, Cause(code=Cause.LAUNCH_FAILED, behind=cause))


def back_off(turn: Turn, instance: Instance, cause: Cause | None, wasted_ms: int) -> None:
    """Forbid launches of an instance's type for a time, which doubles with each failure."""
    state, name, now_ms = turn.state, instance.node_type.name, turn.now_ms
    earlier = state.back_offs.get(name)
    # Launches that were made together and fail together count as one failure.
    if earlier is None or instance.launched_ms > earlier.failed_ms:
        doublings = min(earlier.failures if earlier else 0, 16)
        retry_at_ms = now_ms + min(FIRST_BACK_OFF_MS << doublings, LONGEST_BACK_OFF_MS)
        avoid_until_ms = retry_at_ms + AVOIDED_PER_WASTED * wasted_ms
        event = events.TypeBackedOff(
            node_type=name, cause=cause, retry_at_ms=retry_at_ms, avoid_until_ms=avoid_until_ms
        )
        turn.emit(Event(type_backed_off=event))


def _observe(turn: Turn, instance: Instance, observation: Observation) -> None:
    """Log what the provider says of an instance."""
    match observation.WhichOneof("kind"):
        case "shut_down":
            turn.state.leader_local.stopping_until_ms = turn.now_ms + STOPPING_TIMEOUT_MS
            # A new leader may read this report again, when the cluster has been resumed.
            if instance.state is not InstanceState.STOPPING:
                end_tries_on_head(turn)
            stop_instance(turn, instance, Cause(code=Cause.CLUSTER_SHUT_DOWN))
        case "stop_failed":
            if instance.state is InstanceState.STOPPING and instance.stop_failure is None:
                failure = Ended(id=instance.id, cause=from_provider(observation.stop_failed))
                turn.emit(Event(instance_stop_failed=failure))
        case "delayed":
            delay = from_provider(observation.delayed)
            if instance.state is InstanceState.LAUNCHING and delay != instance.cause:
                turn.emit(Event(instance_delayed=Ended(id=instance.id, cause=delay)))
        case "evicted":
            cause = from_provider(observation.evicted)
            # The instance's node has often died by now, with a cause that omits the eviction.
            if instance.state is not InstanceState.LAUNCHING:
                back_off(turn, instance, cause, wasted_ms=0)
            _lose_instance(turn, instance, cause)
        case "gone":
            _lose_instance(turn, instance, None)
            turn.emit(Event(instance_ended=events.Subject(id=instance.id)))
        case _:
            _lose_instance(turn, instance, from_provider(observation.failed))


def _lose_instance(turn: Turn, instance: Instance, cause: Cause | None) -> None:
    """Fail the launch, or end the node, of an instance that its provider says is over."""
    cause = cause or Cause(code=Cause.NOT_LISTED)
    if instance.state is InstanceState.LAUNCHING:
        fail_launch(turn, instance, cause)
    elif instance.state is InstanceState.RUNNING:
        end_node(turn, turn.state.nodes.live[instance.node_id], cause)


def _accept_proposal(turn: Turn, proposal: Proposal) -> None:
    """Carry out the parts of a proposal that are still right for the current state."""
    state, headroom = turn.state, Headroom.of(turn.state)
    for purpose in proposal.purposes:
        instance = state.instances.live.get(purpose.instance_id)
        if instance and instance.state is InstanceState.LAUNCHING:
            event = events.InstanceEarmarked(id=instance.id, earmarks=purpose.earmarks)
            turn.emit(Event(instance_earmarked=event))
    for replica in map(state.replica, (*proposal.cancels, *proposal.drains)):
        if _may_leave(state, replica, headroom):
            headroom.staying[replica[0].node_type.name] -= len(replica)
            if any(host.state is InstanceState.LAUNCHING for host in replica):
                stop_instance(turn, replica[0], Cause(code=Cause.LAUNCH_CANCELLED))
            elif replica[0].replica_id in proposal.drains:
                start_drain(turn, replica, Cause(code=Cause.IDLE), idle=True)
    rate_limit = LaunchRateLimit.of(state)
    for launch in proposal.launches:
        if _is_due(turn, launch, headroom) and rate_limit.allows(
            launch.node_type, len(launch.hosts)
        ):
            headroom.add(launch.node_type, len(launch.hosts))
            rate_limit.add(launch.node_type, len(launch.hosts))
            _launch(turn, launch)
    if set(proposal.deferred_groups) != state.deferred:
        deferred = events.LaunchesDeferred(group_ids=proposal.deferred_groups)
        turn.emit(Event(launches_deferred=deferred))


def _may_leave(state: State, replica: list[Instance], headroom: Headroom) -> bool:
    """True if a replica is unused, is not leaving already, and no minimum needs it."""
    nodes = (state.nodes.live.get(host.node_id) for host in replica)
    return (
        bool(replica)
        and all(stays(state, host) for host in replica)
        and not any(node and node.in_use for node in nodes)
        and headroom.may_lose(replica[0].node_type.name, len(replica))
    )


def _is_due(turn: Turn, launch: Launch, headroom: Headroom) -> bool:
    """True if a proposed launch is still wanted, and the caps and back-offs allow it."""
    state, name = turn.state, launch.node_type
    if name not in state.spec.types or len(launch.hosts) != state.spec.types[name].hosts:
        return False
    earmarks = [earmark for host in launch.hosts for earmark in host.earmarks]
    # While the store is full, a node for waiting work would cost money and be given none of it.
    has_work = _any_waits(state, earmarks) and state.leader_local.store_full is None
    wanted = not earmarks or has_work or headroom.owed(name) > 0
    return wanted and headroom.may_launch(name) and not backed_off(state, name, turn.now_ms)


def _any_waits(state: State, earmarks: Iterable[Earmark]) -> bool:
    return any((demand := state.demand(e.demand_id)) and demand.unmet for e in earmarks)


def _launch_replacement(turn: Turn, node_type: str) -> list[str]:
    hosts = [Purpose()] * turn.state.spec.types[node_type].hosts
    return _launch(turn, Launch(node_type=node_type, hosts=hosts), for_move=True)


def _launch(turn: Turn, launch: Launch, for_move: bool = False) -> list[str]:
    """Log the launch of a replica, and return the ids of its instances."""
    # The id ends up in file names and in providers' tags.
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", launch.node_type).strip("-.")[:40] or "node"
    replica_id = f"{stem}-{turn.state.launches + 1}"
    for host in launch.hosts:
        event = events.InstanceLaunched(
            id=f"{stem}-{turn.state.launches + 1}",
            node_type=launch.node_type,
            replica_id=replica_id,
            earmarks=host.earmarks,
            for_move=for_move,
        )
        turn.emit(Event(instance_launched=event))
    return list(turn.state.replicas[replica_id])
