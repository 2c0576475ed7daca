"""Matches the running Ray nodes to a cluster file's node types, and notes where they differ."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from roost.core.model.errors import InvalidInput
from roost.core.model.labels import NODE_ID_LABEL, NODE_TYPE_LABEL, checked_labels
from roost.core.model.phrases import listed
from roost.core.model.quantities import BYTE_RESOURCES, format_amounts
from roost.core.model.spec import ClusterSpec, NodeType
from roost.internal.ray import wire_pb2 as ray
from roost.ray_cluster.requests import NODE_RESOURCE, Amounts, by_bundle


def type_of(node: ray.Node, spec: ClusterSpec) -> str:
    """Return the name of the node's type, or "" if it is not known.

    Ray's first autoscaler names no types, so an unnamed node is matched by what it offers.
    """
    if name := node.node_type or node.labels.get(NODE_TYPE_LABEL, ""):
        return name
    offered = _comparable(by_bundle(node.total)[None])
    equal = [
        t.name for t in spec.node_types if t.max_workers and _comparable(t.resources) == offered
    ]
    return equal[0] if len(equal) == 1 else ""


def with_what_runs(
    spec: ClusterSpec, workers: Sequence[ray.Node]
) -> tuple[ClusterSpec | None, list[str]]:
    """Return the spec with what Ray found on its nodes, such as memory, and notes on differences.

    The spec is None if the file is another cluster's, whose types and caps would only mislead.
    """
    by_type: dict[str, list[ray.Node]] = {}
    for node in workers:
        by_type.setdefault(type_of(node, spec), []).append(node)
    named = sorted(filter(None, by_type))
    if named and spec.types.keys().isdisjoint(named):
        why = f"it has none of the node types that run ({listed(named)})"
        return None, [f"The cluster file is left out, as it is not this cluster's: {why}."]
    notes = []
    if unknown := sorted(name or "(none)" for name in by_type.keys() - spec.types.keys()):
        notes.append(
            f"Some running nodes have a type that is not in the file: {listed(unknown)}. "
            "They count as fixed nodes."
        )
    node_types = [_as_it_runs(t, by_type.get(t.name, [])) for t in spec.node_types]
    for written, found in zip(spec.node_types, node_types, strict=True):
        for node in by_type.get(written.name, [])[:1]:
            has = _comparable(by_bundle(node.total)[None])
            if any(
                has.get(name) != units for name, units in _comparable(written.resources).items()
            ):
                notes.append(
                    f"A running {written.name} has {format_amounts(has.items())}, unlike the "
                    "file. A new one is taken as "
                    f"{format_amounts(_comparable(found.resources).items())}."
                )
    return replace(spec, node_types=tuple(node_types)), notes


def _as_it_runs(node_type: NodeType, nodes: Sequence[ray.Node]) -> NodeType:
    """Return the type with the resources and labels that its running nodes have as well."""
    # Ray's autoscaler launches for no memory that the file does not state.
    node_type = replace(node_type, detects_memory=False)
    resources, labels = dict(node_type.resources), dict(node_type.labels)
    for node in nodes:
        for name, units in by_bundle(node.total)[None].items():
            if not name.startswith(NODE_RESOURCE):
                resources[name] = max(units, resources.get(name, 0))
        labels = {k: v for k, v in node.labels.items() if _is_of_a_type(k, v)} | labels
    try:
        return replace(node_type, resources=resources, labels=labels)
    except InvalidInput:
        return node_type


def _is_of_a_type(key: str, value: str) -> bool:
    """True if a node type may have this label."""
    try:
        return key != NODE_ID_LABEL and bool(checked_labels({key: value}))
    except InvalidInput:
        return False


def _comparable(amounts: Mapping[str, int]) -> Amounts:
    """Return the amounts without those that differ from one machine of a type to the next."""
    return {
        name: units
        for name, units in amounts.items()
        if name not in BYTE_RESOURCES and not name.startswith((NODE_RESOURCE, "accelerator_type:"))
    }
