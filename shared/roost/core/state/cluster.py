"""The cluster's state: a fold of the log, with the indexes that the fold keeps."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from roost.core.fit.resources import Allocation, FreeResources
from roost.core.model.errors import InvariantError
from roost.core.model.spec import NO_FILE, ClusterSpec
from roost.core.state.demands import (
    Actor,
    Ask,
    Backlog,
    BundleKey,
    Demand,
    Floor,
    Group,
    GroupAsk,
    Job,
    LeaseDemand,
    Moment,
    Queued,
    Reservation,
)
from roost.core.state.holder_counts import HolderCounts
from roost.core.state.node_index import NodeIndex
from roost.core.state.nodes import BackOff, Instance, Lease, Node
from roost.core.state.order import (
    rank,
)
from roost.core.state.verdicts import Verdict
from roost.internal.reports_pb2 import HostedLease, TaskWait
from roost.internal.types_pb2 import Awaited

# Of each kind. They answer late questions, and make a repeated call harmless.
ENDED_RECORDS_KEPT = 5000

T = TypeVar("T")


@dataclass
class Table(Generic[T]):
    live: dict[str, T] = field(default_factory=dict)
    past: dict[str, T] = field(default_factory=dict)

    def get(self, id: str) -> T | None:
        return self.live.get(id) or self.past.get(id)

    def __getitem__(self, id: str) -> T:
        return self.live.get(id) or self.past[id]

    def retire(self, id: str) -> None:
        self.past[id] = self.live.pop(id)

    def prune(self) -> None:
        if len(self.past) > ENDED_RECORDS_KEPT:
            for id in list(islice(self.past, len(self.past) - ENDED_RECORDS_KEPT)):
                del self.past[id]


@dataclass
class DirtySet:
    """What changed since the scheduler's last pass, after which nothing queued could be placed."""

    asks: set[Ask | GroupAsk] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    arrivals: set[str] = field(default_factory=set)
    # The capped jobs that have given something back.
    accounts: set[str] = field(default_factory=set)
    # A node died or began to drain, or work ended on one that drains.
    departures: bool = False
    # The (node, group) pairs that were held. A hold that lapses frees capacity with no event.
    earmarked: set[tuple[str, str]] = field(default_factory=set)


@dataclass(slots=True)
class LastHeartbeat:
    time_ms: int
    number: int = 0
    # It has applied its drain, and reports nothing that needs it.
    cleared: bool = False
    # What its leases are doing, in words that change too often for the log.
    hosted: dict[int, HostedLease] = field(default_factory=dict)
    # By backlog id: when the oldest task that has not begun was submitted.
    oldest_us: dict[str, int] = field(default_factory=dict)
    obstacle: str = ""
    # The entries of `hosted` as they were sent, so that only new ones need be looked at.
    hosted_ids: dict[bytes, int] = field(default_factory=dict)
    # Its last report without the number, if that changed nothing. Then neither will a repeat.
    settled: bytes | None = None
    # Its tasks that wait for something other than a lease, and when it said so.
    task_waits: Sequence[TaskWait] = ()
    task_waits_ms: int = 0
    # How many nodes have been declared dead because they and this one were cut off.
    cut_offs_outlived: int = 0


@dataclass
class LeaderLocalState:
    """What only the leader knows, because heartbeats are never logged."""

    tick_ms: int | None = None
    autoscaler_ms: int = 0
    # When a review is due even if no event comes.
    review_ms: int | None = None
    nodes: dict[str, LastHeartbeat] = field(default_factory=dict)
    # By node id: the ids of the nodes that it cannot reach, and since when it has said so.
    unreachable: dict[str, dict[str, int]] = field(default_factory=dict)

    def oldest_us(self, backlog: Backlog) -> int | None:
        heartbeat = self.nodes.get(backlog.home_id)
        return heartbeat.oldest_us.get(backlog.id) if heartbeat else None

    def of(self, lease: Lease) -> HostedLease:
        heartbeat = self.nodes.get(lease.node_id)
        return (heartbeat.hosted.get(lease.id) if heartbeat else None) or HostedLease()


@dataclass(slots=True)
class BusyHold:
    """Capacity that frees on some nodes is kept for one demand, which others kept passing."""

    demand_id: str
    # By node id. Empty if only its job's caps keep the demand waiting.
    allocations: dict[str, list[Allocation]]
    # The capped jobs under which its cost is held as well.
    accounts: tuple[str, ...]
    started: Moment
    # When work that was there before the hold last ended.
    progress_ms: int


