"""Walks the routers, routes and dependencies of a Starlette or FastAPI application."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from starlette.routing import Router


def layers_of(app: object, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield the application and all that it contains: routers, routes, mounts and middleware."""
    seen = set() if seen is None else seen
    if app is None or inspect.isroutine(app) or id(app) in seen:
        return
    seen.add(id(app))
    yield app
    inner = [getattr(app, name, None) for name in ("router", "original_router", "app")]
    routes = app.routes if isinstance(app, Router) else ()
    for each in (*inner, *routes):
        yield from layers_of(each, seen)


def routers_of(app: object) -> list[Any]:
    return [layer for layer in layers_of(app) if isinstance(layer, Router)]


def dependants_of(router: Any) -> Iterator[Any]:
    """Yield FastAPI's analysis (its `Dependant`) of each of the router's routes.

    A route of an included router is yielded as it is included, which may add dependencies.
    """
    for route in router.routes:
        included = getattr(route, "effective_route_contexts", None)
        for each in included() if included else [route]:
            # An included WebSocket's route is a copy, which its context holds.
            analysed = getattr(each, "starlette_route", None) or each
            if getattr(analysed, "dependant", None):
                yield analysed.dependant


def with_dependencies(dependant: Any) -> Iterator[Any]:
    """Yield a `Dependant`, and then its dependencies at any depth."""
    yield dependant
    for each in dependant.dependencies:
        yield from with_dependencies(each)


def is_fastapi(value: object, kind: str) -> bool:
    """True if `value` is of the class `kind` in `fastapi.routing`. This never imports FastAPI."""
    routing = sys.modules.get("fastapi.routing")
    return routing is not None and isinstance(value, getattr(routing, kind))


def is_api_route(route: object) -> bool:
    """True for a route that FastAPI analyses, whether for HTTP or for WebSockets."""
    return is_fastapi(route, "APIRoute") or is_fastapi(route, "APIWebSocketRoute")
