"""Finds the node types of a launcher file, in whichever form the file is written.

The forms are the usual `available_node_types`, a provider's default types, the `head_node` and
`worker_nodes` from before Ray 2.0, and the `local` provider's list of addresses. Each becomes a
`LauncherForm`, with Ray's defaults merged in.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from roost.config.findings import Finding, error_finding, warning
from roost.config.value import YamlValue
from roost.core.model.spec import MAX_WORKERS, ClusterSpec
from roost.core.model.spelling import closest

MAX_NODE_TYPES = 1000
LOCAL_TYPE = "local.cluster.node"
LEGACY_KEYS = ("head_node", "worker_nodes")

_LEGACY_TYPES = ("ray-legacy-head-node-type", "ray-legacy-worker-node-type")
_GCP_IMAGE = "projects/deeplearning-platform-release/global/images/family/common-cpu"
_GCP_DEFAULT = {
    "machineType": "n1-standard-2",
    "disks": [{"boot": True, "initializeParams": {"diskSizeGb": 50, "sourceImage": _GCP_IMAGE}}],
}
# For each provider: the names of Ray's default head and worker types, and the entry of both.
_DEFAULTS: dict[str, tuple[str, str, Mapping[str, object]]] = {
    "aws": (
        "ray.head.default",
        "ray.worker.default",
        {"node_config": {"InstanceType": "m5.large"}},
    ),
    "gcp": (
        "ray_head_default",
        "ray_worker_small",
        {"node_config": _GCP_DEFAULT | {"scheduling": {"preemptible": True}}},
    ),
    "azure": (
        "ray.head.default",
        "ray.worker.default",
        {"node_config": {"azure_arm_parameters": {"vmSize": "Standard_D2s_v3"}}},
    ),
}
# What head_node_type is when left out and the provider's own default is not among the types.
_USUAL_HEADS = ("ray.head.default", "ray_head_default", LOCAL_TYPE, "head")


class DeclaredType(NamedTuple):
    """The parts of one node type in the file. The older forms keep some outside its entry."""

    entry: YamlValue
    resources: YamlValue
    node_config: YamlValue
    min_workers: YamlValue
    max_workers: YamlValue

    @classmethod
    def of(cls, entry: YamlValue) -> Self:
        return cls(
            entry,
            entry["resources"],
            entry["node_config"],
            entry["min_workers"],
            entry["max_workers"],
        )


class LauncherForm(NamedTuple):
    """A launcher file's node types, head type and cap, whichever form it has."""

    # The form's name for display, which is empty for the usual form.
    note: str
    head: str
    types: dict[str, DeclaredType]
    max_workers: int
    findings: list[Finding]
    # Top-level keys that have an effect in this form alone.
    own_keys: tuple[str, ...] = ()


def form_of(document: YamlValue, provider: str) -> LauncherForm:
    """Detect the file's form, and return its node types."""
    section = document["available_node_types"]
    listed = section.entries()
    if len(listed) > MAX_NODE_TYPES:
        raise section.error(f"there are more node types than the limit of {MAX_NODE_TYPES:,}")
    types = {name: DeclaredType.of(entry) for name, entry in listed.items()}
    if not types and (near := closest(section.path, document.entries().keys() - {section.path})):
        raise document[near].error(f"{near} is not a known key: write available_node_types")
    if provider == "local" and types.keys() <= {LOCAL_TYPE}:
        return _on_premises(document, types.get(LOCAL_TYPE))
    cap = document["max_workers"].count(ClusterSpec.max_workers, MAX_WORKERS)
    if not types and not document.entries().keys().isdisjoint(LEGACY_KEYS):
        return _legacy(document, provider, cap)
    note = ""
    if not types:
        if provider not in _DEFAULTS:
            raise section.error(
                "available_node_types must list the node types, the head's included"
            )
        note = "with Ray's default node types"
        types = dict.fromkeys(_DEFAULTS[provider][:2], _default_type(document, provider))
    head, findings = _head(document["head_node_type"], provider, list(types))
    return LauncherForm(note, head, types, cap, findings)


