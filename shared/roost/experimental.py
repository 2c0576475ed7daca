"""The sizes of objects, and the nodes that store them. Ray has these under this name."""

from roost.sdk.api.object_store import get_local_object_locations, get_object_locations

__all__ = ["get_local_object_locations", "get_object_locations"]


def __dir__() -> list[str]:
    return __all__
