"""Which nodes leave, and what keeps them, in words."""

from collections.abc import Iterator

from roost.core.model.phrases import counted, listed
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost.v1.status_pb2 import Node

_MAX_NODES_TOLD = 20


def leaving_nodes(before: Status, after: Status) -> list[Node]:
    """The nodes that drain after a change of file, and those that have already left since."""
    known = {node.id: node for node in after.nodes}
    for node in before.nodes:
        # Status lists only the last nodes to have died.
        gone = Node(id=node.id, type=node.type, instance_id=node.instance_id, state="DEAD")
        known.setdefault(node.id, gone)
    lived = {node.id for node in before.nodes if node.state != "DEAD"}
    return [
        node
        for node in known.values()
        if node.state == "DRAINING" or (node.state == "DEAD" and node.id in lived)
    ]


def drain_lines(before: Status, after: Status) -> Iterator[str]:
    """What a change of file does to the workers: which drain and why, and which launches stop."""
    leaving = leaving_nodes(before, after)
    for node in leaving[:_MAX_NODES_TOLD]:
        title = f"node {node.id} ({node.instance_id or node.type or 'joined by hand'})"
        verb = "Drained" if node.state == "DEAD" else "Draining"
        stays = why_it_stays(after, node)
        yield f"{verb} {title}{_because(node.detail)}." + f" It {stays}." * bool(stays)
    if (more := len(leaving) - _MAX_NODES_TOLD) > 0:
        yield f"Draining {counted(more, 'more node')}: see `roost status --all`."
    if any(node.state == "DRAINING" for node in leaving):
        yield (
            "A draining node takes no new work, and counts against max_workers until it has left. "
            "`roost drain NODE --deadline SECONDS` ends what keeps it."
        )
    drained = {node.id for node in before.nodes if node.state == "DRAINING"}
    if kept := [node.id for node in after.nodes if node.state == "ALIVE" and node.id in drained]:
        yield f"No longer draining: {listed(kept)}."
    starting = {instance.id for instance in before.instances if instance.state == "LAUNCHING"}
    stopped: dict[str, list[str]] = {}
    for instance in after.instances:
        if instance.id in starting and instance.state in ("STOPPING", "ENDED"):
            stopped.setdefault(instance.detail, []).append(instance.id)
    for cause, ids in stopped.items():
        yield f"Stopped the launch of {listed(ids)}{_because(cause)}."


def why_it_stays(status: Status, node: Node) -> str:
    """What a draining node waits for, as the rest of a sentence about it, or else nothing."""
    if node.state == "DEAD":
        return ""
    if lasting := _lasting_work(status, node):
        return f"waits for {lasting}"
    return node.obstacle and f"cannot leave yet: {node.obstacle}"


def _lasting_work(status: Status, node: Node) -> str:
    """What keeps the node. Tasks end by themselves, so they come last."""
    actors = (a for a in status.actors if a.node_id == node.id and a.state != "DEAD")
    jobs = (j for j in status.jobs if j.node_id == node.id and j.state == "RUNNING")
    groups = (g for g in status.groups if any(b.node_id == node.id for b in g.bundles))
    lasting = listed(
        [f"actor {actor.name or actor.class_name}" for actor in actors]
        + [f"job {job.name or job.id}" for job in jobs]
        + [f"group {group.name or group.id}" for group in groups]
    )
    return lasting or "its running tasks" * (node.available != node.total)


def _because(cause: str) -> str:
    return f", as {cause}" if cause else ""
