"""Warns about a launcher file's unknown or misplaced keys, and its slow or ignored commands."""

import re
from collections.abc import Iterator

from roost.config.findings import Finding, warning
from roost.config.keys import ONLY_FOR_ROOST, misspelt_keys, unused_keys
from roost.config.launcher.forms import LEGACY_KEYS, LauncherForm
from roost.config.machines import CATALOGUES
from roost.config.value import YamlValue
from roost.core.model.providers import PROVIDERS
from roost.core.model.quantities import CPU, GPU, MEMORY

_CLUSTER_KEYS = (
    *("cluster_name", "max_workers", "upscaling_speed", "idle_timeout_minutes", "provider"),
    *("head_node_type", "available_node_types", "queues", "preemption", "consolidation"),
    # These set up machines, and have no bearing on what is scheduled where.
    *("auth", "docker", "file_mounts", "cluster_synced_files", "file_mounts_sync_continuously"),
    *("rsync_exclude", "rsync_filter", "metadata", "no_restart", "initialization_commands"),
    *("setup_commands", "head_setup_commands", "worker_setup_commands"),
    *("head_start_ray_commands", "worker_start_ray_commands"),
)
_ROOST_ONLY_KEYS = ("price", "suspend", "hosts", "launch_s")
_TYPE_KEYS = (
    *("resources", "labels", "min_workers", "max_workers", "idle_timeout_s", "node_config"),
    *_ROOST_ONLY_KEYS,
    *("docker", "initialization_commands", "worker_setup_commands"),
)
_MOVE_TO_TYPE = "Move it into a node type under available_node_types."
_CLUSTER_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(("min_workers", "resources", "labels"), _MOVE_TO_TYPE),
    **dict.fromkeys(_ROOST_ONLY_KEYS, f"{_MOVE_TO_TYPE} {ONLY_FOR_ROOST}"),
    **dict.fromkeys(LEGACY_KEYS, "Move it into each node type's node_config."),
    **dict.fromkeys(
        ("autoscaling_mode", "target_utilization_fraction"),
        "Remove it. Use upscaling_speed, a number, to set how fast the cluster grows.",
    ),
    "initial_workers": "Set min_workers on a node type.",
    "idle_timeout_s": "Use idle_timeout_minutes here, in minutes, or move it into a node type.",
    "launch_timeout_s": "Move it under provider.",
}
_TYPE_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys((CPU, GPU, MEMORY), "Move it under resources."),
    **dict.fromkeys((each.path[0] for each in CATALOGUES), "Move it under node_config."),
    "priority": "For Roost, give each type a price with --prices: it launches the cheapest.",
    "idle_timeout_minutes": "Use idle_timeout_s here, in seconds.",
    "initial_workers": "Use min_workers.",
    "upscaling_speed": "Move it to the top level.",
    "launch_timeout_s": "Move it under provider.",
}
_SETUP_KEYS = ("initialization_commands", "setup_commands", "worker_setup_commands")
_MACHINE_KEYS = (
    *(*_SETUP_KEYS, "head_setup_commands", "docker", "file_mounts", "cluster_synced_files"),
    *("head_start_ray_commands", "worker_start_ray_commands"),
)
_INSTALL = re.compile(
    r"\b(pip3?|conda|mamba|micromamba|apt|apt-get|yum|dnf)(?: -\S+){0,5} install\b"
)
_RESOURCE_FLAG = re.compile(r"--(?:num-cpus|num-gpus|memory|resources|labels)\b(?!-)")


def advice(document: YamlValue, form: LauncherForm, provider: str) -> Iterator[Finding]:
    """Yield the warnings about a launcher file's keys and commands."""
    yield from unused_keys(document, _CLUSTER_KEYS + form.own_keys, _CLUSTER_KEYS_WITHOUT_EFFECT)
    # Each provider has keys of its own, so only misspellings of the common ones are reported.
    yield from misspelt_keys(document["provider"], ("type", "launch_timeout_s"), cutoff=0.75)
    for key in ("head_start_ray_commands", "worker_start_ray_commands"):
        yield from _resource_flag_warnings(document[key])
    sections = {"every new node": document}
    for name, declared in form.types.items():
        yield from unused_keys(
            declared.entry, _TYPE_KEYS, _TYPE_KEYS_WITHOUT_EFFECT, _ROOST_ONLY_KEYS
        )
        sections[f"every new {name} node"] = declared.entry
    for nodes, section in sections.items():
        # A file for a provider that Roost lacks is run by Ray, which does set machines up.
        if provider in PROVIDERS and not PROVIDERS[provider].sets_up_machines:
            yield from _ignored_setup(section, provider)
        else:
            for key in _SETUP_KEYS:
                yield from _install_warnings(section[key], nodes)


def _ignored_setup(section: YamlValue, provider: str) -> Iterator[Finding]:
    """Warn about each key that sets a machine up, under a provider that sets none up."""
    for key in _MACHINE_KEYS:
        if section[key].content:
            yield warning(
                section[key],
                f"{section[key].name} has no effect under Roost's {provider} provider",
                "Prepare the image or the machine beforehand, or use a runtime_env.",
            )


def _install_warnings(commands: YamlValue, nodes: str) -> Iterator[Finding]:
    """Warn about the first command that installs packages, as it delays the start of `nodes`."""
    for command in _commands(commands):
        # What follows || runs only where the package is missing.
        if install := _INSTALL.search(command.script().partition("||")[0]):
            yield warning(
                command,
                f"{commands.name} runs {install[1]} install, which delays {nodes}",
                "Build the packages into the machine's image or the Docker image.",
            )
            return


def _resource_flag_warnings(commands: YamlValue) -> Iterator[Finding]:
    """Warn about `ray start` flags that declare resources or labels, which Roost does not read."""
    for command in _commands(commands):
        if flag := _RESOURCE_FLAG.search(command.script()):
            yield warning(
                command,
                f"{flag[0]} in {commands.name} has no effect on what is planned",
                "Write it under the node type's resources or labels.",
            )


def _commands(section: YamlValue) -> list[YamlValue]:
    """Return the commands that are text.

    Others are skipped and not refused, as the file may only be used for planning.
    """
    items = section.items() if isinstance(section.content, list) else [section]
    return [item for item in items if isinstance(item.content, str)]
