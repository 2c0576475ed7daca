"""How a driver starts, finds and stops the cluster's one proxy."""

import contextlib
import warnings
from typing import NamedTuple

import roost
from roost.exceptions import RayError
from roost.net.addresses import join_address
from roost.serve import _link
from roost.serve._head import lasting_actor
from roost.serve._http.options import HTTPOptions
from roost.serve._http.proxy import ServeProxy
from roost.serve.exceptions import RayServeException

PROXY_NAME = "SERVE_PROXY_ACTOR"
_PATIENCE_S = 10.0


class Listening(NamedTuple):
    options: HTTPOptions
    port: int
    # Why it does not listen.
    problem: str

    @property
    def url(self) -> str | None:
        host = self.options.host
        return f"http://{join_address(host, self.port)}" if host and not self.problem else None


def start_proxy(options: HTTPOptions | None) -> None:
    """With no options, any proxy that runs will do. Raises if a new one cannot listen."""
    running = listening()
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
    """Raises if the new one cannot listen. The old one then comes back, or else it keeps trying."""
    if (running := listening()) and running.options == options and not running.problem:
        return
    stop_proxy()
    if problem := _start(options):
        if running and running.url:
            stop_proxy()
            _start(running.options)
        raise RayServeException(problem)


def stop_proxy() -> None:
    if proxy := _link.find(PROXY_NAME):
        with contextlib.suppress(RayError):
            roost.get(proxy.drain.remote(), timeout=_PATIENCE_S)
        roost.kill(proxy)


def wait_for_routes() -> None:
    if proxy := _link.find(PROXY_NAME):
        with contextlib.suppress(RayError):
            roost.get(proxy.catch_up.remote(), timeout=_PATIENCE_S)


def listening() -> Listening | None:
    """None if there is no proxy, or it does not answer."""
    if proxy := _link.find(PROXY_NAME):
        with contextlib.suppress(RayError):
            return Listening(*roost.get(proxy.describe.remote(), timeout=_PATIENCE_S))
    return None


def proxy_status() -> dict[str, str]:
    """By the id of its node."""
    running = listening()
    if _link.find(PROXY_NAME) is None or (running and running.options.host is None):
        return {}
    state = "STARTING" if running is None else "UNHEALTHY" if running.problem else "HEALTHY"
    heads = (node for node in roost.nodes() if node["Alive"] and node["IsHead"])
    return {node["NodeID"]: state for node in heads}


def _start(options: HTTPOptions) -> str:
    """Returns why it does not listen. With no host, it only holds the place of a proxy."""
    chosen = lasting_actor(PROXY_NAME) | {"namespace": _link.NAMESPACE, "get_if_exists": True}
    proxy = roost.remote(ServeProxy).options(**chosen).remote(options)
    return Listening(*roost.get(proxy.describe.remote())).problem
