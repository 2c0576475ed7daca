"""Tests launcher files in older or partial forms, such as those with no node types."""

import json

import pytest

from roost.config.files.cluster import read_clusters
from roost.core.model.quantities import ONE
from roost.core.model.spec import Bounds


def read(content):
    (cluster,), findings = read_clusters(content.encode(), "c.yaml")
    return cluster.spec, findings


@pytest.mark.parametrize(
    ("provider", "head", "worker"),
    [
        ("aws", "ray.head.default", "ray.worker.default"),
        ("gcp", "ray_head_default", "ray_worker_small"),
        ("azure", "ray.head.default", "ray.worker.default"),
    ],
)
def test_a_file_with_no_node_types_has_its_providers(provider, head, worker):
    spec, findings = read(f"provider: {{type: {provider}}}\nmax_workers: 5")
    assert (spec.head_type, findings) == (head, [])
    assert spec.bounds == {head: Bounds(0, 0, 0), worker: Bounds(0, 5, 0)}
    assert [node_type.resources["CPU"] for node_type in spec.node_types] == [2 * ONE] * 2


def test_the_default_head_is_the_providers():
    types = "{ray.head.default: {resources: {CPU: 1}}, ray_head_default: {resources: {CPU: 1}}}"
    spec, findings = read(f"provider: {{type: gcp}}\navailable_node_types: {types}")
    assert (spec.head_type, findings) == ("ray_head_default", [])


def test_a_head_that_ray_would_not_find_draws_a_warning():
    spec, (finding,) = read(
        "provider: {type: aws}\navailable_node_types: {head: {resources: {CPU: 1}}}"
    )
    assert (spec.head_type, finding.fix) == ("head", "Add head_node_type: head.")


LEGACY = """\
provider: {type: aws}
min_workers: 1
max_workers: 3
head_node: {InstanceType: m5.xlarge}
"""


def test_the_form_from_before_ray_2_has_two_types():
    spec, findings = read(LEGACY + "worker_nodes: {InstanceType: c5.large, resources: {a: 1}}")
    head, worker = spec.node_types
    assert (head.name, head.resources) == (spec.head_type, {"CPU": 4 * ONE})
    assert spec.bounds[worker.name] == Bounds(1, 3, 1)
    assert (worker.resources["CPU"], worker.resources["a"]) == (2 * ONE, ONE)
    assert json.loads(worker.node_config_json) == {"InstanceType": "c5.large"}
    assert [(f.line, "Ray refuses" in f.message) for f in findings] == [(4, True), (5, True)]


def test_that_form_without_workers_has_the_default_one_and_no_minimum():
    spec, findings = read(LEGACY)
    assert spec.bounds[spec.node_types[1].name] == Bounds(0, 3, 0)
    assert findings[0].message == "min_workers has no effect"


LOCAL = "provider: {type: local, head_ip: a, worker_ips: [b, c, d]}\n"
NODE_TYPES = "\navailable_node_types: {local.cluster.node: {resources: {CPU: 4}}}"


@pytest.mark.parametrize(
    ("keys", "bounds", "warnings"),
    [
        ("", Bounds(3, 3, 3), 0),
        ("min_workers: 1", Bounds(1, 3, 1), 0),
        ("min_workers: 0\nmax_workers: 2", Bounds(0, 2, 0), 0),
        ("min_workers: 9\nmax_workers: 9", Bounds(3, 3, 3), 2),
    ],
)
def test_provider_local_has_a_worker_for_each_address(keys, bounds, warnings):
    spec, findings = read(LOCAL + keys + NODE_TYPES)
    assert (spec.bounds, spec.max_workers) == ({spec.head_type: bounds}, bounds.maximum)
    assert [finding.severity for finding in findings] == ["warning"] * warnings


def test_provider_local_says_how_to_give_its_machines_resources():
    _, (finding,) = read(LOCAL)
    assert NODE_TYPES.strip() in finding.fix


def test_a_coordinator_takes_its_counts_from_the_top_level():
    spec, _ = read("provider: {type: local, coordinator_address: a}\nmax_workers: 7")
    assert spec.bounds[spec.head_type] == Bounds(0, 7, 0)
