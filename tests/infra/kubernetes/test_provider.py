"""Tests the Kubernetes provider, against a real API server, scheduler and kubelet."""

# ruff: noqa: F811
import asyncio
import json
import random
from urllib.parse import urlsplit

import pytest

from roost.core.autoscale.reconcile import Presence
from roost.internal.causes_pb2 import Cause
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes import api as calls
from roost_autoscaler.providers.kubernetes import credentials, names, pending
from roost_autoscaler.providers.kubernetes import provider as provider_module
from tests.infra.kubernetes.pods import IDLE, IMAGE, group, unplaced
from tests.infra.kubernetes.providers import (  # noqa: F401
    SECRET_TOKEN,
    exited,
    idling,
    launch,
    provider_of,
    proxy,
    seen,
)
from tests.support.manifests import manifest
from tests.support.providers.contract import ProviderContract, Rig, listed
from tests.support.waiting import wait_until

IDLING = manifest(group("w", container=IDLE))
REGISTRY = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(429 if "busy" in self.path else 404)
    do_HEAD = do_GET
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
POD_VERBS = ["create", "get", "list", "watch", "delete"]


def rule(resource, verbs):
    return {"apiGroups": [""], "resources": [resource], "verbs": verbs}


def add_event(api, pod, reason, message, second):
    about = {"kind": "Pod", "namespace": api.namespace, "name": pod}
    about["uid"] = api.get("Pod", pod)["metadata"]["uid"]
    event = {"kind": "Event", "metadata": {"generateName": "e-"}, "involvedObject": about}
    said = {"reason": reason, "message": message, "type": "Normal"}
    api.create(event | said | {"lastTimestamp": f"2100-01-01T00:00:{second:02}Z"})


class TestContract(ProviderContract):
    @pytest.fixture
    def rig(self, api, provider_of):
        async def crash(instance_id):
            await idling(api, name := names.pod_name("ours", instance_id))
            api.exec(name, "sh", "-c", "kill -USR1 1")

        node_type = provider_of(IDLING).spec.types["w"]
        return Rig(
            lambda name: provider_of(IDLING, name), node_type, crash, lambda: len(api.list("Pod"))
        )


async def test_a_pod_has_its_templates_parts_and_no_secret(api, provider_of):
    placement = {
        "nodeSelector": {"pool": "a"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "volumes": [{"name": "data", "emptyDir": {}}],
    }
    provider = provider_of(manifest(group("w", pod=placement)))
    pod = api.get("Pod", await launch(provider))
    assert pod["spec"]["nodeSelector"] == {"pool": "a"}
    assert placement["tolerations"][0] in pod["spec"]["tolerations"]
    assert placement["volumes"][0] in pod["spec"]["volumes"]
    assert SECRET_TOKEN not in json.dumps(pod)
    assert [list(secret["data"]) for secret in api.list("Secret")] == [["token"]]
    await provider.release()
    assert api.list("Secret") == []


async def test_a_terminating_pod_still_counts(api, provider_of):
    api.bind(name := await launch(provider := provider_of()), api.lost_node)
    await provider.terminate("w-1")
    assert api.get("Pod", name)["metadata"]["deletionTimestamp"]
    assert "w-1" in await provider_of().instances()
    api.delete("Pod", name, grace_s=0)
    await listed(provider, lambda found: not found)


async def test_a_pod_that_only_has_an_instances_name_is_left_alone(api, provider_of):
    name, provider = names.pod_name("ours", "w-1"), provider_of()
    api.create({"kind": "Pod", "metadata": {"name": name}} | unplaced("w")["template"])
    with pytest.raises(ProviderError, match="already exists"):
        await launch(provider)
    await provider.terminate("w-1")
    assert "deletionTimestamp" not in api.get("Pod", name)["metadata"]


async def test_pods_go_with_their_owner(api, provider_of, monkeypatch):
    monkeypatch.setenv("ROOST_NODE_OWNER", "v1/ConfigMap/release")
    with pytest.raises(ProviderError, match="ROOST_NODE_OWNER names ConfigMap release"):
        await provider_of().check()
    api.create({"kind": "ConfigMap", "metadata": {"name": "release"}})
    await launch(provider_of())
    api.delete("ConfigMap", "release")
    wait_until(lambda: not api.list("Pod") and not api.list("Secret"), timeout_s=60)


async def test_an_unschedulable_pod_says_so_at_once_and_fails_after_the_timeout(
    api, provider_of, monkeypatch
):
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "600")
    await launch(provider := provider_of(manifest(group("w", cpu="9999", request="9999"))))
    await seen(provider, Presence.UP, "Insufficient cpu")
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    await provider.reserve()
    await exited(provider, "Insufficient cpu")


