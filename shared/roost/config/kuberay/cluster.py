"""Reads a RayClusterSpec, which every KubeRay kind contains and Helm values render."""

import json
from collections.abc import Iterator, Mapping

from roost.config.cluster_config import ClusterConfig
from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import required, unused_keys
from roost.config.kuberay import MAX_ENTRIES
from roost.config.kuberay.groups import (
    HEAD_GROUP,
    NodeGroup,
    group_findings,
    node_type,
    read_head,
    read_workers,
)
from roost.config.kuberay.installs import command_installs
from roost.config.kuberay.node_resources import read_node_resources
from roost.config.kuberay.pod_group import pod_group_findings
from roost.config.kuberay.pods import pod_findings
from roost.config.kuberay.protection import protection_findings, protection_settings
from roost.config.kuberay.unsupported import unsupported_findings
from roost.config.kuberay.versions import version_findings
from roost.config.value import YamlValue
from roost.core.model.gang import gang_of
from roost.core.model.providers import KUBERNETES_PROVIDER
from roost.core.model.quantities import CPU, ONE
from roost.core.model.spec import MAX_WORKERS, ClusterSpec, ConsolidationSpec, Dialect, NodeType
from roost.core.model.spelling import closest

CLUSTER_KEYS = (
    *("headGroupSpec", "workerGroupSpecs", "enableInTreeAutoscaling", "autoscalerOptions"),
    *("rayVersion", "suspend", "networkPolicy", "tlsOptions"),
    # These have no bearing on what is scheduled where.
    *("authOptions", "gcsFaultToleranceOptions", "headServiceAnnotations", "historyServerOptions"),
    *("managedBy", "upgradeStrategy"),
)
_CLUSTER_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(
        ("replicas", "minReplicas", "maxReplicas", "numOfHosts", "rayStartParams", "resources"),
        "Move it into a group.",
    ),
    **dict.fromkeys(("idleTimeoutSeconds", "upscalingMode"), "Move it under autoscalerOptions."),
    **dict.fromkeys(("maxWorkers", "max_workers"), "Set maxReplicas on each worker group."),
}
_OPTION_KEYS = (
    *("idleTimeoutSeconds", "upscalingMode", "version", "args", "command", "env", "envFrom"),
    *("image", "imagePullPolicy", "resources", "securityContext", "volumeMounts"),
)
_OPTION_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(("minReplicas", "maxReplicas"), "Move it into a worker group."),
    "enableInTreeAutoscaling": "Move it up, beside autoscalerOptions.",
    "idleTimeoutMinutes": "Use idleTimeoutSeconds, in seconds.",
    "upscalingSpeed": "Use upscalingMode, which is Default or Conservative.",
}
_SPEEDS = {"Default": 1000, "Aggressive": 1000, "Conservative": 1}
_IDLE_TIMEOUT_S = 60
_V2_VARIABLE = "RAY_enable_autoscaler_v2"
_CONSOLIDATION = "roost.io/consolidation"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def read_cluster_spec(
    manifest: YamlValue, section: YamlValue, format: str, submitter: Mapping[str, int] | None = None
) -> tuple[ClusterConfig, list[Finding]]:
    """Return the cluster that `section` of a `manifest` describes, and the findings about it.

    `submitter` is what a RayJob's submitter requests, which counts towards the gang.
    """
    groups, findings = _groups(section)
    options, autoscaling = section["autoscalerOptions"], section["enableInTreeAutoscaling"].flag()
    suspended, autoscaler_v2 = section["suspend"].flag(), _has_autoscaler_v2(options, groups[0])
    node_types, detects_cpu = [], False
    for group in groups:
        resources, found = read_node_resources(group, autoscaling)
        idle_timeout_ms = _own_idle_timeout_ms(group) if autoscaler_v2 else None
        if CPU not in resources:
            detects_cpu = True
        node_types.append(node_type(group, resources, suspended, idle_timeout_ms))
        findings += [*found, *group_findings(group, autoscaling), *command_installs(group)]
        findings += pod_findings(group.pod, group.title)
    spec = _spec(manifest["metadata"], section, groups, node_types)
    findings += [
        *unused_keys(section, CLUSTER_KEYS, _CLUSTER_KEYS_WITHOUT_EFFECT),
        *_option_findings(options, groups, autoscaling, autoscaler_v2),
        *version_findings(section["rayVersion"], groups),
        *pod_group_findings(manifest["metadata"], section, groups, spec),
        *protection_findings(section, groups),
        *unsupported_findings(manifest, section, groups, spec),
    ]
    gang = gang_of(spec, {group.name: group.pod.effective_requests for group in groups}, submitter)
    lines = {group.name: group.section.line for group in groups}
    cluster = ClusterConfig(
        spec, manifest.line, format, gang, type_lines=lines, detects_cpu=detects_cpu
    )
    return cluster, findings


