"""Decides from a spec whether a cluster's pods are scheduled by Volcano, and in which queue.

The Kubernetes provider and `roost up` ask. The labels that say so are defined here too.
"""

import contextlib
import json
from typing import NamedTuple

from roost.config.kuberay.templates import template_of
from roost.core.model.errors import InvalidInput
from roost.core.model.providers import KUBERNETES_PROVIDER
from roost.core.model.spec import ClusterSpec, NodeType

SCHEDULER = "volcano"
SCHEDULER_LABEL = "ray.io/scheduler-name"
QUEUE_LABEL = "volcano.sh/queue-name"
PRIORITY_LABEL = "ray.io/priority-class-name"
GANG_LABEL = "ray.io/gang-scheduling-enabled"
GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
# A template with an annotation that starts like one of these deals with Volcano by itself.
_VOLCANO_ANNOTATIONS = (GROUP_ANNOTATION, "scheduling.volcano.sh/")


class GangMetadata(NamedTuple):
    """The name, labels and annotations that a cluster's PodGroup is made from."""

    name: str
    # Only the labels that name the queue and the priority class.
    labels: dict[str, str]
    annotations: dict[str, str]


def gang_metadata_of(spec: ClusterSpec) -> GangMetadata | None:
    """Return the metadata of a cluster's gang, or None if the cluster does not use Volcano."""
    if spec.provider != KUBERNETES_PROVIDER:
        return None
    settings = spec.provider_settings
    labels = as_text(settings.get("labels"))
    passed_on = {key: labels[key] for key in (QUEUE_LABEL, PRIORITY_LABEL) if labels.get(key)}
    if SCHEDULER_LABEL in labels:
        asked = labels[SCHEDULER_LABEL] == SCHEDULER
    else:
        workers = [each for each in spec.node_types if each.name != spec.head_type]
        asked = bool(passed_on or (workers and all(map(_names_volcano, workers))))
    if not asked:
        return None
    return GangMetadata(spec.name, passed_on, as_text(settings.get("annotations")))


def _names_volcano(node_type: NodeType) -> bool:
    """True if a type's pods name Volcano as their scheduler, and leave the PodGroup to Roost."""
    # The provider asks several times a second, and most templates need not be read.
    if SCHEDULER not in node_type.node_config_json:
        return False
    with contextlib.suppress(InvalidInput, AttributeError):
        template = template_of(node_type)
        annotations = as_text((template.get("metadata") or {}).get("annotations"))
        has_own_group = any(key.startswith(_VOLCANO_ANNOTATIONS) for key in annotations)
        return template["spec"].get("schedulerName") == SCHEDULER and not has_own_group
    return False


def as_text(entries: object) -> dict[str, str]:
    """Return labels or annotations with every value as a string, as Kubernetes requires.

    YAML reads an unquoted `true` or `1` as a boolean or a number.
    """
    pairs = entries.items() if isinstance(entries, dict) else ()
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in pairs if v is not None}
