"""Decides what the passing of time means, on each tick of the GCS leader.

It declares silent nodes dead, ends drains that have overrun, notes a silent autoscaler, and fails
launches whose nodes never join. It reads the heartbeat times in the leader-local state.
"""

from roost.core.decide.autoscaler_reports import fail_launch
from roost.core.fold.turn import Turn
from roost.core.model.states import InstanceState
from roost.core.schedule.endings import end_node
from roost.core.state.leader_local import LastHeartbeat
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import AutoscalerChanged, Event

# A node that has sent no report for this long is dead, and an autoscaler is down.
HEARTBEAT_TIMEOUT_MS = 5_000
# A slow raylet keeps its stream open, so less proof is needed of one whose stream has closed.
DISCONNECTED_TIMEOUT_MS = 1_500
# After a longer gap between ticks it is the leader that was away, and nobody's silence counts.
LONGEST_TICK_GAP_MS = 2_000
# A raylet leaves by itself at its drain's deadline, and has this long to transfer its last objects.
TRANSFER_TIMEOUT_MS = 60_000


def on_tick(turn: Turn, disconnected: frozenset[str]) -> None:
    """Check every deadline. `disconnected` has the nodes whose streams have closed."""
    state, leader_local, now_ms = turn.state, turn.state.leader_local, turn.now_ms
    turn.trigger_id, heartbeats = "timer", leader_local.nodes
    if leader_local.tick_ms is None or now_ms - leader_local.tick_ms > LONGEST_TICK_GAP_MS:
        leader_local.autoscaler_ms = now_ms
        for id in state.nodes.live:
            heartbeats.setdefault(id, LastHeartbeat(now_ms)).time_ms = now_ms
    leader_local.tick_ms = now_ms
    silent = [
        id for id in state.nodes.live if now_ms - heartbeats[id].time_ms > HEARTBEAT_TIMEOUT_MS
    ]
    for id in silent:
        # Ending one node may already have ended the others of its replica.
        if node := state.nodes.live.get(id):
            end_node(turn, node, Cause(code=Cause.SILENT, duration_ms=HEARTBEAT_TIMEOUT_MS))
    for id in sorted(disconnected):
        node = state.nodes.live.get(id)
        if node and now_ms - heartbeats[id].time_ms > DISCONNECTED_TIMEOUT_MS:
            end_node(turn, node, Cause(code=Cause.DISCONNECTED))
    for node in list(state.nodes.live.values()):
        deadline_ms = node.drain.deadline_ms if node.drain else None
        if deadline_ms is not None and now_ms > deadline_ms + TRANSFER_TIMEOUT_MS:
            end_node(turn, node, node.cause)
    if state.autoscaler_up and now_ms - leader_local.autoscaler_ms > HEARTBEAT_TIMEOUT_MS:
        turn.emit(Event(autoscaler_changed=AutoscalerChanged(up=False)))
    timeout_ms = state.spec.launch_timeout_ms
    for instance in list(state.instances.live.values()):
        if instance.state is InstanceState.LAUNCHING and now_ms - instance.launched_ms > timeout_ms:
            late = Cause(
                code=Cause.JOIN_TIMED_OUT,
                instance_id=instance.id,
                duration_ms=timeout_ms,
                behind=instance.cause,
            )
            fail_launch(turn, instance, late)
