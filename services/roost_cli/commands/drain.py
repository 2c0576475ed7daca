"""`roost drain` removes one node, and says meanwhile what the node waits for."""

import time

from roost.core.model.states import NodeState
from roost.rpc.as_json import to_json
from roost.v1.control_plane_pb2 import DrainNodeRequest
from roost.v1.status_pb2 import Node
from roost_cli.control.client import POLL_S, ControlClient
from roost_cli.inputs import amounts
from roost_cli.output.display import note, show, spinner, text
from roost_cli.output.messages import print_json
from roost_cli.pages.drains import why_it_stays
from roost_cli.signals import Terminated

_LONGEST_POLL_S = 1.0
_EXPLAIN_AFTER_S = 2.0


def drain(node_id: str, deadline: str | None, *, detach: bool, json: bool) -> None:
    """Drain a node and, without `detach`, wait until it has left."""
    request = DrainNodeRequest(node_id=node_id)
    if deadline is not None:
        request.deadline_s = float(amounts.number(deadline, "--deadline"))
    client = ControlClient.find()
    node = client.drain(request)
    try:
        if not detach:
            node = _wait_until_gone(client, node)
    except (KeyboardInterrupt, Terminated):
        note(f"node {node.id} goes on draining")
        raise
    if json:
        print_json(to_json(node))
    elif node.state == NodeState.DEAD:
        show(text(f"Node {node.id} has left: {node.detail}."))
    else:
        show(text(f"Node {node.id} is draining."))


def _wait_until_gone(client: ControlClient, node: Node) -> Node:
    """Poll until the node is dead and return it, saying meanwhile what keeps it."""
    started, shown, pause_s = time.monotonic(), "", POLL_S / 4
    with spinner(f"Draining node {node.id}"):
        while node.state != NodeState.DEAD:
            pause_s = min(pause_s * 1.2, _LONGEST_POLL_S)
            time.sleep(pause_s)
            status = client.status()
            # Status lists only the last nodes to have died.
            gone = Node(id=node.id, type=node.type, state=NodeState.DEAD, detail=node.detail)
            node = next((each for each in status.nodes if each.id == node.id), gone)
            obstacle = why_it_stays(status, node)
            if obstacle and obstacle != shown and time.monotonic() - started > _EXPLAIN_AFTER_S:
                note(f"node {node.id} {obstacle}")
                shown = obstacle
    return node
