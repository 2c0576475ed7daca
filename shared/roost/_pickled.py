"""Gives Roost's classes and functions paths in pickles that stay the same when their code moves.

A pickle names each class and function by its module, and a detached actor's pickles outlive the
release that made them. So a public object takes the module that users import it from, and an
internal one that a stored pickle can hold takes a name in this module. This module's own path and
the names in `_DEFINED_IN` are stored data: add to them, and never change one.
"""

from collections.abc import Callable
from importlib import import_module
from types import FunctionType
from typing import Any, TypeVar

T = TypeVar("T")

# By the module that defines them, which may change: the names that `pickled_as` gives.
_DEFINED_IN = {
    "roost.core.model.labels": ("Requirement",),
    "roost.core.model.shapes": ("Shape",),
    "roost.protocol.records": ("Reason", "Returns", "Yields"),
    "roost.ray_compat.ray_module": ("ray_module_v1",),
    "roost.sdk.api.actor_handles": ("HandleInfo", "MethodInfo", "actor_handle_v1"),
    "roost.sdk.api.calls": ("Code", "Input", "Parameters"),
    "roost.sdk.api.ids": ("BaseID",),
    "roost.sdk.api.serializers": ("FailureTuple",),
    "roost.sdk.client.refs": ("object_ref_v1",),
    "roost.sdk.driver.lifecycle": ("DriverContext",),
    "roost.sdk.runtime_env.environments": ("UploadedPath",),
    "roost.sdk.runtime_env.validation": ("runtime_env_v1",),
    "roost.serve._deploying.build": ("ServeBuilt", "ServeCode", "ServePlan"),
    "roost.serve._client.releases": ("DeployFailed",),
    "roost.serve._control.controller": ("ServeController",),
    "roost.serve._ingress.binding": ("ingress_class_v1", "ingress_instance_v1"),
    "roost.serve._ingress.decorator": ("ServeIngress", "ingress_v1"),
    "roost.serve._http.proxy": ("ServeProxy",),
    "roost.serve._common.actor_names": ("ReleaseName", "ReplicaName"),
    "roost.serve._common.messages": ("DeploymentId", "ServeImport", "ServeTuning"),
    "roost.serve._deploying.release": ("ServeRelease",),
    "roost.serve._replica.actor": ("ServeReplica",),
    "roost.serve._replica.batching": ("ServeBatcher",),
    "roost.serve._replica.multiplexing": ("ServeMultiplexer",),
    "roost.serve._deploying.settings": ("ServeSettings",),
}


def public(module: str) -> Callable[[T], T]:
    """Return a decorator for a class or function that users import from `module`.

    `inspect.getsource` looks for a class in its `__module__`, so it then finds only the methods.
    """

    def decorate(target: Any) -> Any:
        _set_path(target, module, target.__qualname__)
        return target

    return decorate


def pickled_as(name: str) -> Callable[[T], T]:
    """Return a decorator for an internal class or function that stored pickles know as `name`.

    It can be renamed freely, and moved if `_DEFINED_IN` follows. A class must keep its attributes'
    names and its fields' order, and a function its parameters.
    """

    def decorate(target: Any) -> Any:
        _set_path(target, __name__, name)
        globals()[name] = target
        return target

    return decorate


def pickled_by_value(*type_variables: Any) -> None:
    """Make cloudpickle copy the type variables of public signatures, and not name their module.

    They reach a user's pickles as annotations, as through `functools.wraps(roost.put)`.
    """
    for variable in type_variables:
        # cloudpickle copies one that it does not find in its `__module__`.
        variable.__module__ = "roost"


def _set_path(target: Any, module: str, name: str) -> None:
    """Set the path of a class's methods too, since a bound method is pickled by its function's."""
    for member in vars(target).values() if isinstance(target, type) else ():
        function = getattr(member, "__func__", member)
        if isinstance(function, FunctionType) and function.__module__ == target.__module__:
            function.__module__, function.__qualname__ = module, f"{name}.{function.__name__}"
    target.__module__, target.__qualname__ = module, name


def __getattr__(name: str) -> Any:
    """Import the module that defines a name, when a pickle is the first to need it."""
    for module, names in _DEFINED_IN.items():
        if name in names:
            import_module(module)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
