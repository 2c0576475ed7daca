"""The process that starts a local cluster's services, restarts them, and stops them.

It prints one line, `ready` or `error: ...`, and at its end a warning if instances may be left. Its
stdin is a lifeline: when that closes, however its starter ended, it stops the cluster, unless the
starter first wrote `DETACH`. It runs before every first task, so it imports little.

A cluster that was once detached keeps its state when it stops, as at a reboot, and is resumed.
"""

import argparse
import contextlib
import fcntl
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from roost.local_cluster import log_files, process_records, services, stored
from roost.local_cluster.certificates import set_up_tls
from roost.local_cluster.ports import free_port
from roost.local_cluster.redis_server import DATA_FOLDER, RedisServer
from roost.local_cluster.teardown import GRACE_S, stop_cluster
from roost.net.sockets import listen, web_url
from roost.state_dir.dashboard_key import DASHBOARD_PROBLEM, DASHBOARD_URL
from roost.state_dir.folder import (
    ADDRESS,
    CLUSTER_ID,
    LOOPBACK,
    REDIS_URL,
    TLS_CERT,
    TOKEN,
    StateDir,
)
from roost.system.errors import ClusterError
from roost.system.failure_summary import ERROR, last_words, tail_of
from roost.system.ids import new_id

READY = "ready"
WARNING = "warning: "
DETACH = b"detach\n"
START_TIMEOUT_S = 60.0

_START_POLL_S = 0.004
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0
# A service that ran this long starts again without the pause that its earlier deaths earned.
_HEALTHY_S = 10.0
_CHECK_DISK_S = 0.5


class _Stop(Exception):
    """The supervisor was told to stop, or its lifeline closed."""


@dataclass
class _Service:
    role: str
    # Also names its log.
    name: str
    command: list[str]
    # Kept open here, so that its port is still its own when it restarts.
    listener: socket.socket | None = None
    process: subprocess.Popen[bytes] | None = None
    started_at: float = 0.0
    restart_at: float = 0.0
    pause_s: float = 0.0


