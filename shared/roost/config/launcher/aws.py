"""Reads what a launcher file says for EC2 beyond resources, and warns about what has no effect.

The reader packs each type's set-up commands into its node_config, and the EC2 provider unpacks them
with `split_node_config`.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from roost.config.findings import Finding, warning
from roost.config.keys import misspelt_keys
from roost.config.launcher.forms import DeclaredType
from roost.config.value import YamlValue

# This key is left out of the provider's settings, because those are written to the log.
CREDENTIALS_KEY = "aws_credentials"

GIVE_UP_KEY = "give_up_after_s"
_DEFAULT_GIVE_UP_S = 3600
# A shorter time could pass while one GCS takes over from another.
_MIN_GIVE_UP_S = 10
_MAX_GIVE_UP_S = 10**9
# The set-up is kept under this key in the node_config, so that changing it replaces nodes, as any
# other change to the node_config does.
_SETUP_KEY = "roost_setup"
# EC2 wants text for these, however much one looks like a number or like `yes`.
_TEXT_KEYS = {"Key", "Value", "Name", "KeyName", "MaxPrice", "Version", "UserData", "Description"}
_PROVIDER_KEYS = ("region", "availability_zone", "use_internal_ips", GIVE_UP_KEY)
_COPY_FIX = "Build the files into the image, fetch them in setup_commands, or use a runtime_env."
_DOCKER_FIX = (
    "Roost's nodes and their set-up commands run outside any container: use an image that suits."
)
_WITHOUT_EFFECT = {
    "docker": _DOCKER_FIX,
    "file_mounts": _COPY_FIX,
    "cluster_synced_files": _COPY_FIX,
    **dict.fromkeys(
        ("head_setup_commands", "head_start_ray_commands"),
        "The head is the machine where `roost up` runs: set that up yourself.",
    ),
    "worker_start_ray_commands": (
        "Roost starts the raylet. Move any other step to worker_setup_commands, and keep "
        "`ray start` here if Ray runs this file too."
    ),
}
_PROVIDER_KEYS_WITHOUT_EFFECT = {
    CREDENTIALS_KEY: "Use AWS_PROFILE, the AWS_ACCESS_KEY_ID variables or the machine's role.",
    "security_group": "Create the group yourself, and list it in node_config.SecurityGroupIds.",
    "key_pair": "Create the key pair yourself, and name it in node_config.KeyName.",
    "cloudwatch": "Install its agent in the image or in setup_commands.",
}
_TERMINATES_FIX = "Roost terminates the instances that it is done with, and never starts one again."


class Setup(NamedTuple):
    """What an instance does before its raylet starts."""

    user: str
    # Each command with its path in the file. A command that is not text is None, and stops the
    # launch.
    commands: list[tuple[str, str | None]]


def node_config(document: YamlValue, declared: DeclaredType) -> dict[str, Any]:
    """Return a type's node_config as plain data, with its `Setup` added if it has one."""
    config = {
        key: _quote_text_keys(key, v).plain() for key, v in declared.node_config.entries().items()
    }
    commands = [
        (command.name, command.content if isinstance(command.content, str) else None)
        for command in _commands(document, declared)
    ]
    user = _ssh_user(document)
    if user or commands:
        config[_SETUP_KEY] = Setup(user, commands)
    return config


def split_node_config(node_config_json: str) -> tuple[dict[str, Any], Setup]:
    """Split a stored node_config into the part for EC2's API and the instance's `Setup`."""
    config = json.loads(node_config_json or "{}")
    return config, Setup(*config.pop(_SETUP_KEY, ("", [])))


def roost_settings(provider: YamlValue) -> dict[str, int]:
    """Check and return the settings that Roost adds to the `provider` section."""
    value = provider[GIVE_UP_KEY]
    if (seconds := value.count(_DEFAULT_GIVE_UP_S, _MAX_GIVE_UP_S)) < _MIN_GIVE_UP_S:
        raise value.error(f"{value.name} must be at least {_MIN_GIVE_UP_S}")
    return {GIVE_UP_KEY: seconds} if value.given else {}


