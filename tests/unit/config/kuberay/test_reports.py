"""Tests faults that KubeRay's users have reported, from the manifest to a cluster that scales."""

from collections import Counter
from dataclasses import replace

import pytest

from roost.core.model.reasons import ReasonCode
from roost.core.model.shapes import Shape
from roost.core.model.workload import WorkloadGroups, WorkloadTasks
from roost.core.views.preview import preview
from tests.unit.config.kuberay.files import GI, Read, group, ray_cluster, workers
from tests.virtual.cluster import VirtualCluster


def pods(cluster):
    """Return how many pods of each group are up, apart from the head."""
    return Counter(each.node_type.name for each in cluster.state.instances.live.values())


def half_cpu_pods(**params):
    half = {"limits": {"cpu": "500m"}, "params": params}
    return Read(ray_cluster(workers(minReplicas=1, maxReplicas=10, **half), head=group(**half)))


def test_half_cpu_pods_round_up_and_are_warned_of():
    found = half_cpu_pods().says(*["warning | cpu: 500m | ...overcommits the 0.5"] * 2)
    cluster = VirtualCluster(found.spec)
    cluster.request_cpus(4)
    cluster.wait(120)
    assert pods(cluster) == {"w": 3}


@pytest.mark.parametrize("written", ["0.5", "500m"])
def test_a_start_parameter_of_half_a_cpu_is_exactly_half(written):
    found = half_cpu_pods(**{"num-cpus": written}).says(*["warning | num-cpus"] * 2)
    cluster = VirtualCluster(found.spec)
    cluster.request_cpus(4)
    cluster.wait(120)
    assert pods(cluster) == {"w": 7}
    cluster.tasks("whole", {"CPU": 1})
    cluster.wait(1)
    assert [each.reason for each in cluster.why()] == ["NO_NODE_TYPE"]


def test_a_cpu_request_without_a_limit_is_the_nodes_cpu():
    head = group(limits={"memory": "4Gi"}, requests={"cpu": 2, "memory": "4Gi"})
    assert Read(ray_cluster(head=head)).says().resources("headgroup") == {
        "CPU": 2,
        "memory": 4 * GI,
    }


def test_no_cpu_anywhere_is_an_error_that_names_the_field():
    found = Read(ray_cluster(head=group(limits={"memory": "4Gi"})))
    found.says("error | resources: | group headgroup has no CPU in resources.limits.cpu")


def test_the_cap_counts_hosts_and_replicas_come_and_go_whole():
    slices = workers(maxReplicas=2, numOfHosts=4, limits={"cpu": 1, "google.com/tpu": 4})
    spec = Read(ray_cluster(slices)).spec
    assert spec.max_workers == 8
    cluster = VirtualCluster(spec)
    cluster.group("first", [{"TPU": 4}] * 4)
    cluster.wait(200)
    assert (pods(cluster), list(cluster.why())) == ({"w": 4}, [])
    cluster.group("second", [{"TPU": 4}])
    cluster.wait(200)
    assert pods(cluster) == {"w": 8}
    cluster.exit()
    cluster.wait(200)
    assert pods(cluster) == {}


def test_work_that_only_a_suspended_group_can_run_names_the_suspension():
    paused = workers("a", minReplicas=2, maxReplicas=5, suspend=True, resources={"a": "1"})
    spec = Read(ray_cluster(paused)).spec
    (waits,) = preview(spec, [WorkloadTasks("t", Shape.parse({"a": 1}))]).waiting
    assert waits.code is ReasonCode.SUSPENDED


def test_a_fix_counts_replicas_and_never_adds_heads():
    slices = workers(maxReplicas=2, numOfHosts=4, limits={"cpu": 1, "google.com/tpu": 4})
    spec, wide = Read(ray_cluster(slices)).spec, WorkloadGroups("g", (Shape.parse({"TPU": 4}),) * 9)
    (waits,) = preview(spec, [wide]).waiting
    assert waits.detail.endswith("because maxReplicas of w is 2.")
    assert waits.fix == "In the cluster file, raise maxReplicas of w to 3."
    (waits,) = preview(replace(spec, autoscaling=False), [wide]).waiting
    assert waits.fix == "In the cluster file, raise replicas and maxReplicas of w to 3."
    head_only = Read(ray_cluster(head=group(limits={"cpu": 1}))).spec
    (waits,) = preview(head_only, [WorkloadGroups("g", (Shape.parse({"CPU": 1}),) * 2)]).waiting
    assert waits.code is ReasonCode.NO_NODE_TYPE


def test_with_autoscaling_off_and_no_maximum_a_fix_adds_replicas():
    spec = replace(
        Read(ray_cluster(workers(replicas=1, limits={"cpu": 1}))).spec, autoscaling=False
    )
    wide, large = (
        WorkloadGroups("g", (Shape.parse({"CPU": 1}),) * 4),
        WorkloadTasks("t", Shape.parse({"GPU": 1})),
    )
    too_wide, too_large = preview(spec, [wide, large]).waiting
    assert (too_wide.code, too_wide.fix) == (
        ReasonCode.MAX_WORKERS,
        "In the cluster file, raise replicas of w to 3.",
    )
    assert too_large.fix == "Add a node type that holds {GPU: 1} (replicas 1)."
