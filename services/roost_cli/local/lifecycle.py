"""Starts and stops a cluster on this machine, for `up`, `stop`, `down`, `run` and `demo`.

The supervisor runs the services. This module prepares the state directory, and locks it so that
it never has two clusters.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from roost.core.model.spec import ClusterSpec
from roost.local_cluster import log_files, process_records, services, stored_cluster
from roost.local_cluster.offline_operations import OFFLINE_OPERATION_TIMEOUT_S
from roost.local_cluster.supervisor_process import SupervisorOptions, SupervisorProcess
from roost.local_cluster.teardown import GRACE_S, stop_cluster
from roost.state_dir.first_spec import store_first_spec
from roost.state_dir.folder import ADDRESS, CLUSTER_ID, STOP_COMMAND, StateDir
from roost.state_dir.format_version import check_format
from roost.system.errors import ClusterError
from roost_cli.local.resume import check_resumes
from roost_cli.output.messages import warn

# The supervisor may have to stop the instances, and then each service in turn.
_SUPERVISOR_GRACE_S = OFFLINE_OPERATION_TIMEOUT_S + 6 * GRACE_S
_LOCK_POLL_S = 0.05


class LocalCluster:
    """A cluster that this command starts. It ends with the `started` block unless detached."""

    def __init__(
        self,
        state_dir: StateDir,
        options: SupervisorOptions,
        environment: dict[str, str] | None = None,
    ) -> None:
        self.state_dir = state_dir
        self._options = options
        self._environment = environment
        self._detached = False
        # Whether `started` found a stored cluster, and did not make a new one.
        self.resumed = False

    @contextlib.contextmanager
    def started(self, spec: ClusterSpec) -> Iterator[None]:
        """Start or resume the cluster, and stop it when the block ends unless it was detached.

        The block begins while the services start, so that the caller's imports overlap with theirs.
        """
        with _lock(self.state_dir, wait_s=0) as lock:
            check_none_runs(self.state_dir)
            self.resumed = stored_cluster.exists(self.state_dir)
            if self.resumed:
                check_resumes(self.state_dir, spec, delete_with="roost down")
            else:
                self._clear_state_dir()
                store_first_spec(self.state_dir, spec)
            # The supervisor inherits the lock, and keeps it for as long as it lives.
            self._supervisor = SupervisorProcess(self._options, self._environment, pass_fds=[lock])
        try:
            yield
        finally:
            if not self._detached:
                for warning in self._supervisor.stop():
                    warn(warning)
                if self._supervisor.was_killed:
                    stop(self.state_dir, keep_state=self.resumed, unwinding=True)

    def wait_until_ready(self) -> None:
        """Return once the head has an address, and raise if a service did not start."""
        if not self._supervisor.wait_until_ready():
            raise self._failure()

    def check(self) -> None:
        """Raise if the supervisor has exited."""
        if self._supervisor.has_exited():
            raise self._failure()

    def detach(self) -> None:
        """Leave the cluster running after this command."""
        self.check()
        self._supervisor.detach()
        self._detached = True

    def _clear_state_dir(self) -> None:
        # An `up` that was killed part of the way may have left instances.
        if self.state_dir.stored(CLUSTER_ID):
            stop_cluster(self.state_dir)
        remove_logs(self.state_dir)

    def _failure(self) -> ClusterError:
        return ClusterError(self._supervisor.error or "the cluster was stopped as it started")


def remove_logs(state_dir: StateDir) -> None:
    """Delete the logs of an earlier cluster's services, and no other file."""
    for suffix in (log_files.CURRENT_SUFFIX, log_files.ROTATED_SUFFIX):
        for log in log_files.find(state_dir, suffix):
            log.unlink(missing_ok=True)


@contextlib.contextmanager
def throwaway(spec: ClusterSpec) -> Iterator[LocalCluster]:
    """Start a cluster in a temporary state directory, which none of the user's settings affect."""
    state_dir = StateDir(Path(tempfile.mkdtemp(prefix="roost-")))
    cluster = LocalCluster(
        state_dir, SupervisorOptions(throwaway=True), services.environment(state_dir)
    )
    try:
        with cluster.started(spec):
            yield cluster
    finally:
        if not process_records.running(state_dir, services.SUPERVISOR):
            shutil.rmtree(state_dir.path, ignore_errors=True)


def check_started_by_up(state_dir: StateDir) -> None:
    """Raise if compose or Helm runs this state directory's cluster.

    Its services are in other containers, and would run on with their state deleted.
    """
    if command := state_dir.get(STOP_COMMAND):
        raise ClusterError(
            f"{state_dir.path} belongs to a cluster that `roost up` did not start: "
            f"to delete that cluster, run `{command}` where it was started. To keep its state, "
            "only stop its containers, as `docker compose down` does"
        )


def check_can_stop(state_dir: StateDir, command: str) -> None:
    """Raise if something else runs the state directory's cluster, or the user may mean another."""
    check_started_by_up(state_dir)
    named, own = state_dir.get(ADDRESS), state_dir.stored(ADDRESS)
    if named == own:
        return
    if own is None and stored_cluster.exists(state_dir):
        raise ClusterError(
            f"{ADDRESS.variable} names a cluster at {named}, and the one under {state_dir.path} is "
            f"stopped: unset {ADDRESS.variable} if you mean that one, or else run `{command}` "
            "where the other was started"
        )
    raise ClusterError(
        f"{ADDRESS.variable} names the cluster at {named}, which was not started under "
        f"{state_dir.path}: run `{command}` where it was started"
        + (f", or unset {ADDRESS.variable} to stop the one at {own}" if own else "")
    )


def check_none_runs(state_dir: StateDir) -> None:
    """Raise if a cluster runs there. A supervisor or a dashboard alone is not a cluster."""
    ignored = services.SUPERVISOR, services.DASHBOARD
    if any(process.role not in ignored for process in process_records.running(state_dir)):
        raise _already_running(state_dir)


def stop(state_dir: StateDir, keep_state: bool = False, unwinding: bool = False) -> bool:
    """Stop the state directory's cluster as `stop_cluster` does. Return whether there was one."""
    if not (
        process_records.running(state_dir)
        or state_dir.stored(CLUSTER_ID)
        or state_dir.spec_file.exists()
    ):
        return False
    # The supervisor does the work if it can. What it leaves, if it was killed, is stopped here.
    with _lock(state_dir, _SUPERVISOR_GRACE_S):
        stop_cluster(state_dir, keep_state, unwinding)
    return True


@contextlib.contextmanager
def _lock(state_dir: StateDir, wait_s: float) -> Iterator[int]:
    """Lock the state directory and yield the descriptor, or raise if a cluster keeps it locked.

    With `wait_s` above zero, it first stops the supervisor that has the lock.
    """
    try:
        state_dir.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(state_dir.lock_file, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise ClusterError(f"cannot use {state_dir.path} as ROOST_HOME: {error.strerror}") from None
    try:
        check_format(state_dir)
        # A driver that looks for the cluster takes the lock for an instant.
        deadline = time.monotonic() + max(wait_s, 3 * _LOCK_POLL_S)
        while True:
            if wait_s:
                process_records.stop(
                    process_records.running(state_dir, services.SUPERVISOR), wait_s
                )
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise _already_running(state_dir)
            time.sleep(_LOCK_POLL_S)
        yield lock
    finally:
        os.close(lock)


def _already_running(state_dir: StateDir) -> ClusterError:
    return ClusterError(
        f"a cluster is already running under {state_dir.path}: change it with `roost apply`, "
        "stop it with `roost stop`, delete it with `roost down`, or set ROOST_HOME to another "
        "folder for a second one"
    )
