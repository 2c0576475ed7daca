"""Renders the Helm chart, or installs it in a test's namespace."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.infra.kubernetes.api import NAMESPACE_PREFIX, is_ready
from tests.infra.kubernetes.pods import IMAGE, required
from tests.support.waiting import wait_until

CHART = Path(__file__).parents[3] / "deploy" / "helm" / "roost"
NAME = "roost"
HEAD_PORT = 6380
TIMEOUT_S = 300
# Each pod that a test can do without saves a start and its probes.
FEW = {"gcs": {"replicas": 1}, "dashboard": {"enabled": False}}


def default_manifest():
    return YAML(typ="safe").load(CHART / "files" / "cluster.yaml")


def small_manifest(idle_s=1, image=IMAGE, **group):
    """Return the chart's own manifest, on this image, with workers that request little."""
    found = default_manifest()
    spec = found["spec"]
    spec["autoscalerOptions"] = {"idleTimeoutSeconds": idle_s}
    (workers,) = spec["workerGroupSpecs"]
    workers |= group
    for each in (spec["headGroupSpec"], workers):
        each["template"]["spec"]["containers"][0]["image"] = image
    workers["template"]["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "100m"}
    return found


def eventually(condition):
    return wait_until(condition, TIMEOUT_S, 0.5)


class Helm:
    """Runs `helm` in one folder. With no kubeconfig, it can only render."""

    def __init__(self, folder, kubeconfig=None):
        if (program := shutil.which("helm")) is None:
            pytest.skip("helm is not on PATH")
        self._program, self._folder = program, folder
        self._env = {"HOME": str(folder), "KUBECONFIG": str(kubeconfig or folder / "none")}

    def run(self, *words, manifest=None, values=None):
        """Run `helm`.

        `manifest` becomes the chart's cluster file, and is a dict or a file's bytes.
        """
        words = list(map(str, words))
        if manifest:
            content = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
            (self._folder / "manifest.yaml").write_bytes(content)
            words.append("--set-file=cluster=manifest.yaml")
        if values:
            (self._folder / "values.json").write_text(json.dumps(values))
            words.append("--values=values.json")
        options = {"cwd": self._folder, "env": self._env, "timeout": TIMEOUT_S}
        return subprocess.run([self._program, *words], capture_output=True, text=True, **options)

    def render(self, manifest=None, name=NAME, namespace="default", **values):
        """Return the chart's objects by kind and name."""
        words = ("template", name, CHART, "--namespace", namespace)
        done = self.run(*words, manifest=manifest, values=values)
        assert done.returncode == 0, done.stderr
        objects = filter(None, YAML(typ="safe").load_all(done.stdout))
        return {(each["kind"], each["metadata"]["name"]): each for each in objects}


class Release:
    """The chart, installed in a namespace that enforces the restricted Pod Security Standard."""

    def __init__(self, api, folder):
        self._api, self.helm = api, Helm(folder, api.kubeconfig)
        self._redis_image = required("TEST_REDIS_IMAGE")
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.patch("Namespace", api.namespace, {"metadata": {"labels": restricted}})
        # A cluster with no provisioner has few volumes, and keeps each for the claim that it had.
        for volume in api.list("PersistentVolume"):
            ours = (
                volume["spec"].get("claimRef", {}).get("namespace", "").startswith(NAMESPACE_PREFIX)
            )
            kept = volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
            if ours and kept and volume["status"]["phase"] == "Released":
                api.patch(
                    "PersistentVolume", volume["metadata"]["name"], {"spec": {"claimRef": None}}
                )

    def attempt(self, manifest, **values):
        """Install or upgrade the release, and return Helm's result even if it failed."""
        repository, _, tag = IMAGE.rpartition(":")
        values["image"] = {"repository": repository, "tag": tag}
        values["redis"] = {"image": self._redis_image} | values.get("redis", {})
        return self.helm.run("upgrade", "--install", NAME, CHART, manifest=manifest, values=values)

    def deploy(self, manifest, **values):
        done = self.attempt(manifest, **values)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pods(self, component):
        return self._api.list("Pod", labelSelector=f"app.kubernetes.io/component={component}")

    def ready(self, component, count=1):
        """Wait until `count` pods of the component pass their probes, and return their names."""

        def names():
            found = [pod["metadata"]["name"] for pod in self.pods(component) if is_ready(pod)]
            return found if len(found) == count else None

        return eventually(names)

    def workers(self):
        return self._api.list("Pod", labelSelector="roost.io/role=worker")

    def exec(self, *command, **options):
        """Run a command in the head's container."""
        return self._api.exec(self.ready("head")[0], *command, **options)

    def roost(self, *arguments):
        done = self.exec("roost", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, command):
        return json.loads(self.roost(command, "--json"))
