"""Placement groups, actor pools, queues and other helpers, with the names of `ray.util`.

As in Ray, `placement_group` is both a function here and the path of a module.
"""

from importlib import import_module as _import_module

from roost.sdk.api.actors import list_named_actors
from roost.sdk.api.as_completed import as_completed, map_unordered
from roost.sdk.api.cluster import get_node_ip_address
from roost.sdk.api.serializers import (
    deregister_serializer,
    inspect_serializability,
    register_serializer,
)
from roost.util import accelerators, metrics, scheduling_strategies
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
    "accelerators",
    "as_completed",
    "deregister_serializer",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "map_unordered",
    "metrics",
    "placement_group",
    "placement_group_table",
    "register_serializer",
    "remove_placement_group",
    "scheduling_strategies",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from roost.util.client_connect import connect as connect
    from roost.util.client_connect import disconnect as disconnect
else:

    def __getattr__(name):
        # These are imported on first use, as most workers never need them. The queue brings in
        # asyncio.
        if name in ("queue", "state"):
            return _import_module(f"roost.util.{name}")
        # These bring in all that a driver needs.
        if name in ("connect", "disconnect"):
            return getattr(_import_module("roost.util.client_connect"), name)
        raise AttributeError(_import_module("roost._unsupported").refusal(f"ray.util.{name}"))

    def __dir__():
        return [*__all__, "actor_pool", "connect", "disconnect", "queue", "state"]


del TYPE_CHECKING
