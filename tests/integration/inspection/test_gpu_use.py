"""Tests how GPUs are read and divided among leases, against a fake of NVML."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from roost.core.model.quantities import ONE
from roost.internal.reports_pb2 import NodeUse
from roost_raylet.inspection.gpu_shares import GpuShares
from roost_raylet.machine.gpu_use import GpuReader, GpuSample

FAKE = Path(__file__).with_name("fake_nvml") / "pynvml.py"
# Two leases share device 0, and each has one process.
SHARES, LEASE_BY_PID = {0: {1: ONE // 4, 2: ONE // 2}}, {101: 1, 102: 2}


@pytest.fixture
def set_devices(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("pynvml", FAKE)
    monkeypatch.setitem(sys.modules, "pynvml", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    monkeypatch.setenv("FAKE_NVML", str(file := tmp_path / "devices.json"))
    return lambda *devices: file.write_text(json.dumps(devices))


def divided(sample, now_s=0, gpu_shares=None):
    use = NodeUse()
    (gpu_shares or GpuShares()).add_to(use, {0: sample}, SHARES, LEASE_BY_PID, now_s)
    return use


def figures(use, name):
    return {id: pytest.approx(each.used[name]) for id, each in use.leases.items()}


def test_the_fake_has_only_functions_that_the_library_has():
    import pynvml

    functions = [line[4:].partition("(")[0] for line in FAKE.read_text().splitlines()]
    functions = [name for name in functions if name.startswith("nvml")]
    assert len(functions) > 5
    assert all(hasattr(pynvml, name) for name in functions)


def test_devices_are_found_as_cuda_names_them_and_give_what_they_can(set_devices):
    reader = GpuReader(["2", "GPU-b", "MIG-1", "7", "GPU-none"])
    set_devices()
    assert reader.read() == {}
    set_devices(
        {"uuid": "MIG-1", "memory": 5},
        {"uuid": "GPU-bbbb", "busy": 0, "pids": {"7": [None, 30]}},
        {"uuid": "GPU-cccc", "busy": 80, "memory": 9, "pids": {"8": [9, 0]}},
    )
    assert reader.read() == {
        0: GpuSample(0.8, 9, 16 * 2**30, {8: 9}),
        1: GpuSample(0.3, None, None, {7: 0}, {7: 0.3}),
        2: GpuSample(None, 5, 16 * 2**30),
    }


def test_a_device_is_divided_by_process_and_a_strangers_part_is_nobodys():
    use = divided(GpuSample(0.8, 90, 100, {101: 10, 102: 50, 9: 30}, {101: 0.3, 9: 0.1}))
    assert figures(use, "GPU") == {1: 0.6, 2: 0}
    assert figures(use, "GPU_memory") == {1: 10, 2: 50}
    assert [list(use.leases[id].gpu_idle_s) for id in (1, 2)] == [[], [0]]


def test_a_device_whose_pids_are_not_this_containers_is_divided_as_it_is_held():
    use = divided(GpuSample(0.9, 90, 100, {5001: 90}, {5001: 0.9}))
    assert figures(use, "GPU") == {1: 0.3, 2: 0.6}
    assert figures(use, "GPU_memory") == {1: 30, 2: 60}


def test_without_figures_by_process_only_those_that_opened_the_device_are_busy():
    assert figures(divided(GpuSample(0.9, 90, 100, {102: 90})), "GPU") == {1: 0, 2: 0.9}


def test_idle_time_starts_over_with_any_work_and_is_unknown_without_figures():
    gpu_shares = GpuShares()

    def idle_s(busy, now_s):
        use = divided(GpuSample(busy, 1, 100), now_s, gpu_shares)
        return use.leases[1].gpu_idle_s.get(0)

    times = [(0, 10), (0, 70), (0.01, 80), (0, 90), (0, 95), (None, 100)]
    assert [idle_s(*each) for each in times] == [0, 60, None, 0, 5, None]
