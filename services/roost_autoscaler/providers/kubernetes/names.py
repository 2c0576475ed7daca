"""Derives the names and labels of a cluster's Kubernetes objects, and reads them back.

Any id gives a valid name that no other id gives. Running clusters depend on these staying the same.
"""

import hashlib
import json
import re
from typing import Any

# An object of the API, as its JSON.
Json = dict[str, Any]

CLUSTER_LABEL = "roost.io/cluster"
ROLE_LABEL = "roost.io/role"
GROUP_LABEL = "roost.io/group"
REPLICA_LABEL = "roost.io/replica"
HOST_INDEX_LABEL = "roost.io/host-index"
WORKER, HEAD = "worker", "head"
# An annotation, unlike a label, can hold any id as it is.
INSTANCE_ANNOTATION = "roost.io/instance"
# Names the raylet's container. A webhook may put one of its own first.
CONTAINER_ANNOTATION = "roost.io/container"

_LABEL_VALUE = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_NAME_PART = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,240}[a-z0-9])?")


def label_value(text: str) -> str:
    """Return the text if it is a valid label value, and otherwise a slug of it with a hash."""
    return text if _LABEL_VALUE.fullmatch(text) else f"{_slug(text, 50)}-{_digest(text)}"


def pod_name(cluster_id: str, instance_id: str) -> str:
    """Return an instance's pod name: at most 63 characters, as it is also the hostname."""
    stem, _, number = instance_id.rpartition("-")
    parts = (_slug(cluster_id, 20), _slug(stem, 20), _slug(number, 8))
    return "-".join((*parts, _digest(cluster_id, instance_id)))


def secret_name(cluster_id: str) -> str:
    return f"{_slug(cluster_id, 40)}-{_digest(cluster_id)}-nodes"


def pod_group_name(cluster_name: str) -> str:
    """Return the name that KubeRay would give the cluster's PodGroup, if that is valid."""
    valid = len(cluster_name) < 240 and all(map(_NAME_PART.fullmatch, cluster_name.split(".")))
    return (
        f"ray-{cluster_name}-pg"
        if valid
        else f"ray-{_slug(cluster_name, 40)}-{_digest(cluster_name)}-pg"
    )


def label(obj: Json, key: str) -> str:
    return str((obj["metadata"].get("labels") or {}).get(key, ""))


def annotation(obj: Json, key: str) -> str:
    return str((obj["metadata"].get("annotations") or {}).get(key, ""))


def instance_of(pod: Json, cluster_id: str) -> str:
    """Return a pod's instance id, or "" if it is no worker of this cluster, or a copy of one."""
    id = annotation(pod, INSTANCE_ANNOTATION)
    tagged = label(pod, CLUSTER_LABEL) == label_value(cluster_id)
    return id if tagged and pod["metadata"]["name"] == pod_name(cluster_id, id) else ""


def _slug(text: str, length: int) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "x"


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:10]
