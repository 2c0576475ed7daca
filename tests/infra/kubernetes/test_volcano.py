"""Tests the PodGroup.

Volcano's scheduler does not run here, so the tests bind the pods themselves.
"""

# ruff: noqa: F811
import pytest

from roost.core.autoscale.reconcile import Presence
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes import api as calls
from roost_autoscaler.providers.kubernetes import volcano
from tests.infra.kubernetes.api import ignoring
from tests.infra.kubernetes.pods import unplaced as group
from tests.infra.kubernetes.providers import exited, launch, provider_of, seen  # noqa: F401
from tests.support.manifests import manifest, spec_of
from tests.support.providers.contract import listed
from tests.support.waiting import wait_until

POD_GROUP = "ray-demo-pg"
QUEUE = {"volcano.sh/queue-name": "team"}


def gang(*groups, labels=QUEUE, **fields):
    metadata = {"labels": labels, "annotations": {"note": "kept"}}
    return manifest(*groups, metadata=metadata, **fields)


def fixed(replicas, **fields):
    return gang(group("w", replicas=replicas), enableInTreeAutoscaling=False, **fields)


async def kept(api, provider, file):
    provider.spec = spec_of(file)
    await provider.reserve()
    return api.get("PodGroup", POD_GROUP)["spec"]


def refuse(api, pod, reason="Unschedulable"):
    said = {"type": "PodScheduled", "status": "False", "reason": reason, "message": "no room"}
    api.patch("Pod", pod, {"status": {"conditions": [said]}}, "status")


def add_head(api):
    metadata = {
        "name": "head",
        "labels": {"roost.io/cluster": "ours", "roost.io/role": "head"},
        "annotations": {volcano.GROUP_ANNOTATION: POD_GROUP, volcano.TASK_ANNOTATION: "headgroup"},
    }
    template = group("head", pod={"schedulerName": "volcano"})["template"]
    api.create({"kind": "Pod", "metadata": metadata} | template)


async def test_members_and_resources_follow_the_spec_together(api, provider_of):
    add_head(api)
    provider = provider_of(fixed(4))
    for workers in (4, 2):
        assert await kept(api, provider, fixed(workers)) == {
            "minMember": workers + 1,
            "minResources": {"cpu": str(workers + 1)},
            "minTaskMember": {"headgroup": 1, "w": workers},
            "queue": "team",
        }
    suspended = await kept(api, provider, fixed(2, suspend=True))
    assert suspended["minMember"] == 0
    assert not suspended.get("minResources")
    assert not suspended.get("minTaskMember")


async def test_the_head_counts_only_while_it_is_a_member(api, provider_of):
    def members():
        return api.get("PodGroup", POD_GROUP)["spec"]["minMember"]

    await (provider := provider_of(fixed(2))).reserve()
    assert members() == 2
    add_head(api)
    await listed(provider, lambda _: members() == 3)
    api.delete("Pod", "head")
    await listed(provider, lambda _: members() == 2)


async def test_queue_and_priority_follow_the_manifest(api, provider_of):
    workers = group("w", cpu="250m", limits={"memory": "1Ki"}, minReplicas=1, numOfHosts=2)
    labels = {"volcano.sh/queue-name": "other", "ray.io/priority-class-name": "high"}
    provider = provider_of(gang(workers))
    assert await kept(api, provider, gang(workers, labels=labels)) == {
        "minMember": 2,
        "minResources": {"cpu": "0.5", "memory": "2048"},
        "minTaskMember": {"w": 2},
        "queue": "other",
        "priorityClassName": "high",
    }
    spec = await kept(api, provider, gang(workers))
    assert (spec["queue"], spec.get("priorityClassName")) == ("team", None)
    assert api.get("PodGroup", POD_GROUP)["metadata"]["annotations"] == {"note": "kept"}
    provider.spec = spec_of(manifest(workers))
    await provider.reserve()
    assert api.list("PodGroup") == []


async def test_a_waiting_gang_says_what_it_lacks_and_outlasts_the_timeout(
    api, provider_of, monkeypatch
):
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    provider = provider_of(gang(group("w", minReplicas=1), group("gpu", minReplicas=1)))
    pods = {id: await launch(provider, id) for id in ("w-1", "w-2", "gpu-3")}
    for id, name in pods.items():
        refuse(api, name, "Schedulable" if id == "w-1" else "Unschedulable")
    said = {"type": "Unschedulable", "status": "True", "reason": "NotEnoughResources"}
    api.patch("PodGroup", POD_GROUP, {"status": {"conditions": [said | {"message": "1/3 tasks"}]}})
    words = "lacks 1 of the 1 pods of group gpu. Volcano says NotEnoughResources: 1/3 tasks"
    for id in pods:
        await seen(provider, Presence.UP, words, id)
    # Once the gang is met, a pod beyond its minimum is like any other.
    api.bind(pods["w-1"], api.lost_node)
    api.bind(pods["gpu-3"], api.lost_node)
    await exited(provider, "Unschedulable: no room", "w-2")


async def test_a_scheduler_that_is_not_there_is_named(provider_of, monkeypatch):
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    await launch(provider := provider_of(gang(group("w"))))
    await seen(provider, Presence.UP, "scheduler volcano has not looked at its pod")


async def test_a_gang_that_volcano_passes_over_names_its_queue(provider_of):
    await launch(provider := provider_of(fixed(1)))
    await seen(provider, Presence.UP, "see that it runs, and has the queue team")


async def test_a_pod_that_its_queue_has_no_room_for_fails(api, provider_of, monkeypatch):
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    refuse(api, await launch(provider := provider_of(gang(group("w")))), "Undetermined")
    await exited(provider, "Undetermined: no room")


async def test_a_gang_does_not_wait_for_workers_that_are_older_than_it(api, provider_of):
    provider = provider_of(manifest(group("w", minReplicas=2)))
    older = await launch(provider)
    spec = await kept(api, provider, gang(group("w", minReplicas=2)))
    assert (spec["minMember"], spec["minResources"]) == (1, {"cpu": "1"})
    api.delete("Pod", older)
    await listed(provider, lambda _: api.get("PodGroup", POD_GROUP)["spec"]["minMember"] == 2)


async def test_the_check_passes_a_webhook_that_wants_a_pods_group_to_exist(api, provider_of):
    def refused():
        with ignoring(422):
            add_head(api)
            api.delete("Pod", "head")
            return False
        return True

    api.refuse_pods(unless=f"!('{volcano.GROUP_ANNOTATION}' in object.metadata.annotations)")
    wait_until(refused, timeout_s=60)
    await provider_of(fixed(1)).check()
    assert api.list("PodGroup") == api.list("Pod") == []


async def test_another_clusters_pod_group_is_neither_changed_nor_deleted(api, provider_of):
    theirs, ours = provider_of(fixed(4), "theirs"), provider_of(fixed(1))
    await theirs.reserve()
    with pytest.raises(ProviderError, match="belongs to another cluster"):
        await ours.reserve()
    await ours.release()
    assert api.get("PodGroup", POD_GROUP)["spec"]["minMember"] == 4
    await provider_of(fixed(4), "theirs").release()
    assert api.list("PodGroup") == []


async def test_a_missing_crd_is_named(provider_of, monkeypatch):
    absent = calls.ObjectKind("podgroups", "absent.example.com/v1")
    for module in (calls, volcano):
        monkeypatch.setattr(module, "POD_GROUPS", absent)
    with pytest.raises(ProviderError, match="no PodGroup CRD: install Volcano"):
        await provider_of(fixed(1)).check()
