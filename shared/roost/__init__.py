"""Roost: a cluster control plane with Ray's Python API.

What `dir` lists here and in the modules that it names is public, and so is `roost.v1`. Every other
package is internal.

Every service imports this package, so each name is loaded at its first use.
"""

from importlib import import_module as _import_module

_NAMES = {
    "sdk.api.actors": ("get_actor", "kill", "method"),
    "sdk.api.cluster": (
        "available_resources",
        "cluster_resources",
        "get_gpu_ids",
        "nodes",
        "why",
    ),
    "sdk.api.runtime_context": ("get_runtime_context",),
    "sdk.driver.lifecycle": ("init", "is_initialized", "shutdown"),
    "sdk.api.functions": ("remote",),
    "sdk.api.generators": ("DynamicObjectRefGenerator", "ObjectRefGenerator"),
    "sdk.api.ids": ("ActorID", "JobID", "NodeID", "PlacementGroupID", "TaskID"),
    "sdk.api.objects": ("cancel", "get", "put", "wait"),
    "sdk.client.refs": ("ObjectRef",),
    "util.state._timeline": ("timeline",),
}
_MODULES = (
    "actor",
    "autoscaler",
    "cloudpickle",
    "cluster_utils",
    "dag",
    "exceptions",
    "experimental",
    "internal",
    "job_config",
    "remote_function",
    "runtime_context",
    "runtime_env",
    "serve",
    "types",
    "util",
)
# The public modules of the classes whose instances those names return. cloudpickle copies a class
# whole, in place of naming it, unless the class's `__module__` has been imported.
_MODULES_OF_CLASSES = ("actor", "dag", "remote_function", "runtime_context", "runtime_env")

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
    "timeline",
    "wait",
    "why",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from roost._version import __version__ as __version__
    from roost.sdk.api.actors import get_actor, kill, method
    from roost.sdk.api.cluster import (
        available_resources,
        cluster_resources,
        get_gpu_ids,
        nodes,
        why,
    )
    from roost.sdk.api.functions import remote
    from roost.sdk.api.generators import DynamicObjectRefGenerator, ObjectRefGenerator
    from roost.sdk.api.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID
    from roost.sdk.api.objects import cancel, get, put, wait
    from roost.sdk.api.runtime_context import get_runtime_context
    from roost.sdk.client.refs import ObjectRef
    from roost.sdk.driver.lifecycle import init, is_initialized, shutdown
    from roost.util.state._timeline import timeline
else:

    def __getattr__(name):
        if name == "__version__":
            return _import_module("roost._version").__version__
        if name in _MODULES:
            return _import_module(f"roost.{name}")
        for module, names in _NAMES.items():
            if name in names:
                for public in _MODULES_OF_CLASSES:
                    _import_module(f"roost.{public}")
                globals()[name] = getattr(_import_module(f"roost.{module}"), name)
                return globals()[name]
        raise AttributeError(_import_module("roost._unsupported").refusal(f"ray.{name}"))

    def __dir__():
        return [*__all__, *_MODULES, "__version__"]


del TYPE_CHECKING
