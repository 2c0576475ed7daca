"""Checks the counts and times among a deployment's options. `name` is the option's, for errors."""

import math
from numbers import Real
from typing import Any

from roost.sdk.api.options import whole_number

MAX_REPLICAS = 10_000


def checked_count(name: str, value: Any, minimum: int = 0) -> int:
    """Return a count of replicas, if it is a whole number from `minimum` to MAX_REPLICAS."""
    whole_number(minimum, MAX_REPLICAS)(name, value)
    return int(value)


def checked_number(name: str, value: Any, allow_zero: bool = False) -> float:
    """Return the value as a float, if it is finite and positive, or zero with `allow_zero`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        bound = "not below" if allow_zero else "above"
        raise ValueError(f"{name} is {value}; it must be finite, and {bound} 0")
    return number
