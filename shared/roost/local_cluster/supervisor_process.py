"""How the supervisor is started, and what it and its starter say to each other.

The starter is a `roost` command, or a script whose `init()` found no cluster. The supervisor's one
argument is its options. On stdout it writes one line, `READY` or an error, and when it stops, a
`WARNING` if instances may be left. Its stdin is a pipe that the starter keeps open: when that
closes, even through `kill -9`, it stops the cluster, unless the starter first wrote `DETACH`.
"""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from roost.local_cluster import services
from roost.state_dir.folder import LOOPBACK
from roost.system.failure_summary import ERROR_PREFIX

READY = "ready"
WARNING = "warning: "
DETACH = b"detach\n"
# How long each service may take to start.
START_TIMEOUT_S = 60.0


class SupervisorOptions(NamedTuple):
    """What the starter chooses about a cluster. The rest comes from the state directory."""

    # A throwaway cluster has its own Redis, and its state directory is deleted with it.
    throwaway: bool = False
    gcs_replicas: int = 1
    # Whether to use TLS. None leaves that to `encryption`.
    tls: bool | None = None
    host: str = LOOPBACK
    # 0 picks a free port, here and for the dashboard.
    head_port: int = 0
    # None starts no dashboard.
    dashboard_port: int | None = None
    # Where the dashboard listens, if not on `host`.
    dashboard_host: str | None = None
    # The head raylet's flags, for a cluster that has no cluster file.
    head_flags: Sequence[str] = ()

    def to_argument(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_argument(cls, argument: str) -> Self:
        return cls(**json.loads(argument))


class SupervisorProcess:
    """The starter's handle on a supervisor, which begins to start its cluster at once."""

    def __init__(
        self,
        options: SupervisorOptions,
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        # The error that the supervisor reported, once `wait_until_ready` or `has_exited` read it.
        self.error = ""
        reader, writer = os.pipe()
        self._stdin = open(writer, "wb", buffering=0)  # noqa: SIM115
        # A forked child of the starter must not keep the cluster alive.
        os.register_at_fork(after_in_child=self._stdin.close)
        try:
            self._process = subprocess.Popen(
                services.command(services.SUPERVISOR, options.to_argument()),
                env=environment,
                stdin=reader,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        finally:
            os.close(reader)

    def wait_until_ready(self) -> bool:
        """Return True once the head has an address, or False if the cluster did not start."""
        line = self._read_line()
        if line != READY:
            self.error = line.removeprefix(ERROR_PREFIX)
        return line == READY

    def has_exited(self) -> bool:
        if self._process.poll() is None:
            return False
        self.error = self._read_line().removeprefix(ERROR_PREFIX)
        return True

    @property
    def was_killed(self) -> bool:
        """True if a signal ended the supervisor, so that its services may still run."""
        return (self._process.returncode or 0) < 0

    def detach(self) -> None:
        """Let the cluster outlive this process, and keep its state for a resume."""
        self._stdin.write(DETACH)

    def stop(self, timeout_s: float | None = None) -> list[str]:
        """Have the supervisor stop the cluster, wait for its exit, and return its warnings.

        Raises `subprocess.TimeoutExpired` if it is still stopping after `timeout_s`.
        """
        self._stdin.close()
        output, _ = self._process.communicate(timeout=timeout_s)
        lines = output.decode(errors="replace").splitlines()
        return [line.removeprefix(WARNING) for line in lines if line.startswith(WARNING)]

    def _read_line(self) -> str:
        stdout = self._process.stdout
        return stdout.readline().decode(errors="replace").strip() if stdout else ""
