"""`roost up` starts or resumes a cluster, waits for its minimum workers, and leaves it running.

gRPC is imported late, while the services start.
"""

import os
import socket
import time
from typing import TYPE_CHECKING

from roost.config.kuberay.protection import needs_tls, require_protection
from roost.config.kuberay.volcano import gang_metadata_of
from roost.core.model.states import NodeState
from roost.local_cluster import services
from roost.local_cluster.log_files import LOGS_FOLDER
from roost.local_cluster.supervisor_process import SupervisorOptions
from roost.state_dir.folder import ADDRESS, LOOPBACK, REDIS_URL, StateDir
from roost.state_dir.tls_switch import asked_for
from roost.system.errors import ClusterError
from roost.system.processes import start_time_s
from roost_cli.commands import dashboard_link
from roost_cli.control import applications, entrypoints
from roost_cli.inputs import cluster_file, file_mounts
from roost_cli.inputs.source import ClusterSource
from roost_cli.local import joining, lifecycle, preflight
from roost_cli.output.display import note, show, spinner, text
from roost_cli.output.messages import print_json, warn
from roost_cli.pages import status_page
from roost_cli.pages.drains import drain_lines

if TYPE_CHECKING:
    from roost_cli.control.client import ControlClient

_LOST_NODES_TIMEOUT_S = 15.0
_POLL_S = 0.1


def up(
    source: ClusterSource,
    *,
    gcs_replicas: int,
    host: str | None,
    port: int,
    tls: bool | None,
    dashboard_port: int | None,
    rehearse: bool,
    yes: bool,
    json: bool,
) -> None:
    """Start the cluster, and show how to reach it.

    `host` and `tls` are None unless the user chose. A `dashboard_port` of None starts no dashboard.
    """
    loaded, state_dir = cluster_file.load_to_run(source), StateDir.current()
    lifecycle.check_started_by_up(state_dir)
    spec = cluster_file.startable(loaded, rehearse)
    if (tls := asked_for(tls)) is None and needs_tls(spec):
        tls = True
    require_protection(spec, tls=bool(tls), network_policy=False)
    lifecycle.check_none_runs(state_dir)
    archive = file_mounts.pack(loaded, spec)
    spec = archive.spec
    preflight.check_before_launch(spec, host, agreed=yes)
    if url := os.environ.get(REDIS_URL.variable, "").strip():
        from roost_cli.local.redis_durability import durability_warnings

        for message in durability_warnings(url):
            warn(message)
    options = SupervisorOptions(
        gcs_replicas=gcs_replicas,
        tls=tls,
        host=host or LOOPBACK,
        head_port=port,
        dashboard_port=dashboard_port,
    )
    cluster = lifecycle.LocalCluster(state_dir, options)
    with cluster.started(spec):
        archive.store(state_dir)
        from roost_cli.control.client import ControlClient
        from roost_cli.local import readiness

        with spinner("Starting Redis, the GCS, the head and the autoscaler"):
            cluster.wait_until_ready()
        client = ControlClient.of_state_dir(state_dir)
        if tls is not False:
            joining.warn_if_unencrypted(state_dir, options.host)
        if cluster.resumed:
            note("resuming the cluster from its stored log")
            before = client.status()
            client.apply(spec.to_proto())
            for line in drain_lines(before, client.status()):
                note(line)
            _wait_for_lost_nodes(client)
        try:
            queued = gang_metadata_of(spec) is not None
            status = readiness.wait_for_workers(cluster, client, gcs_replicas, queued=queued)
        except readiness.WorkersFailed as error:
            cluster.detach()
            _deploy_at_start(loaded, source, state_dir, client)
            _submit_at_start(loaded, source, client)
            raise ClusterError(
                f"{error}. The cluster runs and keeps trying: see `roost status` and the logs in "
                f"{state_dir.path / LOGS_FOLDER}, or stop it with `roost down`."
            ) from None
        if dashboard_port is not None:
            status = dashboard_link.wait_for_start(state_dir, client, status)
        cluster.detach()
    deployed = _deploy_at_start(loaded, source, state_dir, client)
    submitted = _submit_at_start(loaded, source, client)
    if (named := state_dir.get(ADDRESS)) != client.address:
        warn(f"{ADDRESS.variable} is set, so commands go to {named} until you unset it")
    access = dashboard_link.access_of(state_dir)
    if json:
        extras = {
            "home": str(state_dir.path),
            "dashboard": access,
            "serve": deployed._asdict() if deployed else None,
            "job": submitted.as_json() if submitted else None,
            "findings": [found.to_json() for found in loaded.findings],
        }
        print_json(status_page.as_json(status, client.address) | extras)
        return
    show(status_page.headline(status, client.address), "", status_page.node_types_table(status), "")
    if access:
        # This avoids `show`, which would break a long link over two lines.
        print(f"Dashboard: {access['link']}", flush=True)
    joining.show_after_start(state_dir, client.address)
    show(*map(text, deployed.lines() if deployed else ()))
    if submitted:
        show(text(submitted.line()))
    next_steps = "Try `roost run SCRIPT` or `roost status`; `roost down` stops it."
    show(text(f"{readiness.summary(status)} {next_steps}"))


def _deploy_at_start(
    loaded: cluster_file.LoadedFile,
    source: ClusterSource,
    state_dir: StateDir,
    client: "ControlClient",
) -> applications.DeployOutcome | None:
    """Deploy the file's applications. A failure is only a warning, as the cluster is up."""
    try:
        return applications.deploy(loaded, source.file, client, services.environment(state_dir))
    except ClusterError as error:
        warn(str(error))
        return None


def _submit_at_start(
    loaded: cluster_file.LoadedFile, source: ClusterSource, client: "ControlClient"
) -> entrypoints.SubmitOutcome | None:
    """Submit the file's entrypoint. A failure is only a warning, as the cluster is up."""
    try:
        return entrypoints.submit(loaded, source.file, client)
    except ClusterError as error:
        warn(str(error))
        return None


def _wait_for_lost_nodes(client: "ControlClient") -> None:
    """Wait until the GCS has declared dead the nodes whose processes on this machine are gone.

    After a resume, the log has the last run's nodes as alive until the GCS misses their reports.
    """
    here, deadline = socket.gethostname(), time.monotonic() + _LOST_NODES_TIMEOUT_S
    with spinner("Waiting to hear which nodes are left"):
        while time.monotonic() < deadline:
            alive = (node for node in client.status().nodes if node.state != NodeState.DEAD)
            if not any(node.hostname == here and start_time_s(node.pid) is None for node in alive):
                return
            time.sleep(_POLL_S)
