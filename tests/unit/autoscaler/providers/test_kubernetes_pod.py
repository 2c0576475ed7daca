"""Tests the pod that an instance becomes."""

import json
import os
import re
import subprocess
from argparse import Namespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roost.config.kuberay.volcano import gang_metadata_of
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig
from roost_autoscaler.providers.kubernetes import names, schedulers, volcano
from roost_autoscaler.providers.kubernetes.options import Options, read_options
from roost_autoscaler.providers.kubernetes.pod import build_pod
from roost_raylet.command_line import preemption_grace_s
from tests.support.manifests import group, manifest, spec_of

JOIN_CONFIG = JoinConfig("head:1", {"token": b"secret", "ca.pem": b"roots"})


def pod_of(file, name="w", **options):
    launch = LaunchRequest("w-2", spec_of(file).types[name], "w-1", 1)
    return build_pod(launch, "ours", JOIN_CONFIG, Options(**options))


def container_of(container, **fields):
    return pod_of(manifest(group("w", container=container, **fields)))["spec"]["containers"][0]


def run(container, folder):
    """Run the container's command after expanding $(NAME), with a `python` that only echoes."""
    (folder / "python").write_text(
        '#!/bin/sh\n[ "$1" = -S ] && exec echo 3.11\nshift 2; printf "%s\\n" "$@"\n'
    )
    (folder / "python").chmod(0o755)
    words = [
        re.sub(r"\$\$|\$\(NAME\)", lambda found: "$" if found[0] == "$$" else "expanded", word)
        for word in container["command"] + container["args"]
    ]
    env = {"PATH": f"{folder}:{os.defpath}"}
    return subprocess.run(words, env=env, cwd=folder, text=True, capture_output=True, timeout=30)


@given(st.text(), st.text(), st.text())
def test_any_ids_give_valid_names_that_differ(cluster, one, other):
    assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", names.pod_name(cluster, one))
    assert re.fullmatch(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", names.label_value(one), re.ASCII)
    assert (names.pod_name(cluster, one) == names.pod_name(cluster, other)) == (one == other)
    assert (names.label_value(one) == names.label_value(other)) == (one == other)


def test_the_template_carries_over_but_cannot_unset_the_tag():
    workers = group("w", container={"env": [{"name": "A", "value": "1"}]}, labels={"zone": "a"})
    sidecar = {"name": "logs", "image": "logs", "command": ["ship"]}
    workers["template"]["spec"]["containers"].append(sidecar)
    workers["template"]["metadata"] = {"name": "x", "labels": {"a": "b", "roost.io/cluster": "x"}}
    pod = pod_of(manifest(workers), image="mine", pull_secrets=("registry",))
    assert pod["metadata"]["labels"] == {
        "a": "b",
        "zone": "a",
        "roost.io/cluster": "ours",
        "roost.io/role": "worker",
        "roost.io/group": "w",
        "roost.io/replica": "w-1",
        "roost.io/host-index": "1",
    }
    assert names.instance_of(pod, "ours") == "w-2"
    first, second = pod["spec"]["containers"]
    assert (first["image"], first["env"][0], second) == (
        "mine",
        {"name": "A", "value": "1"},
        sidecar,
    )
    assert pod["spec"]["restartPolicy"] == "Never"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]


@pytest.mark.parametrize(
    ("written", "before"),
    [
        ({}, []),
        ({"command": ["echo 123"], "args": ["$(NAME)"]}, ["123 expanded"]),
        ({"command": ["ray", "start", "--block"]}, []),
        ({"command": ["bash", "-euo", "pipefail", "-c"], "args": ["echo a  # note"]}, ["a"]),
        ({"command": ["bash", "-c", "--"], "args": ["echo a; $KUBERAY_GEN_RAY_START_CMD"]}, ["a"]),
        ({"command": ["sh", "-c", "ray stop -f && exec /opt/bin/ray start --address=$X"]}, []),
        ({"args": ["if true; then echo a; ray start; fi; echo b"]}, ["a"]),
    ],
)
def test_set_up_runs_first_and_then_one_raylet(tmp_path, written, before):
    done = run(container_of(written), tmp_path)
    started = ["start", "/opt/roost-kit", "roost_raylet"]
    assert done.stdout.splitlines()[: len(before) + 3] == [*before, *started]
    assert done.stdout.count("roost_raylet") == 1
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("script", ["(exit 7)", "set -e; (exit 7); ray start"])
def test_a_failed_set_up_starts_no_raylet(tmp_path, script):
    done = run(container_of({"command": ["sh", "-c", script]}), tmp_path)
    assert (done.returncode, done.stdout) == (7, "")


