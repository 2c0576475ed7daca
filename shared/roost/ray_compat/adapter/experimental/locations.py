"""Objects' sizes and places, which Roost does not give."""

from typing import NoReturn

from roost.ray_compat import refusals

__all__ = ["get_local_object_locations", "get_object_locations"]


def get_local_object_locations(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        refusals.refuse("ray.experimental.locations.get_local_object_locations")
    )


def get_object_locations(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray.experimental.locations.get_object_locations"))
