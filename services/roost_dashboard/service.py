"""Runs the dashboard's process: its HTTP server, and its entry in the list of services.

It finds the GCS leader through Redis if it can, and otherwise asks through the head. The dashboard
of a Ray cluster needs neither, and is in no list.
"""

import asyncio
import contextlib
import functools
import os
import socket
import sys
from collections.abc import Awaitable, Iterator
from urllib.parse import urlsplit

import structlog
import uvicorn
from starlette.types import ASGIApp

from roost.core.model.spec import ClusterSpec
from roost.internal import types_pb2
from roost.net.addresses import advertised_address, checked_address, checked_url, web_url
from roost.net.http_server import HttpServer
from roost.rpc.introduction import join_through
from roost.rpc.tls import Tls
from roost.state_dir.dashboard_key import LINK_COMMAND, ray_settings, sign_in_link
from roost.state_dir.folder import (
    ADDRESS,
    CLUSTER_ID,
    DEFAULT_CLUSTER_ID,
    REDIS_URL,
    STATE_DIR_VARIABLE,
    TOKEN,
    StateDir,
)
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import leader_address
from roost.store.service_list import announce
from roost.system.concurrency import first_to_end
from roost.system.errors import ClusterError
from roost_dashboard.allowed_hosts import AllowedHosts
from roost_dashboard.control_plane_client import ControlPlaneClient
from roost_dashboard.ray_jobs.routes import TailProtocol
from roost_dashboard.request_guard import RequestGuard
from roost_dashboard.routes import application

ROLE = "dashboard"
_MAX_WEBSOCKET_MESSAGE_BYTES = 2**16

log = structlog.get_logger()


async def serve(
    listener: socket.socket, host: str, *, address: str | None, url: str | None, allowed: list[str]
) -> None:
    """Serve the dashboard on a listening socket until cancelled."""
    state_dir, tls, port = StateDir.current(), _own_tls(), listener.getsockname()[1]
    url, hosts = _url_and_hosts(host, port, tls, url, allowed)
    target = _store_or_address(state_dir, address)
    token = state_dir.require(TOKEN)

    # This waits for the first request, as the page must load while the cluster is away.
    join_once = functools.cache(join_through)

    async def find_address() -> str:
        if isinstance(target, ClusterStore):
            return await leader_address(target)
        await asyncio.to_thread(join_once, target, token)
        return target

    cluster = ControlPlaneClient(find_address, token)
    jobs: list[Awaitable[object]] = []
    server = _DashboardServer(RequestGuard(application(cluster), token, hosts), tls)
    if isinstance(target, ClusterStore):
        jobs.append(announce(target, ROLE, advertised_address(host, port), url=url))
    _say_where(url, token, f"{LINK_COMMAND} --url {url}")
    try:
        await first_to_end(server.serve([listener]), *jobs)
    finally:
        await cluster.close()
        if isinstance(target, ClusterStore):
            await target.close()


async def serve_ray(
    listener: socket.socket,
    host: str,
    *,
    address: str,
    spec: ClusterSpec | None,
    url: str | None,
    allowed: list[str],
) -> None:
    """Serve the dashboard of the Ray cluster whose GCS is at `address`, until cancelled."""
    # These are imported here, as they load the whole core.
    from roost.ray_cluster.connection import RayConnection
    from roost_dashboard.of_ray.poller import RayPoller
    from roost_dashboard.of_ray.routes import ray_application

    state_dir, tls, port = StateDir.current(), _own_tls(), listener.getsockname()[1]
    url, hosts = _url_and_hosts(host, port, tls, url, allowed)
    connection = RayConnection(address)
    token_setting, url_setting = ray_settings(connection.address)
    # The token is stored, so that Prometheus' key outlives this process.
    token = state_dir.get(token_setting)
    try:
        if token is None:
            state_dir.store(token_setting, token := os.urandom(24).hex())
        state_dir.store(url_setting, url)
    except OSError as error:
        problem = f"cannot write to {state_dir.path}: {error.strerror}"
        raise ClusterError(f"{problem}. Set {STATE_DIR_VARIABLE} to another folder") from None
    poller = RayPoller(connection, spec)
    guard = RequestGuard(ray_application(poller), token, hosts, of_ray=True)
    _say_where(url, token, f"{LINK_COMMAND} --ray {connection.address}")
    poller.start()
    try:
        await _DashboardServer(guard, tls).serve([listener])
    finally:
        poller.stop()
        if state_dir.stored(url_setting) == url:
            state_dir.forget(url_setting)


def read_spec(descriptor: int) -> ClusterSpec:
    """Return the spec that the CLI has written to an open file, as only it reads cluster files."""
    with open(descriptor, "rb", closefd=False) as file:
        return ClusterSpec.from_proto(types_pb2.ClusterSpec.FromString(file.read()))


def _url_and_hosts(
    host: str, port: int, tls: Tls | None, url: str | None, allowed: list[str]
) -> tuple[str, AllowedHosts]:
    """Return where browsers reach the dashboard, and the names that it answers to."""
    if url:
        url = checked_url(url)
        return url, AllowedHosts(host, [*allowed, urlsplit(url).netloc])
    return web_url(host, port, tls is not None), AllowedHosts(host, allowed)


def _say_where(url: str, token: str, link_command: str) -> None:
    # Output that no terminal shows is kept as a log, where the key must not be.
    if sys.stdout.isatty():
        print(f"Dashboard: {sign_in_link(url, token)}", flush=True)
    log.info("serving", url=url, sign_in=link_command)


def _store_or_address(state_dir: StateDir, address: str | None) -> ClusterStore | str:
    """Return how to reach the cluster: its Redis, or else its head's address.

    Redis is preferred, so that the dashboard outlives the head. But an address from an option or
    the environment may be another cluster's, so the state directory's Redis is then not used.
    """
    if address:
        return checked_address(address)
    named_elsewhere = state_dir.get(ADDRESS) != state_dir.stored(ADDRESS)
    redis_url = os.environ.get(REDIS_URL.variable) if named_elsewhere else state_dir.get(REDIS_URL)
    if redis_url:
        # The store does not connect yet: the page must load while Redis is away, and say so.
        return ClusterStore(redis_url, state_dir.get(CLUSTER_ID) or DEFAULT_CLUSTER_ID)
    return checked_address(state_dir.require(ADDRESS))


def _own_tls() -> Tls | None:
    """Return the TLS settings to serve with, or None to serve plain HTTP.

    A laptop has only the CA: it reaches the cluster with TLS, and serves without.
    """
    tls = Tls.current()
    if tls is None or not (tls.cert or tls.key):
        return None
    tls.checked_name()
    return tls


class _DashboardServer(HttpServer):
    """An `HttpServer` that keeps no access log and leaves signals alone."""

    def __init__(self, app: ASGIApp, tls: Tls | None) -> None:
        config = uvicorn.Config(
            app,
            ws=TailProtocol,
            # The only WebSocket is a job's output, on which a client has nothing to say.
            ws_max_size=_MAX_WEBSOCKET_MESSAGE_BYTES,
            lifespan="off",
            # An access log would hold the key of each link that is opened.
            access_log=False,
            log_config=None,
            log_level="error",
            proxy_headers=False,
            server_header=False,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers, as `run_service` has its own."""
        yield
