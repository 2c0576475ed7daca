"""Makes a Starlette or FastAPI application survive being pickled for a replica.

It registers reducers for the whole process, and changes the signatures of the user's functions.
"""

import contextlib
import copyreg
import functools
import inspect
import sys
import threading
import types
import typing
from typing import Any

from starlette.datastructures import State

_LOCK = type(threading.Lock())


def register_reducers() -> None:
    """Register reducers for the frameworks' objects that cannot be pickled as they are."""
    # Unpickling asks an empty State for an attribute, which recurses without end.
    copyreg.pickle(State, lambda state: (State, (vars(state)["_state"],)))
    if included := getattr(sys.modules.get("fastapi.routing"), "_IncludedRouter", None):
        copyreg.pickle(included, _reduce_included)


def resolve_annotations(call: Any, returned: bool = False) -> None:
    """Evaluate the annotations that are text, and with `returned` that of the result too.

    FastAPI may read them again in a replica. A pickled function lacks the globals that only its
    annotations name, so a model or a `Request` would be taken for a query parameter there.
    """
    if not inspect.isfunction(function := _function_of(call)):
        return
    names = getattr(inspect.unwrap(function), "__globals__", {})

    def resolved(annotation: object) -> Any:
        if isinstance(annotation, str):
            # A name may be defined later, or only for type checkers.
            with contextlib.suppress(Exception):
                holder = types.SimpleNamespace(__annotations__={"it": annotation})
                return typing.get_type_hints(holder, names, include_extras=True)["it"]
        return annotation

    known = inspect.signature(function)
    parameters = [p.replace(annotation=resolved(p.annotation)) for p in known.parameters.values()]
    result = resolved(known.return_annotation) if returned else known.return_annotation
    signature = known.replace(
        parameters=parameters, return_annotation=None if result is types.NoneType else result
    )
    if signature != known:
        function.__signature__ = signature  # type: ignore[attr-defined]


def _function_of(call: Any) -> Any:
    """Return the function that gives a callable its signature."""
    if isinstance(call, functools.partial):
        return _function_of(call.func)
    if inspect.isclass(call):
        return call.__init__
    if inspect.isfunction(call) or inspect.ismethod(call):
        return getattr(call, "__func__", call)
    return type(call).__call__


class _NewLock:
    """A stand-in for a lock, which cannot be pickled. It unpickles as a new lock."""

    def __reduce__(self) -> tuple[Any, ...]:
        return threading.Lock, ()


def _reduce_included(router: Any) -> tuple[Any, ...]:
    """Pickle one of FastAPI's included routers, with its routes analysed and its locks replaced."""
    # Analysed later in the replica, the routes would lack the globals that their annotations name.
    if analyse := getattr(router, "effective_candidates", None):
        analyse()
    fields = vars(router).items()
    state = {name: _NewLock() if isinstance(value, _LOCK) else value for name, value in fields}
    return object.__new__, (type(router),), state
