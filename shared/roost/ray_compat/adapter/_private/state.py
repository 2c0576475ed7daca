"""What the libraries ask about the cluster as a whole."""

import importlib
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from roost.core.model.quantities import CPU
from roost.ray_compat import pools
from roost.ray_compat.refusals import StandIn
from roost.sdk.api import cluster
from roost.sdk.api.cluster import available_resources, nodes
from roost.sdk.cluster_state.actors import list_actors, ray_state_of
from roost.sdk.cluster_state.nodes import drain_deadlines, node_types

__all__ = [
    "actors",
    "available_resources",
    "available_resources_per_node",
    "cluster_resources",
    "nodes",
    "state",
    "total_resources_per_node",
]


def cluster_resources() -> dict[str, float]:
    """Return the cluster's resources. For a pool, first launch the CPUs that it will insist on."""
    totals = cluster.cluster_resources()
    if (wanted := pools.wanted_cpus.get()) is None:
        return totals
    now = totals.get(CPU, 0)
    if now < wanted <= (state.get_max_resources_from_cluster_config() or {}).get(CPU, 0):
        pools.grow_to(wanted)
    return {CPU: 0.0} | cluster.cluster_resources()


def total_resources_per_node() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in nodes() if node["Alive"]}


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Available"] for node in nodes() if node["Alive"]}


def actors(
    actor_id: str | None = None, job_id: Any = None, actor_state_name: str | None = None
) -> dict[str, Any]:
    """Return a record of each actor by its id. With `actor_id`, return only that one's, or {}."""
    records = {
        actor.id: {
            "ActorID": actor.id,
            "ActorClassName": actor.class_name,
            "Name": actor.name,
            "JobID": actor.job_id,
            "Address": {"NodeID": actor.node_id},
            "State": ray_state_of(actor).name,
            "NumRestarts": actor.restarts,
        }
        for actor in list_actors(actor_id or "")
    }
    if actor_id is not None:
        return records.get(actor_id, {})
    return {
        key: record
        for key, record in records.items()
        if actor_state_name in (None, record["State"])
        and (job_id is None or job_id.hex() == record["JobID"])
    }


class GlobalState(StandIn):
    """Stands for Ray's reader of its GCS."""

    ray_path = "ray._private.state.state"
    total_resources_per_node = staticmethod(total_resources_per_node)
    get_draining_nodes = staticmethod(drain_deadlines)

    def get_cluster_config(self) -> Any:
        """Return the worker types that have a live node, or None if there is no cluster file.

        A busy Data pipeline asks for one more node of every type that is listed, whatever its tasks
        need. So a type is listed only once some work has needed it, or else a pipeline on CPUs
        would launch a node of each kind of GPU.
        """
        if not (listed := node_types()).types:
            return None
        config = importlib.import_module("ray.core.generated.autoscaler_pb2").ClusterConfig()
        offers = {node["NodeType"]: node["Resources"] for node in _workers()}
        for each in listed.types:
            if each.name in offers:
                config.node_group_configs.add(
                    name=each.name,
                    resources=_whole_amounts(offers[each.name]),
                    min_count=each.min_workers,
                    max_count=each.max_workers,
                )
        return config

    def get_max_resources_from_cluster_config(self) -> dict[str, int] | None:
        """Return the most of each resource that the cluster can grow to, or None with no file.

        Train gets None too. It would compare sums, and end a run that does not fit before creating
        its group. That group must instead wait like any other, with the scheduler's exact reason.
        """
        if sys._getframe(1).f_globals.get("__name__", "").startswith("ray.train."):
            return None
        if not (listed := node_types()).types:
            return None
        offers = {each.name: _whole_amounts(each.resources) for each in listed.types}
        most: Counter[str] = Counter()
        for node in filter(lambda node: node["Alive"], nodes()):
            if node["IsHead"] or node["NodeType"] not in offers:
                most.update(_whole_amounts(node["Resources"]))
            else:
                # A live node also shows what its type leaves it to detect, such as memory.
                offers[node["NodeType"]] = _whole_amounts(node["Resources"])
        for name in {name for offer in offers.values() for name in offer}:
            left = listed.max_workers
            for each in sorted(listed.types, key=lambda each: -offers[each.name].get(name, 0)):
                count = min(each.max_workers, left)
                most[name] += count * offers[each.name].get(name, 0)
                left -= count
        return {name: min(amount, sys.maxsize) for name, amount in most.items()}


state = GlobalState()


def _workers() -> list[dict[str, Any]]:
    return [node for node in nodes() if node["Alive"] and not node["IsHead"]]


def _whole_amounts(offer: Mapping[str, float]) -> dict[str, int]:
    """Return a node's resources as Ray's config has them: whole, and without those that name it."""
    return {name: int(amount) for name, amount in offer.items() if not name.startswith("node:")}
