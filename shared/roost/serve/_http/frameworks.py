"""What Starlette and FastAPI need in order to travel to a replica, and to give routes a `self`."""

import copyreg
import inspect
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from starlette.datastructures import State
from starlette.routing import WebSocketRoute

_LOCK = type(threading.Lock())
_BOUND = "__roost_bound__"

# A replica's process has one.
_instance: object = None


def make_picklable() -> None:
    # Unpickling asks an empty State for an attribute, which recurses without end.
    copyreg.pickle(State, lambda state: (State, (vars(state)["_state"],)))
    if included := getattr(sys.modules.get("fastapi.routing"), "_IncludedRouter", None):
        copyreg.pickle(included, _reduce_included)


def bind_methods(app: object, owners: frozenset[str]) -> None:
    """FastAPI saw each method before its class existed, and took `self` for a query parameter."""
    for router, route in _routes(app):
        if isinstance(route, WebSocketRoute):
            warnings.warn(
                f"Roost does not support WebSockets: {route.path} will answer 501", stacklevel=3
            )
        elif _is_fastapi(router) and _owner(route) in owners and hasattr(route, "dependant"):
            _depend_on_instance(route.endpoint)
            _analyse_again(route)
            _note_change(router)


def for_instance(app: Any, instance: object, owners: frozenset[str]) -> Any:
    """Without the routes of other classes, which may share the application."""
    global _instance
    _instance = instance
    for router, route in _routes(app):
        if hasattr(getattr(route, "endpoint", None), _BOUND) and _owner(route) not in owners:
            router.routes.remove(route)
            _note_change(router)
    if _is_fastapi(app) and not isinstance(app, sys.modules["fastapi"].FastAPI):
        router, app = app, sys.modules["fastapi"].FastAPI()
        app.include_router(router)
    return app


async def _this_instance() -> object:
    return _instance


def _is_fastapi(app: object) -> bool:
    fastapi = sys.modules.get("fastapi")
    return fastapi is not None and isinstance(app, fastapi.FastAPI | fastapi.APIRouter)


def _routes(app: object) -> Iterator[tuple[Any, Any]]:
    """Each with the router that lists it, through included routers and mounted applications."""
    router = getattr(app, "router", app)
    for route in list(getattr(router, "routes", ())):
        if hasattr(route, "endpoint"):
            yield router, route
        else:
            yield from _routes(getattr(route, "original_router", getattr(route, "app", None)))


def _owner(route: Any) -> str:
    return str(getattr(route.endpoint, "__qualname__", "")).rpartition(".")[0]


def _depend_on_instance(method: Any) -> None:
    from fastapi import Depends

    signature = inspect.signature(method)
    if not signature.parameters:
        raise TypeError(f"the route {method.__qualname__} is a method, so it must take self")
    first, *others = signature.parameters.values()
    parameters = [first.replace(default=Depends(_this_instance), annotation=first.empty), *others]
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


class _NewLock:
    def __reduce__(self) -> tuple[Any, ...]:
        return threading.Lock, ()


def _reduce_included(router: Any) -> tuple[Any, ...]:
    # Or it would read its routes' annotations in the replica, without the globals that they name.
    if analyse := getattr(router, "effective_candidates", None):
        analyse()
    fields = vars(router).items()
    state = {name: _NewLock() if isinstance(value, _LOCK) else value for name, value in fields}
    return object.__new__, (type(router),), state
