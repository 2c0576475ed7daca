"""What this machine has to offer: CPUs, memory and NVIDIA GPUs."""

import itertools
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import structlog

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import CPU, GPU, MEMORY, ONE, checked_offer, format_units

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_SMI_PATIENCE_S = 20
_MODEL = re.compile(r"\w+\s+([A-Z0-9]+)\b")

log = structlog.get_logger()


class DetectedResources(NamedTuple):
    resources: dict[str, int]
    # The id of each GPU by its index here. None if this raylet was not limited to some.
    gpu_ids: list[str] | None = None


class Gpu(NamedTuple):
    number: str
    uuid: str
    name: str


def find_offer(
    overrides: Mapping[str, int], detect: bool, root: Path = Path("/")
) -> DetectedResources:
    found = {CPU: count_cpus(root) * ONE, MEMORY: memory_bytes(root) * ONE} if detect else {}
    if detect and GPU not in overrides and (gpus := usable_gpus()):
        found[GPU] = len(gpus) * ONE
        if model := _MODEL.match(gpus[0].name):
            found[f"accelerator_type:{model[1]}"] = ONE
    resources = checked_offer(found | dict(overrides))
    ids, count = _visible_ids(), -(-resources.get(GPU, 0) // ONE)
    if ids is not None and len(ids) < count:
        if detect:
            raise InvalidInput(
                f"GPU is {format_units(resources[GPU])}, but {VISIBLE_GPUS} allows {len(ids)}"
            )
        # A rehearsal's extra GPUs are logical, and must not be real ones that are off limits.
        taken = {*ids, *(gpu.number for gpu in installed_gpus())}
        unused = (str(n) for n in itertools.count() if str(n) not in taken)
        ids += itertools.islice(unused, count - len(ids))
    return DetectedResources(resources, ids)


def count_cpus(root: Path) -> int:
    """A container's share of a CPU is rounded up, so that a task of one CPU can run there."""
    affinity = getattr(os, "sched_getaffinity", None)
    counts = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for folder in cgroup_folders(root, "cpu"):
        limit = read_numbers(folder / "cpu.max") or [
            *read_numbers(folder / "cpu.cfs_quota_us"),
            *read_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and min(limit) > 0:
            counts.append(-(-limit[0] // limit[1]))
    return min(counts)


def memory_bytes(root: Path) -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in cgroup_folders(root, "memory"):
        limits += read_numbers(folder / "memory.max") + read_numbers(
            folder / "memory.limit_in_bytes"
        )
    return min(limit for limit in limits if limit > 0)


def usable_gpus() -> list[Gpu]:
    """As CUDA reads the variable: an entry that names no device ends the list."""
    installed, ids = installed_gpus(), _visible_ids()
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
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_SMI_PATIENCE_S, check=True
        )
    except FileNotFoundError:
        return []
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("found no GPU, as nvidia-smi failed", error=str(error))
        return []
    rows = ([cell.strip() for cell in line.split(",", 2)] for line in done.stdout.splitlines())
    return [Gpu(*row) for row in rows if len(row) == 3 and row[0].isdigit()]


def _visible_ids() -> list[str] | None:
    if (text := os.environ.get(VISIBLE_GPUS)) is None:
        return None
    entries = (entry.strip() for entry in text.split(","))
    return list(itertools.takewhile(re.compile(r"\d+$|GPU-|MIG-").match, entries))


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, since each one's limit applies.

    A container may see only its own, mounted at the top. The others then do not exist.
    """
    mount = root / "sys/fs/cgroup"
    for line in read_text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            tops = [mount]
        elif controller in controllers.split(","):
            tops = [mount / controllers, mount / controller]
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        yield from (top / folder for top in tops for folder in (own, *own.parents))


def read_numbers(file: Path) -> list[int]:
    """Empty if the file is missing or says `max`."""
    try:
        return [int(word) for word in read_text(file).split()]
    except ValueError:
        return []


def read_text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
