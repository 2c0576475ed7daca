"""`State`: everything that the log says about the cluster, with indexes for quick lookups.

The fold builds it from events, in each GCS, autoscaler and reader of history. Other code only reads
it, apart from the caches and the leader's own notes, which are marked as such below.
"""

from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice
from typing import Generic, NamedTuple, TypeVar

from roost.core.fit.resources import Allocation, FreeResources
from roost.core.fit.usual_shapes import UsualShapes
from roost.core.model.quantities import MEMORY
from roost.core.model.spec import NO_FILE, ClusterSpec, NodeType
from roost.core.state.demands import (
    NO_JOB,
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
    ShareKey,
)
from roost.core.state.holder_counts import HolderCounts
from roost.core.state.leader_local import LeaderLocalState
from roost.core.state.node_index import NodeIndex
from roost.core.state.nodes import BackOff, Instance, Lease, Node
from roost.core.state.order import Shares, rank
from roost.core.state.usage import ResourceUsage
from roost.core.state.verdicts import Verdict
from roost.core.state.waiting import WaitingIndex, insert_by_rank, remove_by_rank
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Move
from roost.internal.types_pb2 import Awaited

# How many ended records each table keeps. They answer late questions, and make a repeated call
# harmless.
ENDED_RECORDS_KEPT = 5000
# While a table has no more failures than this, other endings make room in their place.
FAILURES_KEPT = 1000

T = TypeVar("T")


@dataclass
class Table(Generic[T]):
    """The records of one kind, by id: those that are live, and the latest that have ended."""

    live: dict[str, T] = field(default_factory=dict)
    past: dict[str, T] = field(default_factory=dict)
    # The ids of the ended jobs or actors that failed.
    failed: set[str] = field(default_factory=set)

    def get(self, id: str) -> T | None:
        return self.live.get(id) or self.past.get(id)

    def __getitem__(self, id: str) -> T:
        return self.live.get(id) or self.past[id]

    def retire(self, id: str) -> None:
        """Move a record from the live ones to the ended ones."""
        self.past[id] = self.live.pop(id)

    def prune(self) -> None:
        """Drop the oldest ended records beyond `ENDED_RECORDS_KEPT`, but not the last failures."""
        if (excess := len(self.past) - ENDED_RECORDS_KEPT) <= 0:
            return
        old_failures = min(max(len(self.failed) - FAILURES_KEPT, 0), excess)
        is_failed = self.failed.__contains__
        dropped = [
            *islice(filter(is_failed, self.past), old_failures),
            *islice(filterfalse(is_failed, self.past), excess - old_failures),
        ]
        for id in dropped:
            del self.past[id]
        self.failed.difference_update(dropped)


@dataclass
class DirtySet:
    """What has changed since the scheduler's last pass.

    That pass left nothing queued that could be placed, so the next need only look at these.
    """

    # The asks whose queue has a new first demand.
    asks: set[Ask | GroupAsk] = field(default_factory=set)
    # The ids of the nodes and groups in which resources may have become free.
    nodes: set[str] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    # The ids of the nodes that have joined.
    arrivals: set[str] = field(default_factory=set)
    # The capped jobs and limited queues that have given something back.
    accounts: set[str] = field(default_factory=set)
    # True if a node died or began to drain, or work ended on one that drains.
    departures: bool = False
    # The (node, group) pairs that were earmarked. An earmark that lapses frees resources with no
    # event, so the scheduler compares with these.
    earmarked: set[tuple[str, str]] = field(default_factory=set)


@dataclass(slots=True)
class BusyHold:
    """The hold: resources that become free are kept for one demand, which others kept passing."""

    demand_id: str
    # The capacity held, by node id. Empty if only its job's caps keep the demand waiting.
    allocations: dict[str, list[Allocation]]
    # The capped jobs under which its cost is held as well.
    accounts: tuple[str, ...]
    started: Moment
    # When work that was there before the hold last ended.
    progress_ms: int

    def after_grant(self, node_id: str, allocation: Allocation) -> "BusyHold | None":
        """Return what is still held once its demand has got a lease, or None if nothing is."""
        if not self.allocations:
            return None
        node_id = node_id if node_id in self.allocations else next(reversed(self.allocations))
        here = list(self.allocations[node_id])
        here.remove(allocation if allocation in here else here[-1])
        left = {id: each for id, each in (self.allocations | {node_id: here}).items() if each}
        return replace(self, allocations=left) if left else None


class Preemption(NamedTuple):
    """The warning of a lease or a group: the cause with which it is to end, and when."""

    cause: Cause
    deadline_ms: int


class Place(NamedTuple):
    """Where one lease or one bundle goes."""

    node_id: str
    allocation: Allocation


