"""Values for the option `scheduling_strategy`."""

from roost.sdk.groups import PlacementGroupSchedulingStrategy

__all__ = ["PlacementGroupSchedulingStrategy"]
