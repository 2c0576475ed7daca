"""A `resources` mapping, as launcher and workload files write it."""

import re
from collections.abc import Iterator

from roost.config.findings import Finding
from roost.config.keys import closest, warning
from roost.config.value import Value
from roost.core.quantities import BYTE_RESOURCES, CPU, GPU, MEMORY, to_units

_LEAST_LIKELY_BYTES = 2**20


def read_amounts(section: Value) -> dict[str, int]:
    """In units. Zeros are kept, as a written zero overrides what an instance type implies."""
    refuse_split_numbers(section)
    amounts: dict[str, int] = {}
    for name, value in section.entries().items():
        if value.given:
            number = value.quantity() if name in BYTE_RESOURCES else value.number()
            with value.blamed():
                amounts[name] = to_units(number, value.name)
    return amounts


def refuse_split_numbers(section: Value) -> None:
    """In {braces}, YAML reads the end of 0,5 and the whole of CPU:4 as keys with no value."""
    for name, value in section.entries().items():
        if not value.given and re.fullmatch(r"[0-9.]+[A-Za-z]{0,2}", name):
            raise value.error(
                f"{section.name} has a number with a comma before {name}: write a point for a "
                "decimal comma, and nothing between thousands"
            )
        if not value.given and re.search(r":[0-9.]+[A-Za-z]{0,2}$", name):
            raise value.error(f"{value.name} has no value: put a space after the colon")


def amount_warnings(section: Value) -> Iterator[Finding]:
    for name, value in section.entries().items():
        plain = name.lower().removeprefix("num_").removeprefix("nvidia.com/").removesuffix("s")
        meant = closest(plain.strip(), (CPU, GPU, MEMORY), cutoff=1)
        if not value.given:
            yield warning(value, f"{value.name} has no amount", "Give it one, or remove it.")
        elif meant and meant != name:
            message = f"{value.name} is a custom resource, not {meant}"
            yield warning(value, message, f"Rename it to {meant}.")
        elif name in BYTE_RESOURCES and 0 < value.quantity() < _LEAST_LIKELY_BYTES:
            message = f"{value.name} is only {float(value.quantity()):g} bytes"
            yield warning(value, message, "Give it a suffix such as Mi or Gi.")
