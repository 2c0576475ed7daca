"""Placement groups. As in Ray, `placement_group` here is the function, and a module path too."""

from roost.sdk.cluster import get_node_ip_address
from roost.util import scheduling_strategies
from roost.util.actor_pool import ActorPool
from roost.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

__all__ = [
    "ActorPool",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
    "scheduling_strategies",
]