async def test_pods_wait_while_a_node_is_being_added_for_one_of_them(api, provider_of, monkeypatch):
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    monkeypatch.setattr(pending, "EVENTS_AGAIN_S", 0.1)
    name = await launch(provider := provider_of())
    add_event(api, name, "TriggeredScaleUp", "pod triggered scale-up", second=1)
    await seen(provider, Presence.UP, "TriggeredScaleUp: pod triggered scale-up")
    # The Cluster Autoscaler says nothing of a later pod that fits the same node.
    await launch(provider, "w-2")
    await seen(provider, Presence.UP, "Unschedulable", "w-2")
    add_event(api, name, "NotTriggerScaleUp", "1 max node group size reached", second=2)
    await exited(provider, "max node group size reached")
    await exited(provider, "Unschedulable", "w-2")


async def test_a_pull_fails_the_launch_only_if_it_cannot_work(api, provider_of):
    # The node's own loopback is the one place that a runtime pulls from without TLS.
    port = random.randrange(20_000, 30_000)
    registry = {"image": IMAGE, "command": ["python", "-c", REGISTRY, str(port)]}
    beside = {"nodeName": api.node()}
    api.serve("registry", port, registry, hostNetwork=True, **beside)
    groups = [
        group(name, {"image": f"127.0.0.1:{port}/{name}:1"}, pod=beside)
        for name in ("busy", "absent")
    ]
    provider = provider_of(manifest(*groups))
    for id in ("busy-1", "absent-2"):
        await launch(provider, id)
    await exited(provider, "not found. Check the image's name", "absent-2")
    await seen(provider, Presence.UP, "429 Too Many Requests", "busy-1")


async def test_a_failed_init_container_has_its_output_shown(provider_of):
    script = """echo fetching the model; echo '{"error": "no such bucket"}' >&2; exit 4"""
    first = [{"name": "fetch", "image": IMAGE, "command": ["sh", "-c", script]}]
    await launch(provider := provider_of(manifest(group("w", pod={"initContainers": first}))))
    found = await exited(provider, "init container fetch exited with status 4: ")
    assert "fetching the model" in found.detail
    assert "no such bucket" in found.detail


async def test_a_sidecar_that_keeps_the_raylet_from_starting_has_its_output_shown(provider_of):
    sidecar = {"name": "proxy", "image": IMAGE, "command": ["sh", "-c", "echo no key; exit 5"]}
    sidecar |= {"restartPolicy": "Always", "startupProbe": {"tcpSocket": {"port": 1}}}
    await launch(provider := provider_of(manifest(group("w", pod={"initContainers": [sidecar]}))))
    await seen(provider, Presence.UP, "init container proxy exited with status 5: no key")


@pytest.mark.parametrize("owner", ["", "v1/ConfigMap/kube-root-ca.crt"])
async def test_kubectl_drains_a_worker_without_force(api, provider_of, monkeypatch, owner):
    monkeypatch.setenv("ROOST_NODE_OWNER", owner)
    workers = group("w", IDLE, pod={"nodeName": api.node()}, labels={"test": api.namespace})
    name = await launch(provider_of(manifest(workers)))
    options = ("--dry-run=client", "--delete-emptydir-data", f"--pod-selector=test={api.namespace}")
    done = api.kubectl("drain", api.node(), *options)
    assert (done.returncode, name in done.stdout) == (0, True), done.stdout + done.stderr


async def test_a_pod_waits_for_the_scheduler_of_its_queue(api, provider_of, monkeypatch):
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    labels, annotations = {"yunikorn.apache.org/queue": "root.a"}, {"yunikorn.apache.org/x": "a b"}
    metadata = {"labels": labels, "annotations": annotations}
    name = await launch(provider := provider_of(manifest(group("w"), metadata=metadata)))
    await seen(provider, Presence.UP, "scheduler yunikorn has not looked at its pod")
    found = api.get("Pod", name)["metadata"]
    assert all(found[part].items() >= given.items() for part, given in metadata.items())