@dataclass
class State:
    sequence: int = 0
    # Every time in the state is on the cluster's steady clock, which nobody can set.
    time_ms: int = 0
    # What turns such a time into a date, as of the last batch.
    clock_offset_ms: int = 0
    spec: ClusterSpec = NO_FILE
    autoscaler_up: bool = True

    nodes: Table[Node] = field(default_factory=Table)
    instances: Table[Instance] = field(default_factory=Table)
    jobs: Table[Job] = field(default_factory=Table)
    actors: Table[Actor] = field(default_factory=Table)
    groups: Table[Group] = field(default_factory=Table)
    backlogs: dict[str, Backlog] = field(default_factory=dict)
    floors: dict[str, Floor] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)
    back_offs: dict[str, BackOff] = field(default_factory=dict)
    busy_hold: BusyHold | None = None
    # By lease id: since when its environment has been building, and what its process waits for.
    preparing: dict[int, int] = field(default_factory=dict)
    awaited: dict[int, Awaited] = field(default_factory=dict)

    last_ordinal: int = 0
    last_lease: int = 0
    launches: int = 0
    # A plan made before this batch did not know of the last launch or the current spec.
    launch_sequence: int = 0

    # Waiting demand by what it asks for, best rank first.
    queues: dict[Ask | GroupAsk, list[Demand]] = field(default_factory=dict)
    # (kind, namespace, name) to id.
    names: dict[tuple[str, str, str], str] = field(default_factory=dict)
    replicas: dict[str, list[str]] = field(default_factory=dict)
    # For each waiting group, the instances that are earmarked for it.
    earmarked_instances: dict[str, set[str]] = field(default_factory=dict)
    # Those of them that will get more instances once the pace allows.
    deferred: frozenset[str] = frozenset()
    # The demands that have a logged reason.
    explained: set[str] = field(default_factory=set)
    # The ids of the live actors that are not ALIVE, and of the leases that are REVOKED.
    unready_actors: set[str] = field(default_factory=set)
    revoked: set[int] = field(default_factory=set)
    # Those of the unready actors that are in a crash loop.
    crashing_actors: set[str] = field(default_factory=set)
    holder_counts: HolderCounts = field(default_factory=HolderCounts)
    # Kept until the next batch opens, for its notices.
    ended_leases: dict[int, Lease] = field(default_factory=dict, compare=False)

    # False for another system's cluster that is read without its file: it may be able to grow.
    knows_node_types: bool = field(default=True, compare=False)

    # None of these is a fact of the log: losing them costs only time.
    dirty: DirtySet = field(default_factory=DirtySet, compare=False)
    node_index: NodeIndex = field(default_factory=NodeIndex, compare=False, repr=False)
    leader_local: LeaderLocalState = field(default_factory=LeaderLocalState, compare=False)
    # Verdicts by what a queue asks for, or by a floor's id. None means that it may fit.
    verdicts: dict[Ask | GroupAsk | str, Verdict | None] = field(
        default_factory=dict, compare=False
    )

    @property
    def date_ms(self) -> int:
        """The last batch's time as users see it."""
        return self.time_ms + self.clock_offset_ms

    @property
    def moment(self) -> Moment:
        return Moment(self.sequence, self.time_ms)

    def head(self) -> Node | None:
        return next((node for node in self.nodes.live.values() if node.info.head), None)

    def demand(self, id: str) -> Demand | None:
        return self.lease_demand(id) or self.groups.live.get(id) or self.floors.get(id)

    def lease_demand(self, id: str) -> LeaseDemand | None:
        # A detached actor shares its id with its job, so actors come first.
        return self.backlogs.get(id) or self.actors.live.get(id) or self.jobs.live.get(id)

    def reservation(self, bundle: BundleKey) -> Reservation:
        return self.groups.live[bundle.group_id].placed[bundle.position]

    def resources_of(self, lease: Lease) -> FreeResources:
        """The room that a lease was taken from."""
        if lease.bundle:
            return self.reservation(lease.bundle).resources
        return self.nodes.live[lease.node_id].resources

    def replica(self, replica_id: str) -> list[Instance]:
        return [self.instances.live[id] for id in self.replicas.get(replica_id, ())]

    def next_ordinal(self) -> int:
        self.last_ordinal += 1
        return self.last_ordinal

    def retry_what_is_held(self) -> None:
        if self.busy_hold:
            self.dirty.nodes.update(self.busy_hold.allocations)
            self.dirty.accounts.update(self.busy_hold.accounts)

    def drop_hold(self, demand_id: str) -> None:
        if self.busy_hold and self.busy_hold.demand_id == demand_id:
            self.retry_what_is_held()
            self.busy_hold = None

    def requeue(self, demand: Demand) -> None:
        """Bring the queues in line with a demand that has changed."""
        before = demand.queued
        now = Queued(demand.ask, rank(demand)) if demand.unmet else None
        if before == now:
            return
        if before:
            queue = self.queues[before.ask]
            del queue[
                0 if queue[0] is demand else bisect_left(queue, before.rank, key=_queued_rank)
            ]
        else:
            demand.waiting_since_ms, demand.passed_since = self.time_ms, self.moment
        if before and (now is None or now.ask != before.ask):
            self.drop_hold(demand.id)
        demand.queued = now
        if now:
            queue = self.queues.setdefault(now.ask, [])
            if queue and now.rank < _queued_rank(queue[-1]):
                insort(queue, demand, key=_queued_rank)
            else:
                queue.append(demand)
            # Behind another, it cannot fit either. In front, it may outrank a hold.
            if queue[0] is demand:
                self.dirty.asks.add(now.ask)
        if before and not self.queues[before.ask]:
            del self.queues[before.ask]
            self.dirty.asks.discard(before.ask)
            self.verdicts.pop(before.ask, None)


def _queued_rank(demand: Demand) -> tuple[int, ...]:
    if demand.queued is None:
        raise InvariantError(f"{demand.title} is in a queue and does not know it")
    return demand.queued.rank
