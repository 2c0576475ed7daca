"""Tests what the chart renders, and what it refuses."""

import base64
import json
import sys

import pytest
from ruamel.yaml import YAML

import roost
from roost_autoscaler.providers.kubernetes import names
from tests.infra.kubernetes.release import CHART, NAME, Helm, default_manifest

WORKLOADS = ("Deployment", "StatefulSet", "Job")
EVERYTHING = {
    "prices": "cpu: 1",
    "queues": "queues: {prod: {weight: 2}}",
    "pick": "roost",
    "image": {"repository": "example.test/roost", "tag": 7, "pullSecrets": ["registry"]},
    "existingSecret": "mine",
    "clusterId": "123",
    "tls": {"enabled": True},
    "head": {"port": 7000, "service": {"type": "NodePort", "annotations": {"a": "b"}}},
    "gcs": {"replicas": 3, "env": [{"name": "ROOST_HISTORY_DAYS", "value": "3"}]},
    "autoscaler": {"env": [{"name": "ROOST_UNSCHEDULABLE_PATIENCE_S", "value": "5"}]},
    "dashboard": {"url": "https://roost.example.test/a", "allowHosts": ["b.example.test"]},
    "redis": {"persistence": {"storageClass": "fast", "size": "1Gi"}},
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"operator": "Exists"}],
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "b"},
}


@pytest.fixture
def helm(tmp_path):
    return Helm(tmp_path)


@pytest.fixture
def no_pods(api):
    """Keep a release's pods from being made, as their images are not to be pulled."""
    api.add_quota("no-pods", {"pods": "0"})


def head_of(objects):
    return objects["Deployment", f"{NAME}-head"]["spec"]["template"]


def variables(objects, component):
    pod = objects["Deployment", f"{NAME}-{component}"]["spec"]["template"]["spec"]
    return {each["name"]: each for each in pod["containers"][0]["env"]}


def head_template(manifest):
    return manifest["spec"]["headGroupSpec"]["template"]


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_it_passes_lint(helm, values):
    done = helm.run("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout


def test_it_is_for_this_version_of_roost():
    assert YAML(typ="safe").load(CHART / "Chart.yaml")["appVersion"] == roost.__version__


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("7", {"redis": {"enabled": False}, "existingSecret": "mine"}),
        (f"a.{'long' * 12}", EVERYTHING),
    ],
)
@pytest.mark.usefixtures("no_pods")
def test_the_api_takes_it_under_any_name(api, tmp_path, name, values):
    helm = Helm(tmp_path, api.kubeconfig)
    done = helm.run("install", name, CHART, "--no-hooks", values=values)
    assert done.returncode == 0, done.stderr
    assert len(api.list("Deployment")) == 4
    for (kind, _), body in helm.render(None, name, api.namespace, **values).items():
        if kind == "Job":
            api.create(body)


@pytest.mark.usefixtures("no_pods")
def test_the_files_config_maps_are_installed_and_its_other_objects_named(api, tmp_path):
    def config_map(name, text):
        return {"kind": "ConfigMap", "metadata": {"name": name}, "data": {"a.py": text}}

    api.create(config_map("theirs", "kept"))
    helm, queue = Helm(tmp_path, api.kubeconfig), {"kind": "Queue", "metadata": {"name": "team"}}
    for text in ("first\n", "{{ second }}"):
        items = [default_manifest(), queue, config_map("code", text), config_map("theirs", text)]
        words = ("upgrade", "--install", NAME, CHART, "--no-hooks")
        words += ("--set=redis.persistence.storageClass=none",)
        done = helm.run(*words, manifest={"kind": "List", "items": items})
        assert "Queue team is not installed" in done.stdout, done.stderr
        found = [api.get("ConfigMap", name)["data"]["a.py"] for name in ("code", "theirs")]
        assert found == [text, "kept"]


def test_with_a_secret_of_your_own_it_renders_the_same_each_time(helm):
    objects = helm.render(**EVERYTHING)
    assert objects == helm.render(**EVERYTHING)
    assert "Secret" not in {kind for kind, _ in objects}


