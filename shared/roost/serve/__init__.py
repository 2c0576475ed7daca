"""Serve: deployments whose replicas answer calls and HTTP, under the names of Ray Serve.

Modules whose names start with an underscore are internal.
"""

from roost.serve import config, context, exceptions, handle, schema
from roost.serve._api import (
    delete,
    get_app_handle,
    get_deployment_handle,
    get_replica_context,
    run,
    shutdown,
    start,
    status,
)
from roost.serve._deployment import Application, Deployment, deployment
from roost.serve._http.ingress import ingress
from roost.serve.config import HTTPOptions

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "config",
    "context",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment_handle",
    "get_replica_context",
    "handle",
    "ingress",
    "run",
    "schema",
    "shutdown",
    "start",
    "status",
]

TYPE_CHECKING = False
if not TYPE_CHECKING:

    def __getattr__(name):
        raise AttributeError(f"Roost does not support ray.serve.{name}")


del TYPE_CHECKING
