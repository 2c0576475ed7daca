"""Hands a pod to the scheduler and the queue that its manifest names, unless that is Volcano.

KubeRay's operator is told of its scheduler by a flag, which Roost cannot see. So a manifest that
names no scheduler gets the one whose queue it names.
"""

from roost.config.kuberay import volcano
from roost.core.model.spec import ClusterSpec
from roost_autoscaler.providers.kubernetes.names import Json

# By the prefix of its labels and annotations: a scheduler's name.
_SCHEDULERS = {
    "kai.scheduler/": "kai-scheduler",
    "yunikorn.apache.org/": "yunikorn",
    "scheduling.x-k8s.io/": "scheduler-plugins",
}
# Where a pod's schedulerName is not KubeRay's name for the scheduler.
_POD_NAMES = {"scheduler-plugins": "scheduler-plugins-scheduler", "default": ""}
# Kueue's other keys are about the object that has them, and mean something else on a pod.
_KUEUE_LABELS = ("kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/priority-class")
# Older releases of YuniKorn read only these shorter labels.
_ALSO_AS = {"yunikorn.apache.org/app-id": "applicationId", "yunikorn.apache.org/queue": "queue"}


def assign(pod: Json, spec: ClusterSpec) -> None:
    """Change a pod in place, to have the manifest's scheduler and the keys that it reads."""
    labels = volcano.as_text(spec.provider_settings.get("labels"))
    annotations = volcano.as_text(spec.provider_settings.get("annotations"))
    for key, value in labels.items():
        if _scheduler_of(key) or key in _KUEUE_LABELS:
            pod["metadata"]["labels"] |= {key: value, _ALSO_AS.get(key, key): value}
    pod["metadata"]["annotations"] |= {k: v for k, v in annotations.items() if _scheduler_of(k)}
    implied = next(filter(None, map(_scheduler_of, [*labels, *annotations])), "")
    scheduler = labels.get(volcano.SCHEDULER_LABEL) or implied
    if name := _POD_NAMES.get(scheduler, scheduler):
        pod["spec"]["schedulerName"] = name


def _scheduler_of(key: str) -> str:
    return next((name for prefix, name in _SCHEDULERS.items() if key.startswith(prefix)), "")
