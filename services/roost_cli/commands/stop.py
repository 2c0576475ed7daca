"""`roost stop` stops the state directory's cluster and its instances, and keeps its state."""

import contextlib
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

from roost.core.model.phrases import listed
from roost.core.model.states import ActorState, JobState, NodeState
from roost.local_cluster import process_records, stored_cluster
from roost.state_dir.folder import ADDRESS, StateDir
from roost.system.errors import ClusterError
from roost_cli.local import lifecycle
from roost_cli.output.display import show, spinner, text
from roost_cli.output.messages import print_json, warn

if TYPE_CHECKING:
    from roost.v1.control_plane_pb2 import GetStatusResponse as Status
    from roost.v1.status_pb2 import Actor, Job

_STATUS_TIMEOUT_S = 3.0


def stop(*, json: bool) -> None:
    """Stop the state directory's cluster. Refuse if the environment names another one."""
    state_dir = StateDir.current()
    lifecycle.check_can_stop(state_dir, "roost stop")
    # After a reboot no process runs, but the address is still stored and instances may be left.
    was_up = bool(process_records.running(state_dir) or state_dir.stored(ADDRESS))
    if status := _last_status(state_dir):
        for warning in _warnings(status, state_dir):
            warn(warning)
    try:
        with spinner("Stopping the cluster"):
            # This runs even for a stopped cluster, as an earlier try may have left instances.
            stopped = lifecycle.stop(state_dir, keep_state=True) and was_up
    except KeyboardInterrupt:
        warn("some instances may still run: run `roost stop` again to be sure")
        raise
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


def _last_status(state_dir: StateDir) -> "Status | None":
    """Return the cluster's status, or None if it does not answer. It is stopped all the same."""
    if not process_records.running(state_dir):
        return None
    from roost_cli.control.client import ControlClient

    try:
        with contextlib.closing(ControlClient.of_state_dir(state_dir)) as client:
            return client.status_at_once(_STATUS_TIMEOUT_S)
    except ClusterError:
        return None


def _warnings(status: "Status", state_dir: StateDir) -> Iterator[str]:
    """Yield what a stop ends that the next `roost up` does not bring back, and what it leaves."""
    own = {(socket.gethostname(), each.pid) for each in process_records.running(state_dir)}
    stopping, left = set(), []
    for node in status.nodes:
        if node.instance_id or (node.hostname, node.pid) in own:
            stopping.add(node.id)
        elif node.state != NodeState.DEAD:
            left.append(f"pid {node.pid} on {node.hostname}")
    if actors := [actor for actor in _on_last_start(status) if actor.node_id in stopping]:
        names = listed([actor.name or f"{actor.class_name} {actor.id}" for actor in actors])
        yield f"detached actors with no restarts left (`max_restarts`) end for good: {names}"
    if jobs := [job for job in status.jobs if job.node_id in stopping and _is_last_try(job)]:
        names = listed([f"{job.id} ({job.name})" for job in jobs])
        yield f"running jobs with no retries left (`--retries`) end for good: {names}"
    if left:
        yield (
            "nodes that were joined by hand keep running, and go on with the cluster when it "
            f"resumes. To end them, signal their raylets: {listed(left)}"
        )


def _on_last_start(status: "Status") -> list["Actor"]:
    """Return the detached actors that run, and that nothing would restart or replace."""
    from roost_cli.pages.status_page import serve_runs

    actors = [
        actor
        for actor in status.actors
        if actor.state in (ActorState.STARTING, ActorState.ALIVE)
        and actor.job_id == actor.id
        and 0 <= actor.max_restarts <= actor.restarts
    ]
    if not serve_runs(status):
        return actors
    from roost.serve._common import actor_names

    # Serve's controller replaces its replicas.
    return [actor for actor in actors if actor_names.parse(actor.name) is None]


def _is_last_try(job: "Job") -> bool:
    """True if the job's command runs, and would not be run again."""
    return job.state == JobState.RUNNING and job.tries - job.preemptions > job.retries
