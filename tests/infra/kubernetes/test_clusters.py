"""Tests whole clusters from `roost up`, whose workers are pods."""

# ruff: noqa: F811
import json
import signal
import sys
from collections import Counter

import pytest

from roost.config.kuberay.volcano import GROUP_ANNOTATION
from roost_autoscaler.providers.kubernetes import names, status
from tests.infra.kubernetes.api import ignoring
from tests.infra.kubernetes.pods import IDLE, IMAGE, group, required, unplaced
from tests.infra.kubernetes.providers import proxy  # noqa: F401
from tests.support.manifests import manifest
from tests.support.sandbox import end_all
from tests.support.waiting import wait_until

SOON_IDLE = {"idleTimeoutSeconds": 1}
VOLCANO = {"labels": {"volcano.sh/queue-name": "team"}}
TIMEOUT_S = 90
# An image that is on no node, and is not to be pulled.
ABSENT = {"image": "localhost/absent:1", "imagePullPolicy": "Never"}
_BESIDE = {
    "labelSelector": {"matchLabels": {"test": "capacity"}},
    "topologyKey": "kubernetes.io/hostname",
}
# Such a pod is unschedulable until `add_capacity`.
SCARCE = {
    "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_BESIDE]}}
}

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def up(api, start_cluster):
    host = required("TEST_KUBERNETES_HOST")

    def up(file, kubeconfig=api.kubeconfig, unschedulable_timeout_s=600, **variables):
        env = {
            "KUBECONFIG": str(kubeconfig),
            "ROOST_UNSCHEDULABLE_PATIENCE_S": str(unschedulable_timeout_s),
        }
        return start_cluster(file, "--host", host, "--yes", env=env | variables)

    return up


def add_capacity(api):
    metadata = {"name": "capacity", "labels": {"test": "capacity"}}
    containers = [{"name": "idle", "image": IMAGE} | IDLE]
    api.create({"kind": "Pod", "metadata": metadata, "spec": {"containers": containers}})


def submit(cluster, *options, command=("sleep", "600")):
    done = cluster.roost("submit", "--detach", *options, "--", *command, cwd="/")
    assert done.returncode == 0, done.stderr


def says(cluster, *phrases):
    """Wait until `roost why` has said each of these."""
    unsaid, said = set(phrases), [""]

    def all_said():
        said[0] = cluster.roost("why", "--json").stdout
        unsaid.difference_update([phrase for phrase in unsaid if phrase in said[0]])
        return not unsaid

    try:
        wait_until(all_said, TIMEOUT_S, interval_s=0.5)
    except AssertionError:
        pytest.fail(f"never said {unsaid}, and last said {said[0]}")


def apply(cluster, file):
    done = cluster.roost("apply", cluster.write("next.yaml", file))
    assert done.returncode == 0, done.stderr


def groups_of(api):
    return Counter(names.label(pod, names.GROUP_LABEL) for pod in api.list("Pod"))


def comes_true(condition):
    return wait_until(condition, TIMEOUT_S, interval_s=0.2)


def test_demand_makes_a_pod_the_work_runs_and_the_pod_goes(api, up):
    container = {
        "env": [{"name": "FROM_TEMPLATE", "value": "a"}],
        "command": ["/bin/sh", "-c", "export FROM_SET_UP=b && ray start --block"],
        "securityContext": {"readOnlyRootFilesystem": True},
    }
    odd = {"resources": json.dumps(json.dumps({"it's$(FROM_TEMPLATE)$$": 1}))}
    workers = group("w", container=container, rayStartParams=odd)
    cluster = up(manifest(workers, autoscalerOptions=SOON_IDLE))
    assert api.list("Pod") == []
    ask = ("--cpu", 1, "--resource", "it's$(FROM_TEMPLATE)$$=1")
    done = cluster.roost(
        "submit", *ask, "--", "sh", "-c", "echo $FROM_TEMPLATE$FROM_SET_UP", cwd="/"
    )
    assert (done.returncode, done.stdout) == (0, "ab\n"), done.stderr
    comes_true(lambda: not api.list("Pod"))
    submit(cluster, "--cpu", 1)
    comes_true(lambda: api.list("Pod"))
    assert cluster.roost("down").returncode == 0
    comes_true(lambda: not api.list("Pod") and not api.list("Secret"))


