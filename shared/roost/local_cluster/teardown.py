"""Stopping a home's cluster. It needs only the home, so it works whatever has died."""

import contextlib
import os
import shutil

from roost.local_cluster import process_records, services
from roost.local_cluster.certificates import forget_tls
from roost.local_cluster.provider_calls import run_errand
from roost.local_cluster.redis_server import DATA_FOLDER
from roost.local_cluster.stored import HEAD_PORT
from roost.state_dir.dashboard_key import DASHBOARD_PROBLEM, DASHBOARD_URL
from roost.state_dir.folder import (
    ADDRESS,
    CLUSTER_ID,
    LOG_MARK,
    REDIS_URL,
    STATE_DIR_VARIABLE,
    TOKEN,
    StateDir,
)
from roost.state_dir.format_version import FORMAT
from roost.system.errors import ClusterError

GRACE_S = 5.0
# Each needs the later ones in order to end cleanly.
_STOPPED = (services.DASHBOARD, services.AUTOSCALER, services.RAYLET, services.GCS, services.REDIS)


def stop_cluster(state_dir: StateDir, keep_state: bool = False) -> None:
    """Raises if instances may be left, and then keeps what a second try needs."""
    processes = process_records.running(state_dir, *_STOPPED)
    # Found first, as a process whose parent has ended can no longer be traced to it.
    descendants = [child for process in processes for child in process.descendants()]
    try:
        # While the autoscaler runs, it would replace each instance that ends.
        process_records.stop(process_records.running(state_dir, services.AUTOSCALER), GRACE_S)
        # A resume that failed before its autoscaler ran leaves the instances as it found them.
        had_autoscaler = any(process.role == services.AUTOSCALER for process in processes)
        if had_autoscaler or (state_dir.spec_file.exists() and not keep_state):
            _stop_instances(state_dir)
    finally:
        for role in _STOPPED:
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
        _forget_state(state_dir)
    state_dir.spec_file.unlink(missing_ok=True)
    state_dir.forget(FORMAT)


def _stop_instances(state_dir: StateDir) -> None:
    # Services that were started by hand may have had their cluster's id from the environment.
    by_hand = {**os.environ, STATE_DIR_VARIABLE: str(state_dir.path)}
    environment = services.environment(state_dir) if state_dir.stored(CLUSTER_ID) else by_hand
    if cause := run_errand(environment, "--stop-instances"):
        raise ClusterError(f"some instances may still run, so try `roost down` again: {cause}")


def _forget_state(state_dir: StateDir) -> None:
    url, cluster_id = state_dir.stored(REDIS_URL), state_dir.stored(CLUSTER_ID)
    if (state_dir.path / DATA_FOLDER).exists():
        shutil.rmtree(state_dir.path / DATA_FOLDER, ignore_errors=True)
    elif url and cluster_id:
        from roost.local_cluster.outside_redis import delete_keys

        with contextlib.suppress(ClusterError):
            delete_keys(url, cluster_id)
    forget_tls(state_dir)
    for setting in (REDIS_URL, TOKEN, CLUSTER_ID, LOG_MARK, DASHBOARD_URL, DASHBOARD_PROBLEM):
        state_dir.forget(setting)
