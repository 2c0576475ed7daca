"""Loads pickles that an earlier release stored, and which name paths that this one lacks.

Such a pickle can reach any process: an actor that restarts hands its stored arguments on to tasks,
and Serve its stored code to new replicas. So every load tries the standard unpickler first, which
is the faster one, and comes here only if a name was not found.
"""

import importlib
import io
import pickle
import re
from collections.abc import Iterable
from types import ModuleType, SimpleNamespace
from typing import IO, Any, TypeVar

# What `pickle.loads` raises for a module or a name that is not there.
NOT_FOUND = (ImportError, AttributeError)

# Every path in a pickle of actor format 1 that is not a path in format 2, by module and name. The
# paths on the right never change, so neither does this table.
FORMAT_1_PATHS = {
    "roost.core.labels": {"Requirement": "roost._pickled.Requirement"},
    "roost.core.shapes": {"Shape": "roost._pickled.Shape"},
    "roost.sdk.actor_handles": {
        "ActorHandle": "roost.actor.ActorHandle",
        "ActorMethod": "roost.actor.ActorMethod",
        "HandleInfo": "roost._pickled.HandleInfo",
        "MethodInfo": "roost._pickled.MethodInfo",
    },
    "roost.sdk.actors": {
        "ActorClass": "roost.actor.ActorClass",
        "exit_actor": "roost.actor.exit_actor",
        "get_actor": "roost.get_actor",
        "kill": "roost.kill",
        "list_named_actors": "roost.util.list_named_actors",
        "method": "roost.method",
    },
    "roost.sdk.as_completed": {
        "as_completed": "roost.util.as_completed",
        "map_unordered": "roost.util.map_unordered",
    },
    "roost.sdk.calls": {
        "Code": "roost._pickled.Code",
        "Input": "roost._pickled.Input",
        "Parameters": "roost._pickled.Parameters",
    },
    "roost.sdk.cluster": {
        "available_resources": "roost.available_resources",
        "cluster_resources": "roost.cluster_resources",
        "get_gpu_ids": "roost.get_gpu_ids",
        "get_node_ip_address": "roost.util.get_node_ip_address",
        "nodes": "roost.nodes",
        "request_resources": "roost.autoscaler.sdk.request_resources",
        "why": "roost.why",
    },
    "roost.sdk.driver": {
        "Context": "roost._pickled.DriverContext",
        "init": "roost.init",
        "is_initialized": "roost.is_initialized",
        "shutdown": "roost.shutdown",
    },
    "roost.sdk.environments": {
        "RuntimeEnv": "roost.runtime_env.RuntimeEnv",
        "RuntimeEnvConfig": "roost.runtime_env.RuntimeEnvConfig",
        "_UploadedPath": "roost._pickled.UploadedPath",
        "_unchecked": "roost._pickled.runtime_env_v1",
    },
    "roost.sdk.functions": {
        "RemoteFunction": "roost.remote_function.RemoteFunction",
        "remote": "roost.remote",
    },
    "roost.sdk.generators": {
        "DynamicObjectRefGenerator": "roost.DynamicObjectRefGenerator",
        "ObjectRefGenerator": "roost.ObjectRefGenerator",
    },
    "roost.sdk.groups": {
        "PlacementGroup": "roost.util.placement_group.PlacementGroup",
        "PlacementGroupSchedulingStrategy": (
            "roost.util.scheduling_strategies.PlacementGroupSchedulingStrategy"
        ),
        "get_current_placement_group": "roost.util.placement_group.get_current_placement_group",
        "get_placement_group": "roost.util.placement_group.get_placement_group",
        "placement_group": "roost.util.placement_group.placement_group",
        "placement_group_table": "roost.util.placement_group.placement_group_table",
        "remove_placement_group": "roost.util.placement_group.remove_placement_group",
    },
    "roost.sdk.ids": {
        "ActorID": "roost.ActorID",
        "JobID": "roost.JobID",
        "NodeID": "roost.NodeID",
        "PlacementGroupID": "roost.PlacementGroupID",
        "TaskID": "roost.TaskID",
        "_ID": "roost._pickled.BaseID",
    },
    "roost.sdk.objects": {
        "cancel": "roost.cancel",
        "get": "roost.get",
        "put": "roost.put",
        "wait": "roost.wait",
    },
    "roost.sdk.protocol.records": {
        "Reason": "roost._pickled.Reason",
        "Returns": "roost._pickled.Returns",
        "Yields": "roost._pickled.Yields",
    },
    "roost.sdk.refs": {"ObjectRef": "roost.ObjectRef", "_restore": "roost._pickled.object_ref_v1"},
    "roost.sdk.runtime_context": {
        "RuntimeContext": "roost.runtime_context.RuntimeContext",
        "get_runtime_context": "roost.get_runtime_context",
    },
    "roost.sdk.serializers": {
        "FailureTuple": "roost._pickled.FailureTuple",
        "deregister_serializer": "roost.util.deregister_serializer",
        "inspect_serializability": "roost.util.inspect_serializability",
        "register_serializer": "roost.util.register_serializer",
    },
    "roost.sdk.strategies": {
        "DoesNotExist": "roost.util.scheduling_strategies.DoesNotExist",
        "Exists": "roost.util.scheduling_strategies.Exists",
        "In": "roost.util.scheduling_strategies.In",
        "NodeAffinitySchedulingStrategy": (
            "roost.util.scheduling_strategies.NodeAffinitySchedulingStrategy"
        ),
        "NodeLabelSchedulingStrategy": (
            "roost.util.scheduling_strategies.NodeLabelSchedulingStrategy"
        ),
        "NotIn": "roost.util.scheduling_strategies.NotIn",
    },
    "roost.serve._api": {
        "delete": "roost.serve.delete",
        "get_app_handle": "roost.serve.get_app_handle",
        "get_deployment_handle": "roost.serve.get_deployment_handle",
        "get_replica_context": "roost.serve.get_replica_context",
        "run": "roost.serve.run",
        "shutdown": "roost.serve.shutdown",
        "start": "roost.serve.start",
        "status": "roost.serve.status",
    },
    "roost.serve._build": {
        "Built": "roost._pickled.ServeBuilt",
        "Code": "roost._pickled.ServeCode",
        "Plan": "roost._pickled.ServePlan",
    },
    "roost.serve._client": {"DeployFailed": "roost._pickled.DeployFailed"},
    "roost.serve._control.controller": {"ServeController": "roost._pickled.ServeController"},
    "roost.serve._deployment": {
        "Application": "roost.serve.Application",
        "Deployment": "roost.serve.Deployment",
        "deployment": "roost.serve.deployment",
    },
    "roost.serve._http.frameworks": {"_this_instance": "roost._pickled.ingress_instance_v1"},
    "roost.serve._http.ingress": {
        "_Mounted": "roost._pickled.ServeIngress",
        "ingress": "roost.serve.ingress",
    },
    "roost.serve._http.options": {"HTTPOptions": "roost.serve.config.HTTPOptions"},
    "roost.serve._http.proxy": {"ServeProxy": "roost._pickled.ServeProxy"},
    "roost.serve._names": {
        "ReleaseName": "roost._pickled.ReleaseName",
        "ReplicaName": "roost._pickled.ReplicaName",
    },
    "roost.serve._records": {
        "DeploymentId": "roost._pickled.DeploymentId",
        "Import": "roost._pickled.ServeImport",
        "Tuning": "roost._pickled.ServeTuning",
    },
    "roost.serve._release": {"ServeRelease": "roost._pickled.ServeRelease"},
    "roost.serve._replica": {"Replica": "roost._pickled.ServeReplica"},
    "roost.serve._settings": {"Settings": "roost._pickled.ServeSettings"},
}

