"""A stand-in for nvidia-ml-py, whose devices are as the JSON file in FAKE_NVML says at each call.

A device has `uuid`, and may have `busy` in percent, `memory` and `pids`, which maps each pid to its
bytes and its percent. A call for what a device lacks fails, as if it were not supported.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _devices():
    return json.loads(Path(os.environ["FAKE_NVML"]).read_text())


def _figure(handle, name):
    try:
        return _devices()[handle][name]
    except LookupError:
        raise NVMLError("Not Supported") from None


def nvmlInit():
    if not _devices():
        raise NVMLError("Driver Not Loaded")


def nvmlDeviceGetCount():
    return len(_devices())


def nvmlDeviceGetHandleByIndex(index):
    _figure(index, "uuid")
    return index


def nvmlDeviceGetHandleByUUID(uuid):
    return [each["uuid"] for each in _devices()].index(uuid)


def nvmlDeviceGetUUID(handle):
    return _figure(handle, "uuid")


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=_figure(handle, "busy"))


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(used=_figure(handle, "memory"), total=16 * 2**30)


def nvmlDeviceGetComputeRunningProcesses(handle):
    pids = _figure(handle, "pids").items()
    return [SimpleNamespace(pid=int(pid), usedGpuMemory=size) for pid, (size, _) in pids]


def nvmlDeviceGetProcessUtilization(handle, since_us):
    pids, now_us = _figure(handle, "pids").items(), time.time_ns() // 1000
    return [SimpleNamespace(pid=int(pid), smUtil=sm, timeStamp=now_us) for pid, (_, sm) in pids]
