"""The names that the libraries take from Ray's native module, besides the public ones."""

import ipaddress

from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.quantities import ONE as RESOURCE_UNIT_SCALING
from roost.ray_compat import refusals
from roost.sdk.api.cluster import get_node_ip_address
from roost.sdk.api.generators import StreamingGeneratorStats

__all__ = [
    "GRPC_STATUS_CODE_RESOURCE_EXHAUSTED",
    "RAY_NODE_ID_KEY",
    "RAY_NODE_TPU_POD_TYPE_KEY",
    "RAY_NODE_TPU_SLICE_NAME_KEY",
    "RAY_NODE_TPU_TOPOLOGY_KEY",
    "RAY_NODE_TPU_WORKER_ID_KEY",
    "RESOURCE_UNIT_SCALING",
    "GcsClient",
    "StreamingGeneratorStats",
    "build_address",
    "get_all_interfaces_ip",
    "get_localhost_ip",
    "is_ipv6",
    "is_localhost",
    "node_ip_address_from_perspective",
    "parse_address",
]

GRPC_STATUS_CODE_RESOURCE_EXHAUSTED = 8
RAY_NODE_ID_KEY = NODE_ID_LABEL
RAY_NODE_TPU_POD_TYPE_KEY = "ray.io/tpu-pod-type"
RAY_NODE_TPU_SLICE_NAME_KEY = "ray.io/tpu-slice-name"
RAY_NODE_TPU_TOPOLOGY_KEY = "ray.io/tpu-topology"
RAY_NODE_TPU_WORKER_ID_KEY = "ray.io/tpu-worker-id"


class GcsClient:
    """Ray's client of its own GCS. The wheel's helpers import it, and the libraries make none."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(refusals.refuse("ray._raylet.GcsClient"))


def is_ipv6(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).version == 6
    except ValueError:
        return False


def is_localhost(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", "::1")


def build_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(address: str) -> tuple[str, str] | None:
    """Return an address's host and port, or None if it has no port."""
    host, colon, port = address.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        return host[1:-1], port
    return (host, port) if colon and ":" not in host else None


def node_ip_address_from_perspective(address: str | None = None) -> str:
    """Return the address by which the cluster knows this node, which serves from anywhere in it."""
    return get_node_ip_address()


def get_localhost_ip() -> str:
    return "::1" if is_ipv6(get_node_ip_address()) else "127.0.0.1"


def get_all_interfaces_ip() -> str:
    return "::" if is_ipv6(get_node_ip_address()) else "0.0.0.0"
