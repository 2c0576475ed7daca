"""`ingress`: a deployment that answers HTTP with an ASGI application."""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from roost._pickled import pickled_as, public
from roost.serve._http.methods import Methods

_MARK = "__roost_ingress__"
_BUILDER = "__serve_build_asgi_app__"


@pickled_as("ServeIngress")
class _Mounted(NamedTuple):
    # An ASGI application, a function that makes one, or None if the class has `_BUILDER`.
    app: Any
    # The qualified names of the class and its bases, which pickling does not keep.
    owners: frozenset[str]


@public("roost.serve")
def ingress(app: Any = None) -> Callable[..., Any]:
    """A class decorator: HTTP requests go to `app`, such as a FastAPI application.

    FastAPI routes that are methods of the class get the replica's instance as `self`. `app` may
    also be a function of no arguments, which each replica calls to make the application.
    """
    if inspect.isclass(app):
        raise TypeError(f"write @ingress(app) above {app.__name__}, with an ASGI application")
    if app is not None and not callable(app):
        raise TypeError(f"ingress takes an ASGI application such as FastAPI(), not {app!r}")

    def decorate(cls: Any = None) -> Any:
        cls = type("ASGIIngressDeployment", (), {}) if cls is None else cls
        _check(cls, app)
        owners = frozenset(base.__qualname__ for base in cls.__mro__)
        owners |= getattr(cls, _MARK, _Mounted(None, owners)).owners
        # A subclass, so that one class can go under several applications.
        fields = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        fields[_MARK] = _Mounted(app, owners)
        made = types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(fields))
        prepare_routes(made)
        return made

    return decorate


def prepare_routes(target: object) -> None:
    """Readies an ingress class's application for pickling, and does nothing for other targets.

    It runs when the class is decorated and again when it is deployed, since routes and routers can
    be added in between.
    """
    mounted = getattr(target, _MARK, None)
    if inspect.isclass(target) and mounted is not None and "starlette" in sys.modules:
        from roost.serve._http import frameworks

        frameworks.prepare(mounted.app, Methods(target, mounted.owners))


async def application_of(instance: object) -> Any:
    """In a replica: what answers for its instance, or None without `ingress`."""
    if (mounted := getattr(type(instance), _MARK, None)) is None:
        return None
    from roost.serve._http import frameworks

    app = mounted.app
    if app is None or _is_builder(app):
        app = getattr(instance, _BUILDER)() if app is None else app()
        app = await app if inspect.isawaitable(app) else app
        if not callable(app):
            raise TypeError(f"ingress was to be given an ASGI application, and got {app!r}")
    return frameworks.for_instance(app, instance, Methods(type(instance), mounted.owners))


def _check(cls: Any, app: object) -> None:
    if not inspect.isclass(cls):
        raise ValueError(f"@ingress goes on a class, below @deployment, and not on {cls!r}")
    if issubclass(cls, Callable):  # type: ignore[arg-type]
        raise ValueError(
            f"{cls.__name__} has a __call__ method, which no request would reach under @ingress: "
            "make it a route of the application"
        )
    if app is None and not hasattr(cls, _BUILDER):
        raise ValueError(f"ingress needs an application, or {cls.__name__} a method {_BUILDER}")


def _is_builder(app: object) -> bool:
    """An application may be a function too, but that one needs arguments."""
    if not inspect.isfunction(app):
        return False
    try:
        inspect.signature(app).bind()
    except TypeError:
        return False
    return True
