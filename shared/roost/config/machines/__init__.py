"""What a cloud's instance type offers, worked out offline."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from roost.config.machines import aws, azure, gcp
from roost.config.machines.machine import MachineType


class Catalogue(NamedTuple):
    # The keys that lead from a node_config to the type's name.
    path: tuple[str, ...]
    find: Callable[[str], MachineType | None]
    # Enough of them to suggest one in place of a slip.
    names: Callable[[], Collection[str]]


CATALOGUES = (
    Catalogue(("InstanceType",), aws.find, aws.machines),
    Catalogue(("machineType",), gcp.find, gcp.machines),
    Catalogue(("acceleratorType",), gcp.find_tpu, tuple),
    Catalogue(("azure_arm_parameters", "vmSize"), azure.find, azure.names),
)


def instance_type(node_config: object) -> str | None:
    """The name that a node_config, as plain data, gives its machine."""
    for catalogue in CATALOGUES:
        found = node_config
        for key in catalogue.path:
            found = found.get(key) if isinstance(found, dict) else None
        if isinstance(found, str):
            return found.rpartition("/")[2]
    return None


def is_instance_type(name: str) -> bool:
    return any(catalogue.find(name) for catalogue in CATALOGUES)
