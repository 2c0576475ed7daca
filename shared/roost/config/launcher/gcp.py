"""Knows the keys of a launcher file that are Google Cloud's own, and warns about some of them."""

from collections.abc import Collection, Iterator

from roost.config.findings import Finding, warning
from roost.config.keys import misspelt_keys
from roost.config.launcher.forms import DeclaredType
from roost.config.launcher.setup import (
    ENDS_MACHINES_FIX,
    GIVE_UP_KEY,
    nested,
    no_effect,
    without_effect,
)
from roost.config.value import YamlValue

CREDENTIALS_KEY = "gcp_credentials"
# Compute Engine wants text for these.
TEXT_KEYS = ("labels", "metadata", "tags", "description", "values", "resourceManagerTags")
NO_TPU_FIX = "Set the type's max_workers to 0, or join the TPU's hosts with `roost raylet`"

_PROVIDER_KEYS = ("project_id", "region", "availability_zone", GIVE_UP_KEY)
_CREDENTIALS_FIX = "Use GOOGLE_APPLICATION_CREDENTIALS, or the machine's service account."


def tpu_key(config_keys: Collection[str]) -> str | None:
    """Return the key that makes a node_config a TPU VM, which is not a Compute Engine instance."""
    if "machineType" in config_keys:
        return None
    return next(
        (key for key in ("acceleratorType", "acceleratorConfig") if key in config_keys), None
    )


def advice(document: YamlValue, workers: list[DeclaredType]) -> Iterator[Finding]:
    """Yield warnings about what Roost's Compute Engine provider ignores or cannot launch."""
    yield from without_effect(document["provider"], {CREDENTIALS_KEY: _CREDENTIALS_FIX})
    yield from misspelt_keys(document["provider"], _PROVIDER_KEYS)
    for config in (declared.node_config for declared in workers):
        if key := tpu_key(config.entries()):
            message = f"{config[key].name} asks for a TPU VM, which Roost plans but cannot launch"
            yield warning(config[key], message, f"{NO_TPU_FIX}.")
        if config["deletionProtection"].plain() is True:
            yield no_effect(config["deletionProtection"], ENDS_MACHINES_FIX)
        # Ray's own examples write `scheduling` as a list.
        scheduling = config["scheduling"]
        for part in scheduling.items() if isinstance(scheduling.content, list) else [scheduling]:
            if (action := nested(part, "instanceTerminationAction")).content == "STOP":
                yield no_effect(action, ENDS_MACHINES_FIX)
        if config["name"].given:
            yield no_effect(config["name"], "Remove it: Roost sets its own.")