def give_up_after_s(settings: dict[str, Any]) -> int:
    """Return how long an instance keeps running after it has lost its cluster."""
    return int(settings.get(GIVE_UP_KEY) or _DEFAULT_GIVE_UP_S)


def advice(document: YamlValue, workers: list[DeclaredType]) -> Iterator[Finding]:
    """Yield warnings about what Roost's EC2 provider ignores or cannot run."""
    provider = document["provider"]
    yield from _without_effect(document, _WITHOUT_EFFECT)
    yield from _without_effect(provider, _PROVIDER_KEYS_WITHOUT_EFFECT)
    yield from misspelt_keys(provider, _PROVIDER_KEYS)
    if (cache := provider["cache_stopped_nodes"]).plain() is True:
        yield warning(cache, f"{cache.name} has no effect under Roost", _TERMINATES_FIX)
    for declared in workers:
        yield from _without_effect(declared.entry, {"docker": _DOCKER_FIX})
        yield from _node_config_advice(declared.node_config)
        for command in _commands(document, declared):
            if not isinstance(command.content, str):
                message = f"{command.name} is not text, so it cannot run on EC2"
                yield warning(command, message, "Put it in quotes.")
            elif "cloud-init status --wait" in command.content:
                message = f"under Roost, {command.name} would wait for ever, as cloud-init runs it"
                yield warning(command, message, "Remove it from the file that Roost runs.")


def _node_config_advice(config: YamlValue) -> Iterator[Finding]:
    """Yield a warning for each setting of `node_config` that Roost ignores or replaces."""
    spot = _nested(config, "InstanceMarketOptions", "SpotOptions")
    for value, used in (
        (_nested(spot, "SpotInstanceType"), "one-time"),
        (_nested(spot, "InstanceInterruptionBehavior"), "terminate"),
        (config["InstanceInitiatedShutdownBehavior"], "terminate"),
        (config["DisableApiTermination"], False),
    ):
        if value.given and value.plain() != used:
            yield warning(value, f"{value.name} has no effect under Roost", _TERMINATES_FIX)
    if (until := _nested(spot, "ValidUntil")).given:
        fix = "Roost makes one-time requests, which take no date. Remove it, unless Ray needs it."
        yield warning(until, f"{until.name} has no effect under Roost", fix)
    for value in (config[key] for key in ("MinCount", "MaxCount", "ClientToken", "DryRun")):
        if value.given:
            yield warning(
                value, f"{value.name} has no effect under Roost", "Remove it: Roost sets its own."
            )


def _without_effect(section: YamlValue, fixes: dict[str, str]) -> Iterator[Finding]:
    for key, fix in fixes.items():
        if section[key].content:
            yield warning(section[key], f"{section[key].name} has no effect under Roost", fix)


def _commands(document: YamlValue, declared: DeclaredType) -> list[YamlValue]:
    """Return a type's set-up commands, in the order in which they run.

    A type's own list replaces the cluster's list of the same name.
    """

    def own_or_general(key: str) -> YamlValue:
        return declared.entry[key] if declared.entry[key].given else document[key]

    sections = (
        own_or_general("initialization_commands"),
        document["setup_commands"],
        own_or_general("worker_setup_commands"),
    )
    commands: list[YamlValue] = []
    for section in sections:
        commands += section.items() if isinstance(section.content, list) else [section]
    return [command for command in commands if command.content]


def _ssh_user(document: YamlValue) -> str:
    return _nested(document, "auth", "ssh_user").text()


def _nested(value: YamlValue, *keys: str) -> YamlValue:
    """Return the value at a path of keys.

    It is empty if the path meets something that is not a mapping, which is left for EC2 to refuse.
    """
    for key in keys:
        value = value[key] if isinstance(value.content, dict) else replace(value, content=None)
    return value


def _quote_text_keys(key: str, value: YamlValue) -> YamlValue:
    """Return the value with every scalar under one of `_TEXT_KEYS` marked as quoted."""
    if isinstance(value.content, dict):
        return replace(value, content={k: _quote_text_keys(k, v) for k, v in value.content.items()})
    if isinstance(value.content, list):
        return replace(value, content=[_quote_text_keys(key, item) for item in value.content])
    return replace(value, quoted=True) if key in _TEXT_KEYS else value
