"""Gives `self` to the methods that a Starlette or FastAPI application calls.

Route decorators see a method as a plain function, so FastAPI takes `self` for a query parameter.
This module rewrites the method's signature to make `self` a dependency, and changes the
application's routes in place: before it is pickled, and again in the replica.
"""

import contextlib
import inspect
import sys
import types
from typing import Any

from starlette.routing import Route, WebSocketRoute, request_response, websocket_session

from roost._pickled import pickled_as
from roost.sdk.client.printing import say
from roost.serve._ingress import pickling
from roost.serve._ingress.methods import FirstArgument, IngressMethods, functions_in, takes_self
from roost.serve._ingress.traversal import (
    dependants_of,
    is_api_route,
    is_fastapi,
    layers_of,
    routers_of,
    with_dependencies,
)

# Marks a function whose signature has been made to depend on the instance or the class.
_BOUND = "__roost_bound__"
# How Starlette makes an ASGI application of an endpoint, by the class of its route.
_ADAPTERS: dict[type, Any] = {Route: request_response, WebSocketRoute: websocket_session}

# The instance of the ingress class. A replica's process has only one.
_instance: object = None


def prepare(app: object, methods: IngressMethods) -> None:
    """Make the application ready to be pickled with a class.

    This runs where the class is defined or deployed. It can be repeated, and for several classes.
    """
    pickling.register_reducers()
    for router in routers_of(app):
        for root in dependants_of(router):
            for dependant in with_dependencies(root):
                pickling.resolve_annotations(dependant.call)
        for route in router.routes:
            if getattr(route, "stream_item_type", None):
                pickling.resolve_annotations(route.endpoint, returned=True)
    for layer in layers_of(app):
        for call in getattr(layer, "dependency_overrides", {}).values():
            pickling.resolve_annotations(call)
    _bind_dependants(app, methods)


def for_instance(app: Any, instance: object, methods: IngressMethods) -> Any:
    """Return the application with its routes and callbacks bound to a replica's instance."""
    global _instance
    _instance = instance
    if is_fastapi(app, "APIRouter"):
        router, app = app, sys.modules["fastapi"].FastAPI()
        app.include_router(router)
    _drop_foreign_routes(app, methods)
    _apply_overrides(app, methods)
    _bind_dependants(app, methods)
    _bind_callbacks(app, methods)
    return app


@pickled_as("ingress_instance_v1")
async def _this_instance() -> object:
    """The FastAPI dependency that supplies `self`."""
    return _instance


@pickled_as("ingress_class_v1")
async def _this_class() -> type:
    """The FastAPI dependency that supplies `cls`."""
    return type(_instance)


def _bind_dependants(app: object, methods: IngressMethods) -> None:
    """Make the first parameter of each method that is a route or a dependency a `Depends`."""
    providers = {FirstArgument.INSTANCE: _this_instance, FirstArgument.CLASS: _this_class}

    def bind(root: Any) -> bool:
        """Bind the methods under one route. True if FastAPI must then analyse the route again."""
        stale = False
        for dependant in with_dependencies(root):
            method = methods.find(dependant.call)
            if method is None or method.first_argument is FirstArgument.NONE:
                continue
            # A dependency in the class's body may be a plain function that is only kept there.
            if (
                dependant is root
                or method.first_argument is FirstArgument.CLASS
                or takes_self(dependant.call)
            ):
                provider = providers[method.first_argument]
                _depend_on(dependant.call, provider)
                stale |= all(each.call is not provider for each in dependant.dependencies)
        return stale

    for layer in layers_of(app):
        # FastAPI analyses these anew for each request.
        for call in getattr(layer, "dependency_overrides", {}).values():
            if methods.find(call) and takes_self(call):
                _depend_on(call, _this_instance)
    routers = routers_of(app)
    stale = [bind(each) for router in routers for each in dependants_of(router)]
    if any(stale):
        for router in routers:
            for route in router.routes:
                if is_api_route(route) and bind(route.dependant):
                    _analyse_again(route, router)
            _invalidate_route_cache(router)


def _drop_foreign_routes(app: object, methods: IngressMethods) -> None:
    """Remove the routes that are methods of other classes, which may share the application.

    Of two methods of this class for one path, the subclass's is kept.
    """
    for router in routers_of(app):
        found = [(each, methods.find(getattr(each, "endpoint", None))) for each in router.routes]
        own = [(route, method.rank) for route, method in found if method]
        kept = []
        for route, method in found:
            endpoint: Any = getattr(route, "endpoint", None)
            if method:
                if not any(rank < method.rank and _covers(other, route) for other, rank in own):
                    kept.append(route)
            elif _is_unbound_method(endpoint):
                say(
                    f"the route {route.path} is left out, as {endpoint.__qualname__} "
                    f"is no method of {type(_instance).__name__}"
                )
            elif not hasattr(endpoint, _BOUND):
                kept.append(route)
        if len(kept) < len(router.routes):
            router.routes[:] = kept
            _invalidate_route_cache(router)