def _head(named: YamlValue, provider: str, types: list[str]) -> tuple[str, list[Finding]]:
    """Return the name of the head's type, which is a guess if the findings have an error."""
    ray_default = _DEFAULTS[provider][0] if provider in _DEFAULTS else None
    usual = next((name for name in (ray_default, *_USUAL_HEADS) if name and name in types), "")
    head = named.text(usual)
    if head in types and (named.given or ray_default in (None, head)):
        return head, []
    if head in types:
        message = f"head_node_type is missing, so Ray would look for a type named {ray_default}"
        return head, [warning(named, message, f"Add head_node_type: {head}.")]
    guess = closest(head or "head", types, cutoff=0) or types[0]
    message = f"head_node_type is {head!r}, which is not among the node types: {', '.join(types)}"
    if not named.given:
        message = "head_node_type is missing"
    return guess, [error_finding(named, message, f"Set it to the head's type, such as {guess}.")]


def _legacy(document: YamlValue, provider: str, cap: int) -> LauncherForm:
    """Read the form from before Ray 2.0, which has `head_node` and `worker_nodes`."""
    head, worker = (_legacy_type(document, key, provider) for key in LEGACY_KEYS)
    own_keys: tuple[str, ...] = LEGACY_KEYS
    # Ray drops the minimum of a file that says nothing about its workers.
    if document["worker_nodes"].entries():
        worker = worker._replace(min_workers=document["min_workers"])
        own_keys += ("min_workers",)
    findings = [
        warning(
            document[key],
            f"{key} is from before Ray 2.0, and today's Ray refuses it",
            "Make it the node_config of a type under available_node_types, and name the head's "
            "type in head_node_type.",
        )
        for key in LEGACY_KEYS
        if document[key].entries()
    ]
    types = dict(zip(_LEGACY_TYPES, (head, worker), strict=True))
    return LauncherForm("from before Ray 2.0", _LEGACY_TYPES[0], types, cap, findings, own_keys)


def _legacy_type(document: YamlValue, key: str, provider: str) -> DeclaredType:
    section = document[key]
    if not (parts := section.entries()):
        return _default_type(document, provider)
    parts.pop("resources", None)
    return DeclaredType.of(_as_if_written(section, {}))._replace(
        resources=section["resources"], node_config=replace(section, content=parts)
    )


def _on_premises(document: YamlValue, declared: DeclaredType | None) -> LauncherForm:
    """Read the `local` provider's form: one type, with as many workers as there are addresses."""
    addresses = document["provider"]["worker_ips"]
    minimum, maximum = document["min_workers"], document["max_workers"]
    findings = []
    if not document["provider"]["coordinator_address"].given:
        machines = len(addresses.items())
        for value in (minimum, maximum):
            if value.count(0, MAX_WORKERS) > machines:
                message = f"{value.name} is above the number of worker_ips, which is {machines}"
                findings.append(warning(value, message, f"Lower it to {machines}, or add some."))
        minimum, maximum = (
            _as_if_written(value, min(value.count(machines, MAX_WORKERS), machines))
            for value in (minimum, maximum)
        )
    cap = maximum.count(ClusterSpec.max_workers, MAX_WORKERS)
    declared = declared or DeclaredType.of(_as_if_written(document["provider"], {}))
    own_keys = () if declared.min_workers.given else ("min_workers",)
    if not declared.min_workers.given:
        declared = declared._replace(min_workers=minimum)
    if not declared.max_workers.given:
        declared = declared._replace(max_workers=_as_if_written(maximum, cap))
    return LauncherForm("", LOCAL_TYPE, {LOCAL_TYPE: declared}, cap, findings, own_keys)


def _default_type(document: YamlValue, provider: str) -> DeclaredType:
    content = _DEFAULTS[provider][2] if provider in _DEFAULTS else {}
    return DeclaredType.of(_as_if_written(document["provider"], content))


def _as_if_written(location: YamlValue, content: object) -> YamlValue:
    """Return a value as if the file had `content` at `location`."""
    if isinstance(content, Mapping):
        return replace(
            location, content={k: _as_if_written(location, v) for k, v in content.items()}
        )
    if isinstance(content, list):
        return replace(location, content=[_as_if_written(location, each) for each in content])
    return replace(location, content=str(content))
