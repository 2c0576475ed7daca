"""The cluster that `init()` starts when it finds none. It ends when this process does."""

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
    HOME_VARIABLE,
    REDIS_URL,
    TLS_SETTINGS,
    TOKEN,
    StateDir,
)
from roost.system.errors import ClusterError

_STOP_PATIENCE_S = 30.0
# Names the home to the script's subprocesses. ROOST_HOME would draw in those that want their own.
_INHERITED_HOME = "ROOST_INHERITED_HOME"


def inherited_home() -> StateDir | None:
    """Of a cluster that `init` started in a process that this one descends from."""
    return StateDir(Path(path)) if (path := os.environ.get(_INHERITED_HOME)) else None


class ThrowawayCluster:
    """The supervisor stops everything when its stdin closes, which even `kill -9` brings about."""

    def __init__(
        self, flags: list[str], raylet_arguments: list[str], temporary: str | None
    ) -> None:
        home = StateDir(Path(tempfile.mkdtemp(prefix="roost-", dir=temporary)))
        foreign = {s.variable for s in (ADDRESS, TOKEN, REDIS_URL, CLUSTER_ID, *TLS_SETTINGS)}
        environment = {name: value for name, value in os.environ.items() if name not in foreign}
        environment |= {"TMPDIR": temporary} if temporary else {}
        # -P keeps the modules beside a user's script from standing in for the supervisor's own.
        command = [sys.executable, "-P", "-m", "roost_supervisor.supervisor", "--throwaway", *flags]
        reading, lifeline = os.pipe()
        self._lifeline = open(lifeline, "wb", buffering=0)  # noqa: SIM115
        # A forked child of the script must not keep the cluster alive.
        os.register_at_fork(after_in_child=self._lifeline.close)
        self._supervisor = subprocess.Popen(
            [*command, "--", *raylet_arguments] if raylet_arguments else command,
            env=environment | {HOME_VARIABLE: str(home.path)},
            stdin=reading,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        os.close(reading)
        self._home = home
        self._outer_home = os.environ.get(_INHERITED_HOME, "")
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        self.address = home.stored(ADDRESS) or ""
        self.token = home.stored(TOKEN) or ""
        os.environ[_INHERITED_HOME] = str(home.path)

    def stop(self) -> None:
        os.environ[_INHERITED_HOME] = self._outer_home
        self._lifeline.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.communicate(timeout=_STOP_PATIENCE_S)
            shutil.rmtree(self._home.path, ignore_errors=True)

    def _wait_until_ready(self) -> None:
        line = self._supervisor.stdout.readline().strip() if self._supervisor.stdout else ""
        if line != "ready":
            cause = line.removeprefix("error: ") or "its supervisor exited"
            raise ClusterError(f"could not start a local cluster: {cause}")
