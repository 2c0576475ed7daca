"""Runs the services as child processes, and restarts one that exits, with a growing pause.

It records each process in the state directory, so that `roost down` can stop the cluster even if
the supervisor has been killed.
"""

import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from roost.local_cluster import log_files, process_records, services, stored_cluster
from roost.local_cluster.supervisor_process import START_TIMEOUT_S
from roost.local_cluster.teardown import GRACE_S
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError
from roost.system.failure_summary import read_log_tail, summarize_failure
from roost_supervisor import logs
from roost_supervisor.starter import Starter

_START_POLL_S = 0.004
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0
# A service that ran this long starts again without the pause that its earlier exits earned.
_HEALTHY_S = 10.0
_BLOCKED_POLL_S = 0.5


@dataclass
class SupervisedService:
    """How to run one service, and the state of its current process."""

    role: str
    # Names it in messages, and names its log.
    name: str
    command: list[str]
    cwd: Path | None = None
    # A socket that it inherits. It stays open here, so the port is still its own after a restart.
    listener: socket.socket | None = None
    # If set, the cluster can start without this service, and this is called with why it failed.
    on_start_failure: Callable[[ClusterError], None] | None = None
    # If set, it is asked before each restart, which waits for as long as it returns True.
    restart_is_blocked: Callable[[], bool] | None = None

    # None while it waits for `restart_at_s`. Times are on the monotonic clock.
    process: subprocess.Popen[bytes] | None = None
    started_at_s: float = 0.0
    restart_at_s: float = 0.0
    pause_s: float = 0.0


class Supervisor:
    """The cluster's running services. Whatever waits here may raise `StopRequested`."""

    def __init__(self, state_dir: StateDir, starter: Starter) -> None:
        self._state_dir = state_dir
        self._starter = starter
        self._services: list[SupervisedService] = []
        # Until someone relies on the cluster, a service that exits is a failure to start.
        self.restarts_services = False
        # Stored for a resume when the starter detaches.
        self.head_port = ""

    def start(self, service: SupervisedService) -> None:
        """Launch the service and watch it, without waiting for it to be ready."""
        self._services.append(service)
        self._launch(service)

    def wait_until(self, is_ready: Callable[[], bool], service: SupervisedService) -> None:
        """Watch all services until this one is ready. Raises if it is late or any has failed."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_ready():
            if time.monotonic() > deadline:
                raise self._failure(service, f"was not ready within {START_TIMEOUT_S:.0f} s")
            self._step(_START_POLL_S)

    def run(self) -> None:
        """Watch the services and rotate their logs, until a stop or a failure raises."""
        while True:
            due = [service.restart_at_s for service in self._services if service.process is None]
            self._step(max(min(due) - time.monotonic(), 0) if due else logs.ROTATE_EVERY_S)
            logs.rotate(self._state_dir)

    def stop_remaining(self) -> None:
        """Stop the children that `stop_cluster` missed, and collect every exit status.

        A child has no record if the disk was full, or if the state directory has been deleted.
        """
        unrecorded = (
            process_records.identify(service.role, service.process.pid)
            for service in self._services
            if service.process and service.process.poll() is None
        )
        process_records.stop_with_descendants(list(filter(None, unrecorded)), GRACE_S)
        for service in self._services:
            if service.process:
                service.process.poll()

    def _launch(self, service: SupervisedService) -> None:
        """Start a service's process with its output in its log, and record its pid."""
        with open(log_files.path_of(self._state_dir, service.name), "ab") as log:
            service.process = subprocess.Popen(
                service.command,
                cwd=service.cwd,
                env=services.environment(self._state_dir),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[service.listener.fileno()] if service.listener else [],
            )
        service.started_at_s = time.monotonic()
        process_records.record(self._state_dir, service.role, service.process.pid)

    def _step(self, timeout_s: float) -> None:
        """Sleep until something happens, then deal with a detach, exits and due restarts."""
        detached = self._starter.wait(timeout_s)
        if detached:
            self.restarts_services = True
            self._state_dir.store(stored_cluster.HEAD_PORT, self.head_port)
            stored_cluster.flush(self._state_dir)
        for service in list(self._services):
            if service.process is None:
                if time.monotonic() >= service.restart_at_s:
                    self._restart(service)
            elif (status := service.process.poll()) is not None:
                process_records.forget(self._state_dir, service.process.pid)
                if self.restarts_services:
                    self._schedule_restart(service, f"it ended with status {status}")
                else:
                    self._give_up(service)

    def _give_up(self, service: SupervisedService) -> None:
        """Fail the cluster's start, or go on without the service if it is optional."""
        failure = self._failure(service, "did not start")
        if service.on_start_failure is None:
            raise failure
        self._services.remove(service)
        if service.listener:
            service.listener.close()
        service.on_start_failure(failure)

    def _restart(self, service: SupervisedService) -> None:
        """Start a service again, or put that off if it is blocked or cannot be launched."""
        try:
            if service.restart_is_blocked and service.restart_is_blocked():
                service.restart_at_s = time.monotonic() + _BLOCKED_POLL_S
                # The service's exits were not its fault, so its pause starts again from zero.
                service.pause_s = 0.0
            else:
                self._launch(service)
        except OSError as error:
            # If only the process record could not be written, the service does run.
            if service.process is None:
                service.started_at_s = time.monotonic()
                self._schedule_restart(service, str(error))

    def _schedule_restart(self, service: SupervisedService, cause: str) -> None:
        if time.monotonic() - service.started_at_s > _HEALTHY_S:
            service.pause_s = _FIRST_PAUSE_S
        else:
            service.pause_s = min(max(2 * service.pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        service.process = None
        service.restart_at_s = time.monotonic() + service.pause_s
        logs.log(f"starting {service.name} again in {service.pause_s:g} s: {cause}")

    def _failure(self, service: SupervisedService, what: str) -> ClusterError:
        """Return an error that quotes the end of the service's log."""
        tail = read_log_tail(log_files.path_of(self._state_dir, service.name)).strip()
        # A service that hangs has written no error, but its last entry says what it waits for.
        words = summarize_failure(tail) or tail.rpartition("\n")[2] or "it gave no reason"
        return ClusterError(f"{service.name} {what}: {words}")
