"""Checks the keys of a mapping for the readers: unknown, misspelt, misplaced and missing ones."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

from roost.config.findings import Finding, warning
from roost.config.key_forms import key_accepts
from roost.config.value import YamlValue
from roost.core.model.quantities import CPU, GPU, MEMORY
from roost.core.model.spelling import closest

ONLY_FOR_ROOST = "That is only for Roost: Ray refuses a file with that key."
_UNLESS_READ_ELSEWHERE = (
    "Roost ignores it. Remove it, unless something else that reads this file needs it."
)
_RESOURCE_AFFIXES = re.compile(r"^(?:num[-_]|nvidia\.com/|google\.com/)|s$")


# A large workload names the same few resources thousands of times.
@lru_cache(maxsize=1024)
def meant_resource(name: str) -> str | None:
    """Return the built-in resource that a name such as cpus or nvidia.com/gpu probably means."""
    plain = _RESOURCE_AFFIXES.sub("", name.strip().lower())
    meant = closest(plain, (CPU, GPU, MEMORY, "TPU"), cutoff=0.9)
    return meant if meant != name else None


def unused_keys(
    section: YamlValue,
    known: Collection[str],
    without_effect: Mapping[str, str],
    roost_only: Collection[str] = (),
) -> Iterator[Finding]:
    """Yield a warning for each key of a section that is not `known`.

    `without_effect` maps the keys that people expect to work here to their fixes. `roost_only`
    lists the known keys for which Ray would refuse the file.
    """
    renamed: set[str] = set()
    for key, value in section.entries().items():
        if key in known:
            continue
        if key in without_effect:
            if value.given and value.content != {}:
                yield warning(value, f"{value.name} has no effect", without_effect[key])
            continue
        meant = _meant_key(key, value, [*known, *without_effect])
        if meant and meant not in known:
            message = f"{value.name} is not a known key, and {meant} would have no effect here"
            yield warning(value, message, without_effect[meant])
        elif meant and meant not in renamed:
            renamed.add(meant)
            fix = rename_to(section, meant)
            if meant in roost_only:
                fix += f" {ONLY_FOR_ROOST}"
            yield warning(value, f"{value.name} is not a known key", fix)
        # A key may be there only to hold anchors for use below.
        elif not _defines_anchor(value):
            yield warning(value, f"{value.name} is not a known key", _UNLESS_READ_ELSEWHERE)


def misspelt_keys(
    section: YamlValue, known: Collection[str], cutoff: float = 0.85
) -> Iterator[Finding]:
    """Yield a warning for each key that is close to a known one, and accept any other key."""
    for key, value in section.entries().items():
        if key not in known and (meant := _meant_key(key, value, known, cutoff)):
            yield warning(value, f"{value.name} is not a known key", rename_to(section, meant))


def rename_to(section: YamlValue, meant: str) -> str:
    """Return the fix for a misspelt key: rename it, or merge it if the right key is there too."""
    if meant in section.entries():
        return f"Remove it, or merge it into {meant} on line {section[meant].line}."
    return f"Rename it to {meant}."


def _meant_key(
    key: str, value: YamlValue, known: Collection[str], cutoff: float = 0.75
) -> str | None:
    """Return the known key that `key` is close to, if that key would accept the value."""
    # The names of a minimum and a maximum are close, but neither is a misspelling of the other.
    opposite = {"min": "max", "max": "min"}.get(key[:3].lower())
    meant = closest(key, [each for each in known if each[:3] != opposite], cutoff)
    return meant if meant and key_accepts(meant, value) else None


def required(section: YamlValue, key: str) -> YamlValue:
    """Return the value of a key, or raise `Unreadable`, naming any key that is close to it."""
    if (value := section[key]).given:
        return value
    if near := closest(key, section.entries().keys() - {key}, cutoff=0.85):
        raise section[near].error(f"{section[near].name} is not a known key: write {key}")
    raise value.error(f"{value.name} is missing")


def _defines_anchor(value: YamlValue) -> bool:
    inner = value.content.values() if isinstance(value.content, dict) else ()
    return value.anchored or any(entry.anchored for entry in inner)