class Nomination(NamedTuple):
    """The place of one lease, or of each bundle of a group, which victims leave for a demand.

    What is free there is kept from all other work.
    """

    places: tuple[Place, ...]
    for_guarantee: bool

    def is_on(self, node_id: str) -> bool:
        return any(place.node_id == node_id for place in self.places)


class SavingEstimate(NamedTuple):
    """What could be saved if more work were movable, and when that was worked out."""

    time_ms: int
    micros_per_hour: int
    nodes: int


@dataclass
class State:
    """The cluster as of one batch of the log. `sequence` is that batch's number."""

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
    # The moves that are under way, by id, oldest first.
    moves: dict[str, Move] = field(default_factory=dict)
    # By lease id: since when its environment has been building, and what its process waits for.
    preparing: dict[int, int] = field(default_factory=dict)
    awaited: dict[int, Awaited] = field(default_factory=dict)
    # By the id of a lease or a group that has been warned.
    preemptions: dict[int | str, Preemption] = field(default_factory=dict)
    usual_shapes: UsualShapes = field(default_factory=UsualShapes)

    # By the id of a waiting demand: at most one for each lease that it lacks.
    nominations: dict[str, list[Nomination]] = field(default_factory=dict)

    # Counters: the last age or order of joining, the last lease id, and the number of launches.
    last_ordinal: int = 0
    last_lease: int = 0
    launches: int = 0
    # The batch of the last launch or change of spec. A plan made before it is out of date.
    launch_sequence: int = 0

    # Waiting demand by what it asks for, best rank first.
    queues: dict[Ask | GroupAsk, list[Demand]] = field(default_factory=dict)
    # (kind, namespace, name) to id.
    names: dict[tuple[str, str, str], str] = field(default_factory=dict)
    # By replica id: the ids of its instances.
    replicas: dict[str, list[str]] = field(default_factory=dict)
    # For each waiting group, the instances that are earmarked for it.
    earmarked_instances: dict[str, set[str]] = field(default_factory=dict)
    # The ids of the groups that will get more instances once the rate limit allows.
    deferred: frozenset[str] = frozenset()
    # The demands that have a logged reason.
    explained: set[str] = field(default_factory=set)
    # The ids of the live actors that are not ALIVE, and of the leases that are REVOKED.
    unready_actors: set[str] = field(default_factory=set)
    revoked: set[int] = field(default_factory=set)
    # Those of the unready actors that are in a crash loop.
    crashing_actors: set[str] = field(default_factory=set)
    # The ids of the preemptible groups, and of such leases outside bundles that are not revoked.
    preemptible: set[int | str] = field(default_factory=set)
    # The same ids, by queue and priority.
    preemptible_by_class: dict[tuple[str, int], set[int | str]] = field(default_factory=dict)
    holder_counts: HolderCounts = field(default_factory=HolderCounts)
    usage: ResourceUsage = field(default_factory=ResourceUsage)
    # What each queue's limit leaves, by the queue's account.
    queue_allowances: dict[str, FreeResources] = field(default_factory=dict)
    # The demand in `queues` again, by job.
    waiting: WaitingIndex = field(default_factory=WaitingIndex, compare=False, repr=False)
    # The leases that ended in this batch. They are kept until the next opens, for its notices.
    ended_leases: dict[int, Lease] = field(default_factory=dict, compare=False)

    # False for another system's cluster that is read without its file: it may be able to grow.
    knows_node_types: bool = field(default=True, compare=False)

    # None of these is a fact of the log: losing them costs only time.
    dirty: DirtySet = field(default_factory=DirtySet, compare=False)
    node_index: NodeIndex = field(default_factory=NodeIndex, compare=False, repr=False)
    leader_local: LeaderLocalState = field(default_factory=LeaderLocalState, compare=False)
    saving_estimate: SavingEstimate | None = field(default=None, compare=False)
    # Cached verdicts, by ask or by a floor's id. None means that the demand may fit.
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

    @property
    def shares(self) -> Shares:
        return Shares(self.spec, self.usage)

    @property
    def has_rival_jobs(self) -> bool:
        """True if more than one job holds resources or waits for them."""
        return len({*islice(self.usage.by_job, 2), *islice(self.waiting.by_job, 2)}) > 1

    def head(self) -> Node | None:
        return next((node for node in self.nodes.live.values() if node.info.head), None)

    def demand(self, id: str) -> Demand | None:
        """Return the live demand with this id, of any kind."""
        return self.lease_demand(id) or self.groups.live.get(id) or self.floors.get(id)

    def lease_demand(self, id: str) -> LeaseDemand | None:
        """Return the live backlog, actor or job with this id."""
        # A detached actor shares its id with its job, so actors come first.
        return self.backlogs.get(id) or self.actors.live.get(id) or self.jobs.live.get(id)

    def share_key_of(self, job_id: str) -> ShareKey:
        """Return the key of a job's work. Work of no known job is in the default queue."""
        job = self.jobs.get(job_id)
        return job.share_key if job else NO_JOB

    def reservation(self, bundle: BundleKey) -> Reservation:
        return self.groups.live[bundle.group_id].placed[bundle.position]

    def resources_of(self, lease: Lease) -> FreeResources:
        """Return the free resources that a lease was taken from: its bundle's, or its node's."""
        if lease.bundle:
            return self.reservation(lease.bundle).resources
        return self.nodes.live[lease.node_id].resources

    def replica(self, replica_id: str) -> list[Instance]:
        """Return the instances of a replica, which are its hosts."""
        return [self.instances.live[id] for id in self.replicas.get(replica_id, ())]

    def smaller_replacement(self, node: Node) -> NodeType | None:
        """Return a node's type if the last node of that type detected less memory than it has."""
        node_type = self.spec.types.get(node.info.node_type)
        if node_type and 0 < node_type.detected_memory < node.empty.amounts.get(MEMORY, 0):
            return node_type
        return None

    def move_of(self, node: Node) -> Move | None:
        """Return the move that is to empty a node, if there is one."""
        return next((move for move in self.moves.values() if node.id in move.node_ids), None)

    def target_node(self, target_id: str) -> Node | None:
        """Return the live node that a move's destination names, unless it has yet to join."""
        instance = self.instances.live.get(target_id)
        return self.nodes.live.get(instance.node_id if instance else target_id)

    def next_ordinal(self) -> int:
        """Return a number above all earlier ones, as a demand's age or a node's order."""
        self.last_ordinal += 1
        return self.last_ordinal

    def retry_what_is_held(self) -> None:
        """Mark the hold's nodes and caps as dirty, so that the scheduler offers them again."""
        if self.busy_hold:
            self.dirty.nodes.update(self.busy_hold.allocations)
            self.dirty.accounts.update(self.busy_hold.accounts)

    def drop_hold(self, demand_id: str) -> None:
        """End the hold, if this demand has it."""
        if self.busy_hold and self.busy_hold.demand_id == demand_id:
            self.retry_what_is_held()
            self.busy_hold = None

    def note_preemptible(self, id: int | str, demand: Demand, is_there: bool) -> None:
        """Enter a preemptible demand's lease or group in the indexes, or take it out."""
        key = demand.queue, demand.priority
        for ids in (self.preemptible, self.preemptible_by_class.setdefault(key, set())):
            (ids.add if is_there else ids.discard)(id)
        if not self.preemptible_by_class[key]:
            del self.preemptible_by_class[key]

    def unnominated(self, demand: Demand) -> int:
        """Return how much of a demand waits with no victims leaving for it."""
        return demand.unmet - len(self.nominations.get(demand.id, ()))

    def set_nominations(self, demand: Demand, nominations: list[Nomination]) -> None:
        """Replace a demand's nominations, and have the scheduler look at their nodes and caps."""
        for each in (*self.nominations.pop(demand.id, ()), *nominations):
            self.dirty.nodes.update(place.node_id for place in each.places)
        self.dirty.accounts.update(demand.ask.accounts)
        if nominations:
            self.nominations[demand.id] = nominations

    def requeue(self, demand: Demand) -> None:
        """Update the queues for a demand whose wait, ask or rank may have changed."""
        before = demand.queued
        now = Queued(demand.ask, rank(demand)) if demand.unmet else None
        if nominations := self.nominations.get(demand.id):
            kept = demand.unmet if before and now and before.ask == now.ask else 0
            if kept < len(nominations):
                self.set_nominations(demand, nominations[:kept])
        if before == now:
            return
        if before:
            remove_by_rank(self.queues[before.ask], demand)
            self.waiting.remove(demand, before.ask)
        else:
            demand.waiting_since_ms, demand.passed_since = self.time_ms, self.moment
        if before and (now is None or now.ask != before.ask):
            self.drop_hold(demand.id)
        if now is None:
            demand.gave_way = None
        demand.queued = now
        if now:
            insert_by_rank(self.queues.setdefault(now.ask, []), demand)
            # Behind its job's other demand with the same ask, it cannot fit either. At the front it
            # may go before an earmark or a hold, so the scheduler must look.
            if self.waiting.add(demand, now.ask):
                self.dirty.asks.add(now.ask)
        if before and not self.queues[before.ask]:
            del self.queues[before.ask]
            self.dirty.asks.discard(before.ask)
            self.verdicts.pop(before.ask, None)
