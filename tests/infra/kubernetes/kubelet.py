"""A small kubelet for every node: it runs a namespace's bound pods as local processes.

Pods share this machine's network, each with a loopback address of its own. A Service's name
resolves straight to one of its pods. No limit is enforced.
"""

import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.infra.kubernetes.api import ignoring
from tests.infra.kubernetes.container import Container, timestamp
from tests.infra.kubernetes.inputs import Missing, Volume, environment

_POLL_S = 0.15
_VOLUME_REFRESH_S = 2.0
# What an image would hold, so that a volume at /tmp or /home does not hide it.
_IMAGE = {Path(__file__).parents[3], Path(sys.prefix), Path(sys.base_prefix)}


class Kubelet:
    """A thread that polls the API for bound pods, runs them, and reports their status."""

    def __init__(self, api, folder):
        self.api, self.folder = api, folder
        # Images that no registry has.
        self.unpullable = set()
        self.services = {}
        # On every container's PATH.
        self.programs = folder / "bin"
        self.programs.mkdir()
        # At random, as runs of the tests side by side share the machine's loopback.
        network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self.addresses = (f"{network}.{host}" for host in itertools.cycle(range(2, 255)))
        self._pods, self._lock, self._closing = {}, threading.Lock(), threading.Event()
        self._failure = None
        self._thread = threading.Thread(target=self._run, name="kubelet", daemon=True)
        self._thread.start()

    def kill(self, name):
        """Kill the process of the pod's first container, as if it had crashed."""
        self._first_container(name).signal(signal.SIGKILL)

    def evict(self, name, message="The node was low on resource: memory."):
        """Evict a pod as under node pressure: it fails, and stays in the API."""
        with self._lock:
            self._named(name).evict(message)

    def exec(self, name, *command, timeout_s=90):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with self._first_container(name).spawn(command, **pipes) as process:
            try:
                out, errors = process.communicate(timeout=timeout_s)
            finally:
                process.kill()
        return subprocess.CompletedProcess(command, process.returncode, out, errors)

    def log(self, name):
        return self._first_container(name).log.read_text(errors="replace")

    def logs(self):
        """Return the end of every container's log, for a failure's report."""
        return "\n".join(
            f"--- {file.parent.name}/{file.name}\n{file.read_text(errors='replace')[-2000:]}"
            for file in sorted(self.folder.glob("pods/*/*.log"))
        )

    def close(self):
        self._closing.set()
        self._thread.join()
        if self._failure:
            raise self._failure

    def _named(self, name):
        return next(pod for pod in list(self._pods.values()) if pod.name == name)

    def _first_container(self, name):
        return self._named(name).containers[0]

    def _run(self):
        try:
            while not self._closing.wait(_POLL_S):
                with self._lock:
                    self._sync()
        except Exception as error:
            self._failure = error
        finally:
            for pod in self._pods.values():
                pod.end()

    def _sync(self):
        bound = self.api.list("Pod", fieldSelector="spec.nodeName!=")
        bodies = {body["metadata"]["uid"]: body for body in bound}
        for uid in self._pods.keys() - bodies.keys():
            self._pods.pop(uid).end()
        self._resolve_services(bound)
        for uid, body in bodies.items():
            if uid not in self._pods:
                self._pods[uid] = _Pod(self, body)
            self._pods[uid].sync(body)

    def _resolve_services(self, pods):
        for service in self.api.list("Service") if pods else ():
            spec = service["spec"]
            for pod in pods:
                labels, status = pod["metadata"].get("labels", {}), pod["status"]
                ready = all(each["ready"] for each in status.get("containerStatuses", ()))
                serves = "podIP" in status and (ready or spec.get("publishNotReadyAddresses"))
                if serves and spec["selector"].items() <= labels.items():
                    self.services[service["metadata"]["name"]] = status["podIP"]


