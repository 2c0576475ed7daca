"""The type of the option `scheduling_strategy`, which annotations use."""

from roost.sdk.api.placement_groups import PlacementGroupSchedulingStrategy
from roost.sdk.api.strategies import NodeAffinitySchedulingStrategy, NodeLabelSchedulingStrategy

__all__ = ["SchedulingStrategyT"]

SchedulingStrategyT = (
    str
    | PlacementGroupSchedulingStrategy
    | NodeAffinitySchedulingStrategy
    | NodeLabelSchedulingStrategy
    | None
)
