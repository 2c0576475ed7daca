"""Says which nodes a change of cluster file drains, and what a draining node waits for."""

from collections.abc import Iterator

from roost.core.model.phrases import counted, listed
from roost.core.model.states import ActorState, InstanceState, JobState, NodeState
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost.v1.status_pb2 import Node

_MAX_NODES_LISTED = 20


def leaving_nodes(before: Status, after: Status) -> list[Node]:
    """Return the nodes that drain after a change of file, and those that have left since."""
    known = {node.id: node for node in after.nodes}
    for node in before.nodes:
        # Status lists only the last nodes to have died.
        gone = Node(id=node.id, type=node.type, instance_id=node.instance_id, state=NodeState.DEAD)
        known.setdefault(node.id, gone)
    lived = {node.id for node in before.nodes if node.state != NodeState.DEAD}
    return [
        node
        for node in known.values()
        if node.state == NodeState.DRAINING or (node.state == NodeState.DEAD and node.id in lived)
    ]


def drain_lines(before: Status, after: Status) -> Iterator[str]:
    """Yield lines on what a change of file does: which nodes drain, and which launches stop."""
    leaving = leaving_nodes(before, after)
    for node in leaving[:_MAX_NODES_LISTED]:
        title = f"node {node.id} ({node.instance_id or node.type or 'joined by hand'})"
        verb = "Drained" if node.state == NodeState.DEAD else "Draining"
        stays = why_it_stays(after, node)
        line = f"{verb} {title}{_because(node.detail)}."
        yield f"{line} It {stays}." if stays else line
    if (more := len(leaving) - _MAX_NODES_LISTED) > 0:
        yield f"Draining {counted(more, 'more node')}: see `roost status --all`."
    if any(node.state == NodeState.DRAINING for node in leaving):
        yield (
            "A draining node takes no new work, and counts against max_workers until it has left. "
            "`roost drain NODE --deadline SECONDS` ends what keeps it."
        )
    drained = {node.id for node in before.nodes if node.state == NodeState.DRAINING}
    if kept := [
        node.id for node in after.nodes if node.state == NodeState.ALIVE and node.id in drained
    ]:
        yield f"No longer draining: {listed(kept)}."
    starting = {
        instance.id for instance in before.instances if instance.state == InstanceState.LAUNCHING
    }
    stopped: dict[str, list[str]] = {}
    for instance in after.instances:
        if instance.id in starting and instance.state in (
            InstanceState.STOPPING,
            InstanceState.ENDED,
        ):
            stopped.setdefault(instance.detail, []).append(instance.id)
    for cause, ids in stopped.items():
        yield f"Stopped the launch of {listed(ids)}{_because(cause)}."


def why_it_stays(status: Status, node: Node) -> str:
    """Return what a draining node waits for, as the rest of a sentence about it, if anything."""
    if node.state == NodeState.DEAD:
        return ""
    if lasting := _lasting_work(status, node):
        return f"waits for {lasting}"
    return f"cannot leave yet: {node.obstacle}" if node.obstacle else ""


def _lasting_work(status: Status, node: Node) -> str:
    """Name the work that keeps the node.

    Tasks end by themselves, so they are named only if there is no actor, job or group.
    """
    actors = (a for a in status.actors if a.node_id == node.id and a.state != ActorState.DEAD)
    jobs = (j for j in status.jobs if j.node_id == node.id and j.state == JobState.RUNNING)
    groups = (g for g in status.groups if any(b.node_id == node.id for b in g.bundles))
    lasting = listed(
        [f"actor {actor.name or actor.class_name}" for actor in actors]
        + [f"job {job.name or job.id}" for job in jobs]
        + [f"group {group.name or group.id}" for group in groups]
    )
    if lasting:
        return lasting
    return "its running tasks" if node.available != node.total else ""


def _because(cause: str) -> str:
    return f", as {cause}" if cause else ""
