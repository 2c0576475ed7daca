"""Tests that a KubeRay manifest runs as local processes."""

from tests.support.waiting import wait_until
from tests.unit.config.kuberay.files import dump, group, ray_cluster, workers

SCRIPT = """
import roost

roost.init()

@roost.remote(resources={"disk": 1})
def work():
    return sorted(node["NodeType"] for node in roost.nodes())

print(roost.get(work.remote()))
"""


def test_a_manifest_runs_a_script_on_a_group_that_it_scales_up(sandbox):
    disks = workers("disks", maxReplicas=1, resources={"disk": "1"})
    file = sandbox.write("c.yaml", dump(ray_cluster(disks, head=group(params={"num-cpus": "0"}))))
    done = sandbox.roost("run", "--cluster", file, sandbox.write("script.py", SCRIPT))
    assert (done.returncode, done.stdout) == (0, "['disks', 'headgroup']\n")


def test_helm_values_start_a_cluster_and_change_it(start_cluster):
    values = {"head": {"enableInTreeAutoscaling": True}, "additionalWorkerGroups": {"open": {}}}
    cluster = start_cluster(values | {"worker": {"disabled": True}}, "--local")
    shown = cluster.roost("apply", cluster.write("new.yaml", values)).stdout
    assert "(no limit)" in shown
    assert "0 or more" in shown
    wait_until(lambda: "workergroup" in [node["type"] for node in cluster.status()["nodes"]])


def test_up_refuses_a_network_policy_that_it_cannot_make(sandbox):
    file = sandbox.write("c.yaml", dump(ray_cluster(workers(), networkPolicy={})))
    done = sandbox.roost("up", file, "--host", "127.0.0.1", "--yes")
    assert (done.returncode, "only Roost's Helm chart applies" in done.stderr) == (2, True)
