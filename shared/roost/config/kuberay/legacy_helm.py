"""Reads values for the Helm chart that came before KubeRay, which has `podTypes`."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from roost.config.cluster_config import ClusterConfig, FileReading
from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import meant_resource, rename_to, required, unused_keys
from roost.config.kuberay import MAX_ENTRIES
from roost.config.kuberay.demands import units_of
from roost.config.kuberay.node_resources import rounding_warning
from roost.config.kuberay.pods import read_amount, read_amounts, rounded_up, unit_warnings
from roost.config.value import YamlValue
from roost.core.model.providers import KUBERNETES_PROVIDER
from roost.core.model.quantities import CPU, GPU, MEMORY, ONE
from roost.core.model.spec import MAX_WORKERS, ClusterSpec, Dialect, NodeType

MARKER_KEYS = ("podTypes", "headPodType")

_TOP_KEYS = (
    *(*MARKER_KEYS, "upscalingSpeed", "idleTimeoutMinutes", "image", "operatorOnly", "clusterOnly"),
    *("namespacedOperator", "operatorNamespace", "operatorImage"),
)
_TYPE_KEYS = (
    *("minWorkers", "maxWorkers", CPU, GPU, "numCPU", "numGPU", MEMORY, "rayResources"),
    *("nodeSelector", "tolerations"),
)
_TOP_KEYS_WITHOUT_EFFECT = dict.fromkeys(_TYPE_KEYS, "Move it into an entry of podTypes.")
_DEFAULT_HEAD = "rayHeadType"
# The rest of a pod's memory goes to the object store.
_MEMORY_PERCENT = 70
_DECIMAL_SUFFIX = re.compile(r"(?<=[0-9.])[kMGTPE]$")
_MAX_MINUTES = 10**9


def read(document: YamlValue) -> FileReading:
    """Read the legacy chart's values as one cluster, with a node type for each pod type."""
    sections = required(document, "podTypes").entries()
    if len(sections) > MAX_ENTRIES:
        raise document["podTypes"].error(f"podTypes passes the limit of {MAX_ENTRIES:,} entries")
    if (head := document["headPodType"].text(_DEFAULT_HEAD)) not in sections:
        raise document["headPodType"].error(
            f"headPodType must name an entry of podTypes: one of {', '.join(sections)}"
        )
    image = document["image"].text()
    node_types = [_node_type(name, section, image) for name, section in sections.items()]
    if (minutes := document["idleTimeoutMinutes"].number(default=5)) > _MAX_MINUTES:
        raise document["idleTimeoutMinutes"].error(f"idleTimeoutMinutes passes {_MAX_MINUTES:,}")
    with document["podTypes"].locating_errors():
        spec = ClusterSpec(
            name="default",
            head_type=head,
            node_types=tuple(node_types),
            max_workers=min(sum(each.max_workers for each in node_types), MAX_WORKERS),
            upscaling_speed=units_of(document["upscalingSpeed"], default=1),
            idle_timeout_ms=math.ceil(minutes * 60_000),
            provider=KUBERNETES_PROVIDER,
            dialect=Dialect.LEGACY_HELM,
        )
    findings = list(unused_keys(document, _TOP_KEYS, _TOP_KEYS_WITHOUT_EFFECT))
    for name, section in sections.items():
        findings += _findings(section, spec.types[name])
    lines = {name: section.line for name, section in sections.items()}
    return FileReading(
        [ClusterConfig(spec, document.line, "legacy Helm values", type_lines=lines)], findings
    )


def _sizes(section: YamlValue) -> dict[str, YamlValue]:
    """Return the pod's CPU, GPU and memory, under either name that the chart has had for them."""
    sizes = {name: section[f"num{name}"] for name in (CPU, GPU) if section[f"num{name}"].given}
    return sizes | {name: section[name] for name in (CPU, GPU, MEMORY) if section[name].given}


def _node_type(name: str, section: YamlValue, image: str) -> NodeType:
    """Return the node type for one entry of `podTypes`."""
    sizes = _sizes(section)
    resources = {key: rounded_up(read_amount(value).units) for key, value in sizes.items()}
    if memory := sizes.get(MEMORY):
        # That operator read G as Gi, and likewise the other suffixes.
        binary = _DECIMAL_SUFFIX.sub(lambda suffix: f"{suffix[0].upper()}i", memory.text())
        units = read_amount(replace(memory, content=binary)).units
        resources[MEMORY] = units * _MEMORY_PERCENT // 100 // ONE * ONE
    resources |= {key: each.units for key, each in read_amounts(section["rayResources"]).items()}
    maximum = section["maxWorkers"].count(0, MAX_WORKERS)
    minimum = min(section["minWorkers"].count(0, MAX_WORKERS), maximum)
    pod = {key: value.text() for key, value in sizes.items()} | {"image": image}
    placement = {key: section[key].plain() for key in ("nodeSelector", "tolerations")}
    with section.locating_errors():
        return NodeType(
            name=name,
            resources=resources,
            min_workers=minimum,
            max_workers=maximum,
            initial_workers=minimum,
            node_config_json=json.dumps({"podType": pod | placement}, sort_keys=True),
            detects_memory=MEMORY not in resources,
        )


def _findings(section: YamlValue, node_type: NodeType) -> Iterator[Finding]:
    """Yield the mistakes in one pod type."""
    subject, sizes, declared = (
        f"pod type {node_type.name}",
        _sizes(section),
        section["rayResources"],
    )
    yield from unused_keys(section, _TYPE_KEYS, {})
    if (minimum := section["minWorkers"].count(0, MAX_WORKERS)) > node_type.max_workers:
        yield error_finding(
            section["minWorkers"],
            f"{subject}: minWorkers ({minimum}) is above maxWorkers ({node_type.max_workers})",
            f"Set maxWorkers to at least {minimum}.",
        )
    if CPU not in sizes and not declared[CPU].given:
        yield error_finding(
            section, f"{subject} has no CPU", "Set CPU to its pod's number of cores."
        )
    for name, value in sizes.items():
        yield from unit_warnings(name.lower(), value, f"{subject}: {name}")
        amount = read_amount(value)
        if name != MEMORY and amount.units % ONE and not declared[name].given:
            yield rounding_warning(name, amount, f"{subject}: {name}")
    for key, value in declared.entries().items():
        if meant := meant_resource(key):
            message = f"{value.name} is a custom resource, not {meant}"
            yield warning(value, message, rename_to(declared, meant))
