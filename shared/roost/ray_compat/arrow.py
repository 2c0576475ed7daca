"""Has a process that loads Ray Data pickle Arrow's tables with the wheel's serializers.

Arrow's own pickle of a slice holds all of the table that it was cut from. Other programs keep that
pickle, as the wheel's can be loaded only where the wheel is.
"""

from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import ModuleType


class DataLoader(SourceFileLoader):
    """Loads the package `ray.data`, and then registers the serializers."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        context = import_module("ray._private.serialization").SerializationContext()
        serializers = import_module("ray._private.arrow_serialization")
        serializers._register_custom_datasets_serializers(context)
