"""The records of nodes, of the instances behind them, and of the leases on them.

Only the fold changes them.
"""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from roost.core.fit.resources import Allocation, FreeResources
from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.quantities import CPU
from roost.core.model.shapes import Shape
from roost.core.model.spec import NodeType
from roost.core.model.states import InstanceState, LeaseState, NodeState
from roost.core.state.demands import NO_JOB, BundleKey, ShareKey
from roost.internal.causes_pb2 import Cause, CauseSubject
from roost.internal.types_pb2 import Earmark, NodeInfo


class Drain(NamedTuple):
    """A node's drain. `sequence` is the number of the batch that began it."""

    sequence: int
    # True if the node drains because it was idle, or for a move. That is called off if it turns
    # out to be needed.
    idle: bool
    # True if a user or the node itself asked for the drain, so that nothing calls it off.
    requested: bool
    deadline_ms: int | None


@dataclass(slots=True)
class Node:
    """A raylet that has joined the cluster. `resources` is what is free on it."""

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
    # True if its raylet reports something besides leases that needs it, such as a driver.
    pinned: bool = False
    # Why it drains or died.
    cause: Cause | None = None
    # When it last got a lease or a bundle.
    granted_ms: int = 0
    # When it joined, work last came or went, or a move of it was called off.
    changed_ms: int = 0
    moves_called_off: int = 0
    # How many SPREAD leases it has, and the id of the last that it got.
    spread_leases: int = 0
    last_spread: int = 0
    leases: set[int] = field(default_factory=set)
    bundles: set[BundleKey] = field(default_factory=set)
    # The ids of the jobs, backlogs and actors whose home it is.
    drivers: set[str] = field(default_factory=set)
    backlogs: set[str] = field(default_factory=set)
    actors: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, info: NodeInfo, order: int, idle_since_ms: int | None) -> Self:
        """Return the record of a node that has just joined, with everything free."""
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
        """True if it is idle and was launched, so that the autoscaler could remove it."""
        return not self.in_use and bool(self.info.instance_id)

    def used(self, resource: str) -> int:
        """Return how much of a resource leases and bundles have, without any CPU overdraft."""
        return self.empty.amounts[resource] - max(self.resources.amounts[resource], 0)

    def preference(self, shape: Shape, kept: bool = False) -> tuple[bool, bool]:
        """Return the node's *tier* for a shape. Lower tiers are tried first: see `node_index`.

        Devices are left to work that uses them, and idle nodes are left idle so that they can
        leave, unless they are `kept` for their type's minimum.
        """
        devices = self.empty.devices if shape.amounts else None
        wastes_devices = bool(devices and any(not shape.amount(name) for name in devices))
        return wastes_devices, self.could_leave and not kept


@dataclass(slots=True)
class Lease:
    """Resources on one node that are granted to one demand.

    A revoked lease outlives its demand, so it keeps copies of what it needs of the demand.
    """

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
    share_key: ShareKey = NO_JOB
    state: LeaseState = LeaseState.GRANTED
    # True while its task is blocked, and its CPU is lent to other work.
    lent: bool = False
    # Why it was recalled, revoked or ended.
    cause: Cause | None = None
    started_ms: int = 0

    @property
    def cpu(self) -> int:
        return dict(self.allocation.amounts).get(CPU, 0)

    @property
    def amounts_in_use(self) -> tuple[tuple[str, int], ...]:
        """The lease's amounts, less a CPU that it has lent out."""
        amounts = self.allocation.amounts
        return tuple(each for each in amounts if each[0] != CPU) if self.lent else amounts

    def give_back(self, free: FreeResources, times: int = 1) -> None:
        """Add what the lease is using to the resources that it was taken from. -1 undoes that."""
        if self.lent:
            free.lend(CPU, -self.cpu * times)
        free.give(self.allocation, times)


@dataclass(slots=True)
class Instance:
    """A machine that was asked of the provider. It has a `node_id` once its raylet has joined."""

    id: str
    # The type as it was at the launch, apart from its price, which follows the spec.
    node_type: NodeType
    replica_id: str
    launched_ms: int
    earmarks: list[Earmark] = field(default_factory=list)
    state: InstanceState = InstanceState.LAUNCHING
    node_id: str = ""
    # What delays its start, and later why it stops.
    cause: Cause | None = None
    # Why the provider fails to stop it.
    stop_failure: Cause | None = None
    ended_ms: int | None = None


class BackOff(NamedTuple):
    """The record of a node type whose launches fail. It is dropped when a later launch succeeds.

    The type is not launched until `retry_at_ms`, and is the last choice until `avoid_until_ms`.
    """

    failures: int
    cause: Cause | None
    failed_ms: int
    retry_at_ms: int
    avoid_until_ms: int