class _Pod:
    """One bound pod: its containers, its volumes, and the status last reported for it."""

    def __init__(self, kubelet, body):
        self._kubelet, self._api, self._body = kubelet, kubelet.api, body
        self.name, self._uid = body["metadata"]["name"], body["metadata"]["uid"]
        self._spec, self._ip = body["spec"], next(kubelet.addresses)
        body["status"] |= {"podIP": self._ip, "hostIP": "127.0.0.1"}
        self._folder = kubelet.folder / "pods" / f"{self.name}.{self._uid[:8]}"
        (self._folder / "root").mkdir(parents=True)
        self._initial, self.containers = (
            [Container(spec, self._folder, self._ip) for spec in self._spec.get(key, ())]
            for key in ("initContainers", "containers")
        )
        self._volumes = {
            spec["name"]: Volume(self._api, body, spec, self._folder, kubelet.folder / "claims")
            for spec in self._spec.get("volumes", ())
        }
        self._hostname, self._hosts = self._spec.get("hostname", self.name[:63]), None
        self._mounted, self._next_refresh = False, 0.0
        self._kill_at, self._eviction, self._reported = None, {}, None

    def sync(self, body):
        self._write_hosts()
        for container in self._initial + self.containers:
            container.observe()
        if "deletionTimestamp" in body["metadata"]:
            self._stop(body["metadata"]["deletionGracePeriodSeconds"])
        elif not self._eviction and self._mount():
            self._start_what_is_due()
        self._report(body)
        if self._kill_at and not self._running:
            self._api.delete("Pod", self.name, grace_s=0, uid=self._uid)

    def evict(self, message):
        self._eviction = {"reason": "Evicted", "message": message}
        self.end()

    def end(self):
        for container in self._initial + self.containers:
            container.end()

    @property
    def _running(self):
        return any(container.running for container in self._initial + self.containers)

    @property
    def _uninitialised(self):
        return [container for container in self._initial if container.exit_code != 0]

    def _write_hosts(self):
        hosts = self._kubelet.services | {"localhost": "127.0.0.1", self._hostname: self._ip}
        if hosts != self._hosts:
            self._hosts = hosts
            (self._folder / "hosts").touch()
            # In place, since it is mounted, and with no moment at which it is empty.
            with (self._folder / "hosts").open("r+") as file:
                file.write("".join(f"{ip:15} {name}\n" for name, ip in hosts.items()))

    def _stop(self, grace_s):
        if self._kill_at is None:
            self._kill_at = time.monotonic() + grace_s
            for container in self._initial + self.containers:
                container.signal(signal.SIGTERM)
        elif time.monotonic() > self._kill_at:
            self.end()

    def _mount(self):
        if time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _VOLUME_REFRESH_S
            try:
                with ignoring(404):
                    for volume in self._volumes.values():
                        volume.refresh()
                    self._mounted = True
            except Missing as missing:
                # A real kubelet says this only in an event.
                (self._folder / "mounts.log").write_text(str(missing))
        return self._mounted

    def _start_what_is_due(self):
        policy = self._spec["restartPolicy"]
        for container in self._uninitialised[:1] or self.containers:
            code = container.exit_code
            if code is not None and (policy == "Always" or (code and policy == "OnFailure")):
                container.restart()
            elif container.due:
                self._start(container)

    def _start(self, container):
        if (image := container.spec["image"]) in self._kubelet.unpullable:
            cause = f'failed to pull and unpack image "{image}": not found'
            if container.state["waiting"]["reason"] == "ContainerCreating":
                container.wait("ErrImagePull", cause)
            else:
                backing_off = f'Back-off pulling image "{image}": ErrImagePull: {cause}'
                container.wait("ImagePullBackOff", backing_off)
            return
        try:
            variables = environment(self._api, self._body, container.spec)
        except Missing as missing:
            container.wait("CreateContainerConfigError", str(missing))
            return
        given = {
            "PATH": f"/opt/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOSTNAME": self._hostname,
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._api.control_plane.port),
            "HOME": "/home/roost",
            # Or gRPC would ask this machine's name server about the names of Services.
            "GRPC_DNS_RESOLVER": "native",
        }
        plan = self._plan(container.spec)
        if not plan["read_only"]:
            # Or a killed pod would leave its files in this machine's /tmp.
            given["TMPDIR"] = given["HOME"]
        container.start(plan, given, variables)

    def _plan(self, spec):
        security = self._spec.get("securityContext", {}) | spec.get("securityContext", {})
        read_only = security.get("readOnlyRootFilesystem", False)
        (home := self._folder / f"{spec['name']}.home").mkdir(exist_ok=True)
        (shared_memory := self._folder / "shm").mkdir(exist_ok=True)
        mounts = {"/home/roost": (str(home), read_only), "/dev/shm": (str(shared_memory), False)}
        mounts["/opt/bin"] = (str(self._kubelet.programs), True)
        mounts["/etc/hosts"] = (str(self._folder / "hosts"), True)
        mounts["/etc/nsswitch.conf"] = (str(Path(__file__).with_name("nsswitch.conf")), True)
        for mount in spec.get("volumeMounts", ()):
            volume = self._volumes[mount["name"]]
            source = volume.path / mount.get("subPath", "")
            if not source.exists():
                source.mkdir(parents=True)
            mounts[mount["mountPath"]] = (str(source), volume.read_only or mount.get("readOnly"))
        hidden = [path for path in _IMAGE if any(map(path.is_relative_to, mounts))]
        return {
            "root": str(self._folder / "root"),
            "mounts": mounts | {str(path): (str(path), True) for path in hidden},
            "user": security.get("runAsUser", 10001),
            "hostname": self._hostname,
            "read_only": read_only,
            "folder": spec.get("workingDir", "/"),
        }

    def _phase(self):
        codes = [container.exit_code for container in self.containers]
        final = self._spec["restartPolicy"] == "Never" or self._kill_at
        if self._eviction or (final and any(each.exit_code for each in self._initial)):
            return "Failed"
        if None not in codes:
            if not any(codes) and (final or self._spec["restartPolicy"] == "OnFailure"):
                return "Succeeded"
            return "Failed" if final else "Running"
        never_ran = any(not each.log.exists() for each in self.containers)
        return "Pending" if never_ran else "Running"

    def _report(self, body):
        ready = all(container.ready for container in self.containers)
        truths = {"Initialized": not self._uninitialised, "ContainersReady": ready, "Ready": ready}
        status = self._eviction | {
            "phase": self._phase(),
            "podIP": self._ip,
            "hostIP": "127.0.0.1",
            "initContainerStatuses": [container.status for container in self._initial],
            "containerStatuses": [container.status for container in self.containers],
        }
        if status == self._reported:
            return
        conditions = [c for c in body["status"].get("conditions", ()) if c["type"] not in truths]
        conditions += [
            {"type": kind, "status": str(truth), "lastTransitionTime": timestamp()}
            for kind, truth in truths.items()
        ]
        version = {"resourceVersion": body["metadata"]["resourceVersion"]}
        patch = {"metadata": version, "status": status | {"conditions": conditions}}
        with ignoring(404, 409):
            self._api.patch("Pod", self.name, patch, "status")
            self._reported = status
