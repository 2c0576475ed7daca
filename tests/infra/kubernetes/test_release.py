"""`helm install`, with the chart's own pods running on the test kubelet."""

import base64
import json

import pytest

from tests.infra.kubernetes.release import NAME, PATIENCE_S, Release, default_manifest
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(600)

MAKE_GROUP = """
import roost
roost.init(namespace="test")
roost.util.placement_group([{"GPU": 1}], name="kept", lifetime="detached")
"""


@pytest.fixture
def release(api, kubelet, tmp_path):
    return Release(api, kubelet, tmp_path)


def manifest(idle_s=1, **group):
    found = default_manifest()
    found["spec"]["autoscalerOptions"] = {"idleTimeoutSeconds": idle_s}
    found["spec"]["workerGroupSpecs"][0] |= group
    return found


def eventually(condition):
    return wait_until(condition, PATIENCE_S, 0.3)


def answer(release, command):
    """None while the cluster is away."""
    done = release.exec("roost", command, "--json")
    return json.loads(done.stdout) if done.returncode == 0 else None


def test_a_release_from_install_to_uninstall(api, release):
    release.deploy(manifest())
    for component, count in (("redis", 1), ("gcs", 2), ("autoscaler", 1)):
        release.ready(component, count)
    head, secret = release.ready("head"), api.get("Secret", NAME)["data"]

    # Demand makes a pod, the work runs, and the pod goes.
    assert not release.workers()
    host = release.roost("submit", "--cpu", "1", "--", "uname", "-n").strip()
    assert "cpu" in host
    eventually(lambda: not release.workers())
    assert "helm uninstall" in release.exec("roost", "down").stderr

    # An upgrade changes the running cluster, and replaces nothing.
    release.deploy(manifest(minReplicas=1), prices="cpu: 0.25")
    eventually(lambda: release.json("status")["price_per_hour"] == 0.25 and release.workers())
    assert (release.ready("head"), api.get("Secret", NAME)["data"]) == (head, secret)

    # One that the cluster would refuse changes nothing.
    stored = api.get("ConfigMap", f"{NAME}-cluster")
    assert release.attempt(manifest(minReplicas=9)).returncode != 0
    (check,) = release.pods("check")
    assert (
        "minReplicas" in check["status"]["containerStatuses"][0]["state"]["terminated"]["message"]
    )
    assert "clusterId cannot change" in release.attempt(clusterId="other").stderr
    assert api.get("ConfigMap", f"{NAME}-cluster") == stored

    done = release.helm.run("uninstall", NAME)
    assert done.returncode == 0, done.stderr
    eventually(lambda: all("-check-" in pod["metadata"]["name"] for pod in api.list("Pod")))
    eventually(lambda: not api.list("PersistentVolumeClaim"))


def test_with_tls_state_outlives_every_pod_and_a_denied_permission_is_named(
    api, kubelet, release, sandbox
):
    release.deploy(manifest(), tls={"enabled": True}, gcs={"replicas": 1})
    release.ready("autoscaler")
    assert release.exec("python", "-c", MAKE_GROUP).returncode == 0

    kubelet.kill(release.ready("redis")[0])
    before = {pod["metadata"]["uid"] for pod in api.list("Pod")}
    api.delete("Pod")
    eventually(lambda: not before & {pod["metadata"]["uid"] for pod in api.list("Pod")})
    groups = eventually(lambda: answer(release, "status"))["groups"]
    assert [group["name"] for group in groups] == ["kept"]

    role = api.get("Role", f"{NAME}-autoscaler")
    granted = json.loads(json.dumps(role["rules"]))
    role["rules"][0]["verbs"].remove("create")
    api.patch("Role", f"{NAME}-autoscaler", {"rules": role["rules"]})
    eventually(lambda: not api.allows(f"{NAME}-autoscaler", "create", "pods"))
    job = release.roost("submit", "--detach", "--cpu", "1", "--", "echo", "ran").strip()
    eventually(lambda: 'cannot create resource \\"pods\\"' in release.roost("why", job, "--json"))
    api.patch("Role", f"{NAME}-autoscaler", {"rules": granted})

    # From outside, as NOTES.txt says to after `kubectl port-forward`.
    secret = {k: base64.b64decode(v).decode() for k, v in api.get("Secret", NAME)["data"].items()}
    outside = {"ROOST_ADDRESS": f"127.0.0.1:{release.port}", "ROOST_TOKEN": secret["token"]}
    assert "uses TLS" in sandbox.roost("status", env=outside).stderr
    outside |= {"ROOST_TLS_CA": str(sandbox.write("ca.pem", secret["ca.pem"]))}
    outside |= {"ROOST_TLS_NAME": "roost"}
    assert sandbox.roost("logs", "--follow", job, env=outside).stdout == "ran\n"