def test_a_worker_that_outlived_a_kill_for_memory_leaves_as_any_other(api, up):
    # With its own monitor off, the raylet leaves the kill to the kernel.
    unwatched = {"env": [{"name": "ROOST_MEMORY_THRESHOLD", "value": "1"}]}

    def file(**counts):
        workers = group("w", unwatched, limits={"memory": "512Mi"}, **counts)
        return manifest(workers, autoscalerOptions=SOON_IDLE)

    def end():
        return api.get("Pod", name)["status"]["containerStatuses"][0]["state"].get("terminated")

    cluster = up(file(minReplicas=1))
    (name,) = (pod["metadata"]["name"] for pod in api.list("Pod"))
    if api.exec(name, "test", "-e", "/sys/fs/cgroup/cgroup.controllers").returncode == 0:
        pytest.skip("with cgroup v2, the kernel kills the whole container")
    # This keeps the pod's last state for the autoscaler and the test to see.
    api.patch("Pod", name, {"metadata": {"finalizers": ["roost.io/test"]}})
    greedy = cluster.roost("submit", "--cpu", 1, "--", "python", "-c", "b'x' * 2**30", cwd="/")
    assert greedy.returncode == 137, greedy.stderr
    apply(cluster, file())
    ended = comes_true(end)
    assert (ended["reason"], ended["exitCode"]) == ("OOMKilled", 0)
    assert not status.disruption(api.get("Pod", name))
    api.patch("Pod", name, {"metadata": {"finalizers": None}})
    comes_true(lambda: not api.list("Pod"))
    assert "OOMKilled" not in json.dumps(cluster.status())


def test_a_pod_ends_without_its_head_and_is_replaced_when_that_returns(api, up):
    cluster = up(manifest(group("w", minReplicas=1)), ROOST_NODE_GIVE_UP_AFTER_S="10")
    (name,) = (pod["metadata"]["name"] for pod in api.list("Pod"))
    end_all(cluster, signal.SIGKILL)
    comes_true(lambda: api.get("Pod", name)["status"]["phase"] == "Failed")
    assert "no word of a GCS leader for 10 s" in api.log(name)
    cluster.up(cluster.file.read_text(), "--host", required("TEST_KUBERNETES_HOST"), "--yes")
    comes_true(lambda: not api.get("Pod", name))
    assert cluster.roost("submit", "--cpu", 1, "--", "true", cwd="/").returncode == 0


def test_a_manifest_that_asks_for_tls_gets_it(up):
    cluster = up(manifest(group("w"), tlsOptions={"enabled": True}))
    done = cluster.roost("submit", "--cpu", 1, "--", "printenv", "ROOST_TLS_CA", cwd="/")
    assert (done.returncode, done.stdout.strip().endswith("ca.pem")) == (0, True), done.stderr
    restricted = cluster.write("next.yaml", manifest(group("w"), networkPolicy={}))
    assert "only Roost's Helm chart applies" in cluster.roost("apply", restricted).stderr


def test_replicas_of_several_hosts_come_and_go_whole(api, up):
    chips = {"resources": json.dumps(json.dumps({"TPU": 4}))}
    slices = group("tpu", rayStartParams=chips, numOfHosts=2, maxReplicas=2)
    cluster = up(manifest(slices, autoscalerOptions=SOON_IDLE))
    script = (
        "import roost, sys\nfrom roost.util import placement_group\nroost.init()\n"
        "roost.get(placement_group([{'TPU': 4}] * 2).ready())\nprint('ready', flush=True)\n"
        "sys.stdin.read()"
    )
    driver = cluster.spawn(sys.executable, "-c", script, stdin=-1)
    assert driver.stdout.readline() == "ready\n"
    pods = api.list("Pod")
    assert sorted(names.label(pod, names.HOST_INDEX_LABEL) for pod in pods) == ["0", "1"]
    assert len({names.label(pod, names.REPLICA_LABEL) for pod in pods}) == 1
    first = {pod["metadata"]["name"] for pod in pods}
    api.delete("Pod", min(first), grace_s=0)

    def replaced():
        now = {pod["metadata"]["name"] for pod in api.list("Pod")}
        return len(now) == 2 and not now & first

    comes_true(replaced)
    driver.stdin.close()
    comes_true(lambda: not api.list("Pod"))


