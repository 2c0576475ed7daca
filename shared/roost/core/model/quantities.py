"""Converts, checks and formats amounts of resources.

Inside Roost an amount is an integer, in *units* of 1/10,000, so that sums are exact. Floats exist
only on the way in and out.
"""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Integral, Real

from roost.core.model.errors import InvalidInput
from roost.core.model.escapes import escaped

ONE = 10_000
# The largest amount. In units it still fits the log's 64-bit integers, and as memory it is 900 TB.
MAX_AMOUNT = 9 * 10**14
MAX_DEVICES = 1024

CPU = "CPU"
GPU = "GPU"
MEMORY = "memory"
OBJECT_STORE_MEMORY = "object_store_memory"
# Measured beside the resources, but never offered or held.
GPU_MEMORY = "GPU_memory"
BYTE_RESOURCES = frozenset({MEMORY, OBJECT_STORE_MEMORY})
# These are counted device by device, and a fraction must come from a single device.
DEVICE_RESOURCES = frozenset(
    {GPU, "TPU", "neuron_cores", "NPU", "HPU", "RBLN", "FURIOSA", "TTNPU", "MBLT"}
)

_BINARY_UNITS = (("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10))


def to_units(value: object, what: str) -> int:
    """Convert a user's number, dropping digits past the fourth decimal as Ray does."""
    if type(value) is int and 0 <= value <= MAX_AMOUNT:
        return value * ONE
    what = escaped(what)
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise InvalidInput(f"{what} must be a number, not {value!r}")
    if isinstance(value, Decimal):
        exact = value
    elif isinstance(value, Integral):
        exact = Decimal(int(value))
    else:
        exact = Decimal(repr(float(value)))
    if not exact.is_finite():
        raise InvalidInput(f"{what} must be finite, not {value}")
    if exact < 0:
        raise InvalidInput(f"{what} cannot be negative, but is {value}")
    if exact > MAX_AMOUNT:
        raise InvalidInput(f"{what} is {exact:.3e}, past the limit of {MAX_AMOUNT:.0e}")
    units = int(exact * ONE)
    if exact and not units:
        raise InvalidInput(f"{what} is {value}; the smallest amount above zero is 0.0001")
    return units


def to_amounts(resources: Mapping[str, object]) -> dict[str, int]:
    """Convert a user's resources to units, and drop the zeros."""
    if not isinstance(resources, Mapping):
        raise InvalidInput(f"resources must map names to amounts, not be {resources!r}")
    return checked_amounts({name: to_units(v, str(name)) for name, v in resources.items()})


def checked_amounts(amounts: Mapping[str, int]) -> dict[str, int]:
    """Check amounts that are already in units, and drop the zeros."""
    check_cap(amounts)
    for name, units in amounts.items():
        if name in DEVICE_RESOURCES and units > ONE and units % ONE:
            raise InvalidInput(
                f"{name} is {format_units(units)}: use a share of one device (below 1), or whole "
                "devices"
            )
    return {name: units for name, units in sorted(amounts.items()) if units}


def to_cap(resources: Mapping[str, object]) -> dict[str, int]:
    """Convert a job's `max_resources` to units. A zero is kept: it forbids that resource."""
    if not isinstance(resources, Mapping):
        raise InvalidInput(f"max_resources must map names to amounts, not be {resources!r}")
    cap = {name: to_units(amount, f"max_resources[{name!r}]") for name, amount in resources.items()}
    check_cap(cap)
    return cap


def check_cap(amounts: Mapping[str, int]) -> None:
    """Check the names and signs of amounts. A cap is only a sum, so 1.5 GPUs is a valid one."""
    for name, units in amounts.items():
        if not isinstance(name, str) or not name:
            raise InvalidInput(f"a resource's name must be some text, not {name!r}")
        if units < 0:
            raise InvalidInput(f"{escaped(name)} cannot be negative, but is {format_units(units)}")


def checked_offer(amounts: Mapping[str, int]) -> dict[str, int]:
    """Check what a node or node type offers."""
    for name in DEVICE_RESOURCES.intersection(amounts):
        if amounts[name] > MAX_DEVICES * ONE:
            raise InvalidInput(
                f"{name} is {format_units(amounts[name])}; a node has at most {MAX_DEVICES}"
            )
    return checked_amounts(amounts)


def to_number(units: int) -> float:
    return units / ONE


def to_numbers(amounts: Iterable[tuple[str, int]]) -> dict[str, float]:
    return {name: to_number(units) for name, units in amounts}


def format_units(units: int) -> str:
    return f"{(Decimal(units) / ONE).normalize():f}"


def format_amount(name: str, units: int) -> str:
    """Format an amount exactly. Bytes get a suffix only if nothing is lost, so near misses show."""
    if name in BYTE_RESOURCES:
        suffix, size = next((u for u in _BINARY_UNITS if units >= u[1] * ONE), ("", 1))
        if units * 100 % (size * ONE) == 0:
            return format_units(units // size) + suffix
    return format_units(units)


def format_amounts(amounts: Iterable[tuple[str, int]]) -> str:
    parts = [f"{name}: {format_amount(name, units)}" for name, units in amounts]
    return "{" + ", ".join(parts) + "}"
