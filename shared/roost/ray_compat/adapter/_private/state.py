"""What the libraries ask about the cluster as a whole."""

from roost.ray_compat.refusals import StandIn
from roost.sdk.api.cluster import available_resources, cluster_resources, nodes

__all__ = [
    "available_resources",
    "available_resources_per_node",
    "cluster_resources",
    "nodes",
    "state",
    "total_resources_per_node",
]


def total_resources_per_node() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in nodes() if node["Alive"]}


def available_resources_per_node() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Available"] for node in nodes() if node["Alive"]}


class GlobalState(StandIn):
    """Stands for Ray's reader of its GCS."""

    ray_path = "ray._private.state.state"
    total_resources_per_node = staticmethod(total_resources_per_node)


state = GlobalState()
