"""A `resources` mapping, as launcher and workload files write it."""

import math
from collections.abc import Iterator
from decimal import Decimal

from roost.config.findings import Finding
from roost.config.keys import meant_resource, rename_to, warning
from roost.config.quantity import LEAST_LIKELY_BYTES, without_suffix
from roost.config.value import YamlValue
from roost.core.model.quantities import BYTE_RESOURCES, to_units


def read_amounts(section: YamlValue) -> dict[str, int]:
    """In units. Zeros are kept, as a written zero overrides what an instance type implies."""
    amounts: dict[str, int] = {}
    for name, value in section.amounts().items():
        number = value.quantity() if name in BYTE_RESOURCES else value.number()
        with value.blamed():
            amounts[name] = to_units(number, value.name)
    return amounts


def amount_warnings(section: YamlValue, suffixes: bool = True) -> Iterator[Finding]:
    """`suffixes` is false for a file that Ray reads too, as Ray takes only numbers."""
    for name, value in section.entries().items():
        if not value.given:
            yield warning(value, f"{value.name} has no amount", "Give it one, or remove it.")
        elif meant := meant_resource(name):
            message = f"{value.name} is a custom resource, not {meant}"
            yield warning(value, message, rename_to(section, meant))
        elif name in BYTE_RESOURCES:
            yield from too_few_bytes(value, value.name, suffixes)


def too_few_bytes(place: YamlValue, what: str, suffixes: bool) -> Iterator[Finding]:
    text, quantity = place.text().strip(), place.quantity()
    if not 0 < quantity < LEAST_LIKELY_BYTES:
        return
    number = without_suffix(text)
    message = f"{what} is {text}, which is only {quantity.normalize():f} bytes"
    milli = text.endswith("m")
    fix = f"Write {number}Mi." if milli else f"Give it a unit, as in {number}Mi or {number}Gi."
    if not suffixes:
        unit, factor = ("Mi", 2**20) if milli or quantity >= 1024 else ("Gi", 2**30)
        fix = f"Write it in bytes: {number}{unit} is {math.ceil(Decimal(number) * factor)}."
    yield warning(place, message + ", as m means a thousandth" * milli, fix)
