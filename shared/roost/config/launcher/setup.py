"""Reads how a launcher file sets up a cloud's machines, and warns about what has no effect.

The reader packs each type's `Setup` into its node_config, and the EC2 and Compute Engine providers
unpack it with `split_node_config`.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from roost.config.findings import Finding, warning
from roost.config.launcher.container import HEAD_FIX, NodeContainer, container_advice, container_of
from roost.config.launcher.file_mounts import file_mounts_of
from roost.config.launcher.forms import DeclaredType
from roost.config.value import YamlValue
from roost.core.model.spec import ClusterSpec, NodeType

GIVE_UP_KEY = "give_up_after_s"
ENDS_MACHINES_FIX = "Roost ends the instances that it is done with, and never starts one again."

DEFAULT_GIVE_UP_S = 3600
# A shorter time could pass while one GCS takes over from another.
MIN_GIVE_UP_S = 10
_MAX_GIVE_UP_S = 10**9
# The set-up is kept under this key in the node_config, so that changing it replaces nodes, as any
# other change to the node_config does.
_SETUP_KEY = "roost_setup"
_WITHOUT_EFFECT = {
    **dict.fromkeys(("head_setup_commands", "head_start_ray_commands"), HEAD_FIX),
    "worker_start_ray_commands": (
        "Roost starts the raylet. Move any other step to worker_setup_commands, and keep "
        "`ray start` here if Ray runs this file too."
    ),
}


class PackedFiles(NamedTuple):
    """The archive of a cluster's file mounts. It has no digest until the CLI has packed it."""

    digest: str = ""
    # Where each mount goes. A folder's path ends with a slash.
    targets: tuple[str, ...] = ()


class Setup(NamedTuple):
    """What an instance does before its raylet starts. It is stored in the log, as a list."""

    user: str = ""
    # Each command with its path in the file. A command that is not text is None, and stops the
    # launch.
    commands: tuple[tuple[str, str | None], ...] = ()
    container: NodeContainer | None = None
    files: PackedFiles | None = None


def node_config(
    document: YamlValue, declared: DeclaredType, text_keys: Collection[str]
) -> dict[str, Any]:
    """Return a type's node_config as plain data, with its `Setup` added if it has one.

    Whatever is under one of `text_keys` stays text, however much it looks like a number or `yes`.
    """
    config = {
        key: _as_text(value, text_keys, key in text_keys).plain()
        for key, value in declared.node_config.entries().items()
    }
    commands = tuple(
        (command.name, command.content if isinstance(command.content, str) else None)
        for command in commands_of(document, declared)
    )
    if container := container_of(document, declared):
        before = _commands(_own_or_general(document, declared, "initialization_commands"))
        container = container._replace(commands_before=len(before))
    files = PackedFiles() if file_mounts_of(document).mounts else None
    setup = Setup(nested(document, "auth", "ssh_user").text(), commands, container, files)
    if setup != Setup():
        config[_SETUP_KEY] = setup
    return config


def split_node_config(node_config_json: str) -> tuple[dict[str, Any], Setup]:
    """Split a stored node_config into the part for the cloud's API and the instance's `Setup`."""
    import msgspec

    config = json.loads(node_config_json or "{}")
    return config, msgspec.convert(config.pop(_SETUP_KEY, ()), Setup)


def with_files(spec: ClusterSpec, files: PackedFiles) -> ClusterSpec:
    """Return the spec with these files in the `Setup` of every node type."""

    def changed(node_type: NodeType) -> NodeType:
        config, setup = split_node_config(node_type.node_config_json)
        config[_SETUP_KEY] = setup._replace(files=files)
        return replace(node_type, node_config_json=json.dumps(config, sort_keys=True))

    return replace(spec, node_types=tuple(map(changed, spec.node_types)))


def roost_settings(provider: YamlValue) -> dict[str, int]:
    """Check and return the settings that Roost adds to the `provider` section."""
    value = provider[GIVE_UP_KEY]
    if (seconds := value.count(DEFAULT_GIVE_UP_S, _MAX_GIVE_UP_S)) < MIN_GIVE_UP_S:
        raise value.error(f"{value.name} must be at least {MIN_GIVE_UP_S}")
    return {GIVE_UP_KEY: seconds} if value.given else {}


def give_up_after_s(settings: dict[str, Any]) -> int:
    """Return how long an instance keeps running after it has lost its cluster."""
    return int(settings.get(GIVE_UP_KEY) or DEFAULT_GIVE_UP_S)


def advice(document: YamlValue, workers: list[DeclaredType]) -> Iterator[Finding]:
    """Yield warnings about what neither cloud's provider acts on or can run."""
    yield from without_effect(document, _WITHOUT_EFFECT)
    if (cache := document["provider"]["cache_stopped_nodes"]).plain() is True:
        yield no_effect(cache, ENDS_MACHINES_FIX)
    if (syncing := document["file_mounts_sync_continuously"]).plain() is True:
        yield no_effect(syncing, "Run `roost apply` when the files have changed.")
    yield from container_advice(document, workers)
    for declared in workers:
        for command in commands_of(document, declared):
            if not isinstance(command.content, str):
                message = f"{command.name} is not text, so it cannot run"
                yield warning(command, message, "Put it in quotes.")


def no_effect(value: YamlValue, fix: str) -> Finding:
    return warning(value, f"{value.name} has no effect under Roost", fix)


def without_effect(section: YamlValue, fixes: dict[str, str]) -> Iterator[Finding]:
    """Yield a warning for each key of `fixes` that the section fills in."""
    return (no_effect(section[key], fix) for key, fix in fixes.items() if section[key].content)


def commands_of(document: YamlValue, declared: DeclaredType) -> list[YamlValue]:
    """Return a type's set-up commands, in the order in which they run.

    A type's own list replaces the cluster's list of the same name.
    """
    return [
        *_commands(_own_or_general(document, declared, "initialization_commands")),
        *_commands(document["setup_commands"]),
        *_commands(_own_or_general(document, declared, "worker_setup_commands")),
    ]


def nested(value: YamlValue, *keys: str) -> YamlValue:
    """Return the value at a path of keys.

    It is empty if the path meets something that is not a mapping, which the cloud will refuse.
    """
    for key in keys:
        value = value[key] if isinstance(value.content, dict) else replace(value, content=None)
    return value


def _own_or_general(document: YamlValue, declared: DeclaredType, key: str) -> YamlValue:
    return declared.entry[key] if declared.entry[key].given else document[key]


def _commands(section: YamlValue) -> list[YamlValue]:
    commands = section.items() if isinstance(section.content, list) else [section]
    return [command for command in commands if command.content]


def _as_text(value: YamlValue, text_keys: Collection[str], is_text: bool) -> YamlValue:
    """Return the value with every scalar under one of `text_keys` marked as quoted."""
    if isinstance(value.content, dict):
        entries = {
            key: _as_text(entry, text_keys, is_text or key in text_keys)
            for key, entry in value.content.items()
        }
        return replace(value, content=entries)
    if isinstance(value.content, list):
        return replace(value, content=[_as_text(v, text_keys, is_text) for v in value.content])
    return replace(value, quoted=True) if is_text else value