def test_a_gang_waits_for_the_group_that_has_no_room(api, up):
    cpus = unplaced("cpu", replicas=10, minReplicas=4, maxReplicas=10)
    gpus = unplaced("gpu", limits={"nvidia.com/gpu": "1"}, minReplicas=4, maxReplicas=4)
    cluster = up(manifest(cpus, gpus, metadata=VOLCANO), unschedulable_timeout_s=0)
    comes_true(lambda: groups_of(api)["gpu"] == 4 and groups_of(api)["cpu"] >= 4)
    spec = api.get("PodGroup", "ray-demo-pg")["spec"]
    assert (spec["minMember"], spec["minTaskMember"]) == (8, {"cpu": 4, "gpu": 4})
    has_room = {"type": "PodScheduled", "status": "False", "reason": "Schedulable"}
    for pod in api.list("Pod", labelSelector=f"{names.GROUP_LABEL}=cpu"):
        assert pod["spec"]["schedulerName"] == "volcano"
        api.patch("Pod", pod["metadata"]["name"], {"status": {"conditions": [has_room]}}, "status")
    assert (
        "lacks 4 of the 4 pods of group" in cluster.roost("status", env={"COLUMNS": "500"}).stdout
    )
    submit(cluster, "--gpu", 1)
    says(cluster, "lacks 4 of the 4 pods of group gpu")


def test_scenarios_5_and_12_the_reservation_follows_apply_and_suspension_frees_it(api, up):
    def file(replicas, **fields):
        workers = unplaced("w", replicas=replicas)
        return manifest(workers, metadata=VOLCANO, enableInTreeAutoscaling=False, **fields)

    def has(count):
        spec = (api.get("PodGroup", "ray-demo-pg") or {}).get("spec", {})
        reserved = (spec.get("minMember"), spec.get("minResources", {}).get("cpu", "0"))
        return reserved == (count, str(count)) and len(api.list("Pod")) == count

    cluster = up(file(4))
    comes_true(lambda: has(4))
    for changed, count in ((file(2), 2), (file(2, suspend=True), 0), (file(2), 2)):
        apply(cluster, changed)
        comes_true(lambda count=count: has(count))
    assert cluster.roost("down").returncode == 0
    assert api.list("PodGroup") == api.list("Pod") == []


def admit(api, queue_cpus):
    """Do as Volcano would for one queue: bind each whole gang whose reservation fits."""
    pods = [pod for pod in api.list("Pod") if not status.is_terminating(pod)]
    gangs = []
    for pod_group in api.list("PodGroup"):
        name, spec = pod_group["metadata"]["name"], pod_group["spec"]
        members = [pod for pod in pods if names.annotation(pod, GROUP_ANNOTATION) == name]
        gangs.append((any(map(status.is_bound, members)), name, spec, members))
    for _, name, spec, members in sorted(gangs, reverse=True):
        queue_cpus -= float(spec.get("minResources", {}).get("cpu", 0))
        said = {"type": "Unschedulable", "status": str(queue_cpus < 0), "message": "queue is full"}
        api.patch("PodGroup", name, {"status": {"conditions": [said]}})
        if queue_cpus >= 0 and len(members) >= spec["minMember"]:
            for pod in members:
                with ignoring(404, 409):
                    api.bind(pod["metadata"]["name"], api.node())


def test_a_second_job_runs_once_the_first_is_suspended(api, up):
    def file(name, **fields):
        workers = group("w", cpu="3", request="300m", minReplicas=1, maxReplicas=1)
        return manifest(workers, metadata=VOLCANO | {"name": name}, **fields)

    def admitting_until(condition):
        comes_true(lambda: admit(api, queue_cpus=0.4) or condition())

    def is_queued(cluster):
        return "queue is full" in json.dumps(cluster.status())

    first = up(file("first"))
    admitting_until(lambda: any(map(status.is_bound, api.list("Pod"))))
    second = up(file("second"))
    job = second.spawn_roost("submit", "--cpu", 3, "--", "true", cwd="/")
    admitting_until(lambda: is_queued(second))
    assert job.poll() is None
    apply(first, file("first", suspend=True))
    admitting_until(lambda: job.poll() is not None)
    assert job.returncode == 0
    apply(first, file("first"))
    admitting_until(lambda: is_queued(first))


