"""Finds the smallest change to the cluster file under which a demand fits, by planning again.

The change decides between the codes MAX_WORKERS and SUSPENDED, and `explain` gives it as the fix.
"""

from collections.abc import Callable

from roost.core.model.errors import InvalidInput
from roost.core.model.spec import MAX_WORKERS, ClusterSpec, NodeType
from roost.core.model.spec_changes import SpecChanges
from roost.core.plan.caps import size_of


def smallest_changes(
    spec: ClusterSpec, fits: Callable[[ClusterSpec], bool], most_nodes: int
) -> SpecChanges | None:
    """Return the least change to `spec` under which `fits` is True, or None if there is none.

    It resumes every type and raises every cap, and then undoes all that is not needed.
    `most_nodes` is the most nodes of any one type that the demand could use.
    """

    def works(changes: SpecChanges) -> bool:
        try:
            return fits(changes.applied_to(spec))
        except InvalidInput:  # The minimums pass the cluster's cap.
            return False

    # Changes are undone in this order, so that the types left are small, and not the head's.
    order = sorted(spec.node_types, key=lambda t: (t.name != spec.head_type, -size_of(t)))
    resumed = frozenset(t.name for t in order if t.suspended)
    changes = SpecChanges(resumed, {}, spec.max_workers)
    if not works(changes):
        workers = [t for t in order if t.name != spec.head_type or spec.is_launcher]
        caps = {t.name: _ample_cap(t, most_nodes) for t in workers}
        changes = SpecChanges(
            resumed, caps, min(spec.max_workers + sum(caps.values()), MAX_WORKERS)
        )
        if not works(changes):
            return None
    for node_type in order:
        if works(fewer := changes._replace(resumed=changes.resumed - {node_type.name})):
            changes = fewer
    for node_type in order:
        others = {name: cap for name, cap in changes.type_caps.items() if name != node_type.name}
        if works(fewer := changes._replace(type_caps=others)):
            changes = fewer
    return _lowest_caps(spec, changes, works)


def _lowest_caps(
    spec: ClusterSpec, changes: SpecChanges, works: Callable[[SpecChanges], bool]
) -> SpecChanges:
    """Lower each raised cap in turn, and last the cluster's, as far as the demand still fits."""

    def with_cap(name: str, cap: int) -> SpecChanges:
        return changes._replace(type_caps={**changes.type_caps, name: cap})

    def lowest_cap(name: str) -> int:
        return _lowest(0, changes.type_caps[name], lambda cap: works(with_cap(name, cap)))

    for name in changes.type_caps:
        changes = with_cap(name, lowest_cap(name))
    every_worker = sum(bounds.maximum for bounds in changes.applied_to(spec).bounds.values())
    low, high = spec.max_workers, max(min(changes.cluster_cap, every_worker), spec.max_workers)
    cap = _lowest(low, high, lambda cap: works(changes._replace(cluster_cap=cap)))
    return changes._replace(cluster_cap=cap)


def _ample_cap(node_type: NodeType, most_nodes: int) -> int:
    """Return a cap that leaves `most_nodes` beyond the workers that the type always has."""
    kept = max(node_type.min_workers, min(node_type.initial_workers, node_type.max_workers))
    return min(node_type.whole_replicas(kept + most_nodes), MAX_WORKERS)


def _lowest(low: int, high: int, works: Callable[[int], bool]) -> int:
    """Bisect for the lowest value that works. `high` is known to, so any answer was checked."""
    # Trying a large group is slow where it fits, and `high` is often the answer already.
    middle = high - 1
    while low < high:
        low, high = (low, middle) if works(middle) else (middle + 1, high)
        middle = (low + high) // 2
    return high
