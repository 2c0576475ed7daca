"""Tests KubeRay's kinds, however they are packed and saved, and the findings on a whole cluster."""

import codecs
import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml.scalarstring import LiteralScalarString

from roost.config.errors import Unreadable
from roost.config.files.cluster import read_cluster, read_clusters, read_clusters_file
from roost.core.model.quantities import ONE
from roost.core.model.spec import MAX_WORKERS
from tests.unit.config.kuberay.files import (
    Read,
    cluster_spec,
    container,
    dump,
    group,
    manifest,
    ray_cluster,
    ray_job,
    ray_service,
    workers,
)

CLEAN = """\
apiVersion: ray.io/v1
kind: RayService
metadata: {name: demo}
spec:
  serveConfigV2: |
    applications:
      - name: app
        deployments:
          - {name: Model, num_replicas: 3, ray_actor_options: {num_cpus: 2}}
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      template: &pod
        spec:
          containers:
            - {name: ray, resources: {limits: {cpu: 2, memory: 1Gi}}}
    workerGroupSpecs:
      - &first
        groupName: a
        maxReplicas: 3
        template: *pod
      - {groupName: b, maxReplicas: 3, template: *pod}
"""
SAVED = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "quoted": CLEAN.replace(": 3", ': "3"').replace("true", "'true'").encode(),
    "merge-keys": CLEAN.replace("maxReplicas: 3, template: *pod", "<<: *first").encode(),
    "empty": CLEAN.replace(
        "b, ", "b, replicas: , numOfHosts: ~, labels: , resources: {}, "
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_reads_as_the_clean_file_does(form):
    clean = read_clusters(CLEAN.encode(), "c.yaml")
    assert (clean.clusters[0].spec.max_workers, clean.findings) == (6, [])
    assert read_clusters(SAVED[form], "c.yaml") == clean


def test_what_is_left_out_has_kuberays_default():
    spec = Read(
        manifest("RayCluster", {"headGroupSpec": group(), "workerGroupSpecs": [workers()]})
    ).spec
    assert (spec.name, spec.head_type, spec.provider) == ("demo", "headgroup", "kubernetes")
    assert (spec.autoscaling, spec.idle_timeout_ms) == (False, 60_000)
    assert (spec.upscaling_speed, spec.max_workers) == (1000 * ONE, MAX_WORKERS)
    assert spec.ranges == {"headgroup": (0, 0, 0), "w": (0, MAX_WORKERS, 0)}


def test_settings_labels_and_the_template_are_kept():
    options = {"version": "v2", "idleTimeoutSeconds": 5, "upscalingMode": "Conservative"}
    own = workers(idleTimeoutSeconds=9, labels={"zone": "a"}, pod={"volumes": [{"mode": "OCTAL"}]})
    text = dump(ray_cluster(own, autoscalerOptions=options)).replace("OCTAL", "0755")
    spec = Read(text).says().spec
    kept = spec.types["w"]
    assert (spec.idle_timeout_ms, spec.upscaling_speed) == (5000, ONE)
    assert (kept.idle_timeout_ms, kept.labels) == (9000, {"zone": "a"})
    assert json.loads(kept.node_config_json)["template"]["spec"]["volumes"] == [{"mode": 0o755}]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"replicas": 3, "minReplicas": 2, "maxReplicas": 4, "numOfHosts": 2}, (4, 8, 6)),
        ({"replicas": 9, "maxReplicas": 4}, (0, 4, 4)),
        ({"minReplicas": 2, "numOfHosts": 4}, (8, MAX_WORKERS, 8)),
        ({"minReplicas": 2**30, "numOfHosts": 4}, (2**31 - 4, MAX_WORKERS, 2**31 - 4)),
        ({"minReplicas": 2, "maxReplicas": 4, "suspend": True}, (0, 0, 0)),
        ({"minReplicas": 2, "numOfHosts": 0}, (0, 0, 0)),
    ],
)
def test_replicas_become_nodes(counts, expected):
    on, off = (Read(ray_cluster(workers(**counts), autoscaling=a)) for a in (True, False))
    assert on.spec.bounds["w"] == on.spec.ranges["w"] == off.spec.ranges["w"] == expected
    assert off.spec.bounds["w"] == (expected[2],) * 3
    assert on.cluster.max_workers == expected[1]


