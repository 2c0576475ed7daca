"""What a manifest's metadata asks of Volcano."""

import json
from typing import NamedTuple

from roost.core.providers import KUBERNETES_PROVIDER
from roost.core.spec import ClusterSpec

SCHEDULER = "volcano"
SCHEDULER_LABEL = "ray.io/scheduler-name"
QUEUE_LABEL = "volcano.sh/queue-name"
PRIORITY_LABEL = "ray.io/priority-class-name"


class Owner(NamedTuple):
    """Of a gang."""

    name: str
    # Only its queue and its priority class.
    labels: dict[str, str]
    annotations: dict[str, str]


def owner_of(spec: ClusterSpec) -> Owner | None:
    """None for a cluster that does not use Volcano."""
    settings = spec.provider_settings if spec.provider == KUBERNETES_PROVIDER else {}
    labels = _as_text(settings.get("labels"))
    passed_on = {key: labels[key] for key in (QUEUE_LABEL, PRIORITY_LABEL) if labels.get(key)}
    if labels.get(SCHEDULER_LABEL, SCHEDULER if passed_on else "") != SCHEDULER:
        return None
    return Owner(spec.name, passed_on, _as_text(settings.get("annotations")))


def _as_text(entries: object) -> dict[str, str]:
    """YAML reads an unquoted `true` or `1` as no text, and Kubernetes takes nothing else."""
    pairs = entries.items() if isinstance(entries, dict) else ()
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in pairs if v is not None}
