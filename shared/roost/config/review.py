"""Findings that follow from a spec alone, and so hold for every format."""

from collections.abc import Iterator

from roost.config.findings import Finding, Severity
from roost.config.reading import ClusterConfig
from roost.core.model.providers import KUBERNETES_PROVIDER
from roost.core.model.spec import NodeType
from roost.core.plan.caps import Headroom


def review(cluster: ClusterConfig) -> Iterator[Finding]:
    spec = cluster.spec
    nodes_left = Headroom(spec).nodes_left()
    used = [node_type for node_type in spec.node_types if node_type.max_workers]
    unpriced = [node_type.name for node_type in used if node_type.price_micros is None]

    def warning(name: str, message: str, fix: str) -> Finding:
        return Finding(Severity.WARNING, cluster.type_lines.get(name, cluster.line), message, fix)

    for node_type in spec.node_types:
        if barrier := _barrier(cluster, node_type, nodes_left):
            cause, fix = barrier
            message = f"node type {node_type.name} can never launch: {cause}"
            yield warning(node_type.name, message, fix)
    if 0 < len(unpriced) < len(used):
        for name in unpriced:
            message = f"node type {name} has no price, so nodes are chosen by size and not by price"
            yield warning(name, message, f"Give {name} a price too, where the others have theirs.")


def _barrier(
    cluster: ClusterConfig, node_type: NodeType, nodes_left: int
) -> tuple[str, str] | None:
    """What keeps every node of a type from launching, and the fix."""
    spec, name, hosts = cluster.spec, node_type.name, node_type.hosts
    if node_type.suspended or spec.bounds[name].minimum:
        return None
    if name == spec.head_type and not node_type.max_workers:
        return None
    if not node_type.max_workers and spec.provider == KUBERNETES_PROVIDER:
        # There the cluster's cap is the sum of its groups' maximums, and rises with them.
        return "its maximum is 0", f"Raise {'maxReplicas' if cluster.gang else 'maxWorkers'}."
    if not spec.autoscaling:
        fix = "Set its replicas, or enableInTreeAutoscaling: true."
        return "autoscaling is off, and it has no replicas", fix
    causes, caps = [], []
    if not spec.bounds[name].maximum:
        causes.append(f"its max_workers is {node_type.max_workers}")
        caps.append(f"its max_workers to at least {hosts}")
    if nodes_left < hosts:
        owed = spec.max_workers - nodes_left
        taken = f", of which other types' minimums take {owed}" * (owed > 0)
        causes.append(f"the cluster's max_workers is {spec.max_workers}{taken}")
        caps.append(f"the cluster's max_workers to at least {owed + hosts}")
    together = f"its {hosts} hosts come together, but " * (hosts > 1)
    return (together + " and ".join(causes), f"Raise {' and '.join(caps)}.") if causes else None
