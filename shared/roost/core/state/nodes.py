"""The records of nodes, of the instances behind them, and of the leases on them."""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from roost.core.fit.resources import Allocation, FreeResources
from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.quantities import CPU
from roost.core.model.shapes import Shape
from roost.core.model.spec import NodeType
from roost.core.model.states import InstanceState, LeaseState, NodeState
from roost.core.state.demands import BundleKey
from roost.internal.causes_pb2 import Cause, CauseSubject
from roost.internal.types_pb2 import Earmark, NodeInfo


class Drain(NamedTuple):
    sequence: int
    # It is called off if the node turns out to be needed.
    idle: bool
    # A user or the node asked for it, so nothing calls it off.
    requested: bool
    deadline_ms: int | None


@dataclass(slots=True)
class Node:
    id: str
    info: NodeInfo
    # When it joined, as an ordinal.
    order: int
    # Never changed: the node as it would be with nothing on it.
    empty: FreeResources
    resources: FreeResources
    # The same for nodes that differ only in their ids.
    signature: str
    idle_since_ms: int | None
    state: NodeState = NodeState.ALIVE
    drain: Drain | None = None
    pinned: bool = False
    # Why it drains or died.
    cause: Cause | None = None
    # How many SPREAD leases it has, and the id of the last that it got.
    spread_leases: int = 0
    last_spread: int = 0
    leases: set[int] = field(default_factory=set)
    bundles: set[BundleKey] = field(default_factory=set)
    # The ids of what it is home to.
    drivers: set[str] = field(default_factory=set)
    backlogs: set[str] = field(default_factory=set)
    actors: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, info: NodeInfo, order: int, idle_since_ms: int | None) -> Self:
        empty = FreeResources.of(dict(sorted(info.resources.items())), dict(info.labels))
        labels = sorted(pair for pair in empty.labels.items() if pair[0] != NODE_ID_LABEL)
        signature = sys.intern(repr((empty.amounts, labels)))
        return cls(info.id, info, order, empty, empty.copy(), signature, idle_since_ms)

    @property
    def title(self) -> str:
        return "the head" if self.info.head else f"node {self.info.instance_id or self.id[:8]}"

    def as_subject(self) -> CauseSubject:
        """Return this node as a cause names it."""
        info = self.info
        return CauseSubject(id=self.id, kind="node", name=info.instance_id, head=info.head)

    @property
    def in_use(self) -> bool:
        return bool(self.leases or self.bundles or self.pinned)

    @property
    def could_leave(self) -> bool:
        return not self.in_use and bool(self.info.instance_id)

    def used(self, resource: str) -> int:
        """Held or reserved. An overdraft of CPU does not count."""
        return self.empty.amounts[resource] - max(self.resources.amounts[resource], 0)

    def preference(self, shape: Shape) -> tuple[bool, bool, int]:
        """Lowest is tried first: GPUs are left to work that uses them, and idle nodes to leave."""
        devices = self.empty.devices if shape.amounts else None
        wastes_devices = bool(devices and any(not shape.amount(name) for name in devices))
        return wastes_devices, self.could_leave, self.order


@dataclass(slots=True)
class Lease:
    """A revoked lease outlives its demand, so it keeps its own copy of what it needs."""

    id: int
    sequence: int
    node_id: str
    allocation: Allocation
    bundle: BundleKey | None
    demand_id: str
    kind: str
    home_id: str
    accounts: tuple[str, ...]
    spread: bool
    state: LeaseState = LeaseState.GRANTED
    lent: bool = False
    # Why it was recalled, revoked or ended.
    cause: Cause | None = None

    @property
    def cpu(self) -> int:
        return dict(self.allocation.amounts).get(CPU, 0)

    @property
    def amounts_in_use(self) -> tuple[tuple[str, int], ...]:
        """Its amounts, less a CPU that it has lent out."""
        amounts = self.allocation.amounts
        return tuple(each for each in amounts if each[0] != CPU) if self.lent else amounts

    def give_back(self, free: FreeResources) -> None:
        if self.lent:
            free.lend(CPU, -self.cpu)
        free.give(self.allocation)


@dataclass(slots=True)
class Instance:
    id: str
    # As it was at the launch, but for its price, which follows the spec.
    node_type: NodeType
    replica_id: str
    launched_ms: int
    earmarks: list[Earmark] = field(default_factory=list)
    state: InstanceState = InstanceState.LAUNCHING
    node_id: str = ""
    # What holds up its start, and later why it stops.
    cause: Cause | None = None
    # Why the provider fails to stop it.
    stop_failure: Cause | None = None


class BackOff(NamedTuple):
    """A node type whose launches fail. It is forgotten when a later launch succeeds."""

    failures: int
    cause: Cause | None
    failed_ms: int
    retry_at_ms: int
    avoid_until_ms: int