@pytest.mark.parametrize(
    ("asked", "words"),
    [({"tlsOptions": {"enabled": True}}, "asks for TLS"), ({"networkPolicy": {}}, "Helm chart")],
)
async def test_no_pod_is_made_with_less_protection_than_was_asked(
    api, provider_of, monkeypatch, asked, words
):
    provider = provider_of(manifest(unplaced("w"), **asked))
    monkeypatch.setenv("ROOST_HOME", str(provider.context.state_dir.path))
    with pytest.raises(ProviderError, match=words):
        await launch(provider)
    assert api.list("Pod") == []


async def test_a_volume_that_will_not_mount_is_named(api, provider_of, monkeypatch):
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    monkeypatch.setattr(pending, "EVENTS_AGAIN_S", 0.5)
    mount = {"volumeMounts": [{"name": "code", "mountPath": "/code"}]}
    volume = {"volumes": [{"name": "code", "configMap": {"name": "code"}}]}
    await launch(provider := provider_of(manifest(group("w", container=mount, pod=volume))))
    found = await seen(provider, Presence.UP, 'configmap "code" not found')
    assert found.detail.startswith("FailedMount: ")


async def test_an_image_without_python_says_so(api, provider_of):
    without = {"command": ["/bin/sh", "-c", "PATH=/nowhere"]}
    await launch(provider := provider_of(manifest(group("w", container=without))))
    assert (await exited(provider, "")).cause.code == Cause.NO_PYTHON


async def test_a_sidecar_does_not_hide_the_end_of_the_raylet(api, provider_of):
    workers = group("w", container={"command": ["echo no disk >&2; exit 3"]})
    workers["template"]["spec"]["containers"].append({"name": "logs", "image": IMAGE} | IDLE)
    await launch(provider := provider_of(manifest(workers)))
    await exited(provider, "container ray-worker exited with status 3: no disk")


async def test_an_oom_kill_is_named(provider_of):
    greedy = {"command": ["sh", "-c", "exec python -c 'b\"x\" * 2**30'"]}
    workers = group("w", container=greedy, limits={"memory": "128Mi"})
    await launch(provider := provider_of(manifest(workers)))
    assert (await exited(provider, "OOMKilled")).evicted


async def test_a_pod_that_its_kubelet_turns_away_has_the_kubelets_words(api, provider_of):
    workers = group("w", cpu="9999", request="9999", pod={"nodeName": api.node()})
    await launch(provider := provider_of(manifest(workers)))
    assert (await exited(provider, "OutOfcpu: ")).evicted


async def test_the_words_of_an_eviction_outlast_its_pod(api, provider_of):
    await idling(api, name := await launch(provider := provider_of(IDLING)))
    await provider.instances()
    api.evict(name)
    await asyncio.to_thread(wait_until, lambda: not api.get("Pod", name))
    assert (await exited(provider, "EvictionByEvictionAPI")).evicted
    await provider.terminate("w-1")
    await listed(provider, lambda found: not found)


async def test_a_full_quota_refuses_a_new_pod_but_not_a_repeated_launch(api, provider_of):
    api.add_quota("team", {"pods": "1"})
    await launch(provider := provider_of())
    await launch(provider)
    await provider.check()
    with pytest.raises(ProviderError, match=r"exceeded quota: team.*Raise that ResourceQuota"):
        await launch(provider, "w-2")


async def test_every_page_is_listed(provider_of, monkeypatch):
    monkeypatch.setattr(calls, "PAGE_SIZE", 2)
    first, ids = provider_of(), {f"w-{n}" for n in range(5)}
    for id in ids:
        await launch(first, id)
    assert (await provider_of().instances()).keys() == ids


async def test_after_an_expired_watch_the_pods_are_listed_again(provider_of, monkeypatch):
    await launch(other := provider_of())
    watch, codes = calls.KubernetesApi.watch, []

    async def recorded(changes):
        async for change in changes:
            codes.append(change["object"].get("code"))
            yield change

    async def from_long_ago(self, *_, **__):
        monkeypatch.setattr(calls.KubernetesApi, "watch", watch)
        # Only a second list can show this one.
        await launch(other, "w-2")
        # A server this new still has every change to pods, so it would accept an old version for
        # them. It has none from before this CRD was created.
        return recorded(await watch(self, calls.POD_GROUPS, "1"))

    monkeypatch.setattr(calls.KubernetesApi, "watch", from_long_ago)
    await listed(provider_of(), lambda found: found.keys() == {"w-1", "w-2"})
    assert codes == [410]


