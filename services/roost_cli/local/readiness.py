"""Waits until a cluster that has just started has its services and its minimum workers."""

import time
from collections import Counter

from roost.core.model.states import InstanceState
from roost.local_cluster import services
from roost.local_cluster.supervisor_process import START_TIMEOUT_S
from roost.system.errors import ClusterError
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost_cli.control.client import POLL_S, ControlClient
from roost_cli.control.node_changes import NodeChanges
from roost_cli.local.lifecycle import LocalCluster
from roost_cli.output.display import note, spinner
from roost_cli.pages import status_page


class WorkersFailed(ClusterError):
    """The cluster runs, but its minimum workers did not start."""


def wait_for_workers(
    cluster: LocalCluster,
    client: ControlClient,
    gcs_replicas: int = 1,
    quiet: bool = False,
    queued: bool = False,
) -> Status:
    """Return the status once every service answers and every node type has its minimum.

    Raises `WorkersFailed` if a launch fails or the autoscaler does nothing. Each launch has its own
    deadline, so this has none. With `queued`, a gang scheduler may keep the minimum waiting for
    hours, so a type counts as done once the provider says what delays it.
    """
    changes = NodeChanges(client.status() if cluster.resumed else None)
    last_progress_s = time.monotonic()
    with spinner("Waiting for the autoscaler") as say:
        while True:
            try:
                status = client.status()
            finally:
                cluster.check()  # The supervisor's error says more than a failed call does.
            if not quiet:
                for line in changes.lines(status):
                    note(line)
            running, roles = status_page.workers(status), Counter(s.role for s in status.services)
            short = [t for t in status.node_types if running[t.name] < t.min_workers]
            if queued and (delays := _delays(status)):
                short = [t for t in short if t.name not in delays]
            if not short and roles[services.AUTOSCALER] and roles[services.GCS] >= gcs_replicas:
                return status
            for node_type in short:
                if node_type.launch_error:
                    raise WorkersFailed(
                        f"the {node_type.name} nodes did not start: {node_type.launch_error}"
                    )
            if any(instance.state == InstanceState.LAUNCHING for instance in status.instances):
                last_progress_s = time.monotonic()
                counts = (f"{running[t.name]} of {t.min_workers} {t.name}" for t in short)
                line = f"Waiting for workers: {', '.join(counts)}"
                delay = _first_delay(status)
                say(f"{line} ({delay})" if delay else line)
            elif time.monotonic() - last_progress_s > START_TIMEOUT_S:
                raise WorkersFailed(f"the autoscaler has done nothing for {START_TIMEOUT_S:.0f} s")
            time.sleep(POLL_S)


def _delays(status: Status) -> dict[str, str]:
    """Return, by node type, what the provider says is delaying an instance's start."""
    return {
        i.type: i.detail
        for i in status.instances
        if i.state == InstanceState.LAUNCHING and i.detail
    }


def _first_delay(status: Status) -> str:
    return next(iter(_delays(status).values()), "")


def summary(status: Status) -> str:
    """Return the sentence with which `roost up` says whether the cluster is ready."""
    delay = _first_delay(status)
    return f"Started, but a worker waits: {delay}." if delay else "Ready."
