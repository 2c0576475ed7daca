"""The limits that a raylet takes from its environment variables."""

import os

from roost.config.quantity import parse_quantity
from roost.core.model.errors import InvalidInput

_CACHE = "ROOST_ENVIRONMENT_CACHE"
THRESHOLD = "ROOST_MEMORY_THRESHOLD"


def environment_cache_bytes() -> int:
    if (size := parse_quantity(_text(_CACHE, "10Gi"), _CACHE)) < 0:
        raise InvalidInput(f"{_CACHE} cannot be negative")
    return int(size)


def memory_threshold() -> float:
    """The share of memory in use above which a worker is killed. At 1, none is."""
    if not 0 < (share := parse_quantity(_text(THRESHOLD, "0.95"), THRESHOLD)) <= 1:
        raise InvalidInput(f"{THRESHOLD} is {share}; it must be above 0 and at most 1")
    return float(share)


def _text(variable: str, default: str) -> str:
    return os.environ.get(variable, "").strip() or default
