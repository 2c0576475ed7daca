"""Warnings about a launcher file's keys and commands."""

import re
from collections.abc import Iterator

from roost.config.findings import Finding
from roost.config.keys import unused_keys, warning
from roost.config.launcher.forms import LEGACY_KEYS, Form
from roost.config.machines import CATALOGUES
from roost.config.value import Value
from roost.core.quantities import CPU, GPU, MEMORY
from roost.core.spelling import closest

_CLUSTER_KEYS = (
    *("cluster_name", "max_workers", "upscaling_speed", "idle_timeout_minutes", "provider"),
    *("head_node_type", "available_node_types"),
    # These set up machines, and have no bearing on what is scheduled where.
    *("auth", "docker", "file_mounts", "cluster_synced_files", "file_mounts_sync_continuously"),
    *("rsync_exclude", "rsync_filter", "metadata", "no_restart", "initialization_commands"),
    *("setup_commands", "head_setup_commands", "worker_setup_commands"),
    *("head_start_ray_commands", "worker_start_ray_commands"),
)
_TYPE_KEYS = (
    *("resources", "labels", "min_workers", "max_workers", "idle_timeout_s", "node_config"),
    *("price", "suspend", "hosts"),
    *("docker", "initialization_commands", "worker_setup_commands"),
)
_MOVE_TO_TYPE = "Move it into a node type under available_node_types."
_CLUSTER_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(
        ("min_workers", "resources", "labels", "price", "suspend", "hosts"), _MOVE_TO_TYPE
    ),
    **dict.fromkeys(LEGACY_KEYS, "Move it into each node type's node_config."),
    **dict.fromkeys(("autoscaling_mode", "target_utilization_fraction"), "Use upscaling_speed."),
    "initial_workers": "Set min_workers on a node type.",
    "idle_timeout_s": "Use idle_timeout_minutes here, or move it into a node type.",
    "launch_timeout_s": "Move it under provider.",
}
_TYPE_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys((CPU, GPU, MEMORY), "Move it under resources."),
    **dict.fromkeys((each.path[0] for each in CATALOGUES), "Move it under node_config."),
    "priority": "Give the node types a price: Roost launches the cheapest that fit.",
    "idle_timeout_minutes": "Use idle_timeout_s here.",
    "initial_workers": "Use min_workers.",
    "upscaling_speed": "Move it to the top level.",
    "launch_timeout_s": "Move it under provider.",
}
_INSTALL = re.compile(
    r"\b(pip3?|conda|mamba|micromamba|apt|apt-get|yum|dnf)(?: -\S+){0,5} install\b"
)
_RESOURCE_FLAG = re.compile(r"--(?:num-cpus|num-gpus|memory|resources|labels)\b(?!-)")


def advice(document: Value, form: Form) -> Iterator[Finding]:
    yield from unused_keys(document, _CLUSTER_KEYS + form.own_keys, _CLUSTER_KEYS_WITHOUT_EFFECT)
    # A provider's other keys are its own business.
    for key, value in document["provider"].entries().items():
        if (meant := closest(key, ("type", "launch_timeout_s"))) and meant != key:
            yield warning(value, f"{value.name} is not a known key", f"Rename it to {meant}.")
    for key in ("initialization_commands", "setup_commands", "worker_setup_commands"):
        yield from _installs(document[key], "every new node")
    for key in ("head_start_ray_commands", "worker_start_ray_commands"):
        yield from _resource_flags(document[key])
    for name, declared in form.types.items():
        yield from unused_keys(declared.entry, _TYPE_KEYS, _TYPE_KEYS_WITHOUT_EFFECT)
        for key in ("initialization_commands", "worker_setup_commands"):
            yield from _installs(declared.entry[key], f"every new {name} node")


def _installs(commands: Value, nodes: str) -> Iterator[Finding]:
    for command in _commands(commands):
        # What follows || runs only where the package is missing.
        if install := _INSTALL.search(command.text().partition("||")[0]):
            yield warning(
                command,
                f"{commands.name} runs {install[1]} install, which delays {nodes}",
                "Build the packages into the machine's image or the Docker image.",
            )
            return


def _resource_flags(commands: Value) -> Iterator[Finding]:
    for command in _commands(commands):
        if flag := _RESOURCE_FLAG.search(command.text()):
            yield warning(
                command,
                f"{flag[0]} in {commands.name} has no effect on what is planned",
                "Write it under the node type's resources or labels.",
            )


def _commands(section: Value) -> list[Value]:
    """One that is not text is no reason to refuse a file that may only be planned with."""
    items = section.items() if isinstance(section.content, list) else [section]
    return [item for item in items if isinstance(item.content, str)]
