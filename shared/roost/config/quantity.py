"""Parses Kubernetes quantities, such as 64Gi, 500m and 1e3, in files, flags and variables."""

import re
from decimal import Decimal

from roost.core.model.errors import InvalidInput

# An amount of memory below this probably lacks its unit.
LEAST_LIKELY_BYTES = 2**20

_SUFFIXES = {
    "": Decimal(1),
    **{suffix: Decimal(1000) ** -power for power, suffix in enumerate("mun", 1)},
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}
_DECIMAL = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
# An exponent of three digits is past every limit, and still safe to compute with.
NUMBER = re.compile(rf"{_DECIMAL}(?:[eE][+-]?[0-9]{{1,3}})?")
_WITH_SUFFIX = re.compile(rf"({_DECIMAL})({'|'.join(_SUFFIXES)})")
_NEAR_MISS = re.compile(rf"({_DECIMAL}) *([kmgtpe])(i?)b?", re.IGNORECASE)
_MAX_LENGTH = 100


def parse_quantity(text: str, what: str) -> Decimal:
    """Return a quantity's exact value, or raise `InvalidInput`, whose message calls it `what`."""
    if len(text) > _MAX_LENGTH:
        raise InvalidInput(f"{what} has {len(text):,} characters, too many for a quantity")
    if NUMBER.fullmatch(text):
        return Decimal(text)
    if match := _WITH_SUFFIX.fullmatch(text):
        return Decimal(match[1]) * _SUFFIXES[match[2]]
    advice = "write a number, or one with a suffix such as 512Mi, 64Gi or 2G"
    if near := _NEAR_MISS.fullmatch(text):
        number, prefix = near[1], near[2].upper()
        advice = f"write {number}{prefix}i"
        if not near[3]:
            advice += (
                f" for powers of 1024, or {number}{prefix.replace('K', 'k')} for powers of 1000"
            )
    raise InvalidInput(f"{what} is {text!r}, which is not a quantity: {advice}")


def without_suffix(quantity: str) -> str:
    return quantity.rstrip("".join(_SUFFIXES))
