"""The names that Ray's copy of cloudpickle has beyond the public ones."""

from roost import cloudpickle
from roost.cloudpickle import dumps as dumps_debug

__all__ = ["cloudpickle", "dumps_debug"]
