"""One namespace of the test's Kubernetes API. Objects are dicts, and are named by their kind."""

import contextlib
import json

from tests.support.waiting import wait_until

RBAC = "rbac.authorization.k8s.io"
_VERSIONS = {
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Deployment": "apps/v1",
    "Job": "batch/v1",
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


class Api:
    """A client of one namespace, with an administrator's rights."""

    def __init__(self, control_plane, namespace, folder):
        self.control_plane, self.namespace, self._folder = control_plane, namespace, folder
        self._session = control_plane.session(control_plane.admin_token)
        self._nodes = []
        self.kubeconfig = self._kubeconfig("administrator", control_plane.admin_token)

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

    def add_node(self, name, capacity=None, labels=None, taints=()):
        amounts = {"cpu": "64", "memory": "256Gi", "pods": "110"} | (capacity or {})
        ready = [{"type": "Ready", "status": "True"}]
        labels = {"kubernetes.io/hostname": name} | (labels or {})
        self._nodes.append(name)
        self.create(
            {
                "kind": "Node",
                "metadata": {"name": name, "labels": labels},
                "spec": {"taints": list(taints)},
                "status": {"capacity": amounts, "allocatable": amounts, "conditions": ready},
            }
        )

    def add_quota(self, name, hard):
        self.create({"kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": hard}})
        wait_until(lambda: self.get("ResourceQuota", name)["status"].get("used"))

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
        self.create({"kind": "ValidatingAdmissionPolicy", "spec": policy, **named})
        self.create({"kind": "ValidatingAdmissionPolicyBinding", "spec": binding, **named})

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
        return self._kubeconfig(account, self.token_of(account))

    def open_namespace(self):
        self.create({"kind": "Namespace", "metadata": {"name": self.namespace}})
        # Pods need both, and the controllers make them.
        wait_until(lambda: self.get("ServiceAccount", "default"), timeout_s=60)
        wait_until(lambda: self.get("ConfigMap", "kube-root-ca.crt"))

    def clear_namespace(self):
        """Delete this test's workloads and nodes, so that the next test starts with none."""
        for kind in ("Deployment", "StatefulSet", "Job", "Pod"):
            self.delete(kind, grace_s=0)
        for name in self._nodes:
            self.delete("Node", name)

    def close(self):
        self._session.close()

    def _kubeconfig(self, user, token):
        path = self._folder / f"{user}.kubeconfig"
        return self.control_plane.write_kubeconfig(path, token, self.namespace)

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
