"""Reads what `roost serve status` shows from the controller and the proxy, as plain data.

The command calls it as a driver, and prints these dicts as its JSON.
"""

from collections.abc import Mapping
from typing import Any

import roost
from roost.protocol import Reason
from roost.serve._client import proxy_lifecycle, releases
from roost.serve._common.messages import ROUTES_KEY, Route
from roost.serve.schema import ApplicationStatusOverview

_CONTROLLER_TIMEOUT_S = 30.0


def overview() -> dict[str, Any]:
    """Return the proxy's address, and each application's route, status and reasons."""
    applications, routes = {}, None
    if controller := releases.find_controller():
        asked = [controller.status.remote(), controller.watch.remote(ROUTES_KEY, "")]
        applications, (_, routes) = roost.get(asked, timeout=_CONTROLLER_TIMEOUT_S)
    # During an update an application can have two prefixes. The one that serves sorts last and
    # wins.
    entries = sorted((routes or {}).items(), key=lambda entry: isinstance(entry[1], Route))
    prefixes = {route.app: prefix for prefix, route in entries}
    proxy = proxy_lifecycle.proxy_info()
    return {
        "url": proxy.url if proxy else None,
        "proxy_problem": proxy.problem if proxy else "",
        "applications": {
            name: {"route_prefix": prefixes.get(name), **_application(status)}
            for name, status in applications.items()
        },
    }


def _application(status: ApplicationStatusOverview) -> dict[str, Any]:
    """Return a status as plain data. A replica's reason is listed only under its deployment."""
    replicas = {key for each in status.deployments.values() for key in each.waiting}
    return {
        "status": status.status,
        "message": status.message,
        "waiting": _reasons({k: v for k, v in status.waiting.items() if k not in replicas}),
        "deployments": {
            name: {
                "status": each.status,
                "message": each.message,
                "replica_states": each.replica_states,
                "waiting": _reasons(each.waiting),
            }
            for name, each in status.deployments.items()
        },
    }


def _reasons(waiting: Mapping[str, Reason]) -> list[dict[str, str]]:
    fields = ("reason", "outlook", "detail", "fix")
    return [{field: str(getattr(each, field)) for field in fields} for each in waiting.values()]
