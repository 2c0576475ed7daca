"""Values for the option `scheduling_strategy`, which also takes "DEFAULT" and "SPREAD"."""

from roost.sdk.api.placement_groups import PlacementGroupSchedulingStrategy
from roost.sdk.api.strategies import (
    DoesNotExist,
    Exists,
    In,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    NotIn,
)

__all__ = [
    "DoesNotExist",
    "Exists",
    "In",
    "NodeAffinitySchedulingStrategy",
    "NodeLabelSchedulingStrategy",
    "NotIn",
    "PlacementGroupSchedulingStrategy",
]
