"""Warns where the Volcano PodGroup that KubeRay writes would differ from what the pods need."""

from collections import Counter
from collections.abc import Iterator, Sequence

from roost.config.findings import Finding, warning
from roost.config.kuberay.groups import NodeGroup
from roost.config.kuberay.pods import read_amounts, total_requests
from roost.config.kuberay.volcano import GANG_LABEL, PRIORITY_LABEL, QUEUE_LABEL, SCHEDULER_LABEL
from roost.config.value import YamlValue
from roost.core.model.quantities import format_amounts
from roost.core.model.spec import ClusterSpec

_GANG_LABELS = (QUEUE_LABEL, PRIORITY_LABEL, SCHEDULER_LABEL, GANG_LABEL)
_LEAVE_CAPACITY_FIX = "Leave that much room in the queue, beyond the gang's resources."


def pod_group_findings(
    metadata: YamlValue, section: YamlValue, groups: Sequence[NodeGroup], spec: ClusterSpec
) -> Iterator[Finding]:
    """Yield warnings about what the cluster's gang would or would not reserve."""
    if section["suspend"].flag():
        yield warning(
            section["suspend"],
            "the cluster is suspended, so it has no pods and its gang is empty, but KubeRay "
            "leaves a RayCluster's PodGroup as it was",
            "Remove suspend to run it, or delete the PodGroup to free its share of the queue.",
        )
    for group in groups:
        if not spec.types[group.name].suspended:
            yield from _clamped_replicas(group, spec)
            yield from _uncounted_resources(group)
    # This is so for every cluster that autoscales, so it is said only of those that are gangs.
    if spec.autoscaling and any(metadata["labels"][label].given for label in _GANG_LABELS):
        yield warning(
            section["enableInTreeAutoscaling"],
            "the gang's resources leave out the autoscaler container that KubeRay adds to the "
            "head (by default 500m of cpu and 512Mi of memory)",
            _LEAVE_CAPACITY_FIX,
        )


def _clamped_replicas(group: NodeGroup, spec: ClusterSpec) -> Iterator[Finding]:
    """Warn if a group's replicas lie outside its minimum and maximum."""
    counts, location = group.counts, group.section["replicas"]
    clamped = spec.ranges[group.name].initial // spec.types[group.name].hosts
    if clamped == counts.replicas or counts.minimum > counts.maximum or not counts.hosts:
        return
    limit = "raised to minReplicas" if clamped > counts.replicas else "lowered to maxReplicas"
    written = counts.replicas if location.given else "left out"
    message = f"{group.title}: replicas is {written}, and is {limit} ({clamped})"
    if not spec.autoscaling:
        message += (
            f": KubeRay's gang would count {clamped} among its members, but reserve resources "
            f"for {counts.replicas}"
        )
    # With autoscaling on, the gang does not depend on replicas, and most files leave it out.
    if not spec.autoscaling or counts.replicas > clamped:
        location = location if location.given else group.section["minReplicas"]
        yield warning(location, message, f"Set replicas to {clamped}.")


def _uncounted_resources(group: NodeGroup) -> Iterator[Finding]:
    """Warn about what init containers and pod overhead need beyond the gang's resources."""
    pod, spec = group.pod, group.pod.template["spec"]
    # A sidecar runs beside the containers. Any other init container runs before them, alone.
    sidecars = [c for c in pod.init_containers if c.section["restartPolicy"].text() == "Always"]
    needed = pod.effective_requests + total_requests(sidecars)
    for container in pod.init_containers:
        needed |= container.effective_requests
    overhead = Counter({name: each.units for name, each in read_amounts(spec["overhead"]).items()})
    for key, extra in (
        ("initContainers", needed - pod.effective_requests),
        ("overhead", +overhead),
    ):
        if extra:
            yield warning(
                spec[key],
                f"{group.title}: the gang's resources leave out {key}, for which each pod needs "
                f"{format_amounts(sorted(extra.items()))} more",
                _LEAVE_CAPACITY_FIX,
            )
