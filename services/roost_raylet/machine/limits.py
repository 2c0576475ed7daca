"""Reads a raylet's limits from its environment variables. A bad value raises InvalidInput."""

import os

from roost.config.quantity import parse_quantity
from roost.core.model.errors import InvalidInput

_CACHE_VARIABLE = "ROOST_ENVIRONMENT_CACHE"
MEMORY_THRESHOLD_VARIABLE = "ROOST_MEMORY_THRESHOLD"


def environment_cache_bytes() -> int:
    """Return the size above which unused runtime environments are removed from disk."""
    size = parse_quantity(_read_variable(_CACHE_VARIABLE, "10Gi"), _CACHE_VARIABLE)
    if size < 0:
        raise InvalidInput(f"{_CACHE_VARIABLE} cannot be negative")
    return int(size)


def memory_threshold() -> float:
    """Return the share of memory in use above which a worker is killed. At 1, none is."""
    share = parse_quantity(
        _read_variable(MEMORY_THRESHOLD_VARIABLE, "0.95"), MEMORY_THRESHOLD_VARIABLE
    )
    if not 0 < share <= 1:
        raise InvalidInput(
            f"{MEMORY_THRESHOLD_VARIABLE} is {share}; it must be above 0 and at most 1"
        )
    return float(share)


def _read_variable(variable: str, default: str) -> str:
    return os.environ.get(variable, "").strip() or default
