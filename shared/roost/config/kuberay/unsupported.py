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
# For each label: the system whose queue it names, and the schedulerName that a pod needs to get
# into that queue.
_QUEUES = {
    _KUEUE_LABEL: ("Kueue", ""),
    "kai.scheduler/queue": ("KAI", "kai-scheduler"),
    "yunikorn.apache.org/queue": ("YuniKorn", "yunikorn"),
}
_ON = ("1", "true", "yes", "on")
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
    yield from _security_warnings(section, groups)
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


def _security_warnings(section: YamlValue, groups: Sequence[NodeGroup]) -> Iterator[Finding]:
    """Warn about Ray's TLS and KubeRay's network policy, neither of which Roost applies."""
    enabled = section["tlsOptions"]["enabled"]
    switches = [enabled, *(group.pod.ray.variable("RAY_USE_TLS") for group in groups)]
    turned_on = [switch for switch in switches if switch.text().lower() in _ON]
    if turned_on:
        switch = turned_on[0]
        name = enabled.name if switch is enabled else "RAY_USE_TLS"
        yield warning(
            switch,
            f"{name} has no effect under Roost, whose traffic is encrypted only by its own TLS",
            "For Roost, set tls.enabled in its Helm chart, or give `roost up` --tls.",
        )
    # An empty mapping asks for the default mode, which is DenyAll.
    if (policy := section["networkPolicy"]).given:
        yield warning(
            policy,
            f"{policy.name} has no effect under Roost, which makes no NetworkPolicy for the head "
            "or the workers, so their traffic is not limited",
            "For Roost, apply NetworkPolicies of your own to pods with the label roost.io/cluster.",
        )


def _scheduler_warnings(
    labels: YamlValue, groups: Sequence[NodeGroup], spec: ClusterSpec
) -> Iterator[Finding]:
    """Warn about queues and batch schedulers that the pods would bypass.

    Roost passes only Volcano's labels on to pods. Any other must be in the pod templates.
    """
    queues = [key for key in _QUEUES if labels[key].given]
    for key in queues:
        system, scheduler = _QUEUES[key]
        if all(_has_label(each, key) and _names_scheduler(each, scheduler) for each in groups):
            continue
        further_step = (
            f"set schedulerName: {scheduler} there"
            if scheduler
            else "turn on Kueue's integration for plain pods"
        )
        yield warning(
            labels[key],
            f"under Roost the label {key} reaches no pod, so its pods would bypass the {system} "
            f"queue {labels[key].text()} and its quota",
            f"For Roost only, add that label to every group's pod template, and {further_step}.",
        )
    named = labels[volcano.SCHEDULER_LABEL]
    scheduler = named.text(volcano.SCHEDULER)
    already_warned = scheduler in (_QUEUES[key][1] for key in queues)
    everywhere = all(_names_scheduler(group, scheduler) for group in groups)
    if scheduler not in (volcano.SCHEDULER, "default") and not (already_warned or everywhere):
        yield warning(
            named,
            f"Roost hands pods to no scheduler but Volcano, so they would bypass {scheduler} and "
            "its queues",
            "For Roost only, set that scheduler's schedulerName in every group's pod template.",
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


def _names_scheduler(group: NodeGroup, scheduler: str) -> bool:
    """True if the group's pods name this scheduler, or none is needed."""
    return not scheduler or group.pod.template["spec"]["schedulerName"].content == scheduler
