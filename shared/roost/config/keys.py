"""Warnings about keys that a reader will not use."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

from roost.config.findings import Finding, Severity
from roost.config.value import Value
from roost.core.quantities import CPU, GPU, MEMORY
from roost.core.spelling import closest

_RESOURCE_AFFIXES = re.compile(r"^(?:num[-_]|nvidia\.com/|google\.com/)|s$")


def warning(place: Value, message: str, fix: str) -> Finding:
    return Finding(Severity.WARNING, place.line, message, fix)


def mistake(place: Value, message: str, fix: str) -> Finding:
    """A finding of severity error."""
    return Finding(Severity.ERROR, place.line, message, fix)


# A large workload names the same few resources thousands of times.
@lru_cache(maxsize=1024)
def meant_resource(name: str) -> str | None:
    """The built-in resource that a name such as cpus or nvidia.com/gpu is a slip for."""
    plain = _RESOURCE_AFFIXES.sub("", name.strip().lower())
    meant = closest(plain, (CPU, GPU, MEMORY, "TPU"), cutoff=0.9)
    return meant if meant != name else None


def unused_keys(
    section: Value, known: Collection[str], without_effect: Mapping[str, str]
) -> Iterator[Finding]:
    """`without_effect` maps the keys that people expect to work here to their fixes."""
    for key, value in section.entries().items():
        if key in known:
            continue
        if key in without_effect:
            if value.given and value.content != {}:
                yield warning(value, f"{value.name} has no effect", without_effect[key])
        elif meant := closest(key, known):
            yield warning(value, f"{value.name} is not a known key", f"Rename it to {meant}.")
        # A key may be there only to hold anchors for use below.
        elif not _holds_anchor(value):
            yield warning(value, f"{value.name} is not a known key", "Remove it.")


def misspelt_keys(section: Value, known: Collection[str]) -> Iterator[Finding]:
    """For a section that may rightly have keys beyond the known ones."""
    for key, value in section.entries().items():
        if key not in known and (meant := closest(key, known, cutoff=0.85)):
            yield warning(value, f"{value.name} is not a known key", f"Rename it to {meant}.")


def required(section: Value, key: str) -> Value:
    if (value := section[key]).given:
        return value
    if near := closest(key, section.entries().keys() - {key}, cutoff=0.85):
        raise section[near].error(f"{section[near].name} is not a known key: write {key}")
    raise value.error(f"{value.name} is missing")


def _holds_anchor(value: Value) -> bool:
    inner = value.content.values() if isinstance(value.content, dict) else ()
    return value.anchored or any(entry.anchored for entry in inner)