def test_refused_launches_are_tried_again(api, up):
    api.add_quota("team", {"pods": "0"})
    cluster = up(manifest(group("w")))
    job = cluster.spawn_roost("submit", "--cpu", 1, "--", "true", cwd="/")
    says(cluster, "LAUNCH_FAILING", "exceeded quota: team", "next try")
    api.delete("ResourceQuota", "team")
    assert job.wait(100) == 0


def test_types_that_cannot_start_give_way_to_one_that_can(api, up):
    spot = group("spot", pod=SCARCE)
    unbuilt = group("unbuilt", cpu="2", container=ABSENT)
    # Its pod holds still until the test has read why the others failed.
    gate = {"schedulingGates": [{"name": "test"}]}
    on_demand = group("on-demand", cpu="4", pod=gate, maxReplicas=1)
    cluster = up(manifest(spot, unbuilt, on_demand), unschedulable_timeout_s=0)
    job = cluster.spawn_roost("submit", "--cpu", 1, "--", "true", cwd="/")
    comes_true(lambda: groups_of(api)["on-demand"])
    failures = json.dumps(cluster.status())
    assert "didn't match pod affinity rules" in failures
    assert "ErrImageNeverPull" in failures

    def ran():
        for pod in api.list("Pod", labelSelector=f"{names.GROUP_LABEL}=on-demand"):
            with ignoring(404):
                api.patch("Pod", pod["metadata"]["name"], {"spec": {"schedulingGates": None}})
        return job.poll() is not None

    comes_true(ran)
    assert job.returncode == 0
    # Spot is back, and is tried again for the next work that needs a node.
    add_capacity(api)
    filler = cluster.spawn_roost(
        "submit", "--cpu", 4, "--", "sh", "-c", "echo runs; sleep 600", cwd="/"
    )
    assert filler.stdout.readline() == "runs\n"
    assert cluster.roost("submit", "--cpu", 1, "--", "true", cwd="/").returncode == 0
    assert "spot" in {node["type"] for node in cluster.status()["nodes"]}


def test_why_has_the_words_of_an_unschedulable_pod_a_failed_pull_and_an_eviction(api, up):
    cluster = up(manifest(group("w", container=ABSENT, pod=SCARCE)))
    submit(cluster, "--cpu", 1)
    says(cluster, "Unschedulable: 0/")
    add_capacity(api)
    says(cluster, "ErrImageNeverPull")
    hasty = SCARCE | {"terminationGracePeriodSeconds": 1}
    apply(cluster, manifest(group("kept", pod=hasty, maxReplicas=1)))
    comes_true(lambda: any(node["type"] == "kept" for node in cluster.status()["nodes"]))
    submit(cluster, "--cpu", 1)
    api.delete("Pod", "capacity", grace_s=0)
    (pod,) = api.list("Pod", labelSelector=f"{names.GROUP_LABEL}=kept")
    api.evict(pod["metadata"]["name"])
    says(cluster, "EvictionByEvictionAPI")


def test_through_an_outage_of_the_api_work_goes_on_and_nothing_leaks(api, proxy, up):
    workers = group("w", minReplicas=1), group("big", cpu="2")
    cluster = up(manifest(*workers, autoscalerOptions=SOON_IDLE), proxy.kubeconfig)
    assert cluster.roost("submit", "--cpu", 1, "--", "true", cwd="/").returncode == 0
    (before,) = api.list("Pod")
    proxy.down = True
    job = cluster.spawn_roost("submit", "--cpu", 2, "--", "true", cwd="/")
    says(cluster, "cannot reach the Kubernetes API at https://127.0.0.1")
    assert cluster.roost("submit", "--cpu", 1, "--", "true", cwd="/").returncode == 0
    proxy.down = False
    assert job.wait(100) == 0
    comes_true(
        lambda: [p["metadata"]["uid"] for p in api.list("Pod")] == [before["metadata"]["uid"]]
    )
    assert cluster.roost("down").returncode == 0
    comes_true(lambda: not api.list("Pod"))
