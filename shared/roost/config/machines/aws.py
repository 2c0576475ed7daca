"""Looks up EC2 instance types in ec2.txt, the table beside this file."""

from functools import cache
from pathlib import Path

from roost.config.machines.machine import MachineType


def find(name: str) -> MachineType | None:
    return machines().get(name)


@cache
def machines() -> dict[str, MachineType]:
    """Return every instance type in the table, by name."""
    found = {}
    for line in Path(__file__).with_name("ec2.txt").read_text().splitlines():
        if line.startswith("#"):
            continue
        family, *sizes = line.split(",")
        for size in sizes:
            name, cpus, memory_mib, *accelerator = size.split(":")
            machine = MachineType(int(cpus), int(memory_mib))
            if accelerator:
                resource, count, model = accelerator
                machine = MachineType(machine.cpus, machine.memory_mib, int(count), model, resource)
            found[f"{family}.{name}"] = machine
    return found
