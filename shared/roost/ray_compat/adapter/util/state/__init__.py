"""Records of actors and tasks, which Roost does not give."""

from typing import NoReturn

from roost.ray_compat import refusals

__all__ = ["get_actor", "get_task"]


def get_actor(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray.util.state.get_actor"))


def get_task(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray.util.state.get_task"))
