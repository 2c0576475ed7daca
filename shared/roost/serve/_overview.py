"""Internal. What `roost serve status` shows, as plain data."""

from collections.abc import Mapping
from typing import Any

import roost
from roost.protocol import Reason
from roost.serve import _client
from roost.serve._http import launch
from roost.serve._records import ROUTES, Route
from roost.serve.schema import ApplicationStatusOverview

_PATIENCE_S = 30.0


def overview() -> dict[str, Any]:
    applications, routes = {}, None
    if controller := _client.controller():
        asked = [controller.status.remote(), controller.watch.remote(ROUTES, "")]
        applications, (_, routes) = roost.get(asked, timeout=_PATIENCE_S)
    # The route that serves counts, and not the one that an update asks for.
    entries = sorted((routes or {}).items(), key=lambda entry: isinstance(entry[1], Route))
    prefixes = {route.app: prefix for prefix, route in entries}
    proxy = launch.listening()
    return {
        "url": proxy and proxy.url,
        "proxy_problem": proxy.problem if proxy else "",
        "applications": {
            name: {"route_prefix": prefixes.get(name), **_application(status)}
            for name, status in applications.items()
        },
    }


def _application(status: ApplicationStatusOverview) -> dict[str, Any]:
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