def _apply_overrides(app: object, methods: IngressMethods) -> None:
    """Point each route at the method that overrides its own, unless that one has routes itself."""
    routes = [(router, route) for router in routers_of(app) for route in router.routes]
    routed = {id(getattr(route, "endpoint", None)) for _, route in routes}
    for router, route in routes:
        method = methods.find(route.endpoint) if is_api_route(route) else None
        if not (method and method.override) or method.first_argument is not FirstArgument.INSTANCE:
            continue
        if all(id(each) not in routed for each in functions_in(method.override)):
            # The override gets the route's declared parameters, if it can take them.
            pickling.resolve_annotations(route.endpoint, returned=True)
            declared = inspect.signature(route.endpoint)
            with contextlib.suppress(TypeError):
                inspect.signature(method.override).bind(**declared.parameters)
                method.override.__signature__ = declared
            route.endpoint = method.override
            _analyse_again(route, router)
            _invalidate_route_cache(router)


def _bind_callbacks(app: object, methods: IngressMethods) -> None:
    """Bind the methods that are middleware, exception or event handlers, or Starlette routes.

    These get their arguments by position, so they become ordinary bound methods.
    """

    def bound(function: Any) -> Any:
        is_method = methods.find(function) and takes_self(function)
        return types.MethodType(function, _instance) if is_method else function

    for layer in layers_of(app):
        for middleware in getattr(layer, "user_middleware", ()):
            if "dispatch" in middleware.kwargs:
                middleware.kwargs["dispatch"] = bound(middleware.kwargs["dispatch"])
        handlers = getattr(layer, "exception_handlers", {})
        handlers.update({kind: bound(handler) for kind, handler in handlers.items()})
    for router in routers_of(app):
        for events in (getattr(router, "on_startup", []), getattr(router, "on_shutdown", [])):
            events[:] = map(bound, events)
        for route in router.routes:
            adapt = _ADAPTERS.get(type(route))
            if adapt and (endpoint := bound(route.endpoint)) is not route.endpoint:
                route.endpoint, route.app = endpoint, adapt(endpoint)
                _invalidate_route_cache(router)


def _is_unbound_method(endpoint: Any) -> bool:
    """True for a method of a class that `ingress` has not been used on."""
    if hasattr(endpoint, _BOUND) or not takes_self(endpoint):
        return False
    *scopes, _ = endpoint.__qualname__.split(".")
    return bool(scopes) and scopes[-1] != "<locals>"


def _covers(route: Any, other: Any) -> bool:
    """True if `route` has the path of `other`, and all of its HTTP methods or its WebSocket."""
    if isinstance(route, WebSocketRoute) and isinstance(other, WebSocketRoute):
        return route.path == other.path
    verbs, others = getattr(route, "methods", None), getattr(other, "methods", None)
    return bool(route.path == other.path and verbs and others and verbs >= others)


def _depend_on(method: Any, provider: Any) -> None:
    """Rewrite a method's signature, so that FastAPI gets its first argument from `provider`."""
    from fastapi import Depends

    signature = inspect.signature(method)
    if not signature.parameters:
        raise TypeError(f"the route {method.__qualname__} is a method, so it must take self")
    first, *others = signature.parameters.values()
    parameters = [first.replace(default=Depends(provider), annotation=first.empty), *others]
    method.__signature__ = signature.replace(
        parameters=[
            each if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) else _by_keyword(each)
            for each in parameters
        ]
    )
    setattr(method, _BOUND, True)


def _by_keyword(parameter: inspect.Parameter) -> inspect.Parameter:
    """Make a parameter keyword-only, so that it may follow one with a default and have none."""
    return parameter.replace(kind=parameter.KEYWORD_ONLY)


def _analyse_again(route: Any, router: Any) -> None:
    """Make FastAPI read a route's signature again, by running the route's constructor anew.

    This relies on a route keeping each argument of its constructor under the same name.
    """
    from fastapi.routing import APIRoute, APIWebSocketRoute

    if isinstance(route, APIWebSocketRoute):
        APIWebSocketRoute.__init__(
            route,
            route.path,
            route.endpoint,
            name=route.name,
            dependencies=route.dependencies,
            dependency_overrides_provider=getattr(router, "dependency_overrides_provider", None),
        )
        return
    names = inspect.getfullargspec(APIRoute.__init__).kwonlyargs
    arguments = {name: getattr(route, name) for name in names if hasattr(route, name)}
    if getattr(route, "stream_item_type", None):
        # FastAPI reads the item type from the return annotation only if no model is given.
        del arguments["response_model"]
    APIRoute.__init__(route, route.path, route.endpoint, **arguments)


def _invalidate_route_cache(router: Any) -> None:
    """Tell a router that its routes have changed. Newer FastAPI caches what it has included."""
    if mark := getattr(router, "_mark_routes_changed", None):
        mark()