# What a module of Roost's that is gone loads as. Format 1 takes the type variables of public
# signatures from their modules, and nothing else. They are only annotations, so any will do.
_LOST_MODULE = SimpleNamespace(F=TypeVar("F"), T=TypeVar("T"), W=TypeVar("W"))

_MOVABLE_PATH = re.compile(rb"roost\.(?!_pickled)")


def loads(data: bytes | memoryview, **options: Any) -> Any:
    """Like `pickle.loads`, for a pickle of any release. Hot paths spell this out to save a call."""
    try:
        return pickle.loads(data, **options)
    except NOT_FOUND:
        if not may_be_older(data):
            raise
    return load(io.BytesIO(data), **options)


def may_be_older(data: bytes | memoryview) -> bool:
    """True if the pickle has a path of Roost's that may have moved, so a second try may succeed."""
    return _MOVABLE_PATH.search(data) is not None


def load_older(data: bytes | memoryview, buffers: Iterable[Any] = ()) -> Any:
    return load(io.BytesIO(data), buffers=buffers)


def load(file: IO[bytes], **options: Any) -> Any:
    """Like `pickle.load`, for a pickle of any release. It tries once, as a file may not rewind."""
    return _Unpickler(file, **options).load()


class _Unpickler(pickle.Unpickler):
    """An unpickler that translates the paths of format 1."""

    def find_class(self, module: str, name: str) -> Any:
        # A method's name is its class's, a dot and its own.
        outer, dot, inner = name.partition(".")
        if path := FORMAT_1_PATHS.get(module, {}).get(outer):
            module, _, outer = path.rpartition(".")
        found = super().find_class(module, outer + dot + inner)
        # Serve nests a deployment's arguments as a pickle of their own, and a program may too.
        if found is pickle.loads or found is pickle.load:
            return super().find_class("roost.cloudpickle", found.__name__)
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return _import_unless_moved
        return found


def _import_unless_moved(name: str) -> ModuleType | SimpleNamespace:
    """Import a module that was pickled by reference. One of Roost's that is gone gets a stand-in.

    With a function that uses `roost`, cloudpickle lists each loaded module under it whose name the
    function happens to hold, as `self.store` does. It only imports those and never uses them, and
    the modules that a program does use are public and do not move.
    """
    try:
        return importlib.import_module(name)
    except ImportError:
        if not name.startswith("roost."):
            raise
        return _LOST_MODULE
