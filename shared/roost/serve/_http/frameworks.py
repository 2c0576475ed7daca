"""Gives `self` to the methods that a Starlette or FastAPI application calls."""

import contextlib
import inspect
import sys
import types
import warnings
from typing import Any

from starlette.routing import Route, WebSocketRoute, request_response

from roost._pickled import pickled_as
from roost.core.model.escapes import escaped
from roost.sdk.client.printing import say
from roost.serve._http import portable
from roost.serve._http.methods import Methods, Receiver, functions_in, takes_self
from roost.serve._http.parts import (
    dependants_of,
    is_api_route,
    is_fastapi,
    layers_of,
    routers_of,
    with_dependencies,
)

# Marks a function whose signature has been made to depend on the instance or the class.
_BOUND = "__roost_bound__"
_WARNED = "__roost_warned__"

# A replica's process has one.
_instance: object = None


def prepare(app: object, methods: Methods) -> None:
    """Where the class is defined or deployed. It can be repeated, and for several classes."""
    portable.register_reducers()
    for router in routers_of(app):
        for root in dependants_of(router):
            for dependant in with_dependencies(root):
                portable.resolve_annotations(dependant.call)
        for route in router.routes:
            if isinstance(route, WebSocketRoute) and not hasattr(route, _WARNED):
                setattr(route, _WARNED, True)
                text = f"Roost does not support WebSockets: {escaped(route.path)} will answer 501"
                warnings.warn(text, stacklevel=4)
            elif getattr(route, "stream_item_type", None):
                portable.resolve_annotations(route.endpoint, returned=True)
    for layer in layers_of(app):
        for call in getattr(layer, "dependency_overrides", {}).values():
            portable.resolve_annotations(call)
    _bind_dependants(app, methods)


def for_instance(app: Any, instance: object, methods: Methods) -> Any:
    """In a replica: the application as it answers for this instance."""
    global _instance
    _instance = instance
    if is_fastapi(app, "APIRouter"):
        router, app = app, sys.modules["fastapi"].FastAPI()
        app.include_router(router)
    _drop_others_routes(app, methods)
    _follow_overrides(app, methods)
    _bind_dependants(app, methods)
    _bind_callbacks(app, methods)
    return app


@pickled_as("ingress_instance_v1")
async def _this_instance() -> object:
    return _instance


@pickled_as("ingress_class_v1")
async def _this_class() -> type:
    return type(_instance)


def _bind_dependants(app: object, methods: Methods) -> None:
    """FastAPI has taken the `self` of routes and dependencies for a query parameter."""
    receivers = {Receiver.INSTANCE: _this_instance, Receiver.CLASS: _this_class}

    def bind(root: Any) -> bool:
        """True if FastAPI's analysis is from before that."""
        misread = False
        for dependant in with_dependencies(root):
            method = methods.find(dependant.call)
            if method is None or method.receiver is Receiver.NOTHING:
                continue
            # A dependency in the class's body may be a plain function that is only kept there.
            if dependant is root or method.receiver is Receiver.CLASS or takes_self(dependant.call):
                _depend_on(dependant.call, receiver := receivers[method.receiver])
                misread |= all(each.call is not receiver for each in dependant.dependencies)
        return misread

    for layer in layers_of(app):
        # FastAPI analyses these anew for each request.
        for call in getattr(layer, "dependency_overrides", {}).values():
            if methods.find(call) and takes_self(call):
                _depend_on(call, _this_instance)
    routers = routers_of(app)
    misread = [bind(each) for router in routers for each in dependants_of(router)]
    if any(misread):
        for router in routers:
            for route in router.routes:
                if is_api_route(route) and bind(route.dependant):
                    _analyse_again(route)
            _note_change(router)


def _drop_others_routes(app: object, methods: Methods) -> None:
    """Classes may share an application. Of two methods for one path, the subclass's is kept."""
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
            _note_change(router)


def _follow_overrides(app: object, methods: Methods) -> None:
    """A route calls the method that overrides its own, unless that one has routes itself."""
    routes = [(router, route) for router in routers_of(app) for route in router.routes]
    routed = {id(getattr(route, "endpoint", None)) for _, route in routes}
    for router, route in routes:
        method = methods.find(route.endpoint) if is_api_route(route) else None
        if not (method and method.override) or method.receiver is not Receiver.INSTANCE:
            continue
        if all(id(each) not in routed for each in functions_in(method.override)):
            # It keeps the declared parameters, if it can take them.
            portable.resolve_annotations(route.endpoint, returned=True)
            declared = inspect.signature(route.endpoint)
            with contextlib.suppress(TypeError):
                inspect.signature(method.override).bind(**declared.parameters)
                method.override.__signature__ = declared
            route.endpoint = method.override
            _analyse_again(route)
            _note_change(router)


def _bind_callbacks(app: object, methods: Methods) -> None:
    """Starlette passes these their arguments by position, so they become bound methods."""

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
            if type(route) is Route and (endpoint := bound(route.endpoint)) is not route.endpoint:
                route.endpoint, route.app = endpoint, request_response(endpoint)
                _note_change(router)


def _is_unbound_method(endpoint: Any) -> bool:
    """Whether it is in the body of a class that `ingress` has not been used on."""
    if hasattr(endpoint, _BOUND) or not takes_self(endpoint):
        return False
    *scopes, _ = endpoint.__qualname__.split(".")
    return bool(scopes) and scopes[-1] != "<locals>"


def _covers(route: Any, other: Any) -> bool:
    verbs, others = getattr(route, "methods", None), getattr(other, "methods", None)
    return bool(route.path == other.path and verbs and others and verbs >= others)


def _depend_on(method: Any, receiver: Any) -> None:
    from fastapi import Depends

    signature = inspect.signature(method)
    if not signature.parameters:
        raise TypeError(f"the route {method.__qualname__} is a method, so it must take self")
    first, *others = signature.parameters.values()
    parameters = [first.replace(default=Depends(receiver), annotation=first.empty), *others]
    method.__signature__ = signature.replace(
        parameters=[
            each if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) else _by_keyword(each)
            for each in parameters
        ]
    )
    setattr(method, _BOUND, True)


def _by_keyword(parameter: inspect.Parameter) -> inspect.Parameter:
    """Only such a parameter may go without a default after one that has it."""
    return parameter.replace(kind=parameter.KEYWORD_ONLY)


def _analyse_again(route: Any) -> None:
    """A route keeps each argument of its constructor under the same name."""
    from fastapi.routing import APIRoute

    names = inspect.getfullargspec(APIRoute.__init__).kwonlyargs
    arguments = {name: getattr(route, name) for name in names if hasattr(route, name)}
    if getattr(route, "stream_item_type", None):
        # It was read from the return annotation, and is again only if this is left out.
        del arguments["response_model"]
    APIRoute.__init__(route, route.path, route.endpoint, **arguments)


def _note_change(router: Any) -> None:
    """Newer versions of FastAPI cache what they include."""
    if mark := getattr(router, "_mark_routes_changed", None):
        mark()
