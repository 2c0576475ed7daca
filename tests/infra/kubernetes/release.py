"""Renders the Helm chart, or installs it on the test's control plane."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from roost_supervisor.redis_server import find_program
from tests.infra.kubernetes.control_plane import free_ports
from tests.support.waiting import wait_until

CHART = Path(__file__).parents[3] / "deploy" / "helm" / "roost"
NAME = "roost"
TIMEOUT_S = 120


def default_manifest():
    return YAML(typ="safe").load(CHART / "files" / "cluster.yaml")


class Helm:
    """Runs `helm` in one folder. With no kubeconfig, it can only render."""

    def __init__(self, folder, kubeconfig=None):
        if (program := shutil.which("helm")) is None:
            pytest.skip("helm is not on PATH. Run scripts/install-kubernetes.sh")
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

    def __init__(self, api, kubelet, folder):
        (kubelet.programs / "redis-server").symlink_to(find_program())
        self._api, self._kubelet, self.helm = api, kubelet, Helm(folder, api.kubeconfig)
        # These two listen on every address, so their ports are this whole machine's.
        self.port, self.dashboard_port = free_ports(2)
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.patch("Namespace", api.namespace, {"metadata": {"labels": restricted}})
        api.add_node("node")
        volume = {"capacity": {"storage": "8Gi"}, "accessModes": ["ReadWriteOnce"]}
        volume |= {"hostPath": {"path": "/unused"}}
        volume |= {"claimRef": {"namespace": api.namespace, "name": f"{NAME}-redis"}}
        api.create(
            {"kind": "PersistentVolume", "metadata": {"name": api.namespace}, "spec": volume}
        )

    def attempt(self, manifest=None, **values):
        """Install or upgrade the release, and return Helm's result even if it failed."""
        values["head"] = {"port": self.port}
        values["dashboard"] = {"port": self.dashboard_port}
        return self.helm.run("upgrade", "--install", NAME, CHART, manifest=manifest, values=values)

    def deploy(self, manifest=None, **values):
        done = self.attempt(manifest, **values)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pods(self, component):
        return self._api.list("Pod", labelSelector=f"app.kubernetes.io/component={component}")

    def ready(self, component, count=1):
        """Wait until `count` pods of the component pass their probes, and return their names."""

        def names():
            found = [pod["metadata"]["name"] for pod in self.pods(component) if _is_ready(pod)]
            return found if len(found) == count else None

        return wait_until(names, TIMEOUT_S, 0.2)

    def workers(self):
        return self._api.list("Pod", labelSelector="roost.io/role=worker")

    def exec(self, *command):
        """Run a command in the head's container, as `kubectl exec` would."""
        return self._kubelet.exec(self.ready("head")[0], *command)

    def roost(self, *arguments):
        done = self.exec("roost", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, command):
        return json.loads(self.roost(command, "--json"))


def _is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