def test_releases_share_no_id_and_no_secret(helm):
    first, second = (helm.render(namespace=namespace) for namespace in "ab")
    assert (
        variables(first, "gcs")["ROOST_CLUSTER_ID"] != variables(second, "gcs")["ROOST_CLUSTER_ID"]
    )
    secrets = [value for each in (first, second) for value in each["Secret", NAME]["data"].values()]
    assert len(set(secrets)) == len(secrets) == 10
    del first["Secret", NAME]
    assert not any(base64.b64decode(each).decode() in str(first) for each in secrets)


def test_only_the_autoscaler_has_a_token_for_the_api(helm):
    pods = {n: o["spec"]["template"] for (kind, n), o in helm.render().items() if kind in WORKLOADS}
    trusted = [name for name, pod in pods.items() if pod["spec"]["automountServiceAccountToken"]]
    assert trusted == [f"{NAME}-autoscaler"]


def test_the_head_is_made_from_the_manifests_template(helm):
    manifest = default_manifest()
    template = head_template(manifest)
    template["metadata"] = {"labels": {"team": "a", "app.kubernetes.io/component": "mine"}}
    template["spec"] |= {
        "tolerations": [{"key": "head"}],
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirst",
        "securityContext": {"runAsNonRoot": False, "runAsUser": 0},
        "volumes": [{"name": "code", "emptyDir": {}}],
    }
    template["spec"]["containers"][0] |= {
        "args": ["ray start --head"],
        "env": [{"name": "MINE", "value": "{{ text }}"}],
        "volumeMounts": [{"name": "code", "mountPath": "/tmp"}],
        "resources": {"limits": {"cpu": 2, "memory": 8_000_000_000}},
    }
    template["spec"]["containers"].append(sidecar := {"name": "logs", "image": "shipper"})
    objects = helm.render(manifest, tolerations=[{"key": "all"}], nodeSelector={"pool": "a"})
    labels, pod = head_of(objects)["metadata"]["labels"], head_of(objects)["spec"]
    assert (labels["team"], labels["app.kubernetes.io/component"]) == ("a", "head")
    assert (pod["tolerations"], pod["nodeSelector"]) == ([{"key": "head"}], {"pool": "a"})
    assert pod["securityContext"].items() >= template["spec"]["securityContext"].items()
    assert pod["dnsPolicy"] == "ClusterFirstWithHostNet"
    head, second = pod["containers"]
    assert second == sidecar
    assert head["resources"] == {"limits": {"cpu": 2, "memory": 8_000_000_000}}
    assert "args" not in head
    assert "--host=$(POD_IP)" in head["command"]
    assert variables(objects, "head")["MINE"]["value"] == "{{ text }}"
    assert [m["name"] for m in head["volumeMounts"] if m["mountPath"] == "/tmp"] == ["code"]


def test_the_dashboard_takes_its_public_names_and_can_be_left_out(helm):
    pod = helm.render(**EVERYTHING)["Deployment", f"{NAME}-dashboard"]["spec"]["template"]["spec"]
    flags = {"--url=https://roost.example.test/a", "--allow-host=b.example.test"}
    assert flags <= set(pod["containers"][0]["command"])
    assert f"{NAME}-dashboard" not in {n for _, n in helm.render(dashboard={"enabled": False})}


def peers_of_redis(objects):
    policy = objects.get(("NetworkPolicy", f"{NAME}-redis"))
    return policy and policy["spec"]["ingress"][0]["from"]


