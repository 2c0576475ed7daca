"""The smallest change to the cluster file under which a demand fits, checked by planning again."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from roost.core.explain import keys
from roost.core.model.errors import InvalidInput
from roost.core.model.spec import MAX_WORKERS, ClusterSpec, NodeType
from roost.core.plan.caps import size_of

Fits = Callable[[ClusterSpec], bool]


class Changes(NamedTuple):
    resumed: frozenset[str]
    type_caps: Mapping[str, int]
    cluster_cap: int

    def applied_to(self, spec: ClusterSpec) -> ClusterSpec:
        node_types = tuple(self._change(spec, node_type) for node_type in spec.node_types)
        return replace(spec, node_types=node_types, max_workers=self.cluster_cap)

    def _change(self, spec: ClusterSpec, node_type: NodeType) -> NodeType:
        if node_type.name in self.resumed:
            node_type = replace(node_type, suspended=False)
        if (cap := self.type_caps.get(node_type.name)) is None:
            return node_type
        initial = node_type.initial_workers if spec.autoscaling else cap
        return replace(
            node_type, max_workers=max(cap, node_type.max_workers), initial_workers=initial
        )

    def raises_a_cap(self, spec: ClusterSpec) -> bool:
        return bool(self.type_caps) or self.cluster_cap > spec.max_workers

    def steps(self, spec: ClusterSpec) -> list[str]:
        steps = [f"remove `suspend` from {name}" for name in sorted(self.resumed)]
        steps += [keys.raise_type_cap(spec, name, cap) for name, cap in self.type_caps.items()]
        if self.cluster_cap > spec.max_workers and keys.is_launcher(spec):
            steps.append(f"raise the cluster's max_workers to {self.cluster_cap}")
        return steps


def smallest_changes(spec: ClusterSpec, fits: Fits, most_nodes: int) -> Changes | None:
    """Open everything, then close again all that is not needed. None if opening does not help.

    `most_nodes` is the most that the demand could use of any type.
    """

    def works(changes: Changes) -> bool:
        try:
            return fits(changes.applied_to(spec))
        except InvalidInput:  # The minimums pass the cluster's cap.
            return False

    # Closed in this order, so that what stays open is small, and is not the head's type.
    order = sorted(spec.node_types, key=lambda t: (t.name != spec.head_type, -size_of(t)))
    resumed = frozenset(t.name for t in order if t.suspended)
    changes = Changes(resumed, {}, spec.max_workers)
    if not works(changes):
        workers = [t for t in order if t.name != spec.head_type or keys.is_launcher(spec)]
        caps = {t.name: _wide_open(t, most_nodes) for t in workers}
        changes = Changes(resumed, caps, min(spec.max_workers + sum(caps.values()), MAX_WORKERS))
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


def _lowest_caps(spec: ClusterSpec, changes: Changes, works: Callable[[Changes], bool]) -> Changes:
    def with_cap(name: str, cap: int) -> Changes:
        return changes._replace(type_caps={**changes.type_caps, name: cap})

    def lowest_cap(name: str) -> int:
        return _lowest(0, changes.type_caps[name], lambda cap: works(with_cap(name, cap)))

    for name in changes.type_caps:
        changes = with_cap(name, lowest_cap(name))
    every_worker = sum(bounds.maximum for bounds in changes.applied_to(spec).bounds.values())
    low, high = spec.max_workers, max(min(changes.cluster_cap, every_worker), spec.max_workers)
    cap = _lowest(low, high, lambda cap: works(changes._replace(cluster_cap=cap)))
    return changes._replace(cluster_cap=cap)


def _wide_open(node_type: NodeType, most_nodes: int) -> int:
    kept = max(node_type.min_workers, min(node_type.initial_workers, node_type.max_workers))
    return min(node_type.whole_replicas(kept + most_nodes), MAX_WORKERS)


def _lowest(low: int, high: int, works: Callable[[int], bool]) -> int:
    """`high` is known to work, so the answer has always been checked."""
    # Trying a large group is slow where it fits, and `high` is often the answer already.
    middle = high - 1
    while low < high:
        low, high = (low, middle) if works(middle) else (middle + 1, high)
        middle = (low + high) // 2
    return high
