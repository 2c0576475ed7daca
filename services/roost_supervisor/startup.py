"""Starts a new cluster's services, or a stored cluster's again.

It stores the cluster's id, token and Redis URL in the state directory, where the services and the
commands read them. Redis comes first, and the other services then start side by side.
"""

import os
from typing import TYPE_CHECKING

from roost.local_cluster import encryption, services, stored_cluster
from roost.local_cluster.supervisor_process import SupervisorOptions
from roost.net.addresses import is_loopback, web_url
from roost.net.sockets import listen
from roost.state_dir.dashboard_key import DASHBOARD_PROBLEM, DASHBOARD_URL
from roost.state_dir.folder import (
    ADDRESS,
    CLUSTER_ID,
    REDIS_URL,
    TLS_CERT,
    TLS_SETTINGS,
    TOKEN,
    StateDir,
)
from roost.state_dir.tls_switch import asked_for
from roost.system.errors import ClusterError
from roost.system.ids import new_id
from roost_supervisor.ports import free_port
from roost_supervisor.redis_server import RedisServer
from roost_supervisor.supervisor import SupervisedService, Supervisor

if TYPE_CHECKING:
    from roost.rpc.tls import Tls

_NO_REDIS_TLS_FIX = (
    "Beyond loopback it needs TLS, which some builds lack, such as the `embedded` extra's: install "
    "redis-server from your system or conda-forge, or add --no-tls to run unencrypted"
)


class ClusterStartup:
    """The steps of one start. Each hands its service to the supervisor."""

    def __init__(
        self, state_dir: StateDir, options: SupervisorOptions, supervisor: Supervisor
    ) -> None:
        self._state_dir = state_dir
        self._options = options
        self._supervisor = supervisor

    def run(self) -> None:
        """Start every service, and return once the head has stored its address."""
        state_dir, options = self._state_dir, self._options
        state_dir.forget(ADDRESS)
        resuming, port = stored_cluster.exists(state_dir), options.head_port
        if not resuming:
            state_dir.store(CLUSTER_ID, new_id())
            state_dir.forget(TOKEN)
        elif not port:
            port = free_port(options.host, int(state_dir.require(stored_cluster.HEAD_PORT)))
        state_dir.store(TOKEN, state_dir.get(TOKEN) or os.urandom(24).hex())
        tls, redis_tls = self._choose_tls(resuming)
        self._set_up_redis(resuming, redis_tls)
        # These are stored only now, so that a resume whose Redis fails leaves them as they were.
        state_dir.store(stored_cluster.HEAD_HOST, options.host)
        if tls:
            tls.store(state_dir)
        else:
            for setting in TLS_SETTINGS:
                state_dir.forget(setting)
        for replica in range(1, options.gcs_replicas + 1):
            self._start(services.GCS, f"gcs-{replica}")
        has_cluster_file = state_dir.spec_file.exists()
        flags = _head_flags_from_spec(state_dir) if has_cluster_file else options.head_flags
        head = self._start(services.RAYLET, "head", "--head", *flags, f"--port={port}")
        if has_cluster_file:
            self._start(services.AUTOSCALER, services.AUTOSCALER)
        self._start_dashboard()
        self._supervisor.wait_until(lambda: state_dir.stored(ADDRESS) is not None, head)
        # Whoever was given the address must find a restarted head there too.
        self._supervisor.head_port = str(state_dir.stored(ADDRESS)).rpartition(":")[2]
        head.command[-1] = f"--port={self._supervisor.head_port}"
        # A throwaway cluster is in use from here on. Any other is once its starter detaches.
        self._supervisor.restarts_services = options.throwaway

    def _start(self, role: str, name: str, *flags: str) -> SupervisedService:
        command = services.command(role, f"--host={self._options.host}", *flags)
        service = SupervisedService(role, name, command)
        self._supervisor.start(service)
        return service

    def _choose_tls(self, resuming: bool) -> "tuple[Tls | None, Tls | None]":
        """Return the TLS settings of the services, and those of a Redis that is started here."""
        options, host = self._options, self._options.host
        # A script's own cluster is on loopback, but for its dashboard, which takes the token.
        if is_loopback(host) and options.dashboard_port is not None:
            host = options.dashboard_host or host
        asked = asked_for(options.tls)
        chosen = encryption.choose(self._state_dir, asked, host, resuming)
        if not chosen.services:
            return None, None
        from roost.local_cluster.certificates import find_or_generate

        tls = find_or_generate(self._state_dir, host)
        return tls, tls if chosen.redis and host == options.host else None

    def _set_up_redis(self, resuming: bool, tls: "Tls | None") -> None:
        """Start a Redis unless the user has one, and store the URL of the one that is used."""
        earlier_url = ""
        if resuming:
            earlier_url = self._state_dir.stored(REDIS_URL) or ""
        url = self._outside_redis_url(earlier_url) or self._start_redis(earlier_url, tls)
        if resuming:
            from roost_supervisor.stored_log import check_is_whole

            # Checked before the URL is stored, so that a wrong ROOST_REDIS_URL does not replace
            # the one that has the log.
            check_is_whole(self._state_dir, url)
        self._state_dir.store(REDIS_URL, url)

    def _outside_redis_url(self, earlier_url: str) -> str:
        """Return the URL of the user's own Redis, or "" if the cluster needs one started."""
        if self._options.throwaway:
            return ""
        if earlier_url and (self._state_dir.path / stored_cluster.REDIS_FOLDER).exists():
            # A log that is in the state directory stays there.
            return ""
        # The environment comes first, as an outside Redis may have a new address or password.
        return os.environ.get(REDIS_URL.variable, "").strip() or earlier_url

    def _start_redis(self, earlier_url: str, tls: "Tls | None") -> str:
        """Start Redis, wait until it answers, and return its URL."""
        redis = RedisServer(self._state_dir, self._options.host, earlier_url, tls)
        service = SupervisedService(
            services.REDIS,
            services.REDIS,
            redis.command,
            cwd=self._state_dir.path,
            restart_is_blocked=redis.waits_for_space,
        )
        self._supervisor.start(service)
        try:
            self._supervisor.wait_until(redis.answers, service)
        except ClusterError as error:
            if tls is None:
                raise
            raise ClusterError(f"{str(error).rstrip('.')}. {_NO_REDIS_TLS_FIX}") from None
        return redis.url

    def _start_dashboard(self) -> None:
        """Start the dashboard if one is wanted. The cluster goes on without one that fails.

        Its port is opened here, so that a link works before the dashboard has loaded.
        """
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
            self._store_dashboard_problem(error)
            return
        has_tls = state_dir.stored(TLS_CERT) is not None
        state_dir.store(DASHBOARD_URL, web_url(host, listener.getsockname()[1], has_tls))
        service = SupervisedService(
            services.DASHBOARD,
            services.DASHBOARD,
            services.command(services.DASHBOARD, f"--host={host}", f"--socket={listener.fileno()}"),
            listener=listener,
            on_start_failure=self._store_dashboard_problem,
        )
        self._supervisor.start(service)

    def _store_dashboard_problem(self, error: ClusterError) -> None:
        self._state_dir.forget(DASHBOARD_URL)
        self._state_dir.store(DASHBOARD_PROBLEM, str(error))


def _head_flags_from_spec(state_dir: StateDir) -> list[str]:
    """Return the raylet flags that make the head offer what the cluster file declares."""
    from roost.config.raylet_flags import raylet_flags
    from roost.state_dir.first_spec import first_spec

    spec = first_spec(state_dir)
    return raylet_flags(spec.types[spec.head_type])
