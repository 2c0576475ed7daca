"""Ray's cluster-launcher YAML, with the keys that Roost adds to it."""

import json
import math
import re
from collections.abc import Iterator

from roost.config.findings import Finding
from roost.config.keys import closest, unused_keys, warning
from roost.config.value import Value
from roost.core.labels import checked_labels
from roost.core.quantities import BYTE_RESOURCES, CPU, GPU, MEMORY, ONE, checked_offer, to_units
from roost.core.spec import MAX_WORKERS, MICROS, PROCESS_PROVIDER, ClusterSpec, NodeType

MAX_NODE_TYPES = 1000
_MAX_SETTING = 10**9
_LEAST_LIKELY_BYTES = 2**20

# Ray's own name for nodes that are local processes.
_PROVIDER_ALIASES = {"fake_multinode": PROCESS_PROVIDER}
# What head_node_type is when left out: Ray's default for each provider, and then Roost's.
_DEFAULT_HEADS = ("ray.head.default", "ray_head_default", "head")

_CLUSTER_KEYS = (
    *("cluster_name", "max_workers", "upscaling_speed", "idle_timeout_minutes", "provider"),
    *("head_node_type", "available_node_types"),
    # These set up Ray's machines, and have no bearing on what is scheduled where.
    *("auth", "docker", "file_mounts", "cluster_synced_files", "file_mounts_sync_continuously"),
    *("rsync_exclude", "rsync_filter", "metadata", "no_restart", "initialization_commands"),
    *("setup_commands", "head_setup_commands", "worker_setup_commands"),
    *("head_start_ray_commands", "worker_start_ray_commands"),
)
_TYPE_KEYS = (
    *("resources", "labels", "min_workers", "max_workers", "idle_timeout_s", "node_config"),
    *("price", "suspend", "hosts"),
    *("docker", "initialization_commands", "worker_setup_commands"),
)
_MOVE_TO_TYPE = "Move it into a node type under available_node_types."
_CLUSTER_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys(
        ("min_workers", "resources", "labels", "price", "suspend", "hosts"), _MOVE_TO_TYPE
    ),
    **dict.fromkeys(("head_node", "worker_nodes"), "Move it into each node type's node_config."),
    **dict.fromkeys(("autoscaling_mode", "target_utilization_fraction"), "Use upscaling_speed."),
    "initial_workers": "Set min_workers on a node type.",
    "idle_timeout_s": "Use idle_timeout_minutes here, or move it into a node type.",
    "launch_timeout_s": "Move it under provider.",
}
_TYPE_KEYS_WITHOUT_EFFECT = {
    **dict.fromkeys((CPU, GPU, MEMORY), "Move it under resources."),
    "priority": "Give the node types a price: Roost launches the cheapest that fit.",
    "idle_timeout_minutes": "Use idle_timeout_s here.",
    "initial_workers": "Use min_workers.",
    "upscaling_speed": "Move it to the top level.",
    "launch_timeout_s": "Move it under provider.",
}


def read(document: Value) -> tuple[ClusterSpec, list[Finding]]:
    spec = _cluster(document)
    return spec, list(_warnings(document, spec))


def _cluster(document: Value) -> ClusterSpec:
    declared = document["available_node_types"]
    if not (types := declared.entries()):
        near = closest(declared.path, document.entries().keys() - set(_CLUSTER_KEYS))
        if near:
            raise document[near].error(f"{near} is not a known key: write available_node_types")
        raise declared.error("available_node_types must list the node types, the head's included")
    if len(types) > MAX_NODE_TYPES:
        raise declared.error(f"there are more node types than the limit of {MAX_NODE_TYPES:,}")
    head, cap = _head(document, types), document["max_workers"]
    max_workers = cap.count(ClusterSpec.max_workers, MAX_WORKERS)
    node_types = tuple(
        _node_type(name, entry, default_max=0 if name == head else max_workers)
        for name, entry in types.items()
    )
    provider, speed = document["provider"], document["upscaling_speed"]
    kind = provider["type"].text(PROCESS_PROVIDER)
    if provider["launch_timeout_s"].number(default=1) == 0:
        raise provider["launch_timeout_s"].error("provider.launch_timeout_s must be above zero")
    with speed.blamed():
        speed_units = to_units(speed.number(default=1), speed.name)
    # The spec's own checks: that the head's type exists, and then that the minimums fit the cap.
    with (cap if head in types else document["head_node_type"]).blamed():
        return ClusterSpec(
            name=document["cluster_name"].text("default"),
            head_type=head,
            node_types=node_types,
            max_workers=max_workers,
            upscaling_speed=speed_units,
            idle_timeout_ms=_or(
                _scaled(document["idle_timeout_minutes"], 60_000), ClusterSpec.idle_timeout_ms
            ),
            launch_timeout_ms=_or(
                _scaled(provider["launch_timeout_s"], 1000), ClusterSpec.launch_timeout_ms
            ),
            provider=_PROVIDER_ALIASES.get(kind, kind),
            provider_config_json=_json(provider, "type", "launch_timeout_s"),
        )


def _head(document: Value, types: dict[str, Value]) -> str:
    default = next((name for name in _DEFAULT_HEADS if name in types), "")
    if head := document["head_node_type"].text(default):
        return head
    raise document.error(f"head_node_type is missing: set it to one of {', '.join(types)}")


