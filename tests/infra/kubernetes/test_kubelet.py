"""Tests the test kubelet itself, on which the other Kubernetes tests rely."""

import pytest

from tests.infra.kubernetes.api import ApiError
from tests.support.waiting import wait_until


def pod(name, script, volumes=(), **container):
    container = {"name": "main", "image": "roost", "command": ["sh", "-c", script]} | container
    spec = {"restartPolicy": "Never", "containers": [container], "volumes": list(volumes)}
    return {"kind": "Pod", "metadata": {"name": name}, "spec": spec}


def state(api, name):
    return api.get("Pod", name)["status"].get("containerStatuses", [{}])[0].get("state", {})


def test_a_pod_has_its_variables_volumes_user_and_exit_code(api, kubelet):
    api.add_node("n")
    api.create({"kind": "Secret", "metadata": {"name": "s"}, "stringData": {"k": "v"}})
    env = [
        {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
        {"name": "B", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
    ]
    volumes = [{"name": "s", "secret": {"secretName": "s"}}, {"name": "t", "emptyDir": {}}]
    mounts = [{"name": "s", "mountPath": "/var/run/s"}, {"name": "t", "mountPath": "/tmp"}]
    script = "touch /tmp/x && ! touch /var/x 2>/dev/null && echo $(A) $B `cat /run/s/k; id -u`"
    security = {"runAsUser": 7, "readOnlyRootFilesystem": True}
    options = {"env": env, "volumeMounts": mounts, "securityContext": security}
    api.create(pod("p", f"{script}; exit 3", volumes, **options))
    assert wait_until(lambda: state(api, "p").get("terminated"))["exitCode"] == 3
    assert kubelet.log("p") == "v p v7\n"
    assert api.get("Pod", "p")["status"]["phase"] == "Failed"


def test_pods_are_evicted_fail_to_pull_and_give_their_quota_back(api, kubelet):
    api.add_node("n")
    api.add_quota("q", {"pods": "2"})
    kubelet.unpullable.add("absent")
    api.create(pod("evicted", "sleep 600"))
    api.create(pod("unpulled", "true", image="absent"))
    with pytest.raises(ApiError, match="exceeded quota"):
        api.create(pod("third", "true"))
    wait_until(
        lambda: state(api, "unpulled").get("waiting", {}).get("reason") == "ImagePullBackOff"
    )
    wait_until(lambda: "running" in state(api, "evicted"))
    kubelet.evict("evicted")
    wait_until(lambda: api.get("Pod", "evicted")["status"].get("reason") == "Evicted")
    api.delete("Pod")
    wait_until(lambda: not api.list("Pod"))
    wait_until(lambda: api.get("ResourceQuota", "q")["status"]["used"] == {"pods": "0"})