def test_neither_kubernetes_nor_the_shell_expands_a_users_name(tmp_path):
    name = "it's$(NAME)$$`id`$HOME"
    done = run(container_of({}, resources={name: "1"}), tmp_path)
    (flag,) = [line for line in done.stdout.splitlines() if line.startswith("--resources=")]
    assert name in json.loads(flag.removeprefix("--resources="))


def test_only_what_needs_ray_is_dropped():
    def runs(script):
        return {"exec": {"command": ["sh", "-c", script]}}

    container = container_of(
        {
            "livenessProbe": runs("wget -q localhost:52365/api/local_raylet_healthz"),
            "readinessProbe": {"httpGet": {"port": 8000}},
            "startupProbe": runs("nvidia-smi"),
            "lifecycle": {"preStop": runs("ray stop"), "postStart": runs("ls /home/ray")},
        }
    )
    assert [key for key in container if key.endswith("Probe")] == ["startupProbe"]
    assert container["lifecycle"] == {"postStart": runs("ls /home/ray")}
    mixed = container_of({"lifecycle": {"preStop": runs("ray stop && save")}})
    assert mixed["lifecycle"] == {"preStop": runs("true && save")}
    first = [{"name": "wait", "args": ["ray health-check"]}, {"name": "fetch", "args": ["git"]}]
    pod = pod_of(manifest(group("w", pod={"initContainers": first})))
    assert pod["spec"]["initContainers"] == [
        first[1] | {"terminationMessagePolicy": "FallbackToLogsOnError"}
    ]


def test_shared_memory_is_added_unless_the_template_has_it():
    pod = pod_of(manifest(group("w", limits={"memory": "2Gi"})))
    assert pod["spec"]["volumes"][-1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}
    mounts = container_of({"volumeMounts": [{"name": "own", "mountPath": "/dev/shm/"}]})
    assert [each["name"] for each in mounts["volumeMounts"] if "shm" in each["mountPath"]] == [
        "own"
    ]


def test_the_command_is_not_mounted_inside_a_volume_of_the_templates():
    def paths(**container):
        return [each["mountPath"] for each in container_of(container)["volumeMounts"]]

    assert "/usr/local/bin/roost" in paths()
    own = [{"name": "own", "mountPath": "/usr/local/"}]
    assert "/usr/local/bin/roost" not in paths(volumeMounts=own)


@pytest.mark.parametrize(
    ("written", "policy"),
    [(None, "ClusterFirstWithHostNet"), ("ClusterFirst", "ClusterFirstWithHostNet"), ("None",) * 2],
)
def test_a_pod_on_the_hosts_network_can_resolve_services(written, policy):
    pod = pod_of(manifest(group("w", pod={"hostNetwork": True, "dnsPolicy": written})))
    assert pod["spec"]["dnsPolicy"] == policy


@pytest.mark.parametrize(
    ("grace_s", "own", "drain_s"),
    [(600, None, 595), (2, None, 0), (10**6, None, 86_400), (600, "7", 7), (None, None, 25)],
)
def test_a_raylet_drains_for_as_long_as_its_pod_is_given(monkeypatch, grace_s, own, drain_s):
    env = [{"name": "ROOST_PREEMPTION_GRACE", "value": own}] if own else []
    workers = group("w", container={"env": env}, pod={"terminationGracePeriodSeconds": grace_s})
    for variable in pod_of(manifest(workers))["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    assert preemption_grace_s(Namespace(preemption_grace=None)) == drain_s


def test_helm_values_and_legacy_pod_types_make_pods():
    values = {"worker": {"groupName": "w", "nodeSelector": {"pool": "a"}}}
    sizes = {"CPU": 2, "GPU": 1, "memory": "1G", "maxWorkers": 1, "nodeSelector": {"pool": "a"}}
    legacy = {"image": "old", "podTypes": {"rayHeadType": {"CPU": 1}, "w": sizes}}
    for file in (values, legacy):
        assert pod_of(file)["spec"]["nodeSelector"] == {"pool": "a"}
    (container,) = pod_of(legacy)["spec"]["containers"]
    assert container["image"] == "old"
    assert container["resources"]["limits"] == {"cpu": "2", "memory": "1G", "nvidia.com/gpu": "1"}


@pytest.mark.parametrize(
    ("workers", "words"),
    [
        (group("w", container={"image": None}), "names no image.*ROOST_NODE_IMAGE"),
        (group("w", pod={"volumes": {"name": "a"}}), "template of group w"),
    ],
)
def test_a_template_that_can_make_no_pod_is_named(workers, words):
    with pytest.raises(ProviderError, match=words):
        pod_of(manifest(workers))


@pytest.mark.parametrize(
    ("variable", "value"),
    [("ROOST_NODE_OWNER", "apps/v1/Deployment/a"), ("ROOST_UNSCHEDULABLE_PATIENCE_S", "1m")],
)
def test_a_bad_option_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ProviderError, match=f"{variable} is '{value}'"):
        read_options()


