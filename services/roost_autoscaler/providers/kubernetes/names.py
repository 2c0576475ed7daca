"""The names and labels of a cluster's objects. Any id gives a valid one that no other id gives."""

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
# Which container is the raylet's. A webhook may put one of its own first.
CONTAINER_ANNOTATION = "roost.io/container"

_LABEL_VALUE = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
_NAME_PART = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,240}[a-z0-9])?")


def label_value(text: str) -> str:
    return text if _LABEL_VALUE.fullmatch(text) else f"{_slug(text, 50)}-{_digest(text)}"


def pod_name(cluster_id: str, instance_id: str) -> str:
    """At most 63 characters, since it is also the pod's host name."""
    stem, _, number = instance_id.rpartition("-")
    parts = (_slug(cluster_id, 20), _slug(stem, 20), _slug(number, 8))
    return "-".join((*parts, _digest(cluster_id, instance_id)))


def secret_name(cluster_id: str) -> str:
    return f"{_slug(cluster_id, 40)}-{_digest(cluster_id)}-nodes"


def pod_group_name(owner: str) -> str:
    """As KubeRay names it."""
    valid = len(owner) < 240 and all(map(_NAME_PART.fullmatch, owner.split(".")))
    return f"ray-{owner}-pg" if valid else f"ray-{_slug(owner, 40)}-{_digest(owner)}-pg"


def label(thing: Json, key: str) -> str:
    return str((thing["metadata"].get("labels") or {}).get(key, ""))


def annotation(thing: Json, key: str) -> str:
    return str((thing["metadata"].get("annotations") or {}).get(key, ""))


def instance_of(pod: Json, cluster_id: str) -> str:
    """Empty unless the pod is a worker of this cluster, and not just a copy of one."""
    id = annotation(pod, INSTANCE_ANNOTATION)
    tagged = label(pod, CLUSTER_LABEL) == label_value(cluster_id)
    return id if tagged and pod["metadata"]["name"] == pod_name(cluster_id, id) else ""


def _slug(text: str, length: int) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "x"


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:10]
