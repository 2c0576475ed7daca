"""Looks up Azure's common VM sizes: D, E and F by their naming convention, and N in a list."""

import re
from collections.abc import Collection

from roost.config.machines.machine import MIB_PER_GIB, MachineType

# Before v3, the number in a D or E size's name was not its vCPUs.
_NAME = re.compile(r"standard_([def])([0-9]{1,2})([abdlps]*)_v([2-6])")
# The vCPU counts that are known. Larger sizes are left out, as their memory varies by version.
_SIZES = {
    "d": (2, 4, 8, 16, 32, 48, 64, 96),
    "e": (2, 4, 8, 16, 20, 32, 48),
    "f": (2, 4, 8, 16, 32, 48, 64, 72),
}
_GIB_PER_CPU = {"d": 4, "e": 8, "f": 2}
# Arm sizes of v5 stop at this much memory.
_MAX_ARM_GIB = 208

# vCPUs, GiB, GPUs and their model.
_WITH_GPUS = {
    "Standard_NC6s_v3": (6, 112, 1, "V100"),
    "Standard_NC12s_v3": (12, 224, 2, "V100"),
    "Standard_NC24s_v3": (24, 448, 4, "V100"),
    "Standard_NC4as_T4_v3": (4, 28, 1, "T4"),
    "Standard_NC8as_T4_v3": (8, 56, 1, "T4"),
    "Standard_NC16as_T4_v3": (16, 110, 1, "T4"),
    "Standard_NC64as_T4_v3": (64, 440, 4, "T4"),
    "Standard_NC24ads_A100_v4": (24, 220, 1, "A100"),
    "Standard_NC48ads_A100_v4": (48, 440, 2, "A100"),
    "Standard_NC96ads_A100_v4": (96, 880, 4, "A100"),
    "Standard_ND96amsr_A100_v4": (96, 1900, 8, "A100"),
    "Standard_NC40ads_H100_v5": (40, 320, 1, "H100"),
    "Standard_NC80adis_H100_v5": (80, 640, 2, "H100"),
    "Standard_ND96isr_H100_v5": (96, 1900, 8, "H100"),
    "Standard_NV36ads_A10_v5": (36, 440, 1, "A10"),
    "Standard_NV72ads_A10_v5": (72, 880, 2, "A10"),
}


def find(name: str) -> MachineType | None:
    """Return the Azure size with this name, from the table or the name's parts, or None."""
    for listed, (cpus, gib, gpus, model) in _WITH_GPUS.items():
        if listed.lower() == name.lower():
            return MachineType(cpus, gib * MIB_PER_GIB, gpus, model)
    if not (match := _NAME.fullmatch(name.lower())):
        return None
    family, cpus, features, version = match[1], int(match[2]), match[3], int(match[4])
    versions = (2,) if family == "f" else (3, 4, 5, 6)
    if cpus not in _SIZES[family] or version not in versions:
        return None
    gib = cpus * _GIB_PER_CPU[family]
    # Among the features, "l" means low memory and "p" an Arm processor.
    if "l" in features:
        gib //= 2
    if "p" in features and version == 5:
        gib = min(gib, _MAX_ARM_GIB)
    return MachineType(cpus, gib * MIB_PER_GIB)


def names() -> Collection[str]:
    """Return the sizes that are listed by name, which are those with GPUs."""
    return _WITH_GPUS.keys()
