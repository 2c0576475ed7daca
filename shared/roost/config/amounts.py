"""Reads and checks a `resources` mapping, as launcher files and workload files write it."""

import math
from collections.abc import Iterator
from decimal import Decimal

from roost.config.findings import Finding, warning
from roost.config.keys import meant_resource, rename_to
from roost.config.quantity import LEAST_LIKELY_BYTES, without_suffix
from roost.config.value import YamlValue
from roost.core.model.quantities import BYTE_RESOURCES, to_units


def read_amounts(section: YamlValue) -> dict[str, int]:
    """Return each resource's amount in units.

    Zeros are kept, because a written zero overrides what an instance type implies.
    """
    amounts: dict[str, int] = {}
    for name, value in section.amounts().items():
        number = value.quantity() if name in BYTE_RESOURCES else value.number()
        with value.locating_errors():
            amounts[name] = to_units(number, value.name)
    return amounts


def amount_warnings(section: YamlValue, suffixes: bool = True) -> Iterator[Finding]:
    """Yield warnings about missing amounts, misspelt names and unlikely sizes of memory.

    `suffixes` is false for a file that Ray reads too, as Ray takes only plain numbers.
    """
    for name, value in section.entries().items():
        if not value.given:
            yield warning(value, f"{value.name} has no amount", "Give it one, or remove it.")
        elif meant := meant_resource(name):
            message = f"{value.name} is a custom resource, not {meant}"
            yield warning(value, message, rename_to(section, meant))
        elif name in BYTE_RESOURCES:
            yield from small_bytes_warning(value, value.name, suffixes)


def small_bytes_warning(value: YamlValue, what: str, suffixes: bool) -> Iterator[Finding]:
    """Yield a warning if an amount of bytes is so small that its unit was probably left out."""
    text, quantity = value.text().strip(), value.quantity()
    if not 0 < quantity < LEAST_LIKELY_BYTES:
        return
    number = without_suffix(text)
    message = f"{what} is {text}, which is only {quantity.normalize():f} bytes"
    milli = text.endswith("m")
    fix = f"Write {number}Mi." if milli else f"Give it a unit, as in {number}Mi or {number}Gi."
    if not suffixes:
        unit, factor = ("Mi", 2**20) if milli or quantity >= 1024 else ("Gi", 2**30)
        fix = f"Write it in bytes: {number}{unit} is {math.ceil(Decimal(number) * factor)}."
    if milli:
        message += ", as m means a thousandth"
    yield warning(value, message, fix)
