"""Warns about node types that can never launch or lack a price, whatever the file's format.

The CLI runs these checks after it has applied any prices file, as they need only the spec.
"""

from collections.abc import Iterator

from roost.config.cluster_config import ClusterConfig
from roost.config.findings import Finding, Severity
from roost.core.model.providers import KUBERNETES_PROVIDER
from roost.core.model.spec import NodeType
from roost.core.plan.caps import Headroom


def review(cluster: ClusterConfig) -> Iterator[Finding]:
    """Yield the warnings that follow from a cluster's spec."""
    spec = cluster.spec
    nodes_left = Headroom(spec).nodes_left()
    used = [node_type for node_type in spec.node_types if node_type.max_workers]
    unpriced = [node_type.name for node_type in used if node_type.price_micros is None]

    def warning(name: str, message: str, fix: str) -> Finding:
        return Finding(Severity.WARNING, cluster.type_lines.get(name, cluster.line), message, fix)

    for node_type in spec.node_types:
        if obstacle := _why_never_launches(cluster, node_type, nodes_left):
            problem, fix = obstacle
            message = f"node type {node_type.name} can never launch: {problem}"
            yield warning(node_type.name, message, fix)
    if 0 < len(unpriced) < len(used):
        for name in unpriced:
            message = f"node type {name} has no price, so nodes are chosen by size and not by price"
            yield warning(name, message, f"Give {name} a price too, where the others have theirs.")


def _why_never_launches(
    cluster: ClusterConfig, node_type: NodeType, nodes_left: int
) -> tuple[str, str] | None:
    """Return what keeps every node of a type from launching, and the fix, or None."""
    spec, name, hosts = cluster.spec, node_type.name, node_type.hosts
    if node_type.suspended or spec.bounds[name].minimum:
        return None
    if name == spec.head_type and not node_type.max_workers:
        return None
    if not node_type.max_workers and spec.provider == KUBERNETES_PROVIDER:
        # On Kubernetes the cluster's cap is the sum of its groups' maximums, and rises with them.
        return "its maximum is 0", f"Raise {'maxReplicas' if cluster.gang else 'maxWorkers'}."
    if not spec.autoscaling:
        fix = "Set its replicas, or enableInTreeAutoscaling: true."
        return "autoscaling is off, and it has no replicas", fix
    problems, caps = [], []
    if not spec.bounds[name].maximum:
        problems.append(f"its max_workers is {node_type.max_workers}")
        caps.append(f"its max_workers to at least {hosts}")
    if nodes_left < hosts:
        owed = spec.max_workers - nodes_left
        taken = f", of which other types' minimums take {owed}" if owed > 0 else ""
        problems.append(f"the cluster's max_workers is {spec.max_workers}{taken}")
        caps.append(f"the cluster's max_workers to at least {owed + hosts}")
    if not problems:
        return None
    together = f"its {hosts} hosts come together, but " if hosts > 1 else ""
    return together + " and ".join(problems), f"Raise {' and '.join(caps)}."
