"""Tests what a group's nodes offer, and where the operator and the autoscaler would differ."""

import pytest

from roost.config.errors import Unreadable
from tests.unit.config.kuberay.files import GI, Read, container, ray_cluster, workers

MIG = "nvidia.com/mig-1g.10gb"
NEURON = "aws.amazon.com/neuroncore"
BACKSLASHES = r'"{\"a\": 1}"'


def read(**group):
    return Read(ray_cluster(workers(**group)))


def tpus(model, topology, **group):
    selector = {
        "cloud.google.com/gke-tpu-accelerator": model,
        "cloud.google.com/gke-tpu-topology": topology,
    }
    return read(limits={"cpu": 1, "google.com/tpu": 4}, pod={"nodeSelector": selector}, **group)


@pytest.mark.parametrize(
    ("group", "resources"),
    [
        (
            {"limits": {"cpu": 4, "memory": "2Gi"}, "requests": {"cpu": 2, "memory": "1Gi"}},
            {"CPU": 4, "memory": 2 * GI},
        ),
        ({"limits": {"cpu": "2000m", "memory": "1e9"}}, {"CPU": 2, "memory": 10**9}),
        ({"limits": {"cpu": 1, "amd.com/gpu": 0, "nvidia.com/gpu": 2}}, {"CPU": 1, "GPU": 2}),
        ({"limits": {"cpu": "500m"}, "params": {"num-cpus": "0"}}, {}),
        ({"limits": {"cpu": 1, "nvidia.com/gpu": 1}, "params": {"num-gpus": "0"}}, {"CPU": 1}),
        ({"params": {"memory": "2000000000"}}, {"CPU": 1, "memory": 2 * 10**9}),
        ({"params": {"resources": BACKSLASHES}}, {"CPU": 1, "a": 1}),
        ({"params": {"resources": """'{"a": 2}'"""}}, {"CPU": 1, "a": 2}),
        (
            {"limits": {"cpu": 8, "memory": "1Gi"}, "resources": {"CPU": "2", "disk": "1k"}},
            {"CPU": 2, "memory": GI, "disk": 1000},
        ),
        ({"pod": {"containers": [container({"cpu": 2}), container({"cpu": 9})]}}, {"CPU": 2}),
    ],
)
def test_where_they_agree_there_is_no_finding(group, resources):
    assert read(**group).says().resources() == resources


@pytest.mark.parametrize(
    ("group", "resources", "finding"),
    [
        ({"limits": {"cpu": "1500m"}}, {"CPU": 2}, "cpu: 1500m | ...rounded up"),
        ({"resources": {"CPU": "0.5"}}, {"CPU": 1}, "CPU: '0.5' | ...rounded up"),
        ({"params": {"num-cpus": "1.5"}}, {"CPU": 1.5}, "num-cpus...autoscaler fails"),
        ({"params": {"memory": "1Gi"}}, {"CPU": 1, "memory": GI}, f'memory: 1Gi..."{GI}"'),
        ({"requests": {"memory": "1Gi"}}, {"CPU": 1, "memory": GI}, "memory: 1Gi...no limit"),
        ({"requests": {"amd.com/gpu": 1}}, {"CPU": 1, "GPU": 1}, "amd.com/gpu: 1...not a limit"),
        ({"limits": {"cpu": 1, MIG: 2}}, {"CPU": 1, "GPU": 2}, f"{MIG}: 2...does not see"),
        (
            {"limits": {"cpu": 1, "nvidia.com/gpu": 4, "amd.com/gpu": 2}},
            {"CPU": 1, "GPU": 2},
            "only amd.com/gpu counts",
        ),
        ({"limits": {"cpu": 1, NEURON: 2}}, {"CPU": 1, "neuron_cores": 2}, "does not see"),
        ({"limits": {"cpu": 1, "google.com/tpu": 4}}, {"CPU": 1, "TPU": 4}, "no known model"),
        ({"resources": {"cpu": "3"}}, {"CPU": 3}, "cpu: '3'...custom resource...to CPU"),
        ({"resources": {"GPUs": "3"}}, {"CPU": 1, "GPUs": 3}, "custom resource, not GPU"),
        ({"resources": {"a": "0.5"}}, {"CPU": 1, "a": 0.5}, "rounds it up to 1"),
        (
            {"params": {"resources": """'{"a": 0.5}'"""}},
            {"CPU": 1, "a": 0.5},
            "fails on a fraction",
        ),
        ({"params": {"resources": '{"a": 1}'}}, {"CPU": 1, "a": 1}, "resources: ...bare JSON"),
        (
            {"limits": {"cpu": 1, "nvidia.com/gpu": 1}, "params": {"resources": BACKSLASHES}},
            {"CPU": 1, "GPU": 1, "a": 1},
            "backslashes",
        ),
        (
            {"limits": {"cpu": 1, NEURON: 2}, "params": {"resources": BACKSLASHES}},
            {"CPU": 1, "a": 1},
            "does not turn aws.amazon.com/neuroncore into neuron_cores",
        ),
        ({"params": {"num-cpus": 2}}, {"CPU": 2}, "num-cpus: 2 | ...not a string"),
        ({"resources": {"a": 2}}, {"CPU": 1, "a": 2}, "a: 2 | ...not a string"),
    ],
)
def test_what_either_finds_is_taken_with_a_warning(group, resources, finding):
    assert read(**group).says(f"warning | ...{finding}").resources() == resources


