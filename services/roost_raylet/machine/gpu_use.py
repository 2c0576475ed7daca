"""Reads how busy a node's NVIDIA GPUs are, and which processes use them, through NVML.

The use meter calls it on a thread. nvidia-ml-py is imported only on a node that offers GPUs.
"""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import structlog

log = structlog.get_logger()


@dataclass
class GpuSample:
    """What NVML says of one device. A figure that the device does not give is None or empty."""

    # The share of the time in which a kernel ran, from 0 to 1.
    busy: float | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    # By the driver's pids, which may not be those of a container.
    bytes_by_pid: dict[int, int] = field(default_factory=dict)
    busy_by_pid: dict[int, float] = field(default_factory=dict)


class GpuReader:
    """Samples the GPUs with these ids, which are as in CUDA_VISIBLE_DEVICES."""

    def __init__(self, ids: list[str]) -> None:
        self._ids = ids
        # NVML's handles by the node's own indexes, once it has started.
        self._handles: dict[int, Any] | None = None
        self._has_failed = False
        # By index: the time of the newest sample of a process that has been read.
        self._read_until_us: dict[int, int] = {}

    def read(self) -> dict[int, GpuSample]:
        """Return a sample of each device that NVML knows, by its index on this node."""
        if not self._ids:
            return {}
        import pynvml

        if self._handles is None:
            try:
                pynvml.nvmlInit()
            except pynvml.NVMLError as error:
                if not self._has_failed:
                    log.info("the use of GPUs is not measured", error=str(error))
                self._has_failed = True
                return {}
            self._handles = {}
            for index, id in enumerate(self._ids):
                with contextlib.suppress(pynvml.NVMLError, LookupError):
                    self._handles[index] = _handle(pynvml, id)
        return {index: self._sample(pynvml, index, each) for index, each in self._handles.items()}

    def _sample(self, nvml: Any, index: int, handle: Any) -> GpuSample:
        """Ask for each figure by itself, as a MIG slice or an old device refuses some."""
        sample = GpuSample()
        with contextlib.suppress(nvml.NVMLError):
            sample.busy = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        with contextlib.suppress(nvml.NVMLError):
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            sample.used_bytes, sample.total_bytes = memory.used, memory.total
        with contextlib.suppress(nvml.NVMLError):
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                sample.bytes_by_pid[process.pid] = process.usedGpuMemory or 0
        with contextlib.suppress(nvml.NVMLError):
            since_us, percents = self._read_until_us.get(index, 0), defaultdict(list)
            for each in nvml.nvmlDeviceGetProcessUtilization(handle, since_us):
                since_us = max(since_us, each.timeStamp)
                if 0 < each.smUtil <= 100:
                    percents[each.pid].append(each.smUtil)
            self._read_until_us[index] = since_us
            sample.busy_by_pid = {pid: sum(x) / len(x) / 100 for pid, x in percents.items()}
        # The device's own figure covers only its last second, and so misses short bursts of work.
        if sample.busy == 0:
            sample.busy = min(sum(sample.busy_by_pid.values()), 1)
        return sample


def _handle(nvml: Any, id: str) -> Any:
    """Return the handle of the device that a number, a UUID or the start of one names."""
    if id.isdigit():
        return nvml.nvmlDeviceGetHandleByIndex(int(id))
    if id.startswith("MIG-"):
        return nvml.nvmlDeviceGetHandleByUUID(id)
    for index in range(nvml.nvmlDeviceGetCount()):
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        if nvml.nvmlDeviceGetUUID(handle).startswith(id):
            return handle
    raise LookupError(id)
