"""`roost apply` gives the running cluster a new file, and says which nodes that drains."""

import os
from collections.abc import Iterator

from roost.config.kuberay.protection import require_protection
from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import listed
from roost.local_cluster import stored_cluster
from roost.state_dir.folder import ADDRESS, StateDir
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost_cli.control import applications, entrypoints
from roost_cli.control.client import ControlClient
from roost_cli.inputs import cluster_file, file_mounts
from roost_cli.inputs.source import ClusterSource
from roost_cli.local import preflight
from roost_cli.output.display import note, show, text
from roost_cli.output.messages import print_json
from roost_cli.pages import status_page
from roost_cli.pages.drains import drain_lines, leaving_nodes


def apply(source: ClusterSource, *, json: bool) -> None:
    """Give the running cluster a new file, start the file's own work, and show what changed."""
    loaded = cluster_file.load_to_run(source)
    spec, client = loaded.cluster().spec, ControlClient.find()
    state_dir, before = StateDir.current(), client.status()
    if before.provider == spec.provider:
        # The cluster has answered, so it has TLS if this connection has.
        require_protection(spec, tls=client.has_tls, network_policy=False)
    is_head = state_dir.stored(ADDRESS) == client.address
    archive = file_mounts.MountArchive(spec)
    if before.provider == spec.provider and loaded.cluster().file_mounts.mounts:
        if not is_head:
            raise InvalidInput(
                f"{loaded.file} has files for the nodes, which get them from the head: run "
                "`roost apply` there, with the cluster's ROOST_HOME"
            )
        archive = file_mounts.pack(loaded, spec)
        spec = archive.spec
    # The provider is checked only where the cluster was started. Anywhere else, its credentials
    # and the head's network are out of reach.
    if stored_cluster.exists(state_dir) and is_head:
        host = client.address.rpartition(":")[0].strip("[]")
        preflight.check_before_apply(state_dir, spec, host, status_page.workers(before))
    archive.store(state_dir)
    client.apply(spec.to_proto())
    if archive.content:
        file_mounts.remove_old_archives(state_dir)
    status = client.status()
    for line in _side_effects(before, status, spec.provider):
        note(line)
    # The drains are shown before the deploy, since they go on even if that fails.
    if json:
        for line in drain_lines(before, status):
            note(line)
    else:
        show(text(f"Applied {loaded.file}."), *map(text, drain_lines(before, status)))
    draining = leaving_nodes(before, status)
    if deployed := applications.deploy(loaded, source.file, client, os.environ):
        status = client.status()
    submitted = entrypoints.submit(loaded, source.file, client)
    if json:
        extras = {
            "job": submitted.as_json() if submitted else None,
            "findings": [found.to_json() for found in loaded.findings],
            "serve": deployed._asdict() if deployed else None,
            "draining": [
                {"id": node.id, "instance_id": node.instance_id, "detail": node.detail}
                for node in draining
            ],
        }
        print_json(status_page.as_json(status, client.address) | extras)
    else:
        show(status_page.headline(status, client.address), "", status_page.node_types_table(status))
        if deployed:
            show("", *map(text, deployed.lines()))
        if submitted:
            show("", text(submitted.line()))


def _side_effects(before: Status, after: Status, provider: str) -> Iterator[str]:
    """Yield a note on each change that the user may not have expected of the file."""
    if after.provider != provider:
        yield f"the nodes stay local processes: only `roost up` starts to use {provider}"
    if before.cluster_name and before.cluster_name != after.cluster_name:
        yield f"the cluster was named {before.cluster_name}, and is now {after.cluster_name}"
    priced = {each.name for each in before.node_types if each.HasField("price")}
    if lost := [t.name for t in after.node_types if t.name in priced and not t.HasField("price")]:
        yield f"there is no longer a price for {listed(lost)}: to keep one, give --prices again"
    kept = {queue.name for queue in after.queues if not queue.removed}
    if gone := [q.name for q in before.queues if not q.removed and q.name not in kept]:
        yield (
            f"there is no longer a queue {listed(gone)}: its jobs go on with no guarantee or "
            "limit, and it takes no new ones. To keep queues from another file, give --queues again"
        )