def test_a_pod_joins_its_gang_and_another_schedulers_cluster_has_none():
    labels = {"volcano.sh/queue-name": "team", "ray.io/priority-class-name": "high"}
    file = manifest(group("w"), metadata={"labels": labels | {"other": "label"}})
    volcano.join(pod := pod_of(file), gang_metadata_of(spec_of(file)), "w")
    assert pod["metadata"]["labels"].items() >= labels.items()
    assert "other" not in pod["metadata"]["labels"]
    assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == "ray-demo-pg"
    assert pod["metadata"]["annotations"]["volcano.sh/task-spec"] == "w"
    assert (pod["spec"]["schedulerName"], pod["spec"]["priorityClassName"]) == ("volcano", "high")
    elsewhere = {"labels": labels | {"ray.io/scheduler-name": "yunikorn"}}
    assert gang_metadata_of(spec_of(manifest(metadata=elsewhere))) is None


def test_templates_ask_for_a_gang_if_all_name_volcano_and_arrange_nothing_themselves():
    def asks(*groups, **fields):
        return gang_metadata_of(spec_of(manifest(*groups, **fields))) is not None

    first, second = (group(name, pod={"schedulerName": "volcano"}) for name in "ab")
    assert asks(first, second)
    assert not asks(first, group("c"))
    assert not asks(first, metadata={"labels": {"ray.io/scheduler-name": "default-scheduler"}})
    for key in ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/queue-name"):
        second["template"]["metadata"] = {"annotations": {key: "mine"}}
        assert not asks(first, second)


@pytest.mark.parametrize(
    ("labels", "scheduler", "more"),
    [
        ({}, None, {}),
        ({"kueue.x-k8s.io/queue-name": "a", "kueue.x-k8s.io/priority-class": "b"}, None, {}),
        ({"kai.scheduler/queue": "a"}, "kai-scheduler", {}),
        ({"yunikorn.apache.org/app-id": "b"}, "yunikorn", {"applicationId": "b"}),
        ({"yunikorn.apache.org/queue": "root.a"}, "yunikorn", {"queue": "root.a"}),
        ({"scheduling.x-k8s.io/pod-group": "a"}, "scheduler-plugins-scheduler", {}),
    ],
)
def test_a_pod_gets_the_manifests_queue_and_that_queues_scheduler(labels, scheduler, more):
    file = manifest(group("w"), metadata={"labels": labels | {"other": "label"}})
    schedulers.assign(pod := pod_of(file), spec_of(file))
    passed = {k: v for k, v in pod["metadata"]["labels"].items() if not k.startswith("roost.io/")}
    assert (passed, pod["spec"].get("schedulerName")) == (labels | more, scheduler)


@pytest.mark.parametrize(
    ("named", "scheduler"),
    [("scheduler-plugins", "scheduler-plugins-scheduler"), ("ours", "ours"), ("default", None)],
)
def test_a_scheduler_that_the_manifest_names_comes_before_that_of_its_queue(named, scheduler):
    labels = {"ray.io/scheduler-name": named, "kai.scheduler/queue": "a"}
    file = manifest(group("w"), metadata={"labels": labels})
    schedulers.assign(pod := pod_of(file), spec_of(file))
    assert pod["spec"].get("schedulerName") == scheduler


@pytest.mark.parametrize(("kind", "controls"), [("Deployment", True), ("StatefulSet", False)])
def test_an_owner_is_a_pods_controller_unless_it_would_disown_the_pod(kind, controls):
    pod = pod_of(manifest(group("w")), owner={"kind": kind})
    assert pod["metadata"]["ownerReferences"] == [{"kind": kind, "controller": controls}]
