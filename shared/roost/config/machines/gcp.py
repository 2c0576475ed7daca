"""Looks up Compute Engine machine types and Cloud TPU slices, by the rules in their names.

docs/reference/cluster-file.md names the sources of these figures.
"""

import math
import re
from functools import cache

from roost.config.machines.machine import MIB_PER_GIB, MachineType

_CLASSES = ("highcpu", "standard", "highmem")
# For each series: its sizes in vCPUs, and the GiB per vCPU in each of _CLASSES (0 if not sold).
_SERIES: dict[str, tuple[tuple[int, ...], tuple[float, float, float]]] = {
    "e2": ((2, 4, 8, 16, 32), (1, 4, 8)),
    "n1": ((1, 2, 4, 8, 16, 32, 64, 96), (0.9, 3.75, 6.5)),
    "n2": ((2, 4, 8, 16, 32, 48, 64, 80, 96, 128), (1, 4, 8)),
    "n2d": ((2, 4, 8, 16, 32, 48, 64, 80, 96, 128, 224), (1, 4, 8)),
    "n4": ((2, 4, 8, 16, 32, 48, 64, 80), (2, 4, 8)),
    "t2a": ((1, 2, 4, 8, 16, 32, 48), (0, 4, 0)),
    "t2d": ((1, 2, 4, 8, 16, 32, 48, 60), (0, 4, 0)),
    "c2": ((4, 8, 16, 30, 60), (0, 4, 0)),
    "c2d": ((2, 4, 8, 16, 32, 56, 112), (2, 4, 8)),
    "c3": ((4, 8, 22, 44, 88, 176), (2, 4, 8)),
    "c3d": ((4, 8, 16, 30, 60, 90, 180, 360), (2, 4, 8)),
    "c4": ((2, 4, 8, 16, 24, 32, 48, 96, 144, 192, 288), (2, 3.75, 7.75)),
    "c4a": ((1, 2, 4, 8, 16, 32, 48, 64, 72), (2, 4, 8)),
    "h3": ((88,), (0, 4, 0)),
    "z3": ((88, 176), (0, 0, 8)),
}
# The sizes that the table above implies, and that Google does not sell.
_NOT_SOLD = (
    *("e2-highmem-32", "n1-highcpu-1", "n1-highmem-1", "n2-highcpu-128"),
    *("n2d-highmem-128", "n2d-highmem-224"),
)
# The machine types that follow no rule: vCPUs, GiB, and any built-in GPUs with their model.
_IRREGULAR: dict[str, tuple[int, float] | tuple[int, float, int, str]] = {
    "f1-micro": (1, 0.6),
    "g1-small": (1, 1.7),
    **{f"e2-{size}": (2, gib) for size, gib in (("micro", 1), ("small", 2), ("medium", 4))},
    "n2-highmem-128": (128, 864),
    "c4-standard-2": (2, 7),
    "c4-highmem-2": (2, 15),
    **{f"c3d-highcpu-{n}": (n, n // 30 * 59) for n in (30, 60, 90, 180, 360)},
    "m1-megamem-96": (96, 1433.6),
    **{f"m1-ultramem-{n}": (n, n // 40 * 961) for n in (40, 80, 160)},
    **{f"m3-megamem-{n}": (n, n * 15.25) for n in (64, 128)},
    **{f"m3-ultramem-{n}": (n, n * 30.5) for n in (32, 64, 128)},
    **{f"g2-standard-{n}": (n, 4 * n, 1, "L4") for n in (4, 8, 12, 16, 32)},
    **{f"g2-standard-{12 * n}": (12 * n, 48 * n, n, "L4") for n in (2, 4, 8)},
    **{f"a2-highgpu-{n}g": (12 * n, 85 * n, n, "A100") for n in (1, 2, 4, 8)},
    **{f"a2-ultragpu-{n}g": (12 * n, 170 * n, n, "A100") for n in (1, 2, 4, 8)},
    "a2-megagpu-16g": (96, 1360, 16, "A100"),
    **{f"a3-highgpu-{n}g": (26 * n, 234 * n, n, "H100") for n in (1, 2, 4, 8)},
    **{f"a3-{kind}gpu-8g": (208, 1872, 8, "H100") for kind in ("edge", "mega")},
    "a3-ultragpu-8g": (224, 2952, 8, "H200"),
    "a4-highgpu-8g": (224, 3968, 8, "B200"),
}
_CUSTOM = re.compile(r"(?:[a-z][0-9][a-z]?-)?custom-([0-9]{1,3})-([0-9]{3,8})(?:-ext)?")

# For each generation, by the chips of one host: its vCPUs and GiB.
_TPU_HOSTS = {
    "v2": {4: (96, 334)},
    "v3": {4: (96, 334)},
    "v4": {4: (240, 400)},
    "v5p": {4: (208, 448)},
    "v5litepod": {1: (24, 48), 4: (112, 192), 8: (224, 384)},
    "v6e": {1: (44, 176), 4: (180, 720), 8: (180, 1440)},
}
_ONE_CORE_CHIPS = ("v5litepod", "v6e")
_CHIPS_PER_HOST = 4
_TPU_TYPE = re.compile(r"([a-z0-9]+)-([1-9][0-9]{0,4})")
_TOPOLOGY = re.compile(r"[0-9]{1,3}(?:x[0-9]{1,3}){1,2}")


def find(name: str) -> MachineType | None:
    """Look up a machine type by name, or by a URL such as zones/z/machineTypes/n1-standard-2."""
    name = name.rpartition("/")[2]
    if custom := _CUSTOM.fullmatch(name):
        return MachineType(int(custom[1]), int(custom[2]))
    return machines().get(name.removesuffix("-lssd"))


@cache
def machines() -> dict[str, MachineType]:
    """Return every predefined machine type, by name."""
    by_rule: dict[str, tuple[int, float]] = {}
    for series, (sizes, ratios) in _SERIES.items():
        for kind, gib in zip(_CLASSES, ratios, strict=True):
            if gib:
                by_rule |= {f"{series}-{kind}-{cpus}": (cpus, cpus * gib) for cpus in sizes}
    return {
        name: MachineType(figures[0], round(figures[1] * MIB_PER_GIB), *figures[2:])
        for name, figures in (by_rule | _IRREGULAR).items()
        if name not in _NOT_SOLD
    }


def gpu_model(accelerator_type: str) -> str:
    """Return Ray's name for a GPU: projects/p/zones/z/acceleratorTypes/nvidia-tesla-t4 is T4."""
    name = accelerator_type.rpartition("/")[2]
    return re.sub(r"^nvidia-(tesla-)?|(-mega)?(-[0-9]+gb)?(-vws)?$", "", name).upper()


def find_tpu(name: str) -> MachineType | None:
    """Return one host of a TPU slice such as v4-16, whose number counts cores."""
    if not (match := _TPU_TYPE.fullmatch(name)) or match[1] not in _TPU_HOSTS:
        return None
    generation = match[1]
    chips, odd_cores = divmod(int(match[2]), _cores_per_chip(generation))
    host_chips = chips if chips in _TPU_HOSTS[generation] else _CHIPS_PER_HOST
    if odd_cores or chips % host_chips:
        return None
    cpus, gib = _TPU_HOSTS[generation][host_chips]
    model = f"TPU-{generation.upper()}"
    return MachineType(cpus, gib * MIB_PER_GIB, host_chips, model, "TPU", name, chips // host_chips)


def tpu_type(generation: str, topology: str) -> str:
    """Return the name of the slice that an acceleratorConfig describes: V4 and 2x2x1 make v4-8."""
    generation = generation.lower().replace("_", "")
    if not _TOPOLOGY.fullmatch(topology):
        return f"{generation} {topology}".strip()
    chips = math.prod(map(int, topology.split("x")))
    return f"{generation}-{chips * _cores_per_chip(generation)}"


def _cores_per_chip(generation: str) -> int:
    return 1 if generation in _ONE_CORE_CHIPS else 2
