"""Counts of who has resources on each kind of node.

The fold keeps them, so that the words of a reason can name holders without reading every lease.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from roost.core.fit.resources import Allocation
from roost.core.state.demands import Actor, Demand
from roost.core.state.nodes import Node


class HolderKind(NamedTuple):
    """Holders of the same resources, on nodes with the same signature."""

    signature: str
    resources: tuple[str, ...]


@dataclass
class HolderCounts:
    """Counts the bundles, and the leases outside bundles that are not revoked."""

    # The inner key is the kind of demand, with an actor's class name or any other demand's id.
    counts: dict[HolderKind, dict[tuple[str, str], int]] = field(default_factory=dict)

    def add(self, node: Node, demand: Demand, allocation: Allocation, change: int) -> None:
        """Count one more holder, or with a `change` of -1 one fewer."""
        kind = HolderKind(node.signature, tuple([name for name, _ in allocation.amounts]))
        holder = demand.kind, demand.spec.class_name if isinstance(demand, Actor) else demand.id
        holders = self.counts.setdefault(kind, {})
        holders[holder] = holders.get(holder, 0) + change
        if not holders[holder]:
            del holders[holder]
            if not holders:
                del self.counts[kind]
