"""A real Kubernetes control plane on loopback: everything but the kubelets."""

import contextlib
import json
import random
import secrets
import socket
import subprocess

import requests

from tests.support.waiting import wait_until

PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "openssl")
# The node controllers are left out, as they would find that no kubelet reports.
_CONTROLLERS = (
    "deployment,replicaset,statefulset,job,garbagecollector,resourcequota,serviceaccount,"
    "root-ca-cert-publisher,persistentvolume-binder,pvc-protection"
)


def free_ports(count):
    """Return free ports below the kernel's ephemeral range, which nothing takes by chance."""
    found = []
    for port in random.sample(range(10_000, 30_000), 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            found.append(port)
        if len(found) == count:
            return found
    raise AssertionError("no port is free")


class ControlPlane:
    """The processes of etcd, the API server, the scheduler and the controller manager."""

    def __init__(self, folder):
        self._folder, self._processes = folder, {}
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self.ca = folder / "certs" / "apiserver.crt"
        self.admin_token = secrets.token_hex(16)

    def start_api(self):
        etcd, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self._start(
            f"etcd --data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
            f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} "
            f"--initial-cluster=default={peer}"
        )
        (self._folder / "tokens.csv").write_text(f'{self.admin_token},admin,1,"system:masters"\n')
        new_key = ["openssl", "genrsa", "-out", "accounts.key", "2048"]
        subprocess.run(new_key, cwd=self._folder, check=True, capture_output=True)
        # With no default route, it cannot guess the address to advertise.
        self._start(
            f"kube-apiserver --etcd-servers={etcd} --secure-port={self.port} --cert-dir=certs "
            "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
            "--endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16 "
            "--token-auth-file=tokens.csv --authorization-mode=RBAC "
            "--service-account-issuer=https://127.0.0.1 --service-account-key-file=accounts.key "
            "--service-account-signing-key-file=accounts.key "
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement "
            "--disable-admission-plugins=TaintNodesByCondition"
        )
        wait_until(self._ready, timeout_s=100, interval_s=0.2)

    def start_controllers(self):
        """Start the scheduler and the controllers.

        Create any CRD first, or they take half a minute to discover it.
        """
        config = self.write_kubeconfig(self._folder / "kubeconfig", self.admin_token, "default")
        common = f"--kubeconfig={config.name} --leader-elect=false --secure-port=0"
        self._start(f"kube-scheduler {common}")
        self._start(
            f"kube-controller-manager {common} --controllers={_CONTROLLERS} "
            "--root-ca-file=certs/apiserver.crt --flex-volume-plugin-dir=plugins "
            "--pvclaimbinder-sync-period=1s --kube-api-qps=200 --kube-api-burst=200"
        )

    def write_kubeconfig(self, path, token, namespace):
        cluster = {"server": self.url, "certificate-authority": str(self.ca)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def session(self, token):
        session = requests.Session()
        # No proxy, and no other CA, from the environment.
        session.trust_env, session.verify = False, str(self.ca)
        session.headers["Authorization"] = f"Bearer {token}"
        return session

    def close(self):
        # Nothing is worth the ten seconds of a graceful stop.
        for process in reversed(self._processes.values()):
            process.kill()
            process.wait()

    def _start(self, command):
        words = command.split()
        with (self._folder / f"{words[0]}.log").open("wb") as log:
            self._processes[words[0]] = subprocess.Popen(
                words, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _ready(self):
        for name, process in self._processes.items():
            log = self._folder / f"{name}.log"
            assert process.poll() is None, f"{name} ended: {log.read_text()[-2000:]}"
        with contextlib.suppress(OSError), self.session(self.admin_token) as session:
            return session.get(f"{self.url}/readyz", timeout=5).ok
        return False
