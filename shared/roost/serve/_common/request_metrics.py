"""Counts and times the requests of the proxy and of replicas, under the names that Ray gives them.

This is the per-request path, so it only adds to numbers in memory. No label has a value that a
client chooses: a route is a deployment's prefix, and never the path of a request.
"""

import time
from contextvars import ContextVar
from functools import lru_cache
from http import HTTPMethod

from roost.metrics.table import Labels, MetricFamily, MetricKind
from roost.sdk.inspection.metric_buffer import metric_buffer

# nginx's status for a client that left before any response.
CLIENT_LEFT = 499
# The application, deployment and route of the request that a replica's current code runs for.
current: ContextVar[tuple[str, str, str]] = ContextVar("request", default=("", "", ""))

_BOUNDS_MS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 3e4, 6e4, 1.2e5, 3e5, 6e5)
_METHODS = frozenset(map(str, HTTPMethod))
_FIRST_ERROR_STATUS = 400


def _counter(name: str, description: str) -> MetricFamily:
    return MetricFamily(f"ray_serve_{name}_total", MetricKind.COUNTER, description)


def _latency(name: str, description: str) -> MetricFamily:
    bounds = tuple(map(float, _BOUNDS_MS))
    return MetricFamily(f"ray_serve_{name}_latency_ms", MetricKind.HISTOGRAM, description, bounds)


_HTTP_REQUESTS = _counter("num_http_requests", "Requests that the proxy has answered.")
_HTTP_ERRORS = _counter("num_http_error_requests", "Requests with a status of 400 or more.")
_HTTP_LATENCY = _latency("http_request", "From a request's headers to the end of its response.")
_REQUESTS = _counter("deployment_request_counter", "Requests that replicas have run.")
_ERRORS = _counter("deployment_error_counter", "Exceptions that requests have raised in replicas.")
_LATENCY = _latency("deployment_processing", "How long requests have run in replicas.")


def count_http_request(
    application: str, deployment: str, route: str, method: str, status: int, began_s: float
) -> None:
    """Count a request of the proxy's. `began_s` is by `time.perf_counter`."""
    method = method if method in _METHODS else "OTHER"
    where = application, deployment, route
    labels = _labels(*where, ("method", method), ("status_code", str(status)))
    metric_buffer.record(_HTTP_REQUESTS, labels, 1, is_due=False)
    metric_buffer.record(_HTTP_LATENCY, labels, _ms_since(began_s), is_due=False)
    if status >= _FIRST_ERROR_STATUS:
        labels = _labels(*where, ("error_code", str(status)), ("method", method))
        metric_buffer.record(_HTTP_ERRORS, labels, 1, is_due=False)


def count_request(application: str, deployment: str, route: str, began_s: float) -> None:
    """Count a request that a replica has run, whatever its outcome."""
    labels = _labels(application, deployment, route)
    metric_buffer.record(_REQUESTS, labels, 1, is_due=False)
    metric_buffer.record(_LATENCY, labels, _ms_since(began_s), is_due=False)


def count_error(error: BaseException) -> None:
    """Count an exception of the current request."""
    labels = _labels(*current.get(), ("exception_type", type(error).__name__))
    metric_buffer.record(_ERRORS, labels, 1, is_due=False)


@lru_cache(maxsize=4096)
def _labels(application: str, deployment: str, route: str, *others: tuple[str, str]) -> Labels:
    labels = (("application", application), ("deployment", deployment), ("route", route), *others)
    return tuple(sorted(pair for pair in labels if pair[1]))


def _ms_since(began_s: float) -> float:
    return (time.perf_counter() - began_s) * 1000
