"""Tests when the Kubernetes provider keeps waiting for a pod, and when it gives up."""

import time

import pytest

from roost.core.autoscale.reconcile import Presence
from roost.core.model.spec import NO_FILE
from roost.state_dir.folder import LOOPBACK, StateDir
from roost_autoscaler.providers.interface import ProviderContext, ProviderError
from roost_autoscaler.providers.kubernetes import names, status
from roost_autoscaler.providers.kubernetes import provider as provider_module
from roost_autoscaler.providers.kubernetes.pending import PendingPods
from roost_autoscaler.providers.kubernetes.provider import KubernetesProvider


class Events:
    """Stands in for the API, with one event for each of these uids."""

    def __init__(self, **reasons):
        self._events = [{"involvedObject": {"uid": u}, "reason": r} for u, r in reasons.items()]

    async def list_all(self, kind, **query):
        return self._events, ""


def unschedulable(uid):
    refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return {"metadata": {"uid": uid}, "spec": {}, "status": {"conditions": [refusal]}}


def pulling(reason, message):
    container = {"name": "ray", "state": {"waiting": {"reason": reason, "message": message}}}
    state = {"phase": "Pending", "containerStatuses": [container]}
    return {"metadata": {"uid": "a"}, "spec": {"nodeName": "node"}, "status": state}


@pytest.mark.parametrize(
    ("reasons", "kept"),
    [
        ({"a": "TriggeredScaleUp", "c": "NotTriggerScaleUp"}, ["a", "b"]),
        ({"a": "NotTriggerScaleUp"}, []),
        ({"gone": "TriggeredScaleUp"}, []),
    ],
)
async def test_a_pod_with_no_answer_waits_for_the_node_that_another_has_asked_for(reasons, kept):
    pods = {uid: unschedulable(uid) for uid in "abc"}
    found = await PendingPods(Events(**reasons)).sightings(pods, "", timeout_s=0)
    assert [id for id, seen in found.items() if seen.presence is Presence.UP] == kept


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("ErrImagePull", "pull QPS exceeded"),
        ("ErrImagePull", 'failed to pull "x": 429 Too Many Requests'),
        ("ImagePullBackOff", 'Back-off pulling image "x": ErrImagePull: TLS handshake timeout'),
        ("ImagePullBackOff", 'Back-off pulling image "x"'),
    ],
)
async def test_a_pull_that_may_yet_work_is_waited_for_and_named(reason, message):
    pod = pulling(reason, message)
    assert status.failure(pod) == ""
    seen = (await PendingPods(Events()).sightings({"a": pod}, "", timeout_s=30))["a"]
    assert (seen.presence, seen.detail) == (Presence.UP, f"{reason}: {message}")


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("ErrImagePull", 'failed to pull "team/timeout:1": not found'),
        ("ImagePullBackOff", 'Back-off pulling image "x": ErrImagePull: 401 Unauthorized'),
    ],
)
def test_a_pull_that_cannot_work_fails_at_once(reason, message):
    assert "Check the image's name" in status.failure(pulling(reason, message))


@pytest.mark.parametrize(
    ("code", "deleted", "words"),
    [
        (137, False, "OOMKilled: it ran out of memory. Raise the group's memory limit"),
        (137, True, "container ray exited with status 137 (OOMKilled): no head"),
        (1, False, "container ray exited with status 1: no head"),
        (0, False, "container ray exited with status 0: no head"),
    ],
)
def test_an_earlier_kill_for_memory_is_not_why_a_raylet_has_ended(code, deleted, words):
    end = {"reason": "OOMKilled", "exitCode": code, "message": "error: no head"}
    metadata = {"annotations": {names.CONTAINER_ANNOTATION: "ray"}}
    metadata |= {"deletionTimestamp": "2001-01-01T00:00:00Z"} if deleted else {}
    containers = [{"name": "ray", "state": {"terminated": end}}]
    pod = {"metadata": metadata, "spec": {}, "status": {"containerStatuses": containers}}
    assert status.failure(pod) == words
    assert bool(status.disruption(pod)) == words.startswith("OOMKilled")


@pytest.mark.parametrize("year", [2001, 2999])
async def test_a_pod_is_stuck_by_the_time_that_passed_and_not_by_its_date(
    year, tmp_path, monkeypatch
):
    metadata = {"uid": "a", "name": "p", "namespace": "n"}
    pod = {"metadata": metadata | {"deletionTimestamp": f"{year}-01-01T00:00:00Z"}, "spec": {}}

    class Found(KubernetesProvider):
        async def _find(self, instance_id):
            return pod

    provider = Found(ProviderContext(StateDir(tmp_path), "c", LOOPBACK), NO_FILE)
    await provider.terminate("w-1")
    later_s = time.monotonic() + provider_module.STUCK_AFTER_S
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: later_s)
        with pytest.raises(ProviderError, match="stuck terminating"):
            await provider.terminate("w-1")
    await provider.close()
