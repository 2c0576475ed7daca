"""Lets a library choose how its own classes are pickled."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cloudpickle

from roost.ray_compat.refusals import StandIn
from roost.sdk.api.serializers import deregister_serializer, register_serializer
from roost.sdk.client import values

__all__ = ["SerializationContext"]


class SerializationContext(StandIn):
    """Changes the table of reducers that all of this process's picklers read."""

    ray_path = "ray._private.serialization.SerializationContext"

    def serialize(self, value: object) -> SimpleNamespace:
        """Pickle a value as `put` would, and give only its size, which is all that Data asks."""
        pickled = values.dump(value, "the value to measure")
        return SimpleNamespace(total_bytes=sum(map(len, (pickled.data, *pickled.buffers))))

    def _register_cloudpickle_reducer(self, cls: type, reducer: Callable[[Any], Any]) -> None:
        cloudpickle.Pickler.dispatch_table[cls] = reducer

    def _unregister_cloudpickle_reducer(self, cls: type) -> None:
        deregister_serializer(cls)

    def _register_cloudpickle_serializer(
        self,
        cls: type,
        custom_serializer: Callable[[Any], Any],
        custom_deserializer: Callable[[Any], Any],
    ) -> None:
        register_serializer(cls, serializer=custom_serializer, deserializer=custom_deserializer)
