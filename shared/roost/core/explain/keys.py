"""Words caps in the keys and units of the cluster file that the user wrote.

Each form of file names its caps differently, and a fix must be something that can be typed in.
"""

from roost.core.model.spec import ClusterSpec, Dialect
from roost.core.model.spec_changes import SpecChanges

_MAXIMUM = {
    Dialect.LAUNCHER: "max_workers",
    Dialect.KUBERAY: "maxReplicas",
    Dialect.LEGACY_HELM: "maxWorkers",
}


def maximum_key(spec: ClusterSpec) -> str:
    return _MAXIMUM[Dialect(spec.dialect)]


def size_key(spec: ClusterSpec) -> str:
    """Return the key that a new node type must set in order to have workers."""
    return maximum_key(spec) if spec.autoscaling else "replicas"


def type_cap(spec: ClusterSpec, name: str) -> str:
    """Say what limits the workers of a node type."""
    if not spec.autoscaling:
        return f"autoscaling is off, with {spec.bounds[name].maximum} of {name}"
    return f"{maximum_key(spec)} of {name} is {_written(spec, name, spec.types[name].max_workers)}"


def steps(changes: SpecChanges, spec: ClusterSpec) -> list[str]:
    """Return the edits to the cluster file that make these changes."""
    edits = [f"remove `suspend` from {name}" for name in sorted(changes.resumed)]
    edits += [_raise_type_cap(spec, name, cap) for name, cap in changes.type_caps.items()]
    if changes.cluster_cap > spec.max_workers and spec.is_launcher:
        edits.append(f"raise the cluster's max_workers to {changes.cluster_cap}")
    return edits


def _raise_type_cap(spec: ClusterSpec, name: str, nodes: int) -> str:
    keys = [maximum_key(spec)] if nodes > spec.types[name].max_workers else []
    if not spec.autoscaling:
        keys.insert(0, "replicas")
    return f"raise {' and '.join(keys)} of {name} to {_written(spec, name, nodes)}"


def _written(spec: ClusterSpec, name: str, nodes: int) -> int:
    """Convert nodes to the unit of the file, which is replicas in all but the launcher form."""
    return nodes if spec.is_launcher else nodes // spec.types[name].hosts