async def test_a_watch_that_has_died_in_silence_is_replaced(provider_of, proxy, monkeypatch):
    monkeypatch.setattr(calls, "WATCH_S", 2)
    monkeypatch.setattr(calls, "WATCH_MARGIN_S", 6)
    await (other := provider_of()).reserve()
    monkeypatch.setenv("KUBECONFIG", str(proxy.kubeconfig))
    provider = provider_of()
    credentials.unpin(provider.context)
    assert await provider.instances() == {}
    assert proxy.connections
    proxy.silence()
    await launch(other)
    await listed(provider, lambda found: "w-1" in found)


@pytest.mark.parametrize("verb", POD_VERBS)
async def test_a_denied_verb_is_named_before_the_cluster_starts(
    api, provider_of, monkeypatch, verb
):
    rules = [rule("pods", [each for each in POD_VERBS if each != verb])]
    monkeypatch.setenv("KUBECONFIG", str(api.add_account("limited", rules)))
    monkeypatch.setenv("ROOST_NODE_SECRET", "given")
    with pytest.raises(ProviderError, match=f"Grant {verb} on pods in namespace {api.namespace}"):
        await provider_of().check()


async def test_a_service_account_needs_only_pods(api, provider_of, monkeypatch, tmp_path):
    api.add_account("least", [rule("pods", POD_VERBS)])
    (tmp_path / "token").write_text(api.token_of("least"))
    (tmp_path / "ca.crt").write_bytes(api.control_plane.ca.read_bytes())
    (tmp_path / "namespace").write_text(api.namespace)
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG")
    server = urlsplit(api.control_plane.url)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", server.hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port or 443))
    monkeypatch.setenv("ROOST_NODE_SECRET", "given")
    monkeypatch.setenv("ROOST_UNSCHEDULABLE_PATIENCE_S", "0")
    await (provider := provider_of()).check()
    await launch(provider)
    await exited(provider, "Unschedulable")
    await provider.terminate("w-1")
    await provider.release()
    assert api.list("Pod") == []


async def test_a_token_that_is_refused_is_named_and_read_again(api, provider_of, monkeypatch):
    path = api.kubeconfig.with_name("expiring")
    monkeypatch.setenv("KUBECONFIG", str(path))
    api.control_plane.write_kubeconfig(path, api.namespace, "expired")
    with pytest.raises(ProviderError, match=r"\(401\).*Renew the credentials of context test"):
        await launch(provider := provider_of())
    path.write_text(api.kubeconfig.read_text())
    assert api.get("Pod", await launch(provider))


async def test_pods_are_still_found_after_a_change_of_context(api, provider_of, monkeypatch):
    await launch(provider_of())
    api.control_plane.write_kubeconfig(api.kubeconfig, f"{api.namespace}-other")
    assert "w-1" in await provider_of().instances()
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig.rename(api.kubeconfig.with_name("moved"))))
    assert "w-1" in await provider_of().instances()


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (manifest(group("w"), metadata={"namespace": "absent"}), "kubectl create namespace absent"),
        (manifest(group("w", pod={"dnsPolicy": "Odd"})), r"group w: .*422.*dnsPolicy.*template"),
        (
            manifest(group("w", pod={"toleration": []})),
            r'group w: .*unknown field "spec.toleration"',
        ),
        (manifest(group("w", pod={"serviceAccountName": "absent"})), "absent.* not found"),
    ],
)
async def test_check_finds_what_would_stop_every_launch(api, provider_of, file, words):
    with pytest.raises(ProviderError, match=words):
        await provider_of(file).check()
    assert api.list("Pod") == api.list("Secret") == []


async def test_a_pod_that_is_stuck_terminating_says_how_to_free_it(api, provider_of, monkeypatch):
    api.bind(name := await launch(provider := provider_of()), api.lost_node)
    for _ in range(2):
        await provider.terminate("w-1")
    monkeypatch.setattr(provider_module, "STUCK_AFTER_S", -60)
    with pytest.raises(ProviderError, match=f"node lost.*kubectl delete pod {name} .* --force"):
        await provider.terminate("w-1")
