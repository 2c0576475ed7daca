"""Serve runs your classes as replicated actors, and sends them requests from Python or HTTP.

Its API is Ray Serve's: declare with `deployment`, compose with `bind`, and deploy with `run`. The
public modules are `config`, `context`, `exceptions`, `handle`, `metrics` and `schema`. The packages
are internal, and each imports only those after it:

- `_client` has the public functions, and the drivers behind Roost's commands.
- `_control` is the controller, and `_http` is the HTTP proxy.
- `_deploying` turns an application into a release.
- `_replica` is the actor that runs the user's code, with `batch` and `multiplexed`.
- `_ingress` fits an ASGI application to a class, and `_routing` picks a request's replica.
- `_common` has what they all share.
"""

from roost.serve import config, context, exceptions, handle, metrics, schema
from roost.serve._client.functions import (
    delete,
    get_app_handle,
    get_deployment_handle,
    get_replica_context,
    run,
    shutdown,
    start,
    status,
)
from roost.serve._deploying.deployment import Application, Deployment, deployment
from roost.serve._ingress.decorator import ingress
from roost.serve._replica.batching import batch
from roost.serve._replica.multiplexing import get_multiplexed_model_id, multiplexed
from roost.serve.config import HTTPOptions

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "batch",
    "config",
    "context",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "handle",
    "ingress",
    "metrics",
    "multiplexed",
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
