"""Starting and stopping a cluster on this machine, from the side of the command that does it."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from roost.core.model.spec import ClusterSpec
from roost.local_cluster import log_files, process_records, services, stored
from roost.local_cluster.provider_calls import ERRAND_TIMEOUT_S
from roost.local_cluster.teardown import GRACE_S, stop_cluster
from roost.state_dir.first_spec import store_first_spec
from roost.state_dir.folder import CLUSTER_ID, STOP_COMMAND, StateDir
from roost.state_dir.format_version import check_format
from roost.system.errors import ClusterError
from roost.system.failure_summary import ERROR
from roost_cli.output.messages import warn
from roost_supervisor.supervisor import DETACH, READY, WARNING

_SUPERVISOR_GRACE_S = ERRAND_TIMEOUT_S + 6 * GRACE_S
_LOCK_POLL_S = 0.05


class LocalCluster:
    """A supervisor on its lifeline. The cluster ends with the `with` block unless detached."""

    def __init__(
        self,
        state_dir: StateDir,
        arguments: Sequence[str],
        environment: dict[str, str] | None = None,
    ) -> None:
        self.state_dir = state_dir
        self._command = [sys.executable, "-P", "-m", "roost_supervisor.supervisor", *arguments]
        self._environment = environment
        self._detached = False
        self.resumed = False

    @contextlib.contextmanager
    def started(self, spec: ClusterSpec) -> Iterator[None]:
        """Enters while the services start, so that the caller's own imports overlap with theirs."""
        with _lock(self.state_dir, wait_s=0) as lock:
            check_none_runs(self.state_dir)
            self.resumed = stored.exists(self.state_dir)
            if self.resumed:
                stored.check_resumes(self.state_dir, spec, delete_with="roost down")
            else:
                self._clear_state_dir()
                store_first_spec(self.state_dir, spec)
            # The supervisor inherits the lock, and holds it for as long as it lives.
            self._supervisor = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[lock],
                start_new_session=True,
            )
        try:
            yield
        finally:
            if not self._detached:
                said = self._supervisor.communicate()[0].decode(errors="replace")
                for line in said.splitlines():
                    if line.startswith(WARNING):
                        warn(line.removeprefix(WARNING))
                if self._supervisor.returncode < 0:
                    stop(self.state_dir, keep_state=self.resumed)

    def wait_until_ready(self) -> None:
        if (line := self._read_line()) != READY:
            raise self._failure(line)

    def check(self) -> None:
        """Raises if the supervisor has given up."""
        if self._supervisor.poll() is not None:
            raise self._failure(self._read_line())

    def detach(self) -> None:
        self.check()
        if self._supervisor.stdin:
            self._supervisor.stdin.write(DETACH)
        self._detached = True

    def _clear_state_dir(self) -> None:
        # An `up` that was killed part of the way may have left instances.
        if self.state_dir.stored(CLUSTER_ID):
            stop_cluster(self.state_dir)
        log_files.remove(self.state_dir)

    def _read_line(self) -> str:
        output = self._supervisor.stdout
        return output.readline().decode(errors="replace").strip() if output else ""

    def _failure(self, line: str) -> ClusterError:
        return ClusterError(line.removeprefix(ERROR) or "the cluster was stopped as it started")


@contextlib.contextmanager
def throwaway(spec: ClusterSpec) -> Iterator[LocalCluster]:
    """A starting cluster in a home of its own, which no setting of the user's can redirect."""
    state_dir = StateDir(Path(tempfile.mkdtemp(prefix="roost-")))
    cluster = LocalCluster(state_dir, ["--throwaway"], services.environment(state_dir))
    try:
        with cluster.started(spec):
            yield cluster
    finally:
        if not process_records.running(state_dir, services.SUPERVISOR):
            shutil.rmtree(state_dir.path, ignore_errors=True)


def check_is_ours(state_dir: StateDir) -> None:
    """Services in other containers would run on with their state deleted."""
    if command := state_dir.get(STOP_COMMAND):
        raise ClusterError(
            f"{state_dir.path} belongs to a cluster that `roost up` did not start: "
            f"to delete that cluster, run `{command}` where it was started"
        )


def check_none_runs(state_dir: StateDir) -> None:
    onlookers = services.SUPERVISOR, services.DASHBOARD
    if any(process.role not in onlookers for process in process_records.running(state_dir)):
        raise _already_running(state_dir)


def stop(state_dir: StateDir, keep_state: bool = False) -> bool:
    """Stop the home's cluster, and say whether there was one."""
    if not (
        process_records.running(state_dir)
        or state_dir.stored(CLUSTER_ID)
        or state_dir.spec_file.exists()
    ):
        return False
    # The supervisor does the work if it can. What it leaves, if it was killed, is stopped here.
    with _lock(state_dir, _SUPERVISOR_GRACE_S):
        stop_cluster(state_dir, keep_state)
    return True


@contextlib.contextmanager
def _lock(state_dir: StateDir, wait_s: float) -> Iterator[int]:
    """One cluster a home. With time to wait, it also stops the supervisor that holds the lock."""
    try:
        state_dir.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(state_dir.lock_file, os.O_CREAT | os.O_RDWR, 0o600)
    except OSError as error:
        raise ClusterError(f"cannot use {state_dir.path} as a home: {error.strerror}") from None
    try:
        check_format(state_dir)
        # A driver that looks for the cluster holds the lock for an instant.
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
        "stop it with `roost down`, or set ROOST_HOME to another folder for a second one"
    )
