"""Who holds resources on each sort of node, as counts, so that a reason need walk no leases."""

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
    """It counts bundles, and the leases outside them that are not revoked."""

    # By kind of demand, and then an actor's class or any other's id.
    counts: dict[HolderKind, dict[tuple[str, str], int]] = field(default_factory=dict)

    def add(self, node: Node, demand: Demand, allocation: Allocation, change: int) -> None:
        kind = HolderKind(node.signature, tuple([name for name, _ in allocation.amounts]))
        holder = demand.kind, demand.spec.class_name if isinstance(demand, Actor) else demand.id
        holders = self.counts.setdefault(kind, {})
        holders[holder] = holders.get(holder, 0) + change
        if not holders[holder]:
            del holders[holder]
            if not holders:
                del self.counts[kind]
