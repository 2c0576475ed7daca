"""Reads a manifest's head group and worker groups, and turns each into a node type."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from roost.config.findings import Finding, error_finding, warning
from roost.config.keys import required, unused_keys
from roost.config.kuberay import start_params
from roost.config.kuberay.pods import Pod, read_pod
from roost.config.value import YamlValue
from roost.core.model.quantities import MEMORY
from roost.core.model.spec import MAX_WORKERS, NodeType

HEAD_GROUP = "headgroup"

_SHARED_KEYS = ("template", "rayStartParams", "resources", "labels")
_HEAD_KEYS = (*_SHARED_KEYS, "serviceType", "headService", "enableIngress", "ingressOptions")
_COUNT_KEYS = ("replicas", "minReplicas", "maxReplicas", "numOfHosts")
_WORKER_KEYS = (
    *(*_SHARED_KEYS, *_COUNT_KEYS),
    *("groupName", "suspend", "idleTimeoutSeconds", "scaleStrategy", "priority"),
)
_MISPLACED = {
    **dict.fromkeys(
        ("enableInTreeAutoscaling", "autoscalerOptions", "rayVersion"),
        "Move it up, beside headGroupSpec.",
    ),
    **dict.fromkeys(
        ("nodeSelector", "tolerations", "affinity", "containers"), "Move it under template.spec."
    ),
    **dict.fromkeys(
        ("num-cpus", "num-gpus"),
        "Move it under rayStartParams, in quotes, unless the group has resources of its own.",
    ),
}
_HEAD_KEYS_WITHOUT_EFFECT = _MISPLACED | dict.fromkeys(
    (*_COUNT_KEYS, "groupName", "suspend", "idleTimeoutSeconds"),
    "Remove it: a cluster has exactly one head.",
)
_WORKER_KEYS_WITHOUT_EFFECT = _MISPLACED | {
    **dict.fromkeys(("minWorkers", "min_workers"), "Use minReplicas."),
    **dict.fromkeys(("maxWorkers", "max_workers"), "Use maxReplicas."),
}


class Counts(NamedTuple):
    """A group's size as the file writes it, in replicas of `hosts` pods each."""

    replicas: int = 0
    minimum: int = 0
    maximum: int = 0
    hosts: int = 1
    suspended: bool = False


class NodeGroup(NamedTuple):
    """The head group or one worker group. `section` is its part of the file."""

    name: str
    section: YamlValue
    pod: Pod
    counts: Counts

    @property
    def title(self) -> str:
        """What findings call the group."""
        return f"group {self.name}"

    def how_to_declare(self, name: str, number: str) -> str:
        """Return advice on declaring one more resource, wherever the group declares its others.

        The operator refuses a group that uses both its own resources and start parameters.
        """
        if self.section["resources"].content:
            return f'Declare it in the group\'s resources, as {name}: "{number}".'
        return start_params.how_to_declare(self.section["rayStartParams"], name, number)


def read_head(section: YamlValue) -> NodeGroup:
    return NodeGroup(HEAD_GROUP, section, read_pod(required(section, "template")), Counts())


def read_workers(section: YamlValue) -> NodeGroup:
    counts = Counts(
        replicas=section["replicas"].count(0, MAX_WORKERS),
        minimum=section["minReplicas"].count(0, MAX_WORKERS),
        maximum=section["maxReplicas"].count(MAX_WORKERS, MAX_WORKERS),
        hosts=section["numOfHosts"].count(1, MAX_WORKERS),
        suspended=section["suspend"].flag(),
    )
    name = required(section, "groupName").text()
    return NodeGroup(name, section, read_pod(required(section, "template")), counts)


def node_type(
    group: NodeGroup, resources: dict[str, int], suspended: bool, idle_timeout_ms: int | None
) -> NodeType:
    """Return a group's node type, whose counts are in nodes and not in replicas.

    A count that would overflow is capped, and the minimum and initial counts stay whole replicas.
    """
    counts = group.counts
    hosts = max(counts.hosts, 1)
    max_nodes = MAX_WORKERS // hosts * hosts
    with group.section.locating_errors():
        return NodeType(
            name=group.name,
            resources=resources,
            labels=group.section["labels"].labels(),
            min_workers=min(min(counts.minimum, counts.maximum) * counts.hosts, max_nodes),
            max_workers=min(counts.maximum * counts.hosts, MAX_WORKERS),
            initial_workers=min(counts.replicas * counts.hosts, max_nodes),
            hosts=hosts,
            suspended=suspended or counts.suspended,
            idle_timeout_ms=idle_timeout_ms,
            node_config_json=json.dumps({"template": group.pod.template.plain()}, sort_keys=True),
            detects_memory=MEMORY not in resources,
        )


def group_findings(group: NodeGroup, autoscaling: bool) -> Iterator[Finding]:
    """Yield findings about a group's own keys and counts."""
    section, counts = group.section, group.counts
    if group.name == HEAD_GROUP:
        yield from unused_keys(section, _HEAD_KEYS, _HEAD_KEYS_WITHOUT_EFFECT)
        return
    yield from unused_keys(section, _WORKER_KEYS, _WORKER_KEYS_WITHOUT_EFFECT)
    if counts.minimum > counts.maximum:
        yield error_finding(
            section["minReplicas"],
            f"{group.title}: minReplicas ({counts.minimum}) is above maxReplicas "
            f"({counts.maximum}), which the operator refuses",
            f"Lower minReplicas to {counts.maximum}, or raise maxReplicas to {counts.minimum}.",
        )
    # Kubernetes fills in a priority of 0.
    if (priority := section["priority"]).text("0") != "0":
        fix = "For Roost, give prices with --prices: it launches the cheapest nodes that fit."
        yield warning(priority, f"{group.title}: priority has no effect in Roost", fix)
    if not counts.hosts:
        message = f"{group.title}: numOfHosts is 0, so its replicas have no pods"
        yield warning(section["numOfHosts"], message, "Set it to 1, or remove it.")
    if counts.suspended and autoscaling:
        yield warning(
            section["suspend"],
            f"{group.title} is suspended while autoscaling is on: Roost counts it as empty, but "
            "KubeRay's operator refuses the two together",
            "For KubeRay, remove it, and set its replicas, minReplicas and maxReplicas to 0.",
        )
