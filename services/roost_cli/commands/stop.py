"""`roost stop` stops the state directory's cluster and its instances, and keeps its state."""

import socket

from roost.core.model.phrases import listed
from roost.core.model.states import NodeState
from roost.local_cluster import process_records, stored_cluster
from roost.state_dir.folder import ADDRESS, StateDir
from roost.system.errors import ClusterError
from roost_cli.local import lifecycle
from roost_cli.output.display import show, spinner, text
from roost_cli.output.messages import print_json, warn

_STATUS_TIMEOUT_S = 3.0


def stop(*, json: bool) -> None:
    """Stop the state directory's cluster. Refuse if the environment names another one."""
    state_dir = StateDir.current()
    lifecycle.check_can_stop(state_dir, "roost stop")
    # After a reboot no process runs, but the address is still stored and instances may be left.
    was_up = bool(process_records.running(state_dir) or state_dir.stored(ADDRESS))
    try:
        with spinner("Stopping the cluster"):
            left = _nodes_run_elsewhere(state_dir)
            # This runs even for a stopped cluster, as an earlier try may have left instances.
            stopped = lifecycle.stop(state_dir, keep_state=True) and was_up
    except KeyboardInterrupt:
        warn("some instances may still run: run `roost stop` again to be sure")
        raise
    if left:
        warn(
            "nodes that were joined by hand keep running, and go on with the cluster when it "
            f"resumes. To end them, signal their raylets: {listed(left)}"
        )
    if json:
        print_json({"stopped": stopped})
    elif stored_cluster.exists(state_dir):
        outcome = "Stopped the cluster and every instance that it launched."
        if not stopped:
            outcome = "The cluster was already stopped, and no instance that it launched is left."
        show(outcome, text("`roost up FILE` resumes it, and `roost down` deletes it."))
    elif stopped:
        show("Stopped the cluster and every instance that it launched.")
    else:
        show(text(f"No cluster is running under {state_dir.path}."))


def _nodes_run_elsewhere(state_dir: StateDir) -> list[str]:
    """Describe the live nodes that neither the provider nor this state directory can stop.

    The list is empty if the cluster does not answer, which must not keep it from being stopped.
    """
    own = {(socket.gethostname(), each.pid) for each in process_records.running(state_dir)}
    if not own:
        return []
    from roost_cli.control.client import ControlClient

    try:
        client = ControlClient.of_state_dir(state_dir)
        try:
            nodes = client.status_at_once(_STATUS_TIMEOUT_S).nodes
        finally:
            client.close()
    except ClusterError:
        return []
    by_hand = (node for node in nodes if node.state != NodeState.DEAD and not node.instance_id)
    return [f"pid {n.pid} on {n.hostname}" for n in by_hand if (n.hostname, n.pid) not in own]