def _node_type(name: str, entry: Value, default_max: int) -> NodeType:
    minimum, maximum = entry["min_workers"], entry["max_workers"]
    min_workers = minimum.count(0, MAX_WORKERS)
    if not maximum.given and min_workers > default_max:
        raise minimum.error(
            f"node type {name}: min_workers ({min_workers}) is above max_workers, which is "
            f"{default_max} when left out (0 for the head's type, else the cluster's max_workers)"
        )
    resources, labels = _resources(entry["resources"]), _labels(entry["labels"])
    hosts = entry["hosts"].count(1, MAX_WORKERS)
    # The type's own checks: that it has a host, and then that its minimum fits its maximum.
    with (minimum if hosts else entry["hosts"]).blamed():
        return NodeType(
            name=name,
            resources=resources,
            labels=labels,
            min_workers=min_workers,
            max_workers=maximum.count(default_max, MAX_WORKERS),
            initial_workers=min_workers,
            hosts=hosts,
            suspended=entry["suspend"].flag(),
            price_micros=_scaled(entry["price"], MICROS),
            idle_timeout_ms=_scaled(entry["idle_timeout_s"], 1000),
            node_config_json=_json(entry["node_config"]),
        )


def _resources(section: Value) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for name, value in section.entries().items():
        # In {braces}, YAML reads each of these slips as a key with no value.
        if not value.given and name.isdigit():
            raise value.error(f"{section.name} has a decimal comma before {name}: write a point")
        if not value.given and re.search(r":[0-9.]+[A-Za-z]{0,2}$", name):
            raise value.error(f"{value.name} has no amount: put a space after the colon")
        if value.given:
            number = value.quantity() if name in BYTE_RESOURCES else value.number()
            with value.blamed():
                amounts |= checked_offer({name: to_units(number, value.name)})
    return amounts


def _labels(section: Value) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, value in section.entries().items():
        if value.content is not None:
            with value.blamed():
                labels |= checked_labels({key: value.text()})
    return labels


def _scaled(value: Value, factor: int) -> int | None:
    """A setting in a finer unit, rounded up so that only zero reads as zero."""
    if not value.given:
        return None
    if (number := value.number()) > _MAX_SETTING:
        raise value.error(f"{value.name} is past the limit of {_MAX_SETTING:,}")
    return math.ceil(number * factor)


def _or(setting: int | None, default: int) -> int:
    return default if setting is None else setting


def _json(section: Value, *left_out: str) -> str:
    kept = {key: value.plain() for key, value in section.entries().items() if key not in left_out}
    return json.dumps(kept, sort_keys=True) if kept else ""


def _warnings(document: Value, spec: ClusterSpec) -> Iterator[Finding]:
    yield from unused_keys(document, _CLUSTER_KEYS, _CLUSTER_KEYS_WITHOUT_EFFECT)
    # A provider's other keys are its own business.
    for key, value in document["provider"].entries().items():
        if (meant := closest(key, ("type", "launch_timeout_s"))) and meant != key:
            yield warning(value, f"{value.name} is not a known key", f"Rename it to {meant}.")
    for name, entry in document["available_node_types"].entries().items():
        yield from unused_keys(entry, _TYPE_KEYS, _TYPE_KEYS_WITHOUT_EFFECT)
        yield from _resource_warnings(entry, spec.types[name], name == spec.head_type)
        yield from _cap_warnings(entry, spec.types[name], spec, document["max_workers"].given)


def _resource_warnings(entry: Value, node_type: NodeType, head: bool) -> Iterator[Finding]:
    section, instance_type = entry["resources"], entry["node_config"]["InstanceType"]
    if instance_type.given and not section[CPU].given:
        yield warning(
            section,
            f"node type {node_type.name} offers no CPU, as Roost does not look up InstanceType",
            "List the machine's CPU, GPU and memory under resources.",
        )
    elif not node_type.resources and not (head and section.entries()):
        yield warning(
            section,
            f"node type {node_type.name} offers no resources",
            "List them under resources, as in {CPU: 4}"
            + (", or write {CPU: 0} for a head that runs no work." if head else "."),
        )
    for name, value in section.entries().items():
        plain = name.lower().removeprefix("num_").removeprefix("nvidia.com/").removesuffix("s")
        meant = closest(plain, (CPU, GPU, MEMORY), cutoff=1)
        if not value.given:
            yield warning(value, f"{value.name} has no amount", "Give it one, or remove it.")
        elif meant and meant != name:
            message = f"{value.name} is a custom resource, not {meant}"
            yield warning(value, message, f"Rename it to {meant}.")
        elif name in BYTE_RESOURCES and 0 < value.quantity() < _LEAST_LIKELY_BYTES:
            message = f"{value.name} is only {node_type.resources[name] / ONE:g} bytes"
            yield warning(value, message, "Give it a suffix such as Mi or Gi.")


def _cap_warnings(
    entry: Value, node_type: NodeType, spec: ClusterSpec, cap_given: bool
) -> Iterator[Finding]:
    name, most = node_type.name, spec.bounds[node_type.name].maximum
    if not cap_given and most > spec.max_workers:
        yield warning(
            entry["max_workers"],
            f"node type {name} allows {most} workers, but the cluster's max_workers is "
            f"{spec.max_workers} when left out",
            f"Add max_workers: {most} at the top level.",
        )
    elif 0 < min(node_type.max_workers, spec.max_workers) < node_type.hosts:
        yield warning(
            entry["hosts"],
            f"node type {name} can never launch: its {node_type.hosts} hosts pass max_workers",
            f"Raise max_workers, which counts nodes, to at least {node_type.hosts}.",
        )
