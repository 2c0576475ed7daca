"""The launcher's forms, each brought to one list of node types with Ray's defaults merged in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from roost.config.findings import Finding
from roost.config.keys import mistake, warning
from roost.config.value import YamlValue
from roost.core.model.spec import MAX_WORKERS, ClusterSpec
from roost.core.model.spelling import closest

MAX_NODE_TYPES = 1000
LOCAL_TYPE = "local.cluster.node"
LEGACY_KEYS = ("head_node", "worker_nodes")

_LEGACY_TYPES = ("ray-legacy-head-node-type", "ray-legacy-worker-node-type")
# The names of a provider's default head and worker, and what it has for both of them.
_DEFAULTS: dict[str, tuple[str, str, Mapping[str, object]]] = {
    "aws": (
        "ray.head.default",
        "ray.worker.default",
        {"node_config": {"InstanceType": "m5.large"}},
    ),
    "gcp": (
        "ray_head_default",
        "ray_worker_small",
        {"node_config": {"machineType": "n1-standard-2"}},
    ),
    "azure": (
        "ray.head.default",
        "ray.worker.default",
        {"node_config": {"azure_arm_parameters": {"vmSize": "Standard_D2s_v3"}}},
    ),
}
# What head_node_type is when left out and the provider's own default is not among the types.
_USUAL_HEADS = ("ray.head.default", "ray_head_default", LOCAL_TYPE, "head")


class Declared(NamedTuple):
    """One node type. The older forms keep its parts in other places than its entry."""

    entry: YamlValue
    resources: YamlValue
    node_config: YamlValue
    min_workers: YamlValue
    max_workers: YamlValue

    @classmethod
    def of(cls, entry: YamlValue) -> "Declared":
        return cls(entry, *(entry[key] for key in cls._fields[1:]))


class Form(NamedTuple):
    # For people; empty for the usual form.
    note: str
    head: str
    types: dict[str, Declared]
    max_workers: int
    findings: list[Finding]
    # Top-level keys that have an effect in this form alone.
    own_keys: tuple[str, ...] = ()


def form_of(document: YamlValue, provider: str) -> Form:
    section = document["available_node_types"]
    listed = section.entries()
    if len(listed) > MAX_NODE_TYPES:
        raise section.error(f"there are more node types than the limit of {MAX_NODE_TYPES:,}")
    types = {name: Declared.of(entry) for name, entry in listed.items()}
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
    return Form(note, head, types, cap, findings)


def _head(named: YamlValue, provider: str, types: list[str]) -> tuple[str, list[Finding]]:
    rays = _DEFAULTS[provider][0] if provider in _DEFAULTS else None
    usual = next((name for name in (rays, *_USUAL_HEADS) if name and name in types), "")
    head = named.text(usual)
    if head in types and (named.given or rays in (None, head)):
        return head, []
    if head in types:
        message = f"head_node_type is missing, so Ray would look for a type named {rays}"
        return head, [warning(named, message, f"Add head_node_type: {head}.")]
    guess = closest(head or "head", types, cutoff=0) or types[0]
    message = f"head_node_type is {head!r}, which is not among the node types: {', '.join(types)}"
    if not named.given:
        message = "head_node_type is missing"
    return guess, [mistake(named, message, f"Set it to the head's type, such as {guess}.")]


def _legacy(document: YamlValue, provider: str, cap: int) -> Form:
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
    return Form("from before Ray 2.0", _LEGACY_TYPES[0], types, cap, findings, own_keys)


def _legacy_type(document: YamlValue, key: str, provider: str) -> Declared:
    section = document[key]
    if not (parts := section.entries()):
        return _default_type(document, provider)
    parts.pop("resources", None)
    return Declared.of(_written(section, {}))._replace(
        resources=section["resources"], node_config=replace(section, content=parts)
    )


def _on_premises(document: YamlValue, declared: Declared | None) -> Form:
    """Provider `local`: one type, with as many workers as there are addresses."""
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
            _written(value, min(value.count(machines, MAX_WORKERS), machines))
            for value in (minimum, maximum)
        )
    cap = maximum.count(ClusterSpec.max_workers, MAX_WORKERS)
    declared = declared or Declared.of(_written(document["provider"], {}))
    own_keys = () if declared.min_workers.given else ("min_workers",)
    if not declared.min_workers.given:
        declared = declared._replace(min_workers=minimum)
    if not declared.max_workers.given:
        declared = declared._replace(max_workers=_written(maximum, cap))
    return Form("", LOCAL_TYPE, {LOCAL_TYPE: declared}, cap, findings, own_keys)


def _default_type(document: YamlValue, provider: str) -> Declared:
    content = _DEFAULTS[provider][2] if provider in _DEFAULTS else {}
    return Declared.of(_written(document["provider"], content))


def _written(place: YamlValue, content: object) -> YamlValue:
    """As if the file had this content in that place."""
    if isinstance(content, Mapping):
        return replace(place, content={k: _written(place, v) for k, v in content.items()})
    return replace(place, content=str(content))