def _groups(section: YamlValue) -> tuple[list[NodeGroup], list[Finding]]:
    """Return the head group and then the worker groups, with an error for each repeated name."""
    groups, findings = {HEAD_GROUP: read_head(required(section, "headGroupSpec"))}, []
    for entry in section["workerGroupSpecs"].items(MAX_ENTRIES):
        group = read_workers(entry)
        if (first := groups.setdefault(group.name, group)) is not group:
            message = f"the group on line {first.section.line} is also called {group.name}"
            findings.append(
                error_finding(entry["groupName"], message, "Give it a name of its own.")
            )
    return list(groups.values()), findings


def _spec(
    metadata: YamlValue, section: YamlValue, groups: list[NodeGroup], node_types: list[NodeType]
) -> ClusterSpec:
    """Return the spec of a RayCluster, given the node types that were read from its groups."""
    options = section["autoscalerOptions"]
    annotations = metadata["annotations"].entries()
    provider_config = {
        "namespace": metadata["namespace"].text(),
        "labels": metadata["labels"].plain() or {},
        "annotations": {k: v.plain() for k, v in annotations.items() if k != _LAST_APPLIED},
        **protection_settings(section, groups),
    }
    with section["workerGroupSpecs"].locating_errors():
        return ClusterSpec(
            name=name_of(metadata),
            head_type=HEAD_GROUP,
            node_types=tuple(node_types),
            consolidation=ConsolidationSpec(
                enabled=metadata["annotations"][_CONSOLIDATION].flag(default=True)
            ),
            # Suspended groups count towards the cap, so that resuming one needs no other change.
            max_workers=min(sum(each.max_workers for each in node_types), MAX_WORKERS),
            autoscaling=section["enableInTreeAutoscaling"].flag(),
            upscaling_speed=_SPEEDS.get(options["upscalingMode"].text(), _SPEEDS["Default"]) * ONE,
            idle_timeout_ms=options["idleTimeoutSeconds"].count(_IDLE_TIMEOUT_S, MAX_WORKERS)
            * 1000,
            provider=KUBERNETES_PROVIDER,
            dialect=Dialect.KUBERAY,
            provider_config_json=json.dumps(provider_config, sort_keys=True),
        )


def name_of(metadata: YamlValue) -> str:
    """Return a Kubernetes object's name, or else its generateName, or else "default"."""
    return metadata["name"].text() or metadata["generateName"].text().rstrip("-") or "default"


def _own_idle_timeout_ms(group: NodeGroup) -> int | None:
    seconds = group.section["idleTimeoutSeconds"]
    return seconds.count(0, MAX_WORKERS) * 1000 if seconds.given else None


def _has_autoscaler_v2(options: YamlValue, head: NodeGroup) -> bool:
    switch = head.pod.ray.variable(_V2_VARIABLE)
    return options["version"].text() == "v2" or switch.text().lower() in ("1", "true")


def _option_findings(
    options: YamlValue, groups: list[NodeGroup], autoscaling: bool, autoscaler_v2: bool
) -> Iterator[Finding]:
    """Yield findings about autoscalerOptions, and idle timeouts that would have no effect."""
    yield from unused_keys(options, _OPTION_KEYS, _OPTION_KEYS_WITHOUT_EFFECT)
    for key, choices in (("upscalingMode", tuple(_SPEEDS)), ("version", ("v1", "v2"))):
        if (choice := options[key].text(choices[0])) not in choices:
            message = f"{options[key].name} is {choice!r}, which Kubernetes would refuse"
            meant = closest(choice, choices) or f"one of {', '.join(choices)}"
            yield error_finding(options[key], message, f"Write {meant}.")
    turn_on = "Set enableInTreeAutoscaling to true, or remove it."
    if options.content and not autoscaling:
        yield warning(options, f"{options.name} has no effect, as autoscaling is off", turn_on)
    for group in groups[1:]:
        if _own_idle_timeout_ms(group) is None:
            continue
        location, what = group.section["idleTimeoutSeconds"], f"{group.title}: idleTimeoutSeconds"
        if not autoscaling:
            yield warning(location, f"{what} has no effect, as autoscaling is off", turn_on)
        elif not autoscaler_v2:
            message = f"{what} has no effect without version 2 of Ray's autoscaler"
            fix = "Set autoscalerOptions.version to v2."
            # The operator refuses a cluster that chooses the version in both ways.
            if groups[0].pod.ray.variable(_V2_VARIABLE).given:
                fix = f'Set the head\'s {_V2_VARIABLE} to "1".'
            yield warning(location, message, fix)
