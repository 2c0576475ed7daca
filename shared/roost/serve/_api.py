"""Internal. The functions of `roost.serve` that act on a cluster."""

import threading
import warnings
from typing import Any

import roost
from roost._pickled import public
from roost.actor import ActorHandle
from roost.sdk.api.options import check_unknown
from roost.serve import _client, context
from roost.serve._deployment import Application, Deployment
from roost.serve._http import launch
from roost.serve._http.options import (
    HTTPOptions,
    checked_http_options,
    checked_route_prefix,
    wants_proxy,
)
from roost.serve._names import checked_name
from roost.serve._records import DeploymentId
from roost.serve.exceptions import RayServeException
from roost.serve.handle import DeploymentHandle
from roost.serve.schema import ProxyStatus, ServeStatus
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
    """Start Serve with these options for its proxy. `run` starts it with the defaults."""
    # Older programs ask for what is always so.
    if others.get("detached"):
        del others["detached"]
    _refuse(others, "proxy_location", "http_options")
    chosen = checked_http_options(http_options)
    if not wants_proxy(proxy_location):
        chosen = HTTPOptions(host=None)
    elif getattr(proxy_location, "value", proxy_location) == "EveryNode":
        warnings.warn(
            "Roost runs one HTTP proxy, on the head: EveryNode starts none on other nodes",
            stacklevel=2,
        )
    _client.start()
    launch.start_proxy(chosen)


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
    """Deploy an application, or update the one of that name, and return a handle to its ingress.

    It waits until the replicas run, and raises RuntimeError if they cannot be started. With
    `blocking` it then goes on waiting until Ctrl-C. The application outlives the script.
    """
    _refuse(others, "blocking", "name", "route_prefix")
    if not isinstance(target, Application):
        hint = f": use {target.name}.bind()" if isinstance(target, Deployment) else ""
        raise TypeError(f"serve.run takes an application, not {target!r}{hint}")
    checked_name("an application", name)
    checked_route_prefix(route_prefix)
    start()
    serial, ingress = _client.deploy(name, route_prefix, target)
    if _blocking:
        _client.wait(name, serial)
        launch.wait_for_routes()
    if blocking:
        threading.Event().wait()
    return DeploymentHandle(ingress, name)


@public("roost.serve")
def status() -> ServeStatus:
    """The proxy and the applications, with the reason of each replica that is not up."""
    if (controller := _client.controller()) is None:
        return ServeStatus()
    proxies = {node: ProxyStatus(state) for node, state in launch.proxy_status().items()}
    return ServeStatus(proxies, roost.get(controller.status.remote()))


@public("roost.serve")
def delete(name: str, _blocking: bool = True) -> None:
    """Stop an application, if there is one of that name. Its replicas finish their requests."""
    checked_name("an application", name)
    if controller := _client.controller():
        roost.get(controller.delete.remote([name], _blocking))
        launch.wait_for_routes()


@public("roost.serve")
def shutdown() -> None:
    """Delete every application, and stop the proxy and the controller."""
    if roost.is_initialized() or _joins_a_cluster():
        if controller := _client.controller():
            roost.get(controller.delete.remote(None, True))
        launch.stop_proxy()
        if controller:
            roost.kill(controller)


@public("roost.serve")
def get_app_handle(name: str) -> DeploymentHandle[Any]:
    """A handle to an application's ingress."""
    if (ingress := roost.get(_running_controller().ingress_of.remote(name))) is None:
        raise RayServeException(f"Application {name!r} does not exist, or has not been built")
    return DeploymentHandle(ingress, name)


@public("roost.serve")
def get_deployment_handle(
    deployment_name: str, app_name: str | None = None, _check_exists: bool = True
) -> DeploymentHandle[Any]:
    """A handle to any deployment. In a replica, the application defaults to its own."""
    if app_name is None:
        try:
            app_name = get_replica_context().app_name
        except RayServeException:
            raise RayServeException(
                "outside a replica, get_deployment_handle needs app_name"
            ) from None
    wanted = DeploymentId(app_name, deployment_name)
    if _check_exists and roost.get(_running_controller().watch.remote(wanted, ""))[1] is None:
        raise KeyError(f"the deployment {wanted} does not exist")
    return DeploymentHandle(deployment_name, app_name)


@public("roost.serve")
def get_replica_context() -> context.ReplicaContext:
    """Raises RayServeException outside a replica."""
    if context._current is None:
        raise RayServeException("get_replica_context is available only inside a replica")
    return context._current


def _joins_a_cluster() -> bool:
    """Unlike any other first use of the API, it starts none. It raises if one does not answer."""
    try:
        roost.init("auto")
    except ConnectionError:
        if StateDir.current().get(ADDRESS):
            raise
        return False
    return True


def _running_controller() -> ActorHandle[Any]:
    if (controller := _client.controller()) is None:
        raise RayServeException("Serve is not running on this cluster: call serve.run first")
    return controller


def _refuse(others: dict[str, Any], *known: str) -> None:
    for name, value in others.items():
        check_unknown(name, value, known, _UNSUPPORTED, TypeError)
