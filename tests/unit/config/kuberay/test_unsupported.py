"""Tests that each warning of an unsupported feature stays until the manifest follows its fix."""

import pytest

from tests.unit.config.kuberay.files import (
    Read,
    cluster_spec,
    group,
    manifest,
    ray_cluster,
    workers,
)

KUEUE, KAI = "kueue.x-k8s.io/queue-name", "kai.scheduler/queue"
YUNIKORN, SCHEDULER = "yunikorn.apache.org/queue", "ray.io/scheduler-name"


def labelled(labels, pod_labels=None):
    groups = [group(), workers()]
    for each in groups:
        each["template"]["metadata"] = {"labels": pod_labels or {}}
    spec = cluster_spec(groups[1], head=groups[0], autoscaling=False)
    return Read(manifest("RayCluster", spec, labels=labels))


def with_variable(name, value, **keys):
    return Read(ray_cluster(workers(ray={"env": [{"name": name, "value": value}]}, **keys)))


def test_kueue_needs_its_integration_for_pods_unless_the_templates_rely_on_it_already():
    labels = {KUEUE: "team"}
    labelled(labels).says(f"warning | {KUEUE}: team | ...bypass...queue team...plain pods")
    labelled(labels, labels).says()


@pytest.mark.parametrize("labels", [{KAI: "a"}, {YUNIKORN: "a"}, {SCHEDULER: "scheduler-plugins"}])
def test_what_reaches_the_pods_draws_no_warning(labels):
    labelled(labels).says()


def test_a_gang_needs_volcano():
    gang = {"ray.io/gang-scheduling-enabled": "true"}
    labelled(gang).says("would start one by one")
    labelled(gang | {SCHEDULER: "volcano"}).says()


def test_a_jobs_queue_and_its_manager_count_too():
    spec = {"managedBy": "kueue.x-k8s.io/multikueue", "rayClusterSpec": cluster_spec()}
    Read(manifest("RayJob", spec, labels={KUEUE: "a"})).says("Kueue queue a", "MultiKueue")


def test_tls_is_named_only_where_it_is_on():
    Read(ray_cluster(tlsOptions={"enabled": True})).says("enabled: true | ...its own TLS")
    Read(ray_cluster(tlsOptions={"enabled": False})).says()
    with_variable("RAY_USE_TLS", "1").says("its own TLS")
    with_variable("RAY_USE_TLS", "0").says()


@pytest.mark.parametrize("policy", [{}, {"mode": "DenyAllEgress"}])
def test_a_network_policy_is_named(policy):
    Read(ray_cluster(networkPolicy=policy)).says("only by its Helm chart")


def test_a_network_policy_has_a_known_mode():
    Read(ray_cluster(networkPolicy={"mode": "Deny"})).says("Helm chart", "Write one of DenyAll")


def test_a_store_size_is_lost_until_the_raylet_is_given_it():
    params = {"object-store-memory": "1000000000"}
    Read(ray_cluster(workers(params=params))).says("no effect...ROOST_OBJECT_STORE_MEMORY")
    with_variable("ROOST_OBJECT_STORE_MEMORY", "1G", params=params).says()


def test_a_gpu_by_annotation_is_not_offered_until_it_is_declared():
    shared = workers()
    shared["template"]["metadata"] = {"annotations": {"gpu-fraction": "0.5"}}
    Read(ray_cluster(shared)).says('offer none | Declare it in rayStartParams, as num-gpus: "1"')
    shared["rayStartParams"] = {"num-gpus": "1"}
    assert Read(ray_cluster(shared)).says().resources()["GPU"] == 1