@pytest.mark.parametrize(("config", "port"), [("", 8000), ("http_options: {port: 9000}", 9000)])
def test_a_ray_service_is_deployed_at_install_and_has_a_service(helm, config, port):
    manifest = default_manifest()
    spec = {"serveConfigV2": config, "rayClusterConfig": manifest["spec"]}
    objects = helm.render(manifest | {"kind": "RayService", "spec": spec})
    assert objects["Service", f"{NAME}-serve"]["spec"]["ports"][0]["targetPort"] == port
    job = objects["Job", f"{NAME}-apply"]
    assert "post-install" in job["metadata"]["annotations"]["helm.sh/hook"]
    env = job["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {"name": "ROOST_ADDRESS", "value": f"{NAME}-head:6380"} in env
    assert ("Service", f"{NAME}-serve") not in helm.render()


def test_only_the_clusters_own_pods_may_reach_redis(helm):
    def admitted(labels):
        return any(p["podSelector"]["matchLabels"].items() <= labels.items() for p in peers)

    def labels_in(objects):
        pods = (
            each["spec"]["template"] for (kind, _), each in objects.items() if kind in WORKLOADS
        )
        return [pod["metadata"]["labels"] for pod in pods]

    peers = peers_of_redis(ours := helm.render())
    worker = {names.CLUSTER_LABEL: variables(ours, "autoscaler")["ROOST_CLUSTER_ID"]["value"]}
    assert all(map(admitted, [worker, *labels_in(ours)]))
    assert not any(map(admitted, labels_in(helm.render(name="other"))))


def test_workers_on_the_hosts_network_are_not_shut_out_of_redis(helm):
    manifest, nodes = default_manifest(), {"ipBlock": {"cidr": "10.0.0.0/16"}}
    manifest["spec"]["workerGroupSpecs"][0]["template"]["spec"]["hostNetwork"] = True
    assert peers_of_redis(helm.render(manifest)) is None
    assert nodes in peers_of_redis(
        helm.render(manifest, redis={"networkPolicy": {"from": [nodes]}})
    )


def with_policy(**policy):
    manifest = default_manifest()
    manifest["spec"]["networkPolicy"] = policy
    return manifest


def rules_for(objects, labels, direction):
    """Return the rules of every policy that limits a pod in one direction, or None if none does."""
    found = None
    for (kind, _), policy in objects.items():
        if kind != "NetworkPolicy" or direction not in policy["spec"]["policyTypes"]:
            continue
        selector = policy["spec"]["podSelector"]
        left_out = any(
            labels.get(e["key"]) in e["values"] for e in selector.get("matchExpressions", ())
        )
        if selector["matchLabels"].items() <= labels.items() and not left_out:
            found = (found or []) + policy["spec"][direction.lower()]
    return found


@pytest.mark.parametrize("mode", [None, "DenyAll", "DenyAllIngress", "DenyAllEgress"])
def test_a_network_policy_lets_through_only_the_clusters_traffic_and_its_rules(helm, mode):
    def rules(port):
        return dict.fromkeys(("ingressRules", "egressRules"), ({"ports": [{"port": port}]},))

    def opened(labels, direction):
        if (found := rules_for(objects, labels, direction)) is None:
            return "all"
        own = [rule for rule in found if rule.keys() & {"from", "to"}]
        assert own
        assert all(rule.get("from", rule.get("to")) == peers_of_redis(objects) for rule in own)
        return [rule["ports"][0]["port"] for rule in found if rule not in own]

    def service(name):
        return objects["StatefulSet" if name == "redis" else "Deployment", f"{NAME}-{name}"]

    def worker(group):
        id = variables(objects, "autoscaler")["ROOST_CLUSTER_ID"]["value"]
        return {names.CLUSTER_LABEL: id, names.ROLE_LABEL: names.WORKER, names.GROUP_LABEL: group}

    groups = [{"groupName": "gpu"} | rules(3)]
    objects = helm.render(
        with_policy(mode=mode, head=rules(1), worker=rules(2), workerGroups=groups)
    )
    pods = {"cpu": worker("cpu"), "gpu": worker("gpu")}
    for name in ("head", "dashboard", "gcs", "autoscaler", "redis"):
        pods[name] = service(name)["spec"]["template"]["metadata"]["labels"]
    egress = {"head": [1], "cpu": [2], "gpu": [3]}
    ingress = egress | {"dashboard": [1], "gcs": [], "autoscaler": [], "redis": []}
    ingress = {"redis": []} if mode == "DenyAllEgress" else ingress
    egress = {} if mode == "DenyAllIngress" else egress
    for direction, limited in (("Ingress", ingress), ("Egress", egress)):
        found = {name: opened(labels, direction) for name, labels in pods.items()}
        assert found == dict.fromkeys(pods, "all") | limited


def test_a_network_policy_that_could_not_hold_is_refused(helm):
    manifest = with_policy()
    head_template(manifest)["spec"]["hostNetwork"] = True
    assert "cannot hold" in helm.run("template", NAME, CHART, manifest=manifest).stderr


@pytest.mark.parametrize("tls", [True, False])
def test_the_check_passes_a_manifest_only_with_the_protection_that_it_asks_for(helm, sandbox, tls):
    manifest = with_policy()
    manifest["spec"]["tlsOptions"] = {"enabled": True}
    sandbox.write("cluster.yaml", manifest)
    job = helm.render(manifest, tls={"enabled": tls})["Job", f"{NAME}-check"]
    arguments = job["spec"]["template"]["spec"]["containers"][0]["args"]
    step = (sys.executable, "-m", "roost_cli.containers.helm", "check")
    done = sandbox.run(*step, sandbox.folder, "absent", *arguments)
    assert (done.returncode, "asks for TLS" in done.stderr) == ((0, False) if tls else (2, True))


def in_a_job(cluster):
    job = {"kind": "RayJob", "spec": {"entrypoint": "true", "rayClusterSpec": cluster["spec"]}}
    return json.dumps(cluster | job).encode()


def test_a_rayjob_is_submitted_at_the_first_install(helm):
    def hooks(*manifest):
        job = helm.render(*manifest)["Job", f"{NAME}-apply"]
        return job["metadata"]["annotations"]["helm.sh/hook"].split(",")

    assert "post-install" in hooks(in_a_job(default_manifest()))
    assert "post-install" not in hooks()


def among_others(cluster):
    text = f"# A comment\n---\nkind: ConfigMap\n---\n{json.dumps(cluster)}\n---\n"
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def in_a_list(cluster):
    return json.dumps({"kind": "List", "items": [{"kind": "Service"}, cluster]}).encode()


@pytest.mark.parametrize("saved", [in_a_job, among_others, in_a_list])
def test_the_head_is_found_however_the_manifest_is_saved(helm, saved):
    objects = helm.render(content := saved(default_manifest()))
    assert head_of(objects) == head_of(helm.render(default_manifest()))
    files = objects["ConfigMap", f"{NAME}-cluster"]["binaryData"]
    assert base64.b64decode(files["cluster.yaml"]) == content


@pytest.mark.parametrize("pick", ["second", "2"])
def test_one_of_several_clusters_is_picked(helm, pick):
    second = default_manifest() | {"metadata": {"name": "second"}}
    head_template(second)["spec"]["nodeSelector"] = {"which": "second"}
    objects = helm.render({"kind": "List", "items": [default_manifest(), second]}, pick=pick)
    assert head_of(objects)["spec"]["nodeSelector"] == {"which": "second"}


def test_a_head_on_its_own_image_keeps_its_user_and_gets_its_kit_from_the_autoscaler(helm):
    manifest = default_manifest()
    head_template(manifest)["spec"] = {"containers": [{"name": "ray", "image": "rayproject/ray"}]}
    objects = helm.render(manifest)
    pod = head_of(objects)["spec"]
    (head,), (step,) = pod["containers"], pod["initContainers"]
    assert head["image"] == "rayproject/ray"
    assert "securityContext" not in pod.keys() | head.keys()
    assert step["securityContext"]["runAsUser"] == 10001
    assert "ROOST_NODE_IMAGE" not in variables(objects, "autoscaler")
    service = objects["Service", f"{NAME}-autoscaler"]["spec"]
    for component in ("head", "autoscaler"):
        address = variables(objects, component)["ROOST_KIT_ADDRESS"]["value"]
        assert address == f"{NAME}-autoscaler:{service['ports'][0]['port']}"
    for tag, selected in ((roost.__version__, True), ("earlier", False)):
        autoscaler = helm.render(image={"tag": tag})["Deployment", f"{NAME}-autoscaler"]
        labels = autoscaler["spec"]["template"]["metadata"]["labels"]
        assert (service["selector"].items() <= labels.items()) is selected


def test_applications_are_deployed_with_the_python_of_the_heads_own_image(helm):
    manifest, path = default_manifest(), {"name": "PATH", "value": "/opt/env/bin:/bin"}
    own = {"securityContext": {"runAsUser": 7}, "imagePullSecrets": [{"name": "team"}]}
    container = {"name": "ray", "image": "rayproject/ray:2.60.0-py312", "env": [path]}
    head_template(manifest)["spec"] = {"containers": [container], **own}
    spec = {"serveConfigV2": "applications: []", "rayClusterConfig": manifest["spec"]}
    serving, plain = (
        helm.render(each)["Job", f"{NAME}-apply"]["spec"]["template"]["spec"]
        for each in (manifest | {"kind": "RayService", "spec": spec}, manifest)
    )
    (step,) = serving["containers"]
    assert (step["image"], step["env"][-1]) == (container["image"], path)
    assert {key: serving[key] for key in own} == own
    assert plain["containers"][0]["image"] == serving["initContainers"][0]["image"] != step["image"]


def test_the_default_cluster_has_the_charts_image(helm):
    objects = helm.render(image={"repository": "example.test/roost", "tag": 7})
    files = objects["ConfigMap", f"{NAME}-cluster"]["binaryData"]
    (workers,) = YAML().load(base64.b64decode(files["cluster.yaml"]))["spec"]["workerGroupSpecs"]
    head, worker = (pod["spec"]["containers"][0] for pod in (head_of(objects), workers["template"]))
    assert head["image"] == worker["image"] == "example.test/roost:7"
    assert (head["command"][0], head["securityContext"]["readOnlyRootFilesystem"]) == (
        "roost",
        True,
    )


@pytest.mark.parametrize(
    ("manifest", "values", "words"),
    [
        (None, {"gcs": {"replica": 2}}, "replica"),
        (None, {"gcs": {"replicas": 0}}, "replicas"),
        (None, {"dashboard": {"url": "roost.example.test"}}, "url"),
        (None, {"clusterId": "Not a label"}, "clusterId"),
        (None, {"redis": {"enabled": False}}, "key redis-url"),
        (None, {"volcano": {"headJoinsGang": True}}, "needs a gang"),
        ({"kind": "Secret", "metadata": {"name": "key"}}, {}, "take the Secret key out"),
        ("kind: RayCluster".encode("utf-16"), {}, "save it as UTF-8"),
    ],
)
def test_bad_values_are_named(helm, manifest, values, words):
    done = helm.run("template", NAME, CHART, manifest=manifest, values=values)
    assert done.returncode != 0
    assert words in done.stderr


def test_a_password_that_would_break_the_url_is_refused_and_not_shown(helm, sandbox):
    pod = helm.render()["StatefulSet", f"{NAME}-redis"]["spec"]["template"]["spec"]
    done = sandbox.run(*pod["containers"][0]["command"], env={"PASSWORD": "p@ss/word"})
    assert done.returncode == 2
    assert "letters, digits" in done.stderr
    assert "p@ss" not in done.stderr


def with_head_memory(manifest):
    head_template(manifest)["spec"]["containers"][0]["resources"]["limits"]["memory"] = "2Gi"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m["metadata"].update(namespace="other"), "--namespace other"),
        (lambda m: m["metadata"].update(name="other"), "name cannot change"),
        (lambda m: m["spec"].clear(), "error"),
        (with_head_memory, "resources and labels of the head"),
    ],
)
def test_the_check_before_an_upgrade_names_what_cannot_be_applied(sandbox, change, words):
    change(manifest := default_manifest())
    sandbox.write("cluster.yaml", manifest)
    step = (sys.executable, "-m", "roost_cli.containers.helm", "check")
    done = sandbox.run(*step, sandbox.folder, CHART / "files", "ours")
    assert done.returncode == 2
    assert words in done.stderr


def test_queues_reach_the_gcs_and_each_step_of_an_upgrade(helm, sandbox):
    objects = helm.render(queues="queues: {prod: {wieght: 2}}")
    gcs = objects["Deployment", f"{NAME}-gcs"]["spec"]["template"]["spec"]["containers"][0]
    assert "--queues=/etc/roost/cluster/queues.yaml" in gcs["command"]
    copies = [each["binaryData"] for each in objects.values() if "binaryData" in each]
    assert copies == [copies[0]] * 3
    for name, content in copies[0].items():
        (sandbox.folder / name).write_bytes(base64.b64decode(content))
    step = (sys.executable, "-m", "roost_cli.containers.helm", "check")
    assert "wieght is not a known key" in sandbox.run(*step, sandbox.folder, "absent", "a").stderr


def test_the_check_names_an_image_that_lacks_the_extra(sandbox):
    without = "import sys; sys.modules['kubernetes_asyncio'] = None"
    script = f"{without}; from roost_cli.containers.helm import main; main()"
    done = sandbox.run(sys.executable, "-c", script, "check", CHART / "files", "absent", "ours")
    assert (done.returncode, "ROOST_EXTRAS=kubernetes" in done.stderr) == (2, True)
