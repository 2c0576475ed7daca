"""Tests `helm install`, with the chart's own pods running on the test kubelet."""

import base64
import copy
import json

import pytest

from tests.infra.kubernetes.release import NAME, TIMEOUT_S, Release, default_manifest
from tests.serve.test_rayservice import CODE, application
from tests.serve.web import Web, free_port
from tests.support.dashboard_client import Viewer
from tests.support.files_server import FilesServer
from tests.support.packages import zip_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(600)

OWN_SECRET = {"token": "our-token", "redis-password": "our-password"}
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
    return wait_until(condition, TIMEOUT_S, 0.3)


def answer(release, command):
    """Return the command's JSON output, or None while the cluster is down."""
    done = release.exec("roost", command, "--json")
    return json.loads(done.stdout) if done.returncode == 0 else None


def test_a_release_from_install_to_uninstall(api, kubelet, release):
    notes = release.deploy(manifest())
    assert f"port-forward svc/{NAME}-head {release.port}" in notes
    assert f"port-forward svc/{NAME}-dashboard {release.dashboard_port}" in notes
    for component, count in (("redis", 1), ("gcs", 2), ("autoscaler", 1)):
        release.ready(component, count)
    head, secret = release.ready("head"), api.get("Secret", NAME)["data"]

    # As after `kubectl port-forward`, and as Prometheus would.
    release.ready("dashboard")
    access = json.loads(release.roost("dashboard", "--link", "--json"))
    viewer = Viewer(access["url"], access["key"])
    assert viewer.get("/api/status").json()["provider"] == "kubernetes"
    assert "roost_up 1" in viewer.get("/metrics", Host=f"{NAME}-dashboard.{api.namespace}.svc").text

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

    assert release.helm.run("rollback", NAME).returncode == 0
    eventually(lambda: not release.workers())
    release.deploy(manifest(minReplicas=1))
    eventually(release.workers)

    # One that the cluster would refuse changes nothing.
    stored = api.get("ConfigMap", f"{NAME}-cluster")
    assert release.attempt(manifest(minReplicas=9)).returncode != 0
    (check,) = (pod for pod in release.pods("check") if pod["status"]["phase"] == "Failed")
    assert "minReplicas" in kubelet.log(check["metadata"]["name"])
    assert "clusterId cannot change" in release.attempt(clusterId="other").stderr
    assert "tls cannot change" in release.attempt(tls={"enabled": True}).stderr
    assert api.get("ConfigMap", f"{NAME}-cluster") == stored

    done = release.helm.run("uninstall", NAME)
    assert done.returncode == 0, done.stderr
    eventually(lambda: all("-check-" in pod["metadata"]["name"] for pod in api.list("Pod")))
    eventually(lambda: not api.list("PersistentVolumeClaim"))


def test_with_tls_state_outlives_every_pod_and_a_denied_permission_is_named(
    api, kubelet, release, sandbox
):
    release.deploy(manifest(), tls={"enabled": True}, gcs={"replicas": 1})
    made = api.get("Secret", NAME)["data"]
    release.deploy(manifest(), tls={"enabled": True}, gcs={"replicas": 1})
    assert api.get("Secret", NAME)["data"] == made
    assert release.exec("python", "-c", MAKE_GROUP).returncode == 0
    release.ready("dashboard")
    assert release.roost("dashboard", "--link").startswith("https://")

    kubelet.kill(release.ready("redis")[0])
    before = {pod["metadata"]["uid"] for pod in api.list("Pod")}
    api.delete("Pod")
    eventually(lambda: not before & {pod["metadata"]["uid"] for pod in api.list("Pod")})
    groups = eventually(lambda: answer(release, "status"))["groups"]
    assert [group["name"] for group in groups] == ["kept"]

    role = api.get("Role", f"{NAME}-autoscaler")
    granted = copy.deepcopy(role["rules"])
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


def test_a_head_that_waits_for_its_gang_is_counted_and_holds_no_upgrade_up(api, release):
    def gang(workers):
        found = manifest(minReplicas=workers)
        found["metadata"]["labels"] = {"volcano.sh/queue-name": "team"}
        return found

    def reserved():
        return (api.get("PodGroup", "ray-roost-pg") or {}).get("spec", {})

    api.create({"kind": "Secret", "metadata": {"name": "mine"}, "stringData": OWN_SECRET})
    values = {"volcano": {"headJoinsGang": True}, "gcs": {"replicas": 1}, "existingSecret": "mine"}
    release.deploy(gang(0), **values)
    eventually(lambda: reserved().get("minTaskMember") == {"headgroup": 1})
    release.deploy(gang(1), **values)
    eventually(lambda: reserved().get("minMember") == 2 and release.workers())
    assert reserved()["minResources"]["cpu"] == "1.25"

    # As Volcano would, now that the gang is whole.
    for pod in release.pods("head") + release.workers():
        api.bind(pod["metadata"]["name"], "node")
    assert release.roost("submit", "--cpu", "1", "--", "echo", "ran") == "ran\n"

    # With no autoscaler left to clear up.
    api.delete("RoleBinding")
    assert release.helm.run("uninstall", NAME).returncode == 0
    eventually(lambda: not api.list("PodGroup") + release.workers())
    assert api.get("Secret", "mine")


def test_a_new_release_resumes_from_a_redis_of_your_own_with_its_own_file(api, release, redis_url):
    secret = {"token": "our-token", "redis-url": redis_url}
    api.create({"kind": "Secret", "metadata": {"name": "mine"}, "stringData": secret})
    values = {"redis": {"enabled": False}, "gcs": {"replicas": 1}, "existingSecret": "mine"}
    release.deploy(manifest(), **values)
    assert release.exec("python", "-c", MAKE_GROUP).returncode == 0
    assert release.helm.run("uninstall", NAME).returncode == 0
    eventually(lambda: not api.list("Pod"))

    release.deploy(manifest(maxReplicas=7), **values)
    status = release.json("status")
    assert ([group["name"] for group in status["groups"]], status["max_workers"]) == (["kept"], 7)


def test_a_ray_service_answers_after_an_install(release, tmp_path):
    web, code = Web(free_port()), {"repo/model.py": CODE}
    with FilesServer() as server:
        server.answers["/a.zip"] = 200, {}, zip_of(tmp_path / "a.zip", code).read_bytes()
        shop = application("shop", {"working_dir": f"{server.url}/a.zip"})
        config = {"http_options": {"host": "127.0.0.1", "port": web.port}, "applications": [shop]}
        spec = {"serveConfigV2": json.dumps(config), "rayClusterConfig": manifest()["spec"]}
        notes = release.deploy(manifest() | {"kind": "RayService", "spec": spec})
        assert f"port-forward svc/{NAME}-serve {web.port}" in notes
        assert json.loads(eventually(lambda: web.text("/shop")))["word"] == "plain"
    assert "shop" in release.roost("serve", "status")
