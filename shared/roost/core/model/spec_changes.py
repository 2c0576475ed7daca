"""A change to a cluster file that lets it grow further, as the fix of a reason proposes it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from roost.core.model.spec import ClusterSpec, NodeType


class SpecChanges(NamedTuple):
    """The node types to resume, and the caps to raise."""

    resumed: frozenset[str]
    # The new cap in nodes, by the name of each type whose cap is raised.
    type_caps: Mapping[str, int]
    # The cluster's max_workers, whether it is raised or not.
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
