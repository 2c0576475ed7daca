"""Roost: a cluster control plane with Ray's Python API.

What `dir` lists here and in the modules that it names is public, and so is `roost.v1`. The packages
`bus`, `config`, `core`, `history`, `internal` and `sdk` are internal.

Every service imports this package, so each name is loaded at its first use.
"""

from importlib import import_module as _import_module

__version__ = "0.1.0"

_NAMES = {
    "sdk.actors": ("get_actor", "kill", "method"),
    "sdk.cluster": (
        "available_resources",
        "cluster_resources",
        "get_gpu_ids",
        "nodes",
        "why",
    ),
    "sdk.runtime_context": ("get_runtime_context",),
    "sdk.driver": ("init", "is_initialized", "shutdown"),
    "sdk.functions": ("remote",),
    "sdk.generators": ("DynamicObjectRefGenerator", "ObjectRefGenerator"),
    "sdk.ids": ("ActorID", "JobID", "NodeID", "PlacementGroupID", "TaskID"),
    "sdk.objects": ("cancel", "get", "put", "wait"),
    "sdk.refs": ("ObjectRef",),
}
_MODULES = (
    "actor",
    "autoscaler",
    "cloudpickle",
    "exceptions",
    "remote_function",
    "runtime_context",
    "runtime_env",
    "serve",
    "types",
    "util",
)

__all__ = [
    "ActorID",
    "DynamicObjectRefGenerator",
    "JobID",
    "NodeID",
    "ObjectRef",
    "ObjectRefGenerator",
    "PlacementGroupID",
    "TaskID",
    "available_resources",
    "cancel",
    "cluster_resources",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "shutdown",
    "wait",
    "why",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from roost.sdk.actors import get_actor, kill, method
    from roost.sdk.cluster import (
        available_resources,
        cluster_resources,
        get_gpu_ids,
        nodes,
        why,
    )
    from roost.sdk.driver import init, is_initialized, shutdown
    from roost.sdk.functions import remote
    from roost.sdk.generators import DynamicObjectRefGenerator, ObjectRefGenerator
    from roost.sdk.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID
    from roost.sdk.objects import cancel, get, put, wait
    from roost.sdk.refs import ObjectRef
    from roost.sdk.runtime_context import get_runtime_context
else:

    def __getattr__(name):
        if name in _MODULES:
            return _import_module(f"roost.{name}")
        for module, names in _NAMES.items():
            if name in names:
                globals()[name] = getattr(_import_module(f"roost.{module}"), name)
                return globals()[name]
        raise AttributeError(f"Roost does not support ray.{name}")

    def __dir__():
        return [*__all__, *_MODULES, "__version__"]


del TYPE_CHECKING
