"""up: start a cluster, and leave it running. gRPC is imported while the services start."""

import os
import socket
import time
from typing import TYPE_CHECKING, NamedTuple

from roost.config.kuberay.volcano import owner_of
from roost.local_cluster import services
from roost.state_dir.folder import ADDRESS, LOOPBACK, REDIS_URL, StateDir
from roost.system.errors import ClusterError
from roost.system.processes import start_time_s
from roost_cli.commands import dashboard
from roost_cli.control import applications
from roost_cli.inputs import cluster_file
from roost_cli.inputs.source import Source
from roost_cli.local import lifecycle, preflight
from roost_cli.output import status_page
from roost_cli.output.display import note, show, spinner, text
from roost_cli.output.drains import drain_lines
from roost_cli.output.messages import print_json, warn

if TYPE_CHECKING:
    from roost_cli.control.client import ControlClient

_LOST_NODES_PATIENCE_S = 15.0
_POLL_S = 0.1


class Serving(NamedTuple):
    gcs_replicas: int
    # None unless the user chose it.
    host: str | None
    port: int
    tls: bool
    # None for no dashboard.
    dashboard_port: int | None

    @property
    def flags(self) -> list[str]:
        place = [f"--host={self.host or LOOPBACK}", f"--port={self.port}"]
        if self.dashboard_port is not None:
            place.append(f"--dashboard-port={self.dashboard_port}")
        return [f"--gcs-replicas={self.gcs_replicas}", *place] + ["--tls"] * self.tls


def up(source: Source, serving: Serving, *, rehearse: bool, yes: bool, json: bool) -> None:
    loaded, state_dir = cluster_file.load_to_run(source), StateDir.current()
    lifecycle.check_is_ours(state_dir)
    spec = cluster_file.startable(loaded, rehearse)
    lifecycle.check_none_runs(state_dir)
    preflight.clear_to_launch(spec, serving.host, agreed=yes)
    if url := os.environ.get(REDIS_URL.variable, "").strip():
        from roost.local_cluster.outside_redis import durability_warning

        if message := durability_warning(url):
            warn(message)
    cluster = lifecycle.LocalCluster(state_dir, serving.flags)
    with cluster.started(spec):
        from roost_cli.control import progress
        from roost_cli.control.client import ControlClient

        with spinner("Starting Redis, the GCS, the head and the autoscaler"):
            cluster.wait_until_ready()
        client = ControlClient.of_state_dir(state_dir)
        if cluster.resumed:
            note("resuming the cluster from its stored log")
            before = client.status()
            client.apply(spec.to_proto())
            for line in drain_lines(before, client.status()):
                note(line)
            _wait_for_lost_nodes(client)
        try:
            queued = owner_of(spec) is not None
            status = progress.wait_for_workers(cluster, client, serving.gcs_replicas, queued=queued)
        except progress.WorkersFailed as error:
            cluster.detach()
            _deploy_at_start(loaded, source, state_dir, client)
            raise ClusterError(
                f"{error}. The cluster runs and keeps trying: see `roost status` and the logs in "
                f"{state_dir.path / services.LOGS}, or stop it with `roost down`."
            ) from None
        if serving.dashboard_port is not None:
            status = dashboard.wait_for_start(state_dir, client, status)
        cluster.detach()
    deployed = _deploy_at_start(loaded, source, state_dir, client)
    if (named := state_dir.get(ADDRESS)) != client.address:
        warn(f"{ADDRESS.variable} is set, so commands go to {named} until you unset it")
    access = dashboard.access_of(state_dir)
    if json:
        extras = {
            "home": str(state_dir.path),
            "dashboard": access,
            "serve": deployed and deployed._asdict(),
            "findings": [found.to_json() for found in loaded.findings],
        }
        print_json(status_page.as_json(status, client.address) | extras)
        return
    show(status_page.headline(status, client.address), "", status_page.node_types_table(status), "")
    if access:
        # Not through `show`, which would break a long link over two lines.
        print(f"Dashboard: {access['link']}", flush=True)
    show(*map(text, deployed.lines() if deployed else ()))
    next_steps = "Try `roost run SCRIPT` or `roost status`; `roost down` stops it."
    show(text(f"{progress.readiness(status)} {next_steps}"))


def _deploy_at_start(
    loaded: cluster_file.Loaded, source: Source, state_dir: StateDir, client: "ControlClient"
) -> applications.Deployed | None:
    """The cluster is up, whatever becomes of them."""
    try:
        return applications.deploy(loaded, source.file, client, services.environment(state_dir))
    except ClusterError as error:
        warn(str(error))
        return None


def _wait_for_lost_nodes(client: "ControlClient") -> None:
    """The log has the nodes of the last run as alive until the GCS misses their reports."""
    here, deadline = socket.gethostname(), time.monotonic() + _LOST_NODES_PATIENCE_S
    with spinner("Waiting to hear which nodes are left"):
        while time.monotonic() < deadline and any(
            node.state != "DEAD" and node.hostname == here and start_time_s(node.pid) is None
            for node in client.status().nodes
        ):
            time.sleep(_POLL_S)
