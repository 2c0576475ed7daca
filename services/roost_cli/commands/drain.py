"""drain: remove one node, and say meanwhile what it waits for."""

import time

from roost.rpc.as_json import to_json
from roost.v1.control_plane_pb2 import DrainNodeRequest
from roost.v1.status_pb2 import Node
from roost_cli.control import progress
from roost_cli.control.client import ControlClient
from roost_cli.inputs import amounts
from roost_cli.output.display import note, show, spinner, text
from roost_cli.output.drains import why_it_stays
from roost_cli.output.messages import print_json
from roost_cli.signals import Terminated

_LONGEST_POLL_S = 1.0
_TELL_AFTER_S = 2.0


def drain(node_id: str, deadline: str | None, *, detach: bool, json: bool) -> None:
    request = DrainNodeRequest(node_id=node_id)
    if deadline is not None:
        request.deadline_s = float(amounts.number(deadline, "--deadline"))
    client = ControlClient.find()
    node = client.drain(request)
    try:
        node = node if detach else _wait_until_gone(client, node)
    except (KeyboardInterrupt, Terminated):
        note(f"node {node.id} goes on draining")
        raise
    if json:
        print_json(to_json(node))
    elif node.state == "DEAD":
        show(text(f"Node {node.id} has left: {node.detail}."))
    else:
        show(text(f"Node {node.id} is draining."))


def _wait_until_gone(client: ControlClient, node: Node) -> Node:
    started, told, pause_s = time.monotonic(), "", progress.POLL_S / 4
    with spinner(f"Draining node {node.id}"):
        while node.state != "DEAD":
            time.sleep(pause_s := min(pause_s * 1.2, _LONGEST_POLL_S))
            status = client.status()
            # Status lists only the last nodes to have died.
            gone = Node(id=node.id, type=node.type, state="DEAD", detail=node.detail)
            node = next((each for each in status.nodes if each.id == node.id), gone)
            cause = why_it_stays(status, node)
            if cause and cause != told and time.monotonic() - started > _TELL_AFTER_S:
                note(f"node {node.id} {(told := cause)}")
    return node
