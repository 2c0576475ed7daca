"""Tests that each finding is deserved, and that a file which follows its advice is sound."""

import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from roost.config.errors import Unreadable
from tests.unit.config.kuberay.files import Read, cluster_spec, group, ray_cluster, ray_job, workers

EXAMPLES = Path(__file__).parents[4] / "deploy/examples"
MIG = {"cpu": 1, "nvidia.com/mig-1g.10gb": 1}
SLICE = {
    "limits": {"cpu": 1, "google.com/tpu": 4},
    "pod": {
        "nodeSelector": {
            "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
            "cloud.google.com/gke-tpu-topology": "2x2",
        }
    },
}


@pytest.mark.parametrize("name", ["cluster.yaml", "aws.yaml", "gcp.yaml", "rayservice.yaml"])
def test_renaming_any_misspelt_key_as_advised_restores_the_file(name):
    text, renamed = (EXAMPLES / name).read_text(), 0
    for key in re.finditer(r"^[ -]*(\w{5,}):", text, re.MULTILINE):
        try:
            findings = Read(f"{text[: key.end(1)]}x{text[key.end(1) :]}").findings
        except Unreadable:
            continue
        for fix in (each.fix for each in findings if each.fix.startswith("Rename")):
            assert fix.startswith(f"Rename it to {key[1]}.")
            renamed += 1
    assert renamed >= 5


@pytest.mark.parametrize(
    "file",
    [
        "worker: {initContainer: busybox}",
        "worker: {toleration: {key: gpu}}",
        "worker: {maxReplicasPolicy: strict}",
        "worker: {disabledBy: someone}",
        "worker: {replicas: 1, replica: 2}",
        "worker: {resources: {limits: {cpu: 1, CPU: 1}}}",
        "min_worker: 1\navailable_node_types: {head: {resources: {CPU: 1}}}",
        "available_node_types: {head: {resources: {CPU: 1, cpus: 2}}}",
    ],
)
def test_no_key_is_renamed_to_one_that_is_taken_or_takes_another_value(file):
    (finding,) = Read(file).findings
    assert "Rename" not in finding.fix


@pytest.mark.parametrize("needs", [{"limits": MIG}, SLICE], ids=["mig", "slice"])
@pytest.mark.parametrize(
    "declared",
    [
        {},
        {"params": {"num-cpus": "1"}},
        {"params": {"resources": "'{\"disk\": 2}'"}},
        {"resources": {"CPU": "1"}},
    ],
)
def test_declaring_a_resource_as_advised_ends_the_warning_and_changes_no_offer(needs, declared):
    section = workers(**needs, **declared)
    before = Read(ray_cluster(section))
    (finding,) = before.findings
    place, entry = re.fullmatch(r"Declare it in (.+?), as (.+?)\.?", finding.fix).groups()
    key = place.removeprefix("the group's ")
    section[key] = section[key] | YAML(typ="safe").load(entry)
    assert Read(ray_cluster(section)).says().resources() == before.resources()


def test_a_group_with_its_own_resources_is_not_sent_to_the_start_parameters():
    file = ray_cluster(workers(resources={"CPU": "1"}, params={"num_gpus": "1"}))
    Read(file).says("declare that amount in the group's own resources")


def test_advice_for_a_file_that_ray_reads_has_no_suffix_and_owns_up_to_roosts_keys():
    head = "available_node_types: {{head: {{resources: {{CPU: 1{}}}{}}}}}"
    Read(head.format(", memory: 64", "")).says("Write it in bytes: 64Gi is 68719476736")
    Read(head.format("", ", prices: 1")).says("Rename it to price. That is only for Roost")
    Read(ray_cluster(workers(params={"memory": "64"}))).says("64Gi is 68719476736")


@pytest.mark.parametrize(
    "keys",
    [
        {"limits": MIG},
        SLICE,
        {"requests": {"memory": "1Gi"}},
        {"resources": {"gpu": "1"}},
        {"resources": {"disk": "0.5"}},
        {"params": {"resources": "'{\"disk\": 0.5}'"}},
        {"params": {"resources": '{"disk": 1}'}},
        {"params": {"num-cpus": "0.5"}},
        {"limits": {}},
    ],
)
def test_rays_autoscaler_is_blamed_only_where_it_runs(keys):
    Read(ray_cluster(workers(**keys))).says("Ray's autoscaler")
    fixed = Read(ray_cluster(workers(**keys), autoscaling=False))
    assert not [said for said in fixed.said() if "autoscaler" in said or said.startswith("error")]


def test_a_job_may_fit_the_cpus_that_its_nodes_detect():
    cluster = cluster_spec(head=group(limits={}), autoscaling=False)
    Read(ray_job(cluster, entrypointNumCpus=1)).says("warning...may detect CPU", "warning...no CPU")


@pytest.mark.parametrize(
    ("image", "differs"),
    [
        ("registry.example.com/team/ray:0.3.1", False),
        ("team/ray-ml:2.1.0", False),
        ("team/x-ray-1.2.3:latest", False),
        ("team/app:ray-0.3.1", False),
        ("mirror.example.com/rayproject/ray:2.40.0-gpu", True),
        ("team/app:1.4-ray2.40.0", True),
    ],
)
def test_only_a_tag_that_is_rays_version_is_compared_with_it(image, differs):
    file = ray_cluster(head=group(ray={"image": image}), rayVersion="2.55.1")
    Read(file).says(*["has the tag 2.40.0"] * differs)


def test_what_the_chart_fills_in_is_called_its_default():
    autoscaling = "head: {enableInTreeAutoscaling: true}\n"
    Read(autoscaling).says("the cap of 5 is a default of today's chart")
    Read(autoscaling + "worker: {maxReplicas: 5}").says()
    Read("worker: {replicas: 2}").says()
    Read("head: {rayVersion: 2.1.0}").says("(a default of today's chart)")
    Read("worker: {initContainerImage: busybox}").says("Only older versions of the chart read it")
