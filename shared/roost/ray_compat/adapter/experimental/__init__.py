"""The parts of `ray.experimental` that the libraries use."""

from roost.ray_compat.adapter.experimental.locations import (
    get_local_object_locations,
    get_object_locations,
)

__all__ = ["get_local_object_locations", "get_object_locations"]
