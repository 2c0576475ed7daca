"""The figures of Ray's object store, which Roost does not give."""

from typing import NoReturn

from roost.ray_compat import refusals

__all__ = ["get_memory_info_reply", "get_state_from_address"]


def get_memory_info_reply(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray._private.internal_api.get_memory_info_reply"))


def get_state_from_address(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray._private.internal_api.get_state_from_address"))
