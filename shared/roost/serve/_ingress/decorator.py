"""`serve.ingress`, which marks a class as answering HTTP with an ASGI application.

The decorator runs where the class is defined, and `application_of` in each replica.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from roost._pickled import pickled_as, public
from roost.serve._ingress.methods import IngressMethods

_MARK = "__roost_ingress__"
_BUILDER = "__serve_build_asgi_app__"


@pickled_as("ServeIngress")
class _IngressSpec(NamedTuple):
    """What `ingress` records on a class, under the attribute `_MARK`."""

    # An ASGI application, a function that makes one, or None if the class has `_BUILDER`.
    app: Any
    # The qualified names of the class and its bases, which pickling does not keep.
    class_names: frozenset[str]


@public("roost.serve")
def ingress(app: Any = None) -> Callable[..., Any]:
    """Make a class answer HTTP with `app`, such as a FastAPI application.

    Put this decorator below `@serve.deployment`. FastAPI routes that are methods of the class get
    the replica's instance as `self`. `app` may also be a function of no arguments, which each
    replica calls to make the application. The class cannot have a `__call__`.
    """
    if inspect.isclass(app):
        raise TypeError(f"write @ingress(app) above {app.__name__}, with an ASGI application")
    if app is not None and not callable(app):
        raise TypeError(f"ingress takes an ASGI application such as FastAPI(), not {app!r}")
    return functools.partial(_decorate, app)


@pickled_as("ingress_v1")
def _decorate(app: Any, cls: Any = None) -> Any:
    """Return a subclass of `cls` that is marked as answering with `app`."""
    cls = type("ASGIIngressDeployment", (), {}) if cls is None else cls
    _check(cls, app)
    class_names = frozenset(base.__qualname__ for base in cls.__mro__)
    class_names |= getattr(cls, _MARK, _IngressSpec(None, class_names)).class_names
    # The mark goes on a subclass, so that one class can be used with several applications.
    fields = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    fields[_MARK] = _IngressSpec(app, class_names)
    subclass = types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(fields))
    prepare_routes(subclass)
    return subclass


def prepare_routes(target: object) -> None:
    """Prepare an ingress class's application for pickling, and do nothing for other targets.

    It runs when the class is decorated and again when it is deployed, since routes and routers can
    be added in between.
    """
    spec = getattr(target, _MARK, None)
    if inspect.isclass(target) and spec is not None and "starlette" in sys.modules:
        from roost.serve._ingress import binding

        binding.prepare(spec.app, IngressMethods(target, spec.class_names))


async def application_of(instance: object) -> Any:
    """Return the ASGI application for a replica's instance, or None without `ingress`."""
    if (spec := getattr(type(instance), _MARK, None)) is None:
        return None
    from roost.serve._ingress import binding

    app = spec.app
    if app is None or _is_builder(app):
        app = getattr(instance, _BUILDER)() if app is None else app()
        app = await app if inspect.isawaitable(app) else app
        if not callable(app):
            raise TypeError(f"ingress was to be given an ASGI application, and got {app!r}")
    return binding.for_instance(app, instance, IngressMethods(type(instance), spec.class_names))


def _check(cls: Any, app: object) -> None:
    """Raise ValueError if `ingress(app)` cannot decorate `cls`."""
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
    """True for a function that needs no arguments. An ASGI application needs some."""
    if not inspect.isfunction(app):
        return False
    try:
        inspect.signature(app).bind()
    except TypeError:
        return False
    return True
