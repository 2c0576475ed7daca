"""Looks up the resources of the clouds' instance types, without the network.

`aws`, `gcp` and `azure` each know one cloud's names, and return a `MachineType`. The launcher
reader and prices files reach them through `CATALOGUES`.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from roost.config.machines import aws, azure, gcp
from roost.config.machines.machine import MachineType


class Catalogue(NamedTuple):
    """One family of instance types: where a node_config names one, and how to look it up."""

    # The keys that lead from a node_config to the type's name.
    path: tuple[str, ...]
    find: Callable[[str], MachineType | None]
    # Returns known names, to suggest one for a misspelling. The list need not be complete.
    names: Callable[[], Collection[str]]


CATALOGUES = (
    Catalogue(("InstanceType",), aws.find, aws.machines),
    Catalogue(("machineType",), gcp.find, gcp.machines),
    Catalogue(("acceleratorType",), gcp.find_tpu, tuple),
    Catalogue(("azure_arm_parameters", "vmSize"), azure.find, azure.names),
)


def instance_type(node_config: object) -> str | None:
    """Return the instance type that a node_config, as plain data, names."""
    for catalogue in CATALOGUES:
        found = node_config
        for key in catalogue.path:
            found = found.get(key) if isinstance(found, dict) else None
        if isinstance(found, str):
            return found.rpartition("/")[2]
    return None


def is_instance_type(name: str) -> bool:
    return any(catalogue.find(name) for catalogue in CATALOGUES)
