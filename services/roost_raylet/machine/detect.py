"""Detects the CPUs, memory and NVIDIA GPUs that a raylet may offer, once as it starts.

It respects cgroup limits, CPU affinity and CUDA_VISIBLE_DEVICES, and runs `nvidia-smi`.
"""

import itertools
import math
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import structlog

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import CPU, GPU, MEMORY, ONE, checked_offer, format_units
from roost_raylet.machine.cgroups import cgroup_folders, read_numbers
from roost_raylet.machine.devices import VISIBLE_VARIABLES, NodeDevices, visible_ids

_NVIDIA_SMI_TIMEOUT_S = 20
_HALF_GIB = 2**29
# After the brand, a model is the words in capitals as far as the first with a digit.
_GPU_MODEL = re.compile(r"([A-Z]+ )*[A-Z]*\d[A-Z\d]*")

log = structlog.get_logger()


class DetectedResources(NamedTuple):
    """The resources that a node offers, in units, and which devices those are."""

    resources: dict[str, int]
    devices: NodeDevices


class Gpu(NamedTuple):
    """One device, as `nvidia-smi` lists it."""

    number: str
    uuid: str
    name: str


def detect_resources(
    overrides: Mapping[str, int], detect: bool, root: Path = Path("/")
) -> DetectedResources:
    """Return what this node offers: the overrides, and with `detect` what else it has.

    Raises InvalidInput if, with `detect`, more devices are offered than this process may see.
    """
    found = {}
    if detect:
        found = {CPU: count_cpus(root) * ONE, MEMORY: memory_bytes(root) * ONE}
    gpus = usable_gpus() if detect and GPU not in overrides else []
    if gpus:
        found[GPU] = len(gpus) * ONE
        if model := accelerator_type(gpus[0].name):
            found[f"accelerator_type:{model}"] = ONE
    resources = checked_offer(found | dict(overrides))
    counts = {k: math.ceil(resources[k] / ONE) for k in VISIBLE_VARIABLES if k in resources}
    limited = {}
    for name, count in counts.items():
        if (ids := visible_ids(name)) is None:
            continue
        if len(ids) < count:
            if detect:
                raise InvalidInput(
                    f"{name} is {format_units(resources[name])}, "
                    f"but {VISIBLE_VARIABLES[name]} allows {len(ids)}"
                )
            # With no detection, as in a rehearsal, the extra devices are only logical. Their ids
            # must not name real GPUs that are off limits.
            taken = {*ids, *(gpu.number for gpu in (installed_gpus() if name == GPU else ()))}
            unused = (str(n) for n in itertools.count() if str(n) not in taken)
            ids += itertools.islice(unused, count - len(ids))
        limited[name] = ids
    return DetectedResources(resources, NodeDevices(counts, limited))


def accelerator_type(gpu_name: str) -> str:
    """Return a GPU's model as Ray names it, such as A100, RTX-PRO-6000 or GeForce-RTX-4090."""
    words = gpu_name.split()
    found = _GPU_MODEL.match(" ".join(words[1:]))
    if found and len(found[0]) > 1:
        return found[0].replace(" ", "-")
    return "-".join(words[1:] if words[:1] == ["NVIDIA"] else words)


def count_cpus(root: Path) -> int:
    """Return how many CPUs this process may use.

    A container's share of a CPU is rounded up, so that a task of one CPU can run there.
    """
    affinity = getattr(os, "sched_getaffinity", None)
    counts = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for folder in cgroup_folders(root, "cpu"):
        limit = read_numbers(folder / "cpu.max") or [
            *read_numbers(folder / "cpu.cfs_quota_us"),
            *read_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and min(limit) > 0:
            quota_us, period_us = limit
            counts.append(math.ceil(quota_us / period_us))
    return min(counts)


def memory_bytes(root: Path) -> int:
    """Return the machine's memory, or the lowest limit of a cgroup if that is less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in cgroup_folders(root, "memory"):
        limits += read_numbers(folder / "memory.max")
        limits += read_numbers(folder / "memory.limit_in_bytes")
    return min(limit for limit in limits if limit > 0)


def rounded_memory_bytes(root: Path = Path("/")) -> int:
    """Return the memory to offer as a node of a type: all of it, from 2 GiB in whole half GiB.

    Machines of one type differ by a few pages, and must count as equal. Ray Data also asks for more
    nodes with this amount rounded to the nearest 0.1 GiB, which would fit none if that were more.
    """
    found = memory_bytes(root)
    return found if found < 4 * _HALF_GIB else found - found % _HALF_GIB


def usable_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES allows.

    As in CUDA, an entry that names no device ends the list.
    """
    installed, ids = installed_gpus(), visible_ids(GPU)
    if ids is None or not installed:
        return installed
    usable = []
    for entry in ids:
        named = [gpu for gpu in installed if entry == gpu.number or gpu.uuid.startswith(entry)]
        if entry.startswith("MIG-"):
            # nvidia-smi does not list a slice among the devices.
            named = [Gpu("", entry, installed[0].name)]
        if len(named) != 1 or named[0] in usable:
            break
        usable += named
    return usable


def installed_gpus() -> list[Gpu]:
    """Return every GPU that `nvidia-smi` lists, or none if it is missing or fails."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            errors="replace",
            timeout=_NVIDIA_SMI_TIMEOUT_S,
            check=True,
        )
    except FileNotFoundError:
        return []
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("found no GPU, as nvidia-smi failed", error=str(error))
        return []
    gpus = []
    for line in done.stdout.splitlines():
        cells = [cell.strip() for cell in line.split(",", 2)]
        if len(cells) == 3 and cells[0].isdigit():
            gpus.append(Gpu(*cells))
    return gpus
