"""One namespace of the test's Kubernetes API. Objects are dicts, and are named by their kind."""

import contextlib
import json
import re
import subprocess

from tests.support.waiting import wait_until

NAMESPACE_PREFIX = "roost-test-"
RBAC = "rbac.authorization.k8s.io"
_VERSIONS = {
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Deployment": "apps/v1",
    "Job": "batch/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodGroup": "scheduling.volcano.sh/v1beta1",
    "Role": f"{RBAC}/v1",
    "RoleBinding": f"{RBAC}/v1",
    "StatefulSet": "apps/v1",
    "SubjectAccessReview": "authorization.k8s.io/v1",
    "ValidatingAdmissionPolicy": "admissionregistration.k8s.io/v1",
    "ValidatingAdmissionPolicyBinding": "admissionregistration.k8s.io/v1",
}
_CLUSTER_WIDE = {
    "CustomResourceDefinition",
    "Namespace",
    "Node",
    "PersistentVolume",
    "SubjectAccessReview",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
}


class ApiError(Exception):
    """A reply of the API server that is not a success."""

    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


@contextlib.contextmanager
def ignoring(*statuses):
    """Suppress the API errors that have these HTTP statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


class Api:
    """A client of one namespace, with an administrator's rights."""

    def __init__(self, control_plane, namespace, folder):
        self.control_plane, self.namespace, self._folder = control_plane, namespace, folder
        self._session, self._at_close = control_plane.session(), contextlib.ExitStack()
        self.kubeconfig = control_plane.write_kubeconfig(folder / "kubeconfig", namespace)
        self._kubectl = [
            "kubectl",
            f"--kubeconfig={self.kubeconfig}",
            f"--cache-dir={folder.parent}/kubectl",
        ]
        # A pod that is bound to this node stays as it is, as no kubelet reports on it. Kubernetes
        # deletes it once the name has been missing for 40 s, so each test has a name of its own.
        self.lost_node = f"lost-{namespace}"

    def create(self, body):
        kind = body["kind"]
        return self._call("POST", kind, body={"apiVersion": _VERSIONS.get(kind, "v1")} | body)

    def get(self, kind, name):
        with ignoring(404):
            return self._call("GET", kind, name)
        return None

    def list(self, kind, **query):
        return self._call("GET", kind, **query)["items"]

    def patch(self, kind, name, merge_patch, subresource=""):
        return self._call("PATCH", kind, name, subresource, merge_patch)

    def delete(self, kind, name="", grace_s=None, uid=None):
        """Delete an object, or with no name all of its kind.

        With a `uid`, a newer object of the same name is left alone.
        """
        options = {"gracePeriodSeconds": grace_s, "preconditions": uid and {"uid": uid}}
        with ignoring(404, 409):
            self._call("DELETE", kind, name, body=options)

    def bind(self, pod, node):
        binding = {"metadata": {"name": pod}, "target": {"kind": "Node", "name": node}}
        self._call("POST", "Pod", pod, "binding", binding)

    def node(self):
        """Return the name of a node that takes any pod."""
        return next(n["metadata"]["name"] for n in self.list("Node") if not n["spec"].get("taints"))

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self._call("POST", "Pod", pod, "eviction", eviction)

    def kubectl(self, *words, timeout_s=120):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run([*self._kubectl, *words], timeout=timeout_s, **options)

    def exec(self, pod, *command, **options):
        """Run a command in a pod's first container."""
        return self.kubectl("exec", "--quiet", pod, "--", *command, **options)

    def log(self, pod):
        return self.kubectl("logs", pod).stdout

    def forward(self, target, port, local_port=""):
        """Run `kubectl port-forward` until the test ends, and return the port on loopback."""
        words = ("port-forward", "--address=127.0.0.1", target, f"{local_port}:{port}")
        process = subprocess.Popen([*self._kubectl, *words], stdout=subprocess.PIPE, text=True)
        self._at_close.enter_context(process)
        self._at_close.callback(process.kill)
        return int(re.search(r":(\d+) ->", process.stdout.readline())[1])

    def serve(self, name, port, container, **spec):
        """Run a server as a pod behind a Service, both of this name, and wait until it listens."""
        probe = {"tcpSocket": {"port": port}, "periodSeconds": 1}
        if spec.get("hostNetwork"):
            probe["tcpSocket"]["host"] = "127.0.0.1"
        security = {"runAsNonRoot": True, "runAsUser": 1000, "allowPrivilegeEscalation": False}
        security |= {
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        own = {"name": name, "readinessProbe": probe, "securityContext": security}
        # With no request, it would get almost no CPU on a busy node.
        own["resources"] = {"requests": {"cpu": "100m"}}
        metadata = {"name": name, "labels": {"server": name}}
        spec |= {"containers": [own | container]}
        self.create({"kind": "Pod", "metadata": metadata, "spec": spec})
        service = {"selector": metadata["labels"], "ports": [{"port": port}]}
        self.create({"kind": "Service", "metadata": metadata, "spec": service})
        wait_until(lambda: is_ready(self.get("Pod", name)), timeout_s=120, interval_s=0.2)

    def report(self):
        """Return the pods, their events and the ends of their logs, for a test that has failed."""
        commands = [("get", "pods"), ("get", "events", "--field-selector=type=Warning")]
        for pod in self.list("Pod"):
            name = pod["metadata"]["name"]
            commands.append(("logs", name, "--all-containers", "--prefix", "--tail=15"))
        return "".join(self.kubectl(*command).stdout for command in commands)

    def add_quota(self, name, hard):
        self.create({"kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": hard}})
        wait_until(lambda: self.get("ResourceQuota", name)["status"].get("used"), 60)

    def refuse_pods(self, unless):
        """Refuse pods that fail a CEL expression, as a webhook would.

        This takes effect after a moment.
        """
        named = {"metadata": {"name": self.namespace}}
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        matches = {"resourceRules": [rule | {"operations": ["CREATE"]}]}
        matches["namespaceSelector"] = {
            "matchLabels": {"kubernetes.io/metadata.name": self.namespace}
        }
        policy = {"matchConstraints": matches, "validations": [{"expression": unless}]}
        binding = {"policyName": self.namespace, "validationActions": ["Deny"]}
        for kind, spec in (("Policy", policy), ("PolicyBinding", binding)):
            self.create({"kind": f"ValidatingAdmission{kind}", "spec": spec, **named})
            self._at_close.callback(self.delete, f"ValidatingAdmission{kind}", self.namespace)

    def add_account(self, name, rules):
        """Create a service account with only these rules, and return its kubeconfig."""
        named = {"metadata": {"name": name}}
        self.create({"kind": "ServiceAccount", **named})
        self.create({"kind": "Role", "rules": rules, **named})
        subject = {"kind": "ServiceAccount", "name": name, "namespace": self.namespace}
        role = {"apiGroup": RBAC, "kind": "Role", "name": name}
        self.create({"kind": "RoleBinding", "subjects": [subject], "roleRef": role, **named})
        if rules:
            keys = ("verbs", "resources", "apiGroups", "resourceNames")
            wait_until(lambda: self.allows(name, *(rules[0].get(key, [""])[0] for key in keys)))
        return self.kubeconfig_of(name)

    def allows(self, account, verb, resource, group="", name="", namespace=None):
        resource, _, subresource = resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        asked |= {"name": name, "namespace": self.namespace if namespace is None else namespace}
        user = f"system:serviceaccount:{self.namespace}:{account}"
        spec = {"user": user, "resourceAttributes": asked}
        return self.create({"kind": "SubjectAccessReview", "spec": spec})["status"]["allowed"]

    def token_of(self, account):
        return self._call("POST", "ServiceAccount", account, "token", {})["status"]["token"]

    def kubeconfig_of(self, account):
        path = self._folder / f"{account}.kubeconfig"
        return self.control_plane.write_kubeconfig(path, self.namespace, self.token_of(account))

    def open_namespace(self):
        self.create({"kind": "Namespace", "metadata": {"name": self.namespace}})
        # Pods need both, and the controllers make them.
        wait_until(lambda: self.get("ServiceAccount", "default"), timeout_s=60)
        wait_until(lambda: self.get("ConfigMap", "kube-root-ca.crt"))

    def delete_namespace(self):
        """Delete the namespace without waiting. Its pods go at once, to free the node."""
        for kind in ("Deployment", "StatefulSet", "Job"):
            self.delete(kind)
        for pod in self.list("Pod"):
            with ignoring(404):
                if pod["metadata"].get("finalizers"):
                    self.patch("Pod", pod["metadata"]["name"], {"metadata": {"finalizers": None}})
        self.delete("Pod", grace_s=0)
        self.delete("Namespace", self.namespace)

    def close(self):
        self._at_close.close()
        self._session.close()

    def _call(self, method, kind, name="", subresource="", body=None, **query):
        version = _VERSIONS.get(kind, "v1")
        path = [
            self.control_plane.url,
            f"apis/{version}" if "/" in version else f"api/{version}",
            "" if kind in _CLUSTER_WIDE else f"namespaces/{self.namespace}",
            f"{kind.lower()}s".replace("policys", "policies"),
            name,
            subresource,
        ]
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._session.request(
            method,
            "/".join(filter(None, path)),
            params=query,
            data=None if body is None else json.dumps(body),
            headers={"Content-Type": media},
            timeout=30,
        )
        if not reply.ok:
            raise ApiError(reply.status_code, reply.text)
        return reply.json()
