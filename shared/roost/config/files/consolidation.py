"""Reads `consolidation`, which is a flag or a mapping of settings."""

from roost.config.launcher.cluster import read_milliseconds
from roost.config.value import YamlValue
from roost.core.model.phrases import listed
from roost.core.model.quantities import to_units
from roost.core.model.spec import MAX_WORKERS, ConsolidationSpec

_KEYS = ("enabled", "max_nodes", "after_s", "min_saving")


def read_consolidation(document: YamlValue) -> ConsolidationSpec:
    """Read a launcher file's settings: at its top level, or under `metadata`, which Ray ignores."""
    section = document["consolidation"]
    if not section.given and isinstance(document["metadata"].content, dict):
        section = document["metadata"]["consolidation"]
    if not isinstance(section.content, dict):
        return ConsolidationSpec(enabled=section.flag(default=True))
    section.amounts()  # Refuses {max_nodes:2}, which YAML reads as a key with no value.
    for key, value in section.entries().items():
        # A misspelt key would leave work moving, and no other program reads these.
        if key not in _KEYS:
            raise value.error(f"{value.name} is not a known key: consolidation has {listed(_KEYS)}")
    saving, default = section["min_saving"], ConsolidationSpec()
    with section.locating_errors():
        return ConsolidationSpec(
            section["enabled"].flag(default=True),
            section["max_nodes"].count(default.max_nodes, MAX_WORKERS),
            read_milliseconds(section["after_s"]),
            to_units(saving.number(), saving.name) if saving.given else default.min_saving,
        )
