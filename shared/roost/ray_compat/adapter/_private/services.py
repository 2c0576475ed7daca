"""The private path to a node's address."""

from roost.sdk.api.cluster import get_node_ip_address

__all__ = ["get_node_ip_address"]
