"""Knows the keys of a launcher file that are EC2's own, and warns about those without effect."""

from collections.abc import Iterator

from roost.config.findings import Finding, warning
from roost.config.keys import misspelt_keys
from roost.config.launcher.forms import DeclaredType
from roost.config.launcher.setup import (
    ENDS_MACHINES_FIX,
    GIVE_UP_KEY,
    commands_of,
    nested,
    no_effect,
    without_effect,
)
from roost.config.value import YamlValue

CREDENTIALS_KEY = "aws_credentials"
# EC2 wants text for these.
TEXT_KEYS = ("Key", "Value", "Name", "KeyName", "MaxPrice", "Version", "UserData", "Description")

_PROVIDER_KEYS = ("region", "availability_zone", "use_internal_ips", GIVE_UP_KEY)
_PROVIDER_KEYS_WITHOUT_EFFECT = {
    CREDENTIALS_KEY: "Use AWS_PROFILE, the AWS_ACCESS_KEY_ID variables or the machine's role.",
    "security_group": "Create the group yourself, and list it in node_config.SecurityGroupIds.",
    "key_pair": "Create the key pair yourself, and name it in node_config.KeyName.",
    "cloudwatch": "Install its agent in the image or in setup_commands.",
}


def advice(document: YamlValue, workers: list[DeclaredType]) -> Iterator[Finding]:
    """Yield warnings about what Roost's EC2 provider ignores or cannot run."""
    yield from without_effect(document["provider"], _PROVIDER_KEYS_WITHOUT_EFFECT)
    yield from misspelt_keys(document["provider"], _PROVIDER_KEYS)
    for declared in workers:
        yield from _node_config_advice(declared.node_config)
        for command in commands_of(document, declared):
            if isinstance(command.content, str) and "cloud-init status --wait" in command.content:
                message = f"under Roost, {command.name} would wait for ever, as cloud-init runs it"
                yield warning(command, message, "Remove it from the file that Roost runs.")


def _node_config_advice(config: YamlValue) -> Iterator[Finding]:
    """Yield a warning for each setting of `node_config` that Roost ignores or replaces."""
    spot = nested(config, "InstanceMarketOptions", "SpotOptions")
    for value, used in (
        (nested(spot, "SpotInstanceType"), "one-time"),
        (nested(spot, "InstanceInterruptionBehavior"), "terminate"),
        (config["InstanceInitiatedShutdownBehavior"], "terminate"),
        (config["DisableApiTermination"], False),
    ):
        if value.given and value.plain() != used:
            yield no_effect(value, ENDS_MACHINES_FIX)
    if (until := nested(spot, "ValidUntil")).given:
        fix = "Roost makes one-time requests, which take no date. Remove it, unless Ray needs it."
        yield no_effect(until, fix)
    for value in (config[key] for key in ("MinCount", "MaxCount", "ClientToken", "DryRun")):
        if value.given:
            yield no_effect(value, "Remove it: Roost sets its own.")
