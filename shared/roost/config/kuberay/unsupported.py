"""Warns about what a manifest gets from KubeRay and would silently lose under Roost."""

from collections.abc import Iterator, Sequence

from roost.config.findings import Finding, warning
from roost.config.kuberay import volcano
from roost.config.kuberay.groups import NodeGroup
from roost.config.kuberay.volcano import GANG_LABEL
from roost.config.value import YamlValue
from roost.core.model.quantities import DEVICE_RESOURCES, GPU
from roost.core.model.spec import ClusterSpec

_KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_MULTIKUEUE = "kueue.x-k8s.io/multikueue"
_SHARED_GPU_ANNOTATIONS = ("gpu-fraction", "gpu-memory")
# The start parameters for which a raylet takes a variable.
_VARIABLES = {
    "object-store-memory": "ROOST_OBJECT_STORE_MEMORY",
    "object-spilling-directory": "ROOST_SPILL_DIR",
}


def unsupported_findings(
    manifest: YamlValue, section: YamlValue, groups: Sequence[NodeGroup], spec: ClusterSpec
) -> Iterator[Finding]:
    """Yield the warnings for the cluster that `section` of a `manifest` describes."""
    yield from _scheduler_warnings(manifest["metadata"]["labels"], groups, spec)
    for manager in (manifest["spec"]["managedBy"], section["managedBy"]):
        if manager.content == _MULTIKUEUE:
            yield warning(
                manager,
                "under Roost, MultiKueue does not choose a Kubernetes cluster or admit the pods",
                "Start Roost in the Kubernetes cluster that should run them.",
            )
    for group in groups:
        yield from _start_param_warnings(group)
        if DEVICE_RESOURCES.isdisjoint(spec.types[group.name].resources):
            yield from _undeclared_devices(group)


def _scheduler_warnings(
    labels: YamlValue, groups: Sequence[NodeGroup], spec: ClusterSpec
) -> Iterator[Finding]:
    """Warn where passing the manifest's labels on to the pods does less than KubeRay would."""
    queue = labels[_KUEUE_LABEL]
    if queue.given and not all(_has_label(each, _KUEUE_LABEL) for each in groups):
        yield warning(
            queue,
            f"Roost gives this label to each worker's pod, which would bypass the Kueue queue "
            f"{queue.text()} and its quota unless Kueue manages plain pods",
            "For Roost, turn on Kueue's integration for plain pods in this namespace.",
        )
    if labels[GANG_LABEL].text("false").lower() != "false" and not volcano.gang_metadata_of(spec):
        yield warning(
            labels[GANG_LABEL],
            "under Roost the pods would start one by one, as it makes a gang only for Volcano",
            f"If you use Volcano, set the label {volcano.SCHEDULER_LABEL}: {volcano.SCHEDULER}.",
        )


def _start_param_warnings(group: NodeGroup) -> Iterator[Finding]:
    params = group.section["rayStartParams"]
    fixes = {
        key: f"For Roost, also set {variable} in the first container's environment."
        for key, variable in _VARIABLES.items()
        if not group.pod.ray.variable(variable).given
    }
    fixes["labels-file"] = "Write them as the group's own labels, in a KubeRay manifest."
    for key, fix in fixes.items():
        if params[key].given:
            message = f"{group.title}: the {key} start parameter has no effect under Roost"
            yield warning(params[key], message, fix)


def _undeclared_devices(group: NodeGroup) -> Iterator[Finding]:
    """Warn if a group gets a GPU in a way that declares none: by annotation or resource claim."""
    annotations = group.pod.template["metadata"]["annotations"]
    locations = [annotations[key] for key in _SHARED_GPU_ANNOTATIONS]
    locations.append(group.pod.ray.section["resources"]["claims"])
    if location := next((each for each in locations if each.content), None):
        yield warning(
            location,
            f"{group.title} may get a GPU by {location.name.rpartition('.')[2]}, which a Ray node "
            "would detect, but under Roost its nodes offer none",
            group.how_to_declare(GPU, "1"),
        )


def _has_label(group: NodeGroup, key: str) -> bool:
    labels = (group.pod.template["metadata"]["labels"], group.section["labels"])
    return any(each[key].given for each in labels)
