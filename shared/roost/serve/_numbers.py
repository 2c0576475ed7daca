"""Internal. Checks of the counts and times among a deployment's options."""

import math
from numbers import Real
from typing import Any

from roost.sdk.api.options import whole_number

MAX_REPLICAS = 10_000


def checked_count(name: str, value: Any, least: int = 0) -> int:
    whole_number(least, MAX_REPLICAS)(name, value)
    return int(value)


def checked_number(name: str, value: Any, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(number := float(value)) or number < 0 or not (number or zero):
        raise ValueError(
            f"{name} is {value}; it must be finite, and {'not below' if zero else 'above'} 0"
        )
    return number