def test_every_kind_holds_the_same_cluster():
    spec = cluster_spec(workers(maxReplicas=2))
    job = ray_job(spec)
    cron = manifest("RayCronJob", {"schedule": "0 * * * *", "jobTemplate": job["spec"]})
    files = [manifest("RayCluster", spec), ray_service({"name": "A"}, cluster=spec), job, cron]
    found = Read("---\n".join(map(dump, files))).says()
    assert [each.format for each in found.clusters] == [f"KubeRay {f['kind']}" for f in files]
    assert all(each.spec == found.clusters[0].spec for each in found.clusters)
    assert {found.text.splitlines()[c.line - 1] for c in found.clusters} == {
        "apiVersion: ray.io/v1"
    }


def test_other_kinds_are_passed_over_whatever_they_hold():
    other = "kind: ConfigMap\nspec: 3\ndata: {a: 1, a: 2, b: !!binary AA==, c: {{ d }}}\n"
    assert Read(f"{other}---\n- 1\n---\n{dump(ray_cluster())}---\n").says().spec.name == "demo"


@pytest.mark.parametrize("kind", ["List", "RayClusterList"])
def test_a_list_from_kubectl(kind):
    fields = [{"manager": "kubectl", "fieldsV1": {"f:spec": {".": {}, 'k:{"a":1}': {}}}}]
    items = [
        manifest("RayCluster", cluster_spec(), name, managedFields=fields, creationTimestamp=None)
        | {"status": {"state": "ready", "desiredCPU": "1"}}
        for name in ("a", "b")
    ]
    if kind != "List":
        del items[0]["kind"]
    listing = {
        "apiVersion": "v1",
        "items": items,
        "kind": kind,
        "metadata": {"resourceVersion": ""},
    }
    for text in (dump(listing), json.dumps(listing)):
        assert [each.spec.name for each in Read(text).says().clusters] == ["a", "b"]
    with pytest.raises(Unreadable, match="2 clusters"):
        read_cluster(dump(listing).encode(), "c.yaml")


def test_a_dash_reads_stdin(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SAVED["utf-16"])))
    assert read_clusters_file(Path("-")).clusters[0].spec.name == "demo"
    with pytest.raises(Unreadable, match=r"^stdin: it is empty"):
        read_clusters_file(Path("-"))


def test_a_job_on_another_cluster_has_none_of_its_own():
    job = manifest("RayJob", {"entrypoint": "true", "clusterSelector": {"ray.io/cluster": "a"}})
    assert Read(job).says("warning | clusterSelector: | ...no cluster of its own").clusters == []


@pytest.mark.parametrize(
    ("file", "finding"),
    [
        (ray_cluster(enableIntreeAutoscaling=True), "merge it into enableInTreeAutoscaling"),
        (ray_cluster(idleTimeoutSeconds=5), "idleTimeoutSeconds: 5 | ...under autoscalerOptions"),
        (ray_cluster() | {"workerGroupSpecs": [workers()]}, "Indent it under spec"),
        (ray_cluster(workers(maxReplica=2)), "maxReplica: 2 | ...Rename it to maxReplicas"),
        (ray_cluster(head=group(replicas=1)), "replicas: 1 | ...exactly one head"),
        (ray_cluster(workers(params={"num_cpus": "2"})), "Rename it to num-cpus"),
        (ray_cluster(autoscalerOptions={"idleTimeout": 5}), "Rename it to idleTimeoutSeconds"),
        (ray_cluster(autoscalerOptions={"version": "v2"}, autoscaling=False), "autoscaling is off"),
        (ray_cluster(workers(idleTimeoutSeconds=5)), "without version 2"),
        (ray_cluster(workers(suspend=True)), "suspend: true | ...refuses the two together"),
        (ray_cluster(workers("a", priority=0), workers(priority=2)), "priority: 2 | ...--prices"),
        (ray_job(entrypointNumCPUs=2), "Rename it to entrypointNumCpus"),
        (ray_job(enableInTreeAutoscaling=True), "Move it under rayClusterSpec"),
        (ray_job(suspend=True), "once resumed"),
    ],
)
def test_a_key_without_effect(file, finding):
    Read(file).says(f"warning | ...{finding}")


def test_a_contradiction_is_an_error_and_the_cluster_can_still_be_shown():
    found = Read(ray_cluster(workers(minReplicas=5, maxReplicas=2)))
    assert found.says("error | minReplicas: 5 | ...above").spec.ranges["w"] == (2, 2, 2)
    Read(ray_cluster(workers(), workers())).says("error | groupName: w | ...also called w")
    Read(ray_cluster(autoscalerOptions={"upscalingMode": "default"})).says("error...Write Default")


