"""Starts, finds, replaces and stops the cluster's one HTTP proxy, from a driver."""

import contextlib
import warnings
from typing import NamedTuple

import roost
from roost.exceptions import RayError
from roost.net.addresses import join_address
from roost.serve._common import discovery
from roost.serve._common.head_placement import system_actor_options
from roost.serve._http.proxy import ServeProxy
from roost.serve.config import HTTPOptions
from roost.serve.exceptions import RayServeException
from roost.serve.schema import ProxyStatus

PROXY_NAME = "SERVE_PROXY_ACTOR"
_PROXY_TIMEOUT_S = 10.0


class ProxyInfo(NamedTuple):
    """What a running proxy says about itself."""

    options: HTTPOptions
    port: int
    # Why it cannot listen, or "" if nothing is wrong.
    problem: str

    @property
    def url(self) -> str | None:
        host = self.options.host
        return f"http://{join_address(host, self.port)}" if host and not self.problem else None


def start_proxy(options: HTTPOptions | None) -> None:
    """Start the proxy unless one runs. Raise RayServeException if a new one cannot listen.

    A running proxy keeps its options, with a warning if `options` differ. One that cannot listen is
    replaced, if `options` are given.
    """
    running = proxy_info()
    if running and running.problem and options:
        stop_proxy()
        running = None
    if running is None:
        if problem := _start(options or HTTPOptions()):
            stop_proxy()
            raise RayServeException(problem)
    elif options:
        kept = vars(running.options)
        if differing := [name for name, value in vars(options).items() if kept[name] != value]:
            warnings.warn(
                f"Serve's proxy runs already, and keeps its {', '.join(differing)}: "
                "to change that, call serve.shutdown() first",
                stacklevel=3,
            )


def replace_proxy(options: HTTPOptions) -> None:
    """Restart the proxy with `options`, unless it already works with them.

    Raises RayServeException if the new proxy cannot listen. An old one that was listening is then
    started again. Otherwise the new one stays, and keeps trying its port.
    """
    if (running := proxy_info()) and running.options == options and not running.problem:
        return
    stop_proxy()
    if problem := _start(options):
        if running and running.url:
            stop_proxy()
            _start(running.options)
        raise RayServeException(problem)


def stop_proxy() -> None:
    """Let the proxy finish its responses for a moment, and kill it."""
    if proxy := discovery.find_actor(PROXY_NAME):
        with contextlib.suppress(RayError):
            roost.get(proxy.drain.remote(), timeout=_PROXY_TIMEOUT_S)
        roost.kill(proxy)


def wait_for_routes() -> None:
    """Wait briefly until the proxy has the controller's present routes."""
    if proxy := discovery.find_actor(PROXY_NAME):
        with contextlib.suppress(RayError):
            roost.get(proxy.catch_up.remote(), timeout=_PROXY_TIMEOUT_S)


def proxy_info() -> ProxyInfo | None:
    """Ask the proxy about itself. Return None if there is none, or if it does not answer."""
    if proxy := discovery.find_actor(PROXY_NAME):
        with contextlib.suppress(RayError):
            return ProxyInfo(*roost.get(proxy.describe.remote(), timeout=_PROXY_TIMEOUT_S))
    return None


def proxy_status() -> dict[str, ProxyStatus]:
    """Return the proxy's status by the id of its node, or nothing if Serve has no HTTP."""
    running = proxy_info()
    if discovery.find_actor(PROXY_NAME) is None or (running and running.options.host is None):
        return {}
    if running is None:
        status = ProxyStatus.STARTING
    elif running.problem:
        status = ProxyStatus.UNHEALTHY
    else:
        status = ProxyStatus.HEALTHY
    heads = (node for node in roost.nodes() if node["Alive"] and node["IsHead"])
    return {node["NodeID"]: status for node in heads}


def _start(options: HTTPOptions) -> str:
    """Start the proxy's actor, and return why it cannot listen, or "".

    With no `host` the actor listens nowhere. It exists so that `serve.run` starts no other.
    """
    actor_options = system_actor_options(PROXY_NAME) | {
        "namespace": discovery.NAMESPACE,
        "get_if_exists": True,
    }
    proxy = roost.remote(ServeProxy).options(**actor_options).remote(options)
    return ProxyInfo(*roost.get(proxy.describe.remote())).problem
