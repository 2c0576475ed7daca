"""Tests `helm install`, with the chart's own pods running on a real kubelet."""

import base64
import copy
import json
import ssl

import pytest

from tests.infra.kubernetes.pods import REDIS_IMAGE, required
from tests.infra.kubernetes.release import CHART, FEW, HEAD_PORT, NAME, Release, eventually
from tests.infra.kubernetes.release import small_manifest as manifest
from tests.serve.web import free_port
from tests.support.certificates import Authority
from tests.support.dashboard_client import Viewer
from tests.support.isolation import RAY_OFFLINE_SETTINGS

pytestmark = pytest.mark.timeout(600)

OWN_SECRET = {"token": "our-token", "redis-password": "our-password"}
MAKE_GROUP = """
import roost
roost.init(namespace="test")
roost.util.placement_group([{"GPU": 1}], name="kept", lifetime="detached")
"""


@pytest.fixture
def release(api, tmp_path):
    return Release(api, tmp_path)


def answer(release, command):
    """Return the command's JSON output, or None while the cluster is down."""
    done = release.exec("roost", command, "--json")
    return json.loads(done.stdout) if done.returncode == 0 else None


def test_a_release_from_install_to_uninstall(api, release):
    dashboard = {"port": free_port()}
    notes = release.deploy(manifest(), dashboard=dashboard)
    assert f"port-forward svc/{NAME}-head {HEAD_PORT}" in notes
    assert f"port-forward svc/{NAME}-dashboard {dashboard['port']}" in notes
    for component, count in (("redis", 1), ("gcs", 2), ("autoscaler", 1)):
        release.ready(component, count)
    head, secret = release.ready("head"), api.get("Secret", NAME)["data"]

    # As the notes say, and as Prometheus would.
    release.ready("dashboard")
    api.forward(f"svc/{NAME}-dashboard", dashboard["port"], dashboard["port"])
    access = json.loads(release.roost("dashboard", "--link", "--json"))
    trust = ssl.create_default_context(cadata=base64.b64decode(secret["ca.pem"]).decode())
    trust.check_hostname = False
    viewer = Viewer(access["url"], access["key"], trust)
    assert viewer.ask("/api/status").json()["provider"] == "kubernetes"
    assert "roost_up 1" in viewer.get("/metrics", Host=f"{NAME}-dashboard.{api.namespace}.svc").text

    # Demand makes a pod, the work runs, and the pod goes.
    assert not release.workers()
    host = release.roost("submit", "--cpu", "1", "--", "uname", "-n").strip()
    assert "cpu" in host
    eventually(lambda: not release.workers())
    assert "helm uninstall" in release.exec("roost", "down").stderr

    # An upgrade changes the running cluster, and replaces nothing.
    release.deploy(manifest(minReplicas=1), prices="cpu: 0.25", dashboard=dashboard)
    eventually(lambda: release.json("status")["price_per_hour"] == 0.25 and release.workers())
    assert (release.ready("head"), api.get("Secret", NAME)["data"]) == (head, secret)

    assert release.helm.run("rollback", NAME).returncode == 0
    eventually(lambda: not release.workers())
    release.deploy(manifest(minReplicas=1), dashboard=dashboard)
    eventually(release.workers)

    # One that the cluster would refuse changes nothing.
    stored = api.get("ConfigMap", f"{NAME}-cluster")
    assert release.attempt(manifest(minReplicas=9)).returncode != 0
    (check,) = (pod for pod in release.pods("check") if pod["status"]["phase"] == "Failed")
    assert "minReplicas" in api.log(check["metadata"]["name"])
    assert "clusterId cannot change" in release.attempt(manifest(), clusterId="other").stderr
    assert "tls cannot change" in release.attempt(manifest(), tls={"enabled": False}).stderr
    assert api.get("ConfigMap", f"{NAME}-cluster") == stored

    done = release.helm.run("uninstall", NAME)
    assert done.returncode == 0, done.stderr
    eventually(lambda: all("-check-" in pod["metadata"]["name"] for pod in api.list("Pod")))
    eventually(lambda: not api.list("PersistentVolumeClaim"))


def test_with_tls_state_outlives_every_pod_and_a_denied_permission_is_named(api, release, sandbox):
    release.deploy(manifest(), gcs={"replicas": 1})
    made = api.get("Secret", NAME)["data"]
    release.deploy(manifest(), gcs={"replicas": 1})
    assert release.exec("printenv", "ROOST_REDIS_URL").stdout.startswith("rediss://")
    assert api.get("Secret", NAME)["data"] == made
    assert release.exec("python", "-c", MAKE_GROUP).returncode == 0
    release.ready("dashboard")
    assert release.roost("dashboard", "--link").startswith("https://")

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
    port = api.forward(f"svc/{NAME}-head", HEAD_PORT)
    outside = {"ROOST_ADDRESS": f"127.0.0.1:{port}", "ROOST_TOKEN": secret["token"]}
    assert sandbox.roost("logs", "--follow", job, env=outside).stdout == "ran\n"


