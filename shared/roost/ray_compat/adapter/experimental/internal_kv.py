"""The key-value store, which Roost lacks."""

from typing import NoReturn

from roost.ray_compat import refusals

__all__ = ["_internal_kv_del", "_internal_kv_get", "_internal_kv_initialized", "_internal_kv_put"]


def _internal_kv_del(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray.experimental.internal_kv._internal_kv_del"))


def _internal_kv_get(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray.experimental.internal_kv._internal_kv_get"))


def _internal_kv_initialized(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        refusals.refuse("ray.experimental.internal_kv._internal_kv_initialized")
    )


def _internal_kv_put(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray.experimental.internal_kv._internal_kv_put"))