def test_the_fix_for_quoting_reads_without_a_finding():
    bare = read(params={"resources": '{"a": 1}'}, limits={"cpu": 1, "nvidia.com/gpu": 1})
    (finding,) = bare.findings
    written = bare.text.splitlines()[finding.line - 1].strip()
    fixed = Read(bare.text.replace(written, finding.fix[finding.fix.index("resources: ") :]))
    assert fixed.says().resources() == {"CPU": 1, "GPU": 1, "a": 1}


@pytest.mark.parametrize(
    ("model", "topology", "head"),
    [
        ("tpu-v4-podslice", "2x2x2", "TPU-v4-16-head"),
        ("tpu-v5-lite-device", "2x2", "TPU-v5litepod-4-head"),
        ("tpu-v5-lite-podslice", "2x4", "TPU-v5litepod-8-head"),
        ("tpu-v5p-slice", "2x2x1", "TPU-v5p-8-head"),
        ("tpu-v6e-slice", "4x4", "TPU-v6e-16-head"),
        ("tpu7x", "2x2x1", "TPU-v7x-8-head"),
    ],
)
def test_a_tpu_group_offers_its_slice_head(model, topology, head):
    found = tpus(model, topology, numOfHosts=2).says(f"warning...{head}...only host 0")
    assert found.resources() == {"CPU": 1, "TPU": 4, head: 1}


def test_a_declared_slice_head_needs_no_warning():
    tpus("tpu-v6e-slice", "2x2").says("warning...Declare it")
    tpus("tpu-v6e-slice", "2x2", resources={"TPU-v6e-4-head": "1"}).says()


def test_what_the_operator_refuses_is_an_error():
    both = read(resources={"CPU": "2"}, params={"num-cpus": "3", "num-gpus": "1"})
    assert both.says("error | num-cpus: '3' | ...both").resources() == {"CPU": 2, "GPU": 1}
    read(params={"labels": "a=b"}).says("error | labels: a=b | ...group's own labels")
    read(limits={"cpu": 1, "nvidia.com/gpu": 0.5}).says("error | nvidia.com/gpu: 0.5 | ...whole")


@pytest.mark.parametrize(
    ("group", "finding"),
    [
        ({"limits": {"cpu": 1, "memory": "512m"}}, "memory: 512m | ...0.512 bytes...Write 512Mi"),
        ({"limits": {"cpu": 1, "memory": 16}}, "memory: 16 | ...16Gi"),
        ({"limits": {"cpu": 500}}, "cpu: 500 | ...Write 500m"),
        ({"limits": {"cpu": "500M"}}, "500,000,000 cores...Write 500m"),
        ({"limits": {"cpu": 1, "Memory": "1Gi"}}, "Rename it to memory"),
        ({"limits": {"cpu": 1, "nvidia.com/gpus": 1}}, "Rename it to nvidia.com/gpu."),
        ({"requests": {"cpu": 2}}, "requests.cpu (2) is above limits.cpu (1)"),
        (
            {"pod": {"containers": [container() | {"limits": {"cpu": 4}}]}},
            "Move it under resources",
        ),
        ({"pod": {"resources": {"limits": {"cpu": 4}}}}, "on the pod itself"),
        (
            {"pod": {"containers": [container(name="logs"), container(name="ray-worker")]}},
            "only the first container",
        ),
    ],
)
def test_mistakes_in_a_pod(group, finding):
    read(**group).says(f"warning | ...{finding}")


def test_memory_as_kubernetes_rewrites_it_draws_no_warning():
    found = read(limits={"cpu": 1, "memory": "1288490188800m"})
    assert found.says().resources()["memory"] == 1288490189


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ({"limits": {"cpu": 1, "memory": "4GB"}}, "limits.memory is '4GB'.*write 4Gi"),
        ({"limits": {"cpu": -1}}, "cannot be negative"),
        ({"limits": {"cpu": "1e999"}}, "past the limit"),
        ({"limits": {"cpu": 1, "nvidia.com/gpu": 5000}}, "at most 1024"),
        ({"params": {"num-cpus": "many"}}, "num-cpus is 'many'"),
        ({"params": {"resources": "{a: 1}"}}, "must hold JSON"),
        ({"params": {"resources": '{"a": 1, "a": 2}'}}, "given twice"),
        ({"params": {"resources": '{"a": NaN}'}}, "names to numbers"),
        ({"params": {"resources": "[" * 100_000}}, "must hold JSON"),
        ({"params": {"resources": {"a": 1}}}, "not a mapping"),
        ({"resources": {"limits": {"cpu": 1}}}, "move limits to the first container"),
        ({"labels": {"zone": "a b"}}, "label zone"),
    ],
)
def test_a_bad_value_is_refused_with_its_line(group, cause):
    with pytest.raises(Unreadable, match=rf"^c\.yaml:\d+: .*{cause}"):
        read(**group)


@pytest.mark.parametrize(("cpu", "fix"), [("4Gi", "Write 4, "), ("500M", "Write 500m")])
def test_a_suffix_of_memory_on_a_cpu_gets_the_likely_number(cpu, fix):
    Read(ray_cluster(workers(limits={"cpu": cpu}))).says(f"cores | {fix}")
