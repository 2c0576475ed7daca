"""Tests the reading of Ray's cluster launcher files: defaults, amounts, labels and errors."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from roost.config.errors import Unreadable
from roost.config.files.cluster import read_clusters, read_clusters_file
from roost.core.model.providers import PROCESS_PROVIDER
from roost.core.model.quantities import ONE
from roost.core.model.spec import Bounds, ClusterSpec

TEMPLATE = """\
{top}
available_node_types:
  head: {{resources: {{CPU: 0}}}}
  worker:
    resources: {resources}
    {worker}
"""
TOP_LINE, RESOURCES_LINE, WORKER_LINE = 1, 5, 6


class Read(NamedTuple):
    spec: ClusterSpec
    findings: list


def read(top="", resources="{CPU: 1}", worker=""):
    content = TEMPLATE.format(top=top, resources=resources, worker=worker)
    (cluster,), findings = read_clusters(content.encode(), "c.yaml")
    return Read(cluster.spec, findings)


def test_what_is_left_out_has_rays_default():
    spec, findings = read()
    assert (spec.head_type, spec.provider, findings) == ("head", PROCESS_PROVIDER, [])
    assert (spec.max_workers, spec.upscaling_speed, spec.idle_timeout_ms) == (2, ONE, 300_000)
    assert spec.bounds == {"head": Bounds(0, 0, 0), "worker": Bounds(0, 2, 0)}
    assert read(top="max_workers: 7").spec.bounds["worker"].maximum == 7


def test_zero_is_a_value_and_not_a_gap():
    spec = read(
        top="idle_timeout_minutes: 0", worker="max_workers: 0\n    price: 0\n    idle_timeout_s: 0"
    ).spec
    worker = spec.types["worker"]
    assert (spec.idle_timeout_ms, worker.idle_timeout_ms) == (0, 0)
    assert (worker.max_workers, worker.price_micros) == (0, 0)


def test_amounts_are_exact():
    spec = read(resources="{CPU: 0.29, GPU: 0, memory: 64Gi, licence: 0.33339}").spec
    amounts = {"CPU": 2900, "memory": 64 * 2**30 * ONE, "licence": 3333}
    assert spec.types["worker"].resources == amounts


def test_roosts_own_keys():
    spec, findings = read(
        top="max_workers: 9\nidle_timeout_minutes: 0.05\nprovider: {launch_timeout_s: 1.5}",
        worker="hosts: 4\n    min_workers: 2\n    price: 0.526\n    idle_timeout_s: 2.5",
    )
    worker = spec.types["worker"]
    assert (spec.idle_timeout_ms, spec.launch_timeout_ms, findings) == (3000, 1500, [])
    assert (worker.price_micros, worker.idle_timeout_ms) == (526_000, 2500)
    assert spec.bounds["worker"] == Bounds(4, 8, 4)
    assert read(worker="suspend: true").spec.bounds["worker"] == Bounds(0, 0, 0)


def test_labels_keep_their_spelling():
    spec = read(worker="labels: {version: 1.10, country: no, zone: 007}").spec
    assert spec.types["worker"].labels == {"version": "1.10", "country": "no", "zone": "007"}


def test_the_providers_settings_are_passed_on():
    spec, findings = read(
        top="provider: {type: aws, region: eu-west-1, launch_timeout_s: 9}\nauth: {ssh_user: me}\n"
        "head_node_type: head",
        worker="node_config: {Disks: [{Size: 256, Boot: True}], Account: '12'}",
    )
    assert (spec.provider, findings) == ("aws", [])
    assert json.loads(spec.provider_config_json) == {"region": "eu-west-1"}
    node_config = json.loads(spec.types["worker"].node_config_json)
    assert node_config.pop("roost_setup") == ["me", [], None, None]
    assert node_config == {"Disks": [{"Size": 256, "Boot": True}], "Account": "12"}
    assert read(top="provider: {type: fake_multinode}").spec.provider == PROCESS_PROVIDER


@pytest.mark.parametrize(
    ("part", "content", "cause"),
    [
        ("resources", "{CPU: -1}", "worker.resources.CPU cannot be negative"),
        ("resources", "{CPU: .inf}", "must be finite"),
        ("resources", "{CPU: .nan}", "must be finite"),
        ("resources", "{CPU: 1e999}", "past the limit"),
        ("resources", "{CPU: 0.00001}", "smallest amount"),
        ("resources", "{CPU: four}", "must be a number, not 'four'"),
        ("resources", "{CPU: true}", "must be a number"),
        ("resources", "{CPU: [1]}", "must be a number, not a list"),
        ("resources", "{CPU: 1,5}", "comma before 5"),
        ("resources", "{CPU:4}", "space after"),
        ("resources", "{GPU: 5000}", "at most 1024"),
        ("resources", "{memory: 8GB}", "not a quantity: write 8Gi"),
        ("resources", "{memory: -8Gi}", "cannot be negative"),
        ("resources", "[CPU]", "must be a mapping"),
        ("worker", "max_workers: 1.5", "whole number"),
        ("worker", "max_workers: 99999999999", "at most 2,147,483,647"),
        ("worker", "hosts: 0\n    min_workers: 1", "hosts must be at least 1"),
        ("worker", "price: $1", "price must be a number"),
        ("worker", "suspend: maybe", "true or false"),
        ("worker", "labels: {zone: a b}", "label zone has the value"),
        ("top", "idle_timeout_minutes: -1", "cannot be negative"),
        ("top", "idle_timeout_minutes: 1e30", "past the limit"),
        ("top", "provider: aws", "provider must be a mapping"),
        ("top", "provider: {launch_timeout_s: 0}", "above zero"),
        ("top", "cluster_name: [a]", "must be text"),
    ],
)
def test_a_wrong_value_is_refused_at_its_line(part, content, cause):
    with pytest.raises(Unreadable, match=cause) as refusal:
        read(**{part: content})
    lines = {"top": TOP_LINE, "resources": RESOURCES_LINE, "worker": WORKER_LINE}
    assert refusal.value.line == lines[part]


@pytest.mark.parametrize(
    ("top", "worker", "line", "message", "fix"),
    [
        ("", "min_workers: 2\n    max_workers: 1", WORKER_LINE, "max_workers (1)", "at least 2"),
        ("", "min_workers: 3", WORKER_LINE, "is 2 when left out", "max_workers: 3"),
        ("max_workers: 2", "min_workers: 3\n    max_workers: 3", TOP_LINE, "add up to 3", ": 3"),
        (
            "max_workers: 9",
            "min_workers: 1\n    max_workers: 3\n    hosts: 4",
            WORKER_LINE,
            "4 in whole sets of hosts",
            "at least 4",
        ),
        ("head_node_type: haed", "", TOP_LINE, "among the node types: head, worker", "as head."),
    ],
)
def test_a_readable_mistake_is_one_error_and_still_gives_a_spec(top, worker, line, message, fix):
    spec, (finding,) = read(top=top, worker=worker)
    assert (finding.severity, finding.line, spec.head_type) == ("error", line, "head")
    assert message in finding.message
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"cluster_name: a\n", "available_node_types must list"),
        (b"cluster_name: a\navailable_nodes_types: {}", ":2: .*write available_node_types"),
        (b"available_node_types: {head: {price: 0,53}}", "comma before 53"),
    ],
)
def test_a_missing_part_is_named(content, cause):
    with pytest.raises(Unreadable, match=cause):
        read_clusters(content, "c.yaml")


@pytest.mark.parametrize(
    ("part", "content", "message", "fix"),
    [
        ("top", "min_workers: 1", "min_workers has no effect", "into a node type"),
        ("top", "max_worker: 9", "max_worker is not a known key", "Rename it to max_workers"),
        ("top", "colour: blue", "not a known key", "Remove it"),
        ("top", "launch_timeout_s: 9", "no effect", "under provider"),
        ("top", "provider: {launch_timeout: 9}", "not a known key", "launch_timeout_s"),
        ("worker", "minWorkers: 1", "not a known key", "Rename it to min_workers"),
        ("worker", "suspended: true", "not a known key", "Rename it to suspend"),
        ("worker", "GPU: 1", "no effect", "under resources"),
        ("worker", "max_workers: 10", "max_workers is 2 when left out", "max_workers: 10"),
        ("top", "setup_commands: [ls]", "no effect under Roost's process provider", "image"),
        ("worker", "docker: {image: a}", "no effect under Roost's process provider", "image"),
        ("top", "provider: {give_up_after_s: 60}", "no effect but on EC2", "Remove it"),
        ("resources", "{}", "worker offers no resources", "under resources"),
        ("resources", "{cpu: 4}", "custom resource, not CPU", "Rename it to CPU"),
        ("resources", "{num_gpus: 1}", "custom resource, not GPU", "Rename it to GPU"),
        ("resources", "{memory: 512m}", "only 0.512 bytes", "512Mi is 536870912"),
        ("resources", "{CPU: 1, GPU: }", "has no amount", "Give it one"),
    ],
)
def test_a_likely_mistake_draws_one_warning(part, content, message, fix):
    (finding,) = read(**{part: content}).findings
    lines = {"top": TOP_LINE, "resources": RESOURCES_LINE, "worker": WORKER_LINE}
    assert (finding.severity, finding.line) == ("warning", lines[part])
    assert message in finding.message
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("top", "worker", "messages"),
    [
        ("setup_commands: [ls, pip -q install a]", "", ["delays every new node"]),
        ("", "worker_setup_commands: [apt-get install a]", ["delays every new worker node"]),
        ("head_start_ray_commands: [ray start --num-cpus=0]", "", ["no effect on what is planned"]),
        ("setup_commands: [which ray || pip install ray]", "", []),
        ('setup_commands: ["# pip install ray\\nls"]', "", []),
    ],
)
def test_commands_that_a_cloud_runs(top, worker, messages):
    findings = read(top=f"{top}\nprovider: {{type: other}}", worker=worker).findings
    for finding, message in zip(findings, messages, strict=True):
        assert finding.message.endswith(message)


def test_a_key_that_only_holds_an_anchor_draws_none():
    spec, findings = read(top="defaults: &big {max_workers: 1}", worker="<<: *big")
    assert (spec.types["worker"].max_workers, findings) == (1, [])


def test_the_example_is_clean():
    example = Path(__file__).parents[4] / "deploy/examples/cluster.yaml"
    (cluster,), findings = read_clusters_file(example)
    assert (cluster.spec.types["head"].resources, findings) == ({}, [])
