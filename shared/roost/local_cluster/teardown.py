"""Stops a local cluster's instances and services, and deletes or keeps its state.

The supervisor does this as it exits, and `roost stop` and `roost down` do it again for what is
left. It needs only the state directory, so it works whichever processes have died.
"""

import contextlib
import os
import shutil

from roost.local_cluster import process_records, services
from roost.local_cluster.offline_operations import run_offline_operation
from roost.local_cluster.stored_cluster import HEAD_HOST, HEAD_PORT, REDIS_FOLDER, TLS_FOLDER
from roost.state_dir.dashboard_key import DASHBOARD_PROBLEM, DASHBOARD_URL
from roost.state_dir.folder import (
    ADDRESS,
    CLUSTER_ID,
    FILES_FOLDER,
    KIT_ADDRESS,
    LOG_MARK,
    REDIS_URL,
    STATE_DIR_VARIABLE,
    TLS_SETTINGS,
    TOKEN,
    StateDir,
)
from roost.state_dir.format_version import FORMAT
from roost.system.errors import ClusterError

# How long a process has between SIGTERM and SIGKILL.
GRACE_S = 5.0
# Each service needs the later ones in order to end cleanly.
_STOP_ORDER = (
    services.DASHBOARD,
    services.AUTOSCALER,
    services.RAYLET,
    services.GCS,
    services.REDIS,
)


def stop_cluster(state_dir: StateDir, keep_state: bool = False, unwinding: bool = False) -> None:
    """Stop the cluster's instances and services, and delete its state unless `keep_state`.

    `unwinding` says that this may be a resume that failed. If no autoscaler ran, it then leaves the
    instances as it found them. Raises if instances may be left. The state is then kept, since a
    second try needs it.
    """
    processes = process_records.running(state_dir, *_STOP_ORDER)
    # Descendants are found first, as one whose parent has ended cannot be traced to it.
    descendants = [child for process in processes for child in process.descendants()]
    try:
        # While the autoscaler runs, it would replace each instance that ends.
        process_records.stop(process_records.running(state_dir, services.AUTOSCALER), GRACE_S)
        had_autoscaler = any(process.role == services.AUTOSCALER for process in processes)
        if had_autoscaler or (state_dir.spec_file.exists() and not (keep_state and unwinding)):
            _stop_instances(state_dir, "roost stop" if keep_state else "roost down")
    finally:
        for role in _STOP_ORDER:
            process_records.stop(process_records.running(state_dir, role), GRACE_S)
        process_records.stop(
            [child for child in descendants if child.pid != os.getpid()], grace_s=0
        )
        if processes or state_dir.stored(CLUSTER_ID):
            state_dir.forget(ADDRESS)
    if keep_state:
        return
    state_dir.forget(HEAD_PORT)
    if state_dir.stored(CLUSTER_ID):
        _delete_state(state_dir)
    state_dir.spec_file.unlink(missing_ok=True)
    state_dir.forget(FORMAT)


def _stop_instances(state_dir: StateDir, command: str) -> None:
    """Have the provider stop every instance. The error suggests running `command` again."""
    # Services that were started by hand may have had their cluster's id from the environment.
    by_hand = {**os.environ, STATE_DIR_VARIABLE: str(state_dir.path)}
    environment = services.environment(state_dir) if state_dir.stored(CLUSTER_ID) else by_hand
    if cause := run_offline_operation(environment, "--stop-instances"):
        raise ClusterError(f"some instances may still run, so try `{command}` again: {cause}")


def _delete_state(state_dir: StateDir) -> None:
    """Delete the cluster's log, wherever it is, and its settings and secrets."""
    url, cluster_id = state_dir.stored(REDIS_URL), state_dir.stored(CLUSTER_ID)
    if (state_dir.path / REDIS_FOLDER).exists():
        shutil.rmtree(state_dir.path / REDIS_FOLDER, ignore_errors=True)
    elif url and cluster_id:
        from roost.local_cluster.outside_redis import delete_keys

        with contextlib.suppress(ClusterError):
            delete_keys(url, cluster_id)
    state_dir.redis_socket.unlink(missing_ok=True)
    for setting in (*TLS_SETTINGS, KIT_ADDRESS, HEAD_HOST):
        state_dir.forget(setting)
    for folder in (TLS_FOLDER, FILES_FOLDER):
        shutil.rmtree(state_dir.path / folder, ignore_errors=True)
    for setting in (REDIS_URL, TOKEN, CLUSTER_ID, LOG_MARK, DASHBOARD_URL, DASHBOARD_PROBLEM):
        state_dir.forget(setting)
