"""Tests the detection of CPUs, memory and GPUs, on made-up cgroup files and `nvidia-smi`."""

import os

import pytest

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import DEVICE_RESOURCES, ONE
from roost_raylet.command_line import overrides_from, parse_arguments
from roost_raylet.machine import detect
from roost_raylet.machine.devices import VISIBLE_VARIABLES, NodeDevices

GIB = 2**30
THREE_GPUS = "".join(f"{n}, GPU-{n}{n}ab-cd, NVIDIA A100-SXM4-40GB\n" for n in range(3))


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Fake a machine with 64 CPUs, 256 GiB, no cgroup and no nvidia-smi."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 2**26}.get)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def fake_smi(folder, output, exit_code=0):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{output}'\nexit {exit_code}\n")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize(
    ("cgroup", "files", "cpus", "memory"),
    [
        pytest.param(None, {}, 64, 256 * GIB, id="no cgroup"),
        pytest.param(
            "0::/",
            {"cpu.max": "max 100000", "memory.max": "max"},
            64,
            256 * GIB,
            id="v2 without limits",
        ),
        pytest.param("0::/", {"cpu.max": "250000 100000", "memory.max": GIB}, 3, GIB, id="v2"),
        pytest.param("0::/", {"cpu.max": "50000 100000"}, 1, 256 * GIB, id="half a CPU"),
        pytest.param(
            "0::/",
            {"cpu.max": "9900000 100000", "memory.max": 999 * GIB},
            64,
            256 * GIB,
            id="limits above the machine",
        ),
        pytest.param(
            "0::/pods/a:b",
            {
                "pods/cpu.max": "200000 100000",
                "pods/a:b/cpu.max": "800000 100000",
                "pods/memory.max": 8 * GIB,
                "pods/a:b/memory.max": 2 * GIB,
                "other/cpu.max": "100000 100000",
            },
            2,
            2 * GIB,
            id="v2 nested",
        ),
        pytest.param(
            "5:cpuset:/x\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 400000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 4 * GIB,
            },
            4,
            4 * GIB,
            id="v1 seen from inside a container",
        ),
        pytest.param(
            "4:cpu:/a/b\n3:memory:/a/b",
            {
                "cpu/a/b/cpu.cfs_quota_us": -1,
                "cpu/a/b/cpu.cfs_period_us": 100000,
                "cpu/a/cpu.cfs_quota_us": 300000,
                "cpu/a/cpu.cfs_period_us": 50000,
                "memory/a/b/memory.limit_in_bytes": 9223372036854771712,
            },
            6,
            256 * GIB,
            id="v1 nested",
        ),
        pytest.param("nonsense", {"cpu.max": "1 0", "memory.max": ""}, 64, 256 * GIB, id="junk"),
    ],
)
def test_cpus_and_memory(tmp_path, cgroup, files, cpus, memory):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert detect.detect_resources({}, True, tmp_path) == (
        {"CPU": cpus * ONE, "memory": memory * ONE},
        NodeDevices(),
    )