@pytest.mark.parametrize(
    ("stated", "head", "worker", "findings"),
    [
        ("2.9.0", "rayproject/ray:2.9.0.abc123-py310", "example:5000/ray-ml:2.9.0-gpu", []),
        ("2.9", "rayproject/ray:2.9.3", "mine/app:1.0.0", []),
        ("2.9.0", "rayproject/ray:nightly", "ray@sha256:00", []),
        (
            "2.9.0",
            "rayproject/ray:2.8.0",
            "rayproject/ray:2.8.0",
            ["rayVersion: 2.9.0 | ...headgroup and w...2.8.0"],
        ),
        (
            "2.9.0",
            "rayproject/ray:2.9.0",
            "mine/app:ray2.8.0",
            ["rayVersion: 2.9.0 | ...in w has the tag 2.8.0"],
        ),
        (
            None,
            "rayproject/ray:2.9.0",
            "rayproject/ray:2.8.0",
            ["image: rayproject/ray:2.8.0 | ...must share a version"],
        ),
    ],
)
def test_ray_version_against_the_images(stated, head, worker, findings):
    head, worker = group(ray={"image": head}), workers(ray={"image": worker})
    Read(ray_cluster(worker, head=head, rayVersion=stated)).says(*findings)


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ({"ray": {"args": [LiteralScalarString("set -e\npip install a\n")]}}, "pip install a"),
        ({"ray": {"command": ["python", "-m", "pip"], "args": ["install", "a"]}}, "pip"),
        (
            {"pod": {"initContainers": [container(command=["uv pip install a"])]}},
            "uv pip install a",
        ),
        (
            {"ray": {"lifecycle": {"postStart": {"exec": {"command": ["apt-get -y install a"]}}}}},
            "apt-get -y install a",
        ),
    ],
)
def test_a_command_that_installs_packages(keys, line):
    Read(ray_cluster(workers(**keys))).says(f"warning | {line} | ...every new node")


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("RayService", "Rayservice", 2, "write RayService"),
        ("RayService", "Pod", 1, "none of KubeRay's kinds.*only Pod"),
        ("kind: RayService\n", "", 1, "kind is missing"),
        ("ray.io/v1", "cluster.ray.io/v1", 1, "before KubeRay"),
        ("headGroupSpec", "headGroupSpecs", 12, "write headGroupSpec"),
        ("groupName: b, ", "", 22, r"workerGroupSpecs\[1\].groupName is missing"),
        ("maxReplicas: 3\n", "maxReplicas: 1.5\n", 20, "a whole number"),
        ("maxReplicas: 3\n", "groupName: c\n", 20, "given twice"),
        ("- {name: ray,", "{name: ray,", 15, "must be a list"),
        ("cpu: 2,", "cpu: 2,5,", 16, "decimal comma"),
        ("num_replicas: 3", "num_replicas: [3]", 9, "must be a number"),
        ("num_replicas: 3", "name: Other", 9, "in spec.serveConfigV2, the key name is given twice"),
        ("        deployments:", "       deployments:", 8, "serveConfigV2, this is not valid YAML"),
    ],
)
def test_refuses_with_the_line_and_the_cause(old, new, line, cause):
    with pytest.raises(Unreadable, match=rf"^c\.yaml:{line}: .*{cause}"):
        Read(CLEAN.replace(old, new))


def test_limits_hold_inside_a_string_too():
    with pytest.raises(Unreadable, match="nested deeper"):
        Read(ray_job(runtimeEnvYAML="[" * 10_000))
    with pytest.raises(Unreadable, match="limit of 1,000"):
        Read(CLEAN + "      - *first\n" * 1000)


FULL = dump(
    ray_service(
        {"name": "A", "autoscaling_config": {"min_replicas": 1}, "max_replicas_per_node": 1},
        {"name": "B", "placement_group_bundles": [{"CPU": 1}], "ray_actor_options": {"memory": 0}},
        cluster=cluster_spec(
            workers(replicas=1, minReplicas=1, maxReplicas=2, numOfHosts=1, resources={"a": "1"}),
            head=group(params={"num-cpus": "1", "resources": "'{}'"}, requests={"memory": "1Gi"}),
            rayVersion="2.9.0",
        ),
    )
)
ODD_VALUES = ("", "[]", "{}", "[a]", "{a: b}", "[{}]", "x", "-1", "0", "1n", "1e999", "2147483647")


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.sampled_from(list(re.finditer(r"(?<=: ).+", FULL))), st.sampled_from(ODD_VALUES))
def test_any_value_is_read_or_refused_with_a_line(place, value):
    try:
        spec = Read(FULL[: place.start()] + value + FULL[place.end() :]).spec
    except Unreadable as refusal:
        assert refusal.line
    else:
        assert spec.from_proto(spec.to_proto()) == spec
