"""What a RayJob submits, as the KubeRay reader hands it to the CLI."""

from typing import NamedTuple

from roost.config.findings import Finding
from roost.config.value import YamlValue
from roost.core.model.shapes import Shape


class ManifestJob(NamedTuple):
    """A RayJob's entrypoint, with its settings."""

    submission_id: str
    entrypoint: str
    shape: Shape
    # It is checked only on submitting, as its paths need not exist where a file is only checked.
    runtime_env: YamlValue
    metadata: dict[str, str]
    retries: int
    # Warnings about keys that KubeRay acts on and Roost does not. They are shown on submitting.
    ignored_keys: list[Finding]
