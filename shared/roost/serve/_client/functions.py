"""The public functions of `roost.serve`, which deploy, inspect and stop applications.

They run in the caller's process, and work through the controller and the proxy.
"""

import threading
import warnings
from collections.abc import Mapping
from typing import Any

import roost
from roost._pickled import public
from roost.actor import ActorHandle
from roost.sdk.api.options import check_unknown
from roost.serve import context
from roost.serve._client import proxy_lifecycle, releases
from roost.serve._common.actor_names import checked_name
from roost.serve._common.messages import DeploymentId
from roost.serve._common.route_prefixes import checked_route_prefix
from roost.serve._deploying.deployment import Application, Deployment
from roost.serve.config import HTTPOptions, ProxyLocation, _parse_location
from roost.serve.exceptions import RayServeException
from roost.serve.handle import DeploymentHandle
from roost.serve.schema import ServeStatus
from roost.state_dir.folder import ADDRESS, StateDir

_UNSUPPORTED = frozenset(
    {"_local_testing_mode", "controller_options", "external_scaler_enabled", "grpc_options"}
    | {"logging_config", "tracing_config"}
)


@public("roost.serve")
def start(
    proxy_location: str | None = None,
    http_options: dict[str, Any] | HTTPOptions | None = None,
    **others: Any,
) -> None:
    """Start Serve's controller and HTTP proxy. This is optional: `run` starts them with defaults.

    `http_options` is an `HTTPOptions`, or a dict of its fields. `proxy_location="Disabled"` serves
    no HTTP. A proxy that already runs keeps its options, with a warning if these differ. Raises
    RayServeException if a new proxy cannot listen.
    """
    # Older programs pass `detached=True`, and Serve is always detached.
    if others.get("detached"):
        del others["detached"]
    _check_unknown(others, "proxy_location", "http_options")
    options = _checked_http_options(http_options)
    location = _parse_location(proxy_location)
    if location is ProxyLocation.Disabled:
        options = HTTPOptions(host=None)
    elif location is ProxyLocation.EveryNode:
        warnings.warn(
            "Roost runs one HTTP proxy, on the head: EveryNode starts none on other nodes",
            stacklevel=2,
        )
    releases.get_or_start_controller()
    proxy_lifecycle.start_proxy(options)


@public("roost.serve")
def run(
    target: Application,
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = "/",
    *,
    _blocking: bool = True,
    **others: Any,
) -> DeploymentHandle[Any]:
    """Deploy an application, or update the one called `name`, and return a handle to its ingress.

    `target` is what a deployment's `bind()` returns. HTTP requests under `route_prefix` go to it,
    and with None only handles reach it. The application outlives the script.

    The call returns once the replicas run, and meanwhile says on stderr why they wait. It raises
    RuntimeError if they cannot be started. With `blocking`, it goes on waiting until Ctrl-C.
    """
    _check_unknown(others, "blocking", "name", "route_prefix")
    if not isinstance(target, Application):
        hint = f": use {target.name}.bind()" if isinstance(target, Deployment) else ""
        raise TypeError(f"serve.run takes an application, not {target!r}{hint}")
    checked_name("an application", name)
    checked_route_prefix(route_prefix)
    start()
    serial, ingress = releases.deploy(name, route_prefix, target)
    if _blocking:
        releases.wait_until_running(name, serial)
        proxy_lifecycle.wait_for_routes()
    if blocking:
        threading.Event().wait()
    return DeploymentHandle(ingress, name)


@public("roost.serve")
def status() -> ServeStatus:
    """Return the status of the proxy and of each application, which is empty if Serve is not up.

    It includes the reason of each replica that is waiting to start.
    """
    if (controller := releases.find_controller()) is None:
        return ServeStatus()
    return ServeStatus(proxy_lifecycle.proxy_status(), roost.get(controller.status.remote()))


@public("roost.serve")
def delete(name: str, _blocking: bool = True) -> None:
    """Delete the application called `name`, if there is one, and wait until it has stopped.

    Its replicas first get `graceful_shutdown_timeout_s` to finish their requests.
    """
    checked_name("an application", name)
    if controller := releases.find_controller():
        roost.get(controller.delete.remote([name], _blocking))
        proxy_lifecycle.wait_for_routes()


@public("roost.serve")
def shutdown() -> None:
    """Delete every application, and stop the proxy and the controller.

    A process that has not called `roost.init()` joins the running cluster. If there is none,
    nothing happens.
    """
    if roost.is_initialized() or _join_running_cluster():
        if controller := releases.find_controller():
            roost.get(controller.delete.remote(None, True))
        proxy_lifecycle.stop_proxy()
        if controller:
            roost.kill(controller)


@public("roost.serve")
def get_app_handle(name: str) -> DeploymentHandle[Any]:
    """Return a handle to the ingress of the application called `name`.

    Raises RayServeException if there is no such application.
    """
    if (ingress := roost.get(_running_controller().ingress_of.remote(name))) is None:
        raise RayServeException(f"Application {name!r} does not exist, or has not been built")
    return DeploymentHandle(ingress, name)


@public("roost.serve")
def get_deployment_handle(
    deployment_name: str, app_name: str | None = None, _check_exists: bool = True
) -> DeploymentHandle[Any]:
    """Return a handle to any deployment of an application. Raises KeyError if there is none.

    In a replica, `app_name` defaults to the replica's own application. Elsewhere it is required.
    """
    if app_name is None:
        try:
            app_name = get_replica_context().app_name
        except RayServeException:
            raise RayServeException(
                "outside a replica, get_deployment_handle needs app_name"
            ) from None
    deployment_id = DeploymentId(app_name, deployment_name)
    if _check_exists:
        _, targets = roost.get(_running_controller().watch.remote(deployment_id, ""))
        if targets is None:
            raise KeyError(f"the deployment {deployment_id} does not exist")
    return DeploymentHandle(deployment_name, app_name)


@public("roost.serve")
def get_replica_context() -> context.ReplicaContext:
    """Return the application, deployment and id of the replica that calls this.

    Raises RayServeException outside a replica.
    """
    if context._current is None:
        raise RayServeException("get_replica_context is available only inside a replica")
    return context._current


def _join_running_cluster() -> bool:
    """Join the cluster that runs, and return False if there is none. This never starts one.

    Raises ConnectionError if the state directory names a cluster that does not answer.
    """
    try:
        roost.init("auto")
    except ConnectionError:
        if StateDir.current().get(ADDRESS):
            raise
        return False
    return True


def _running_controller() -> ActorHandle[Any]:
    if (controller := releases.find_controller()) is None:
        raise RayServeException("Serve is not running on this cluster: call serve.run first")
    return controller


def _check_unknown(others: dict[str, Any], *known: str) -> None:
    for name, value in others.items():
        check_unknown(name, value, known, _UNSUPPORTED, TypeError)


def _checked_http_options(given: object) -> HTTPOptions | None:
    if given is None or isinstance(given, HTTPOptions):
        return given
    if not isinstance(given, Mapping):
        raise TypeError(f"http_options must be a dict or HTTPOptions, not {given!r}")
    return HTTPOptions(**given)
