"""Starts and stops the one-node cluster that `init()` uses when it finds no other.

The cluster runs under a supervisor process, in a temporary state directory, and ends with the
driver. An environment variable names that directory to the driver's subprocesses.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from roost.state_dir.folder import (
    ADDRESS,
    CLUSTER_ID,
    REDIS_URL,
    STATE_DIR_VARIABLE,
    TLS_SETTINGS,
    TOKEN,
    StateDir,
)
from roost.system.errors import ClusterError

_STOP_TIMEOUT_S = 30.0
# Names the state directory to the script's subprocesses. Setting ROOST_HOME instead would draw in
# those that want a cluster of their own.
_INHERITED_VARIABLE = "ROOST_INHERITED_HOME"


def inherited_state_dir() -> StateDir | None:
    """Return the state directory of a cluster that `init` started here or in an ancestor."""
    return StateDir(Path(path)) if (path := os.environ.get(_INHERITED_VARIABLE)) else None


class ThrowawayCluster:
    """A local cluster, which is running once the constructor returns.

    Its supervisor stops everything when its stdin closes. This process has the other end of that
    pipe, so even `kill -9` of the driver ends the cluster.
    """

    def __init__(self, flags: list[str], raylet_arguments: list[str], temp_dir: str | None) -> None:
        state_dir = StateDir(Path(tempfile.mkdtemp(prefix="roost-", dir=temp_dir)))
        # These would point the new cluster at another one.
        dropped = {s.variable for s in (ADDRESS, TOKEN, REDIS_URL, CLUSTER_ID, *TLS_SETTINGS)}
        environment = {name: value for name, value in os.environ.items() if name not in dropped}
        if temp_dir:
            environment["TMPDIR"] = temp_dir
        # -P keeps the modules beside a user's script from standing in for the supervisor's own.
        command = [sys.executable, "-P", "-m", "roost_supervisor.supervisor", "--throwaway", *flags]
        reading, writing = os.pipe()
        self._supervisor_stdin = open(writing, "wb", buffering=0)  # noqa: SIM115
        # A forked child of the script must not keep the cluster alive.
        os.register_at_fork(after_in_child=self._supervisor_stdin.close)
        self._supervisor = subprocess.Popen(
            [*command, "--", *raylet_arguments] if raylet_arguments else command,
            env=environment | {STATE_DIR_VARIABLE: str(state_dir.path)},
            stdin=reading,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        os.close(reading)
        self._state_dir = state_dir
        self._outer_state_dir = os.environ.get(_INHERITED_VARIABLE, "")
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        self.address = state_dir.stored(ADDRESS) or ""
        self.token = state_dir.stored(TOKEN) or ""
        os.environ[_INHERITED_VARIABLE] = str(state_dir.path)

    def stop(self) -> None:
        """End the cluster, wait for it, and delete its state directory."""
        os.environ[_INHERITED_VARIABLE] = self._outer_state_dir
        self._supervisor_stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.communicate(timeout=_STOP_TIMEOUT_S)
            shutil.rmtree(self._state_dir.path, ignore_errors=True)

    def _wait_until_ready(self) -> None:
        line = self._supervisor.stdout.readline().strip() if self._supervisor.stdout else ""
        if line != "ready":
            cause = line.removeprefix("error: ") or "its supervisor exited"
            raise ClusterError(f"could not start a local cluster: {cause}")
