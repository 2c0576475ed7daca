"""Describes a cloud's instance type, and the resources that Ray would give a node of that type."""

from typing import NamedTuple

from roost.core.model.quantities import CPU, GPU, MEMORY, ONE

MIB_PER_GIB = 1024
# The share of a machine's memory that its node offers. Ray keeps the rest for its object store.
_MEMORY_PERCENT = 70


class MachineType(NamedTuple):
    """The hardware of one instance type. `devices` counts its GPUs or other accelerators."""

    cpus: int
    memory_mib: int
    devices: int = 0
    model: str = ""
    device_resource: str = GPU
    # For one host of a TPU slice: the slice's type, and how many hosts it has.
    tpu_slice: str = ""
    hosts: int = 1

    def resources(self, head: bool) -> dict[str, int]:
        """Return a node's resources in units. As under Ray, a head's memory is left out."""
        amounts = {CPU: self.cpus}
        if not head:
            amounts[MEMORY] = self.memory_mib * 2**20 * _MEMORY_PERCENT // 100
        if self.devices:
            amounts[self.device_resource] = self.devices
        if self.devices and self.model:
            amounts[f"accelerator_type:{self.model}"] = 1
        if self.tpu_slice:
            amounts[f"TPU-{self.tpu_slice}-head"] = 1
        return {name: amount * ONE for name, amount in amounts.items()}
