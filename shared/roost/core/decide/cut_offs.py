"""Deals with nodes that report to the GCS, and yet cannot exchange messages with another node.

Work between the two would wait for ever, so one of them is declared dead. Raylets name the peers
that they cannot reach in their reports, and the leader judges these complaints on each tick.
The head is always kept. Of two other nodes, the one that is cut off from more nodes is lost.
"""

from collections import Counter
from collections.abc import Iterable

from roost.core.decide.autoscaler_reports import back_off
from roost.core.fold.turn import Turn
from roost.core.schedule.endings import end_node
from roost.core.state.nodes import Node
from roost.internal.causes_pb2 import Cause

# A raylet complains after 4 s. The complaint must then stand this long while both nodes report,
# or a node that was only paused would be taken for one that is cut off.
COMPLAINT_STANDS_MS = 3_000
_REPORTING_WITHIN_MS = 1_500


def note_unreachable(turn: Turn, node: Node, peer_ids: Iterable[str]) -> None:
    """Record which peers a node's report says it cannot reach, and since when it has said so."""
    unreachable = turn.state.leader_local.unreachable
    earlier = unreachable.pop(node.id, {})
    if complaints := {id: earlier.get(id, turn.now_ms) for id in peer_ids if id != node.id}:
        unreachable[node.id] = complaints


def end_cut_off_nodes(turn: Turn) -> None:
    """End the node that is more likely at fault, of each pair that is cut off."""
    state, turn.trigger_id = turn.state, "timer"
    pairs = _standing_complaints(turn)
    complaints = Counter(node.id for pair in pairs for node in pair)

    def blame(node: Node) -> tuple[bool, int, bool]:
        # A node that has already outlived one that it could not reach is the likelier cause.
        evidence = complaints[node.id] + state.leader_local.nodes[node.id].cut_offs_outlived
        return not node.info.head, evidence, not node.drivers

    # A pair with the head in it leaves no doubt, and may settle the others.
    for sender, receiver in sorted(pairs, key=lambda pair: not any(x.info.head for x in pair)):
        if sender.id in state.nodes.live and receiver.id in state.nodes.live:
            # With equal blame, the node that cannot be reached is the one that is lost.
            kept, lost = sorted((sender, receiver), key=blame)
            state.leader_local.nodes[kept.id].cut_offs_outlived += 1
            _end(turn, lost, kept, receiver)


def _standing_complaints(turn: Turn) -> list[tuple[Node, Node]]:
    """Return each sender with the node that it cannot reach, once that has lasted long enough.

    The time starts again whenever either of the two has stopped reporting.
    """
    nodes, leader_local, pairs = turn.state.nodes.live, turn.state.leader_local, []
    for id, complaints in sorted(leader_local.unreachable.items()):
        for peer_id, since_ms in sorted(complaints.items()):
            heartbeats = [leader_local.nodes.get(each) for each in (id, peer_id)]
            if not all(x and turn.now_ms - x.time_ms <= _REPORTING_WITHIN_MS for x in heartbeats):
                complaints[peer_id] = turn.now_ms
            elif turn.now_ms - since_ms >= COMPLAINT_STANDS_MS:
                pairs.append((nodes[id], nodes[peer_id]))
    return pairs


def _end(turn: Turn, lost: Node, kept: Node, receiver: Node) -> None:
    state, code = turn.state, Cause.UNREACHABLE if lost is receiver else Cause.CUT_OFF
    cause = Cause(code=code, subject=kept.as_subject(), address=receiver.info.address)
    instance = state.instances.live.get(lost.info.instance_id)
    # A node that is cut off soon after its launch suggests a fault in its type's network, so the
    # type is backed off as after a failed launch.
    if instance and turn.now_ms - instance.launched_ms < state.spec.launch_timeout_ms:
        node_lost = Cause(code=Cause.NODE_LOST, subject=lost.as_subject(), behind=cause)
        back_off(turn, instance, node_lost, wasted_ms=0)
    end_node(turn, lost, cause)
