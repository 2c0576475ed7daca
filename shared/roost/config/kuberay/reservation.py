"""Where the PodGroup that KubeRay writes would differ from what the pods need."""

from collections import Counter
from collections.abc import Iterator, Sequence

from roost.config.findings import Finding
from roost.config.keys import warning
from roost.config.kuberay.groups import NodeGroup
from roost.config.kuberay.pods import read_amounts, total
from roost.config.kuberay.volcano import GANG_LABEL, PRIORITY_LABEL, QUEUE_LABEL, SCHEDULER_LABEL
from roost.config.value import YamlValue
from roost.core.model.quantities import format_amounts
from roost.core.model.spec import ClusterSpec

_GANG_LABELS = (QUEUE_LABEL, PRIORITY_LABEL, SCHEDULER_LABEL, GANG_LABEL)
_LEAVE_ROOM = "Leave that much room in the queue, beyond the gang's resources."


def reservation_findings(
    metadata: YamlValue, section: YamlValue, groups: Sequence[NodeGroup], spec: ClusterSpec
) -> Iterator[Finding]:
    if section["suspend"].flag():
        yield warning(
            section["suspend"],
            "the cluster is suspended, so it has no pods and its gang is empty, but KubeRay "
            "leaves a RayCluster's PodGroup as it was",
            "Remove suspend to run it, or delete the PodGroup to free its share of the queue.",
        )
    for group in groups:
        if not spec.types[group.name].suspended:
            yield from _clamped(group, spec)
            yield from _uncounted(group)
    # This holds for every cluster that autoscales, so it is said only of those that are gangs.
    if spec.autoscaling and any(metadata["labels"][label].given for label in _GANG_LABELS):
        yield warning(
            section["enableInTreeAutoscaling"],
            "the gang's resources leave out the autoscaler container that KubeRay adds to the "
            "head (by default 500m of cpu and 512Mi of memory)",
            _LEAVE_ROOM,
        )


def _clamped(group: NodeGroup, spec: ClusterSpec) -> Iterator[Finding]:
    counts, place = group.counts, group.section["replicas"]
    clamped = spec.ranges[group.name].initial // spec.types[group.name].hosts
    if clamped == counts.replicas or counts.minimum > counts.maximum or not counts.hosts:
        return
    limit = "raised to minReplicas" if clamped > counts.replicas else "lowered to maxReplicas"
    written = counts.replicas if place.given else "left out"
    message = f"{group.owner}: replicas is {written}, and is {limit} ({clamped})"
    if not spec.autoscaling:
        message += (
            f": KubeRay's gang would count {clamped} among its members, but reserve resources "
            f"for {counts.replicas}"
        )
    # With autoscaling on, the gang does not depend on replicas, and most files leave it out.
    if not spec.autoscaling or counts.replicas > clamped:
        place = place if place.given else group.section["minReplicas"]
        yield warning(place, message, f"Set replicas to {clamped}.")


def _uncounted(group: NodeGroup) -> Iterator[Finding]:
    pod, spec = group.pod, group.pod.template["spec"]
    # A sidecar runs beside the containers. Any other init container runs before them, alone.
    sidecars = [c for c in pod.init_containers if c.section["restartPolicy"].text() == "Always"]
    needed = pod.reserved + total(sidecars)
    for container in pod.init_containers:
        needed |= container.reserved
    overhead = Counter({name: each.units for name, each in read_amounts(spec["overhead"]).items()})
    for key, extra in (("initContainers", needed - pod.reserved), ("overhead", +overhead)):
        if extra:
            yield warning(
                spec[key],
                f"{group.owner}: the gang's resources leave out {key}, for which each pod needs "
                f"{format_amounts(sorted(extra.items()))} more",
                _LEAVE_ROOM,
            )
