"""Reads a launcher file's `docker` section, which puts each node of a cloud in a container."""

from collections.abc import Iterator
from typing import NamedTuple

from roost.config.findings import Finding, error_finding
from roost.config.keys import unused_keys
from roost.config.launcher.forms import DeclaredType
from roost.config.value import YamlValue

HEAD_FIX = "The head is the machine where `roost up` runs: set that up yourself."

_KEYS = (
    *("image", "worker_image", "container_name", "run_options", "worker_run_options"),
    *("pull_before_run", "use_podman"),
    *("disable_automatic_runtime_detection", "disable_shm_size_detection"),
)
_KEYS_WITHOUT_EFFECT = dict.fromkeys(("head_image", "head_run_options"), HEAD_FIX)


class NodeContainer(NamedTuple):
    """The container in which a machine runs its set-up commands and its raylet."""

    image: str
    name: str
    # Shell text, as under Ray, so one entry may hold several words and use variables.
    run_options: tuple[str, ...] = ()
    always_pull: bool = True
    program: str = "docker"
    passes_gpus: bool = True
    sizes_shared_memory: bool = True
    # How many of the set-up's commands are initialization_commands, which run before it exists.
    commands_before: int = 0


def container_of(document: YamlValue, declared: DeclaredType) -> NodeContainer | None:
    """Return a type's container, or None if its nodes run on the machine itself."""

    def setting(key: str) -> YamlValue:
        return _setting(document, declared, key)

    if not (image := setting("worker_image").text() or setting("image").text()):
        return None
    options = (*setting("run_options").items(), *setting("worker_run_options").items())
    return NodeContainer(
        image,
        setting("container_name").text("roost"),
        tuple(option.text().strip() for option in options),
        setting("pull_before_run").flag(default=True),
        "podman" if setting("use_podman").flag() else "docker",
        not setting("disable_automatic_runtime_detection").flag(),
        not setting("disable_shm_size_detection").flag(),
    )


def container_advice(document: YamlValue, workers: list[DeclaredType]) -> Iterator[Finding]:
    """Yield the findings about the `docker` sections of the cluster and of these types."""
    for section in (document, *(declared.entry for declared in workers)):
        yield from unused_keys(section["docker"], _KEYS, _KEYS_WITHOUT_EFFECT)
    for declared in workers:
        name = _setting(document, declared, "container_name")
        if name.given and not container_of(document, declared):
            message = f"{name.name} names a container, and no image is named for the workers"
            yield error_finding(name, message, "Set docker.image or docker.worker_image.")


def _setting(document: YamlValue, declared: DeclaredType, key: str) -> YamlValue:
    """Return a key of `docker`. A type's own replaces the cluster's, even if it is empty."""
    own = declared.entry["docker"]
    return own[key] if key in own.entries() else document["docker"][key]