class Supervisor:
    def __init__(self, state_dir: StateDir, options: argparse.Namespace) -> None:
        self._state_dir = state_dir
        self._options = options
        self._services: list[_Service] = []
        # Until someone relies on the cluster, a service that dies is a failure to start.
        self._restarting = False
        self._signals = _signal_pipe()
        self._watched = [self._signals, sys.stdin.fileno()]
        self._port = ""
        self._redis: RedisServer | None = None
        self.abandoned = False

    def start(self) -> None:
        state_dir, options = self._state_dir, self._options
        state_dir.forget(ADDRESS)
        resuming, port = stored.exists(state_dir), options.port
        if resuming:
            port = port or free_port(options.host, int(state_dir.require(stored.HEAD_PORT)))
        else:
            state_dir.store(CLUSTER_ID, new_id())
            state_dir.forget(TOKEN)
        state_dir.store(TOKEN, state_dir.get(TOKEN) or os.urandom(24).hex())
        if not options.throwaway:
            set_up_tls(state_dir, options.tls, options.host)
        url = self._start_redis(state_dir.stored(REDIS_URL) or "" if resuming else "")
        if resuming:
            from roost_supervisor.stored_log import check_is_whole

            # First, so that a wrong ROOST_REDIS_URL does not replace the one that has the log.
            check_is_whole(state_dir, url)
        state_dir.store(REDIS_URL, url)
        host = f"--host={options.host}"
        for replica in range(1, options.gcs_replicas + 1):
            self._add(services.GCS, services.command(services.GCS, host), f"gcs-{replica}")
        has_file = state_dir.spec_file.exists()
        node = services.head_flags(state_dir) if has_file else options.raylet
        arguments = "--head", host, *node, f"--port={port}"
        head = self._add(services.RAYLET, services.command(services.RAYLET, *arguments), "head")
        if has_file:
            self._add(services.AUTOSCALER, services.command(services.AUTOSCALER, host))
        self._start_dashboard()
        self._wait_until(lambda: state_dir.stored(ADDRESS) is not None, head)
        # Whoever was given the address must find a restarted head there too.
        self._port = str(state_dir.stored(ADDRESS)).rpartition(":")[2]
        head.command[-1] = f"--port={self._port}"
        self._restarting = options.throwaway

    def supervise(self) -> None:
        while True:
            due = [service.restart_at for service in self._services if service.process is None]
            self._step(max(min(due) - time.monotonic(), 0) if due else log_files.ROTATE_EVERY_S)
            log_files.rotate(self._state_dir)

    def stop_children(self) -> None:
        """Those that the ledger lacks: the disk was full, or the home has been deleted."""
        unrecorded = (
            process_records.identify(service.role, service.process.pid)
            for service in self._services
            if service.process and service.process.poll() is None
        )
        process_records.stop_with_descendants(list(filter(None, unrecorded)), GRACE_S)
        for service in self._services:
            if service.process:
                service.process.poll()

    def _start_redis(self, earlier_url: str) -> str:
        """Returns its URL."""
        outside = os.environ.get(REDIS_URL.variable, "").strip()
        if earlier_url:
            # A log in the home stays there. An outside Redis may have a new address or password.
            outside = (
                "" if (self._state_dir.path / DATA_FOLDER).exists() else outside or earlier_url
            )
        if outside and not self._options.throwaway:
            return outside
        redis = self._redis = RedisServer(self._state_dir, self._options.host, earlier_url)
        self._wait_until(redis.answers, self._add(services.REDIS, redis.command))
        return redis.url

    def _start_dashboard(self) -> None:
        """Its port is open from here on, so a link works before the dashboard has loaded."""
        state_dir, options = self._state_dir, self._options
        earlier_port = int((state_dir.stored(DASHBOARD_URL) or "0").rpartition(":")[2])
        state_dir.forget(DASHBOARD_PROBLEM)
        if options.dashboard_port is None:
            state_dir.forget(DASHBOARD_URL)
            return
        host = options.dashboard_host or options.host
        try:
            listener = listen(host, options.dashboard_port or free_port(host, earlier_port))
        except ClusterError as error:
            self._do_without_dashboard(error)
            return
        has_tls = state_dir.stored(TLS_CERT) is not None
        state_dir.store(DASHBOARD_URL, web_url(host, listener.getsockname()[1], has_tls))
        flags = f"--host={host}", f"--socket={listener.fileno()}"
        self._add(services.DASHBOARD, services.command(services.DASHBOARD, *flags), "", listener)

    def _do_without_dashboard(self, error: ClusterError) -> None:
        self._state_dir.forget(DASHBOARD_URL)
        self._state_dir.store(DASHBOARD_PROBLEM, str(error))

    def _add(
        self, role: str, command: list[str], name: str = "", listener: socket.socket | None = None
    ) -> _Service:
        self._services.append(service := _Service(role, name or role, command, listener))
        self._launch(service)
        return service

    def _launch(self, service: _Service) -> None:
        with open(self._log_of(service), "ab") as log:
            service.process = subprocess.Popen(
                service.command,
                cwd=self._state_dir.path if service.role == services.REDIS else None,
                env=services.environment(self._state_dir),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[service.listener.fileno()] if service.listener else [],
            )
        service.started_at = time.monotonic()
        process_records.record(self._state_dir, service.role, service.process.pid)

    def _wait_until(self, condition: Callable[[], bool], service: _Service) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise self._failure(service, f"was not ready within {START_TIMEOUT_S:.0f} s")
            self._step(_START_POLL_S)

    def _step(self, timeout_s: float | None) -> None:
        """Sleep until something happens, and deal with it."""
        for source in select.select(self._watched, [], [], timeout_s)[0]:
            data = os.read(source, 4096)
            if source == self._signals:
                if set(data) != {signal.SIGCHLD}:
                    raise _Stop
            elif data == DETACH:
                self._watched.remove(source)
                self._restarting = True
                stored.keep(self._state_dir, self._port)
            elif not data:
                self.abandoned = True
                raise _Stop
        for service in list(self._services):
            if service.process is None:
                if time.monotonic() >= service.restart_at:
                    self._restart(service)
            elif (status := service.process.poll()) is not None:
                process_records.forget(self._state_dir, service.process.pid)
                if self._restarting:
                    self._schedule_restart(service, f"it ended with status {status}")
                else:
                    self._give_up(service)

    def _give_up(self, service: _Service) -> None:
        failure = self._failure(service, "did not start")
        if service.role != services.DASHBOARD:
            raise failure
        self._services.remove(service)
        if service.listener:
            service.listener.close()
        self._do_without_dashboard(failure)

    def _restart(self, service: _Service) -> None:
        try:
            if service.role == services.REDIS and self._redis and self._redis.waits_for_space():
                # So its next death earns no long pause either.
                service.restart_at, service.pause_s = time.monotonic() + _CHECK_DISK_S, 0.0
            else:
                self._launch(service)
        except OSError as error:
            if service.process is None:
                service.started_at = time.monotonic()
                self._schedule_restart(service, str(error))

    def _schedule_restart(self, service: _Service, cause: str) -> None:
        healthy = time.monotonic() - service.started_at > _HEALTHY_S
        doubled = min(max(2 * service.pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        service.pause_s = _FIRST_PAUSE_S if healthy else doubled
        service.process, service.restart_at = None, time.monotonic() + service.pause_s
        _log(f"starting {service.name} again in {service.pause_s:g} s: {cause}")

    def _failure(self, service: _Service, what: str) -> ClusterError:
        tail = tail_of(self._log_of(service)).strip()
        # Of one that hangs, the last ordinary entry says what it waits for.
        words = last_words(tail) or tail.rpartition("\n")[2] or "it gave no reason"
        return ClusterError(f"{service.name} {what}: {words}")

    def _log_of(self, service: _Service) -> Path:
        return self._state_dir.folder(services.LOGS) / f"{service.name}.log"


def _signal_pipe() -> int:
    """Signals arrive as bytes on a pipe, so that none can cut a start or a stop in half."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return reader


def _keep_from_sweeps(state_dir: StateDir) -> None:
    """systemd's sweep of /tmp skips a folder that is locked. The lock ends with this process."""
    fcntl.flock(os.open(state_dir.path, os.O_RDONLY), fcntl.LOCK_EX)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # The starter may be gone.
        os.write(sys.stdout.fileno(), f"{line}\n".encode(errors="replace"))


def _log(line: str) -> None:
    with contextlib.suppress(OSError):  # The disk may be full.
        print(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), line, file=sys.stderr)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Internal: runs a local cluster's services.")
    parser.add_argument("--throwaway", action="store_true", help="remove the home at the end")
    parser.add_argument("--gcs-replicas", type=int, default=1)
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--port", type=int, default=0, help="of the head")
    parser.add_argument("--dashboard-port", type=int, help="left out, there is no dashboard")
    parser.add_argument("--dashboard-host", help="in place of --host")
    parser.add_argument("raylet", nargs="*", help="after --, for a head with no cluster file")
    return parser.parse_args()


def main() -> None:
    options, state_dir = _parse_arguments(), StateDir.current()
    supervisor = Supervisor(state_dir, options)
    try:
        if options.throwaway:
            _keep_from_sweeps(state_dir)
        with open(state_dir.folder(services.LOGS) / "supervisor.log", "ab") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
        process_records.record(state_dir, services.SUPERVISOR, os.getpid())
        supervisor.start()
        _say(READY)
        supervisor.supervise()
    except _Stop:
        pass
    except (ClusterError, OSError) as error:
        _say(f"{ERROR}{error}")
        sys.exit(1)
    finally:
        if supervisor.abandoned:
            process_records.stop_with_descendants(
                process_records.running(state_dir, services.SCRIPT), GRACE_S
            )
        try:
            stop_cluster(state_dir, keep_state=stored.exists(state_dir))
        except ClusterError as error:
            _log(str(error))
            _say(f"{WARNING}{error}")
        supervisor.stop_children()
        if options.throwaway:
            shutil.rmtree(state_dir.path, ignore_errors=True)


if __name__ == "__main__":
    main()