@pytest.mark.parametrize(
    ("visible", "ids"),
    [
        ("2,0", ["2", "0"]),
        ("GPU-11ab-cd, GPU-00", ["GPU-11ab-cd", "GPU-00"]),
        ("1,7,2", ["1"]),
        ("0,-1,1", ["0"]),
        ("MIG-abc", ["MIG-abc"]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_gpus_follow_the_raylets_own_visible_devices(monkeypatch, tmp_path, visible, ids):
    fake_smi(tmp_path, THREE_GPUS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    offer = detect.detect_resources({}, True, tmp_path)
    assert offer.devices.offered_ids("GPU") == ids


def test_all_gpus_are_offered_with_their_model(tmp_path):
    fake_smi(tmp_path, THREE_GPUS)
    resources, devices = detect.detect_resources({}, True, tmp_path)
    assert (resources["GPU"], resources["accelerator_type:A100"]) == (3 * ONE, ONE)
    assert [devices.id_of("GPU", index) for index in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("Tesla V100-SXM2-16GB", "V100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("NVIDIA RTX A6000", "RTX-A6000"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX-6000"),
        ("NVIDIA GeForce RTX 4090", "GeForce-RTX-4090"),
        ("NVIDIA TITAN V", "TITAN-V"),
    ],
)
def test_a_model_has_the_name_that_ray_gives_it(tmp_path, name, model):
    fake_smi(tmp_path, f"0, GPU-00, {name}")
    assert f"accelerator_type:{model}" in detect.detect_resources({}, True, tmp_path).resources


def test_each_kind_of_device_has_a_variable():
    assert set(VISIBLE_VARIABLES) == DEVICE_RESOURCES


def test_other_devices_follow_the_raylets_own_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "1,4-5")
    monkeypatch.setenv("FURIOSA_DEVICES", "npu:3")
    offered = {"neuron_cores": 3 * ONE, "FURIOSA": ONE}
    devices = detect.detect_resources(offered, True, tmp_path).devices
    assert devices.variables({name: devices.offered_ids(name) for name in offered}) == {
        "NEURON_RT_VISIBLE_CORES": "1,4,5",
        "FURIOSA_DEVICES": "npu:3",
    }
    with pytest.raises(InvalidInput, match="neuron_cores is 4, but NEURON_RT_VISIBLE_CORES allows"):
        detect.detect_resources({"neuron_cores": 4 * ONE}, True, tmp_path)


def test_only_part_of_a_tpu_host_is_given_a_layout():
    devices = NodeDevices({"TPU": 8})
    assert devices.variables({"TPU": [2, 3]}) == {
        "TPU_VISIBLE_CHIPS": "2,3",
        "TPU_CHIPS_PER_HOST_BOUNDS": "1,2,1",
        "TPU_HOST_BOUNDS": "1,1,1",
    }
    assert devices.variables({"TPU": range(4)}) == {"TPU_VISIBLE_CHIPS": "0,1,2,3"}
    assert devices.variables({"TPU": range(8)}) == {}


def test_a_broken_driver_means_no_gpus(tmp_path):
    fake_smi(tmp_path, "NVIDIA-SMI has failed", exit_code=9)
    assert "GPU" not in detect.detect_resources({}, True, tmp_path).resources


def test_more_gpus_than_are_visible(monkeypatch, tmp_path):
    fake_smi(tmp_path, THREE_GPUS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(InvalidInput, match="GPU is 3, but CUDA_VISIBLE_DEVICES allows 1"):
        detect.detect_resources({"GPU": 3 * ONE}, True, tmp_path)
    resources, devices = detect.detect_resources({"GPU": 3 * ONE}, False)
    assert (resources, devices.offered_ids("GPU")) == ({"GPU": 3 * ONE}, ["1", "3", "4"])


def test_overrides_replace_what_is_detected(tmp_path):
    fake_smi(tmp_path, THREE_GPUS)
    flags = ["--num-cpus=0.5", "--num-gpus=0", "--memory=1e9", '--resources={"licence": 0.0003}']
    offer = detect.detect_resources(overrides_from(parse_arguments(flags)), True, tmp_path)
    assert offer.resources == {"CPU": ONE // 2, "memory": 10**9 * ONE, "licence": 3}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-cpus=many"], "--num-cpus must be a number, not 'many'"),
        (["--memory=nan"], "--memory must be finite"),
        (["--resources=[1]"], "must be a JSON object"),
        (["--resources={a: 1}"], "--resources is not JSON"),
        (['--resources={"a": "1"}'], "a must be a number"),
        (["--num-gpus=1", '--resources={"GPU": 1}'], "GPU is given twice"),
    ],
)
def test_bad_overrides_are_named(flags, message):
    with pytest.raises(InvalidInput, match=message):
        overrides_from(parse_arguments(flags))