def test_pods_on_an_image_without_roost_run_as_any_user_with_a_read_only_root(api, release):
    env = [{"name": k, "value": v} for k, v in (RAY_OFFLINE_SETTINGS | {"HOME": "/"}).items()]
    own = manifest(idle_s=600, image=required("TEST_RAY_IMAGE"))
    for each in (own["spec"]["headGroupSpec"], *own["spec"]["workerGroupSpecs"]):
        container = each["template"]["spec"]["containers"][0]
        container["securityContext"] |= {"runAsUser": 4321, "readOnlyRootFilesystem": True}
        container |= {"workingDir": "/", "env": env}
    release.deploy(own, tls={"enabled": True}, **FEW)
    look = "import os, ray.tune; print(os.getuid(), ray.__version__[:4], ray.get.__module__)"
    output = release.roost("submit", "--as-ray", "--cpu", "1", "--", "python", "-c", look)
    assert output.startswith("4321 2.60 roost")
    (worker,) = (pod["metadata"]["name"] for pod in release.workers())
    for pod in (release.ready("head")[0], worker):
        for command in (["roost"], ["python", "-m", "roost_cli"]):
            done = api.exec(pod, *command, "--version")
            assert done.stdout.startswith("roost"), done.stderr
    assert api.exec(worker, "roost", "status").returncode == 0


@pytest.mark.parametrize("tls", [False, True])
def test_an_upgrade_keeps_the_encryption_of_an_earlier_chart(api, release, tls):
    release.deploy(manifest(), **FEW, tls={"enabled": tls})
    # An earlier chart had no such key, and no TLS for Redis.
    api.patch("ConfigMap", f"{NAME}-cluster", {"data": {"redis-tls": None}})
    done = release.helm.run("upgrade", NAME, CHART, "--dry-run=server", values=FEW)
    assert "has no TLS" in done.stdout, done.stderr
    assert ("ROOST_TLS_CA" in done.stdout, "rediss:" in done.stdout) == (tls, False)


def test_a_head_that_waits_for_its_gang_is_counted_and_holds_no_upgrade_up(api, release, sandbox):
    def gang(workers):
        found = manifest(minReplicas=workers)
        found["metadata"]["labels"] = {"volcano.sh/queue-name": "team"}
        return found

    def reserved():
        return (api.get("PodGroup", "ray-roost-pg") or {}).get("spec", {})

    api.create({"kind": "Secret", "metadata": {"name": "mine"}, "stringData": OWN_SECRET})
    values = FEW | {"volcano": {"headJoinsGang": True}, "existingSecret": "mine"}
    assert "TLS needs the keys ca.pem" in release.attempt(gang(0), **values).stderr
    values["tls"] = {"enabled": False}
    release.deploy(gang(0), **values)
    eventually(lambda: reserved().get("minTaskMember") == {"headgroup": 1})
    release.deploy(gang(1), **values)
    eventually(lambda: reserved().get("minMember") == 2 and release.workers())
    assert reserved()["minResources"]["cpu"] == "0.35"

    # As Volcano would, now that the gang is whole.
    for pod in release.pods("head") + release.workers():
        api.bind(pod["metadata"]["name"], api.node())
    assert release.roost("submit", "--cpu", "1", "--", "echo", "ran") == "ran\n"
    # A command's look for TLS does not end a forward.
    port = api.forward(f"svc/{NAME}-head", HEAD_PORT)
    outside = {"ROOST_ADDRESS": f"127.0.0.1:{port}", "ROOST_TOKEN": OWN_SECRET["token"]}
    for _ in range(3):
        assert sandbox.json("status", env=outside)["provider"] == "kubernetes"

    # With no autoscaler left to clear up.
    api.delete("RoleBinding")
    assert release.helm.run("uninstall", NAME).returncode == 0
    eventually(lambda: not api.list("PodGroup") + release.workers())
    assert api.get("Secret", "mine")


def test_a_new_release_resumes_from_a_redis_of_your_own_with_its_own_file(api, release, tmp_path):
    redis = ["redis-server", "--dir", "/tmp", "--appendonly", "yes", "--requirepass", "ours"]
    api.serve("our-redis", 6379, {"image": REDIS_IMAGE, "command": redis})
    secret = {"token": "our-token", "redis-url": "redis://:ours@our-redis:6379"}
    issued = Authority(tmp_path).issue("own", "DNS:roost")
    secret |= {f"{name}.pem": path.read_text() for name, path in issued._asdict().items()}
    api.create({"kind": "Secret", "metadata": {"name": "mine"}, "stringData": secret})
    values = FEW | {"redis": {"enabled": False}, "existingSecret": "mine"}
    assert "write rediss in redis-url" in release.deploy(manifest(), **values)
    assert release.exec("python", "-c", MAKE_GROUP).returncode == 0
    assert release.helm.run("uninstall", NAME).returncode == 0
    eventually(lambda: not api.list("Pod", labelSelector="!server"))

    restricted = manifest(maxReplicas=7, minReplicas=1)
    restricted["spec"]["networkPolicy"] = {
        "mode": "DenyAllIngress",
        "workerGroups": [{"groupName": "cpu"}],
    }
    release.deploy(restricted, **values)
    assert len(api.list("NetworkPolicy")) == 5
    eventually(release.workers)
    status = release.json("status")
    assert ([group["name"] for group in status["groups"]], status["max_workers"]) == (["kept"], 7)
