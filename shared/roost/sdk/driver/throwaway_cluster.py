"""Starts and stops the clusters of `cluster_utils`, and the one of an `init()` that finds no other.

Such a cluster runs under a supervisor process, in a temporary state directory, and ends with
the driver. An environment variable names that directory to the driver's subprocesses.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from roost.core.model.spec import ClusterSpec
from roost.local_cluster import services
from roost.local_cluster.supervisor_process import SupervisorOptions, SupervisorProcess
from roost.state_dir.first_spec import store_first_spec
from roost.state_dir.folder import ADDRESS, TOKEN, StateDir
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

    def __init__(
        self,
        options: SupervisorOptions,
        temp_dir: str | None,
        spec: ClusterSpec | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """With a `spec`, the cluster has an autoscaler. Its services also get `variables`."""
        self.state_dir = state_dir = StateDir(Path(tempfile.mkdtemp(prefix="roost-", dir=temp_dir)))
        environment = services.environment(state_dir) | dict(variables or {})
        if temp_dir:
            environment["TMPDIR"] = temp_dir
        if spec:
            store_first_spec(state_dir, spec)
        self._supervisor = SupervisorProcess(options._replace(throwaway=True), environment)
        # What the variable said before this process started any cluster.
        self._outer_state_dir: str = (
            started_here[0]._outer_state_dir
            if started_here
            else os.environ.get(_INHERITED_VARIABLE, "")
        )
        started_here.append(self)
        try:
            if not self._supervisor.wait_until_ready():
                cause = self._supervisor.error or "its supervisor exited"
                raise ClusterError(f"could not start a local cluster: {cause}")
        except BaseException:
            self.stop()
            raise
        self.address = state_dir.stored(ADDRESS) or ""
        self.token = state_dir.stored(TOKEN) or ""
        os.environ[_INHERITED_VARIABLE] = str(state_dir.path)

    def stop(self) -> None:
        """End the cluster, wait for it, and delete its state directory."""
        started_here[:] = [other for other in started_here if other is not self]
        os.environ[_INHERITED_VARIABLE] = (
            str(started_here[-1].state_dir.path) if started_here else self._outer_state_dir
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.stop(_STOP_TIMEOUT_S)
            shutil.rmtree(self.state_dir.path, ignore_errors=True)


# The clusters that this process has started and not stopped, oldest first.
started_here: list[ThrowawayCluster] = []
os.register_at_fork(after_in_child=started_here.clear)
