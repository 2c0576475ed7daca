"""Tests the reading of KubeRay's Helm values, current and legacy."""

import json

import pytest

from roost.config.errors import Unreadable
from roost.core.model.quantities import ONE
from roost.core.model.spec import MAX_WORKERS
from tests.unit.config.kuberay.files import GI, Read


@pytest.mark.parametrize(
    "text", ["image: {tag: 2.40.0}", "head: {}", "worker:", "ray-cluster: {worker: {replicas: }}"]
)
def test_what_is_left_out_has_the_charts_default(text):
    found = Read(text).says()
    assert (found.spec.name, found.spec.autoscaling) == ("raycluster-kuberay", False)
    assert found.spec.ranges == {"headgroup": (0, 0, 0), "workergroup": (1, 5, 1)}
    assert found.resources("headgroup") == {"CPU": 1, "memory": 5 * GI}
    assert found.resources("workergroup") == {"CPU": 1, "memory": GI}


def test_values_merge_over_the_defaults_key_by_key():
    found = Read("""
head: {enableInTreeAutoscaling: true, initArgs: {num-cpus: 0}}
worker:
  groupName: big
  maxReplicas: 5
  resources: {limits: {cpu: 8}}
  sidecarContainers: [{name: logs, resources: {requests: {cpu: 1}}}]
  labels: {team: a}
additionalWorkerGroups:
  gpu: {numOfHosts: 2, resources: {limits: {cpu: 1, nvidia.com/gpu: 1}}}
  unused: {disabled: true, minReplicas: 9}
""").says()
    assert found.spec.bounds == {
        "headgroup": (0, 0, 0),
        "big": (1, 5, 1),
        "gpu": (0, MAX_WORKERS, 0),
    }
    assert found.resources("headgroup") == {"memory": 5 * GI}
    assert found.resources("big") == {"CPU": 8, "memory": GI}
    assert found.resources("gpu") == {"CPU": 1, "GPU": 1}
    assert found.cluster.gang.min_resources == {"cpu": 3 * ONE, "memory": 6 * GI * ONE}
    big = found.spec.types["big"]
    template = json.loads(big.node_config_json)["template"]
    assert (big.labels, template["metadata"]["labels"]) == ({}, {"team": "a"})


def test_an_additional_groups_resources_replace_the_defaults_whole():
    found = Read("""
worker: {disabled: true}
additionalWorkerGroups:
  big: {replicas: 2, resources: {limits: {cpu: 8, memory: 32Gi}}}
  asking: {resources: {requests: {cpu: 4}}}
  plain: {resources: {}}
  smallGroup: {disabled: false, resources: {limits: {cpu: 2}}}
""").says()
    assert found.cluster.gang.min_resources == {"cpu": 17 * ONE, "memory": 69 * GI * ONE}
    assert found.resources("asking") == {"CPU": 4}
    assert found.resources("plain") == {"CPU": 1, "memory": GI}
    assert found.resources("smallGroup") == {"CPU": 2, "memory": GI}


def test_null_removes_a_default_limit():
    found = Read("worker: {resources: {limits: {cpu: null}, requests: {cpu: 3}}}")
    assert found.says().resources("workergroup")["CPU"] == 3


def test_a_maximum_of_zero_is_no_limit():
    found = Read("worker:\n  maxReplicas: 0").says("warning | maxReplicas: 0 | ...disabled: true")
    assert found.spec.ranges["workergroup"] == (1, MAX_WORKERS, 1)


def test_the_built_in_group_stays_disabled_until_told_otherwise():
    text = "additionalWorkerGroups:\n  smallGroup: {replicas: 2}"
    assert "smallGroup" not in Read(text).says("warning...disabled: false").spec.types
    assert Read(text.replace("{", "{disabled: false, ")).spec.ranges["smallGroup"] == (0, 5, 2)


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        (
            "worker:\n  maxReplicas: 5\n  minReplicas: 9",
            "error | minReplicas: 9 | ...maxReplicas (5)",
        ),
        ("worker:\n  replica: 2", "warning | replica: 2 | worker.replica ...to replicas"),
        ("head: {}\nenableInTreeAutoscaling: true", "warning...Move it under head"),
        ("worker:\n  resources:\n    GPU: 1", "warning | GPU: 1 | worker.resources.GPU has no"),
        (
            "head:\n  resources:\n    requests: {memory: 512m}",
            "requests: {memory: 512m} | ...512Mi",
        ),
        ("worker:\n  resources:\n    limits: {cpu: 2}\n  args: [pip install a]", "args: ...delays"),
        ("image: {tag: 2.8.0}\nhead:\n  rayVersion: 2.9.0", "rayVersion: 2.9.0 | ...the tag 2.8.0"),
        ("head:\n  labels: {ray.io/region: a}", "labels the pod and not the node"),
    ],
)
def test_findings_name_the_values_own_keys_and_lines(text, finding):
    Read(text).says(finding)


def test_a_bad_value_is_named_as_the_file_has_it():
    with pytest.raises(Unreadable, match=r"^c\.yaml:3: worker\.resources\.limits\.memory is '1GB'"):
        Read("worker:\n  resources:\n    limits: {memory: 1GB}")


def test_legacy_values():
    found = Read("""
headPodType: boss
idleTimeoutMinutes: 2
podTypes:
  boss: {CPU: 2, memory: 10G, rayResources: {CPU: 0}}
  early: {minWorkers: 1, maxWorkers: 3, numCPU: 1500m, numGPU: 1}
  sized: {maxWorkers: 2, CPU: 1, memory: 1Gi, rayResources: {memory: 5000000, a: 2}}
""").says("warning | early: ...rounded up")
    spec = found.spec
    assert (spec.head_type, spec.max_workers, spec.idle_timeout_ms) == ("boss", 5, 120_000)
    assert spec.bounds == {"boss": (0, 0, 0), "early": (1, 3, 1), "sized": (0, 2, 0)}
    assert found.resources("boss") == {"memory": 7 * GI}
    assert found.resources("early") == {"CPU": 2, "GPU": 1}
    assert found.resources("sized") == {"CPU": 1, "memory": 5_000_000, "a": 2}


def test_mistakes_in_legacy_values():
    found = Read("podTypes:\n  rayHeadType: {}\n  a:\n    CPU: 1\n    minWorkers: 2\n    gpu: 1")
    found.says("error...no CPU", "error | minWorkers: 2 | ...maxWorkers (0)", "Rename it to GPU")
    with pytest.raises(Unreadable, match=r"c\.yaml:1: headPodType must name .* a$"):
        Read("headPodType: b\npodTypes: {a: {CPU: 1}}")
