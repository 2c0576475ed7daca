"""The records of demands, which are the things that need resources, and of what they ask for.

Only the fold changes them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from roost.core.fit.resources import Allocation, FreeResources
from roost.core.model.shapes import ANY_BUNDLE, Shape, Strategy
from roost.core.model.spec import DEFAULT_QUEUE
from roost.core.model.states import ActorState, DemandKind, GroupState, JobState
from roost.internal.causes_pb2 import Cause, CauseSubject
from roost.internal.events_pb2 import LoggedReason
from roost.internal.types_pb2 import ActorSpec, FunctionCount, GroupSpec, JobSpec


class BundleKey(NamedTuple):
    """Names one bundle of a group. In an ask, `position` may be `ANY_BUNDLE`."""

    group_id: str
    position: int


class ShareKey(NamedTuple):
    """The queue and the job whose shares some work counts towards.

    A job that another started in the same queue has that job's key, so it gets no second share.
    """

    queue: str = DEFAULT_QUEUE
    job_id: str = ""


NO_JOB = ShareKey()


class Ask(NamedTuple):
    """What one lease asks for.

    `to_place` must be free for the lease to be granted, and `to_run` is what it then takes. They
    differ only for an actor that needs a CPU to be placed, and none to run.
    """

    to_place: Shape
    to_run: Shape
    bundle: BundleKey | None = None
    # The capped jobs, and the limited queue, that it counts against.
    accounts: tuple[str, ...] = ()
    spread: bool = False
    # The id of the node to try first.
    preferred_node_id: str = ""

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return (self.to_place,)


class GroupAsk(NamedTuple):
    """What a group asks for: its unplaced bundles. `kept` has the node id of each placed one."""

    bundles: tuple[Shape, ...]
    strategy: Strategy
    kept: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.bundles


class Moment(NamedTuple):
    """A point in the log: a batch's number and its time."""

    sequence: int = 0
    time_ms: int = 0


class Queued(NamedTuple):
    """Where a demand is among the queues: what it asked for, and its `order.rank` then."""

    ask: Ask | GroupAsk
    rank: tuple[int, ...]


@dataclass(slots=True, kw_only=True)
class Demand:
    """The fields that every kind of demand has."""

    kind: ClassVar[DemandKind]

    id: str
    name: str
    # The job that it ends with; empty for a detached group or request.
    job_id: str
    home_id: str = ""
    share_key: ShareKey = NO_JOB
    priority: int = 0
    # An ordinal, not a time, so that no two demands are equally old.
    age: int = 0
    waiting_since_ms: int = 0
    # Since when other work may have passed it: the start of its wait, its last lease, or the lapse
    # of its hold.
    passed_since: Moment = field(default_factory=Moment)
    queued: Queued | None = None
    reasons: list[LoggedReason] = field(default_factory=list)
    preemptible: bool = False
    # Why it was preempted, until it is next served or no longer waits.
    gave_way: Cause | None = None

    @property
    def unmet(self) -> int:
        """How many leases it still waits for; for a group, 1 or 0."""
        return 0

    @property
    def ask(self) -> Ask | GroupAsk:
        raise NotImplementedError

    @property
    def queue(self) -> str:
        return self.share_key.queue

    @property
    def creator_id(self) -> str:
        """The job that made it, even if it is detached."""
        return self.job_id

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name or self.id[:8]}"

    def as_subject(self) -> CauseSubject:
        """Return this demand as a cause names it."""
        return CauseSubject(id=self.id, kind=self.kind, name=self.name)


@dataclass(slots=True, kw_only=True)
class LeaseDemand(Demand):
    """A demand that is served with leases."""

    lease_ask: Ask
    # While `lease_ask` is softly pinned to a node: the same ask without the pin.
    fallback: Ask | None = None
    # The ids of its leases that are not revoked.
    leases: set[int] = field(default_factory=set)

    @property
    def ask(self) -> Ask:
        return self.lease_ask


# Names with counts, as in a report's `functions`.
Functions = tuple[tuple[str, int], ...]


def functions_of(counts: Iterable[FunctionCount]) -> Functions:
    return tuple((each.name, each.count) for each in counts)


@dataclass(slots=True, kw_only=True)
class Backlog(LeaseDemand):
    """The tasks of one task class that are queued at one home, and the leases that run them."""

    kind = DemandKind.TASK

    environment: str
    # How many leases its home asks for in all, and how deeply its tasks are nested in others.
    wanted: int = 0
    depth: int = 0
    functions: Functions = ()
    # True while its leases go from task to task, so that one which is recalled soon comes back.
    streaming: bool = False

    @property
    def unmet(self) -> int:
        return max(self.wanted - len(self.leases), 0)


@dataclass(slots=True, kw_only=True)
class ObservedWork(Backlog):
    """Running work in a Ray cluster that Roost only reads. Only its name and its lease matter."""

    @property
    def title(self) -> str:
        return self.name


@dataclass(slots=True, kw_only=True)
class Actor(LeaseDemand):
    """An actor, through all of its incarnations."""

    kind = DemandKind.ACTOR

    spec: ActorSpec
    awaits_inputs: bool
    state: ActorState = ActorState.PENDING
    incarnation: int = 0
    restarts: int = 0
    # How many incarnations gave way. Those use no restart.
    preemptions: int = 0
    node_id: str = ""
    # Why it died or last restarted, and the kind of error that its callers get.
    cause: Cause | None = None
    failure: str = ""
    # How many incarnations in a row have crashed early, and when the next may start.
    early_crashes: int = 0
    restart_at_ms: int | None = None
    ended_ms: int | None = None

    @property
    def unmet(self) -> int:
        unplaced = self.state in (ActorState.PENDING, ActorState.RESTARTING)
        return int(unplaced and not self.awaits_inputs and self.restart_at_ms is None)

    @property
    def creator_id(self) -> str:
        return self.spec.job_id or self.job_id

    @property
    def may_restart(self) -> bool:
        return self.spec.max_restarts < 0 or self.restarts < self.spec.max_restarts


@dataclass(slots=True, kw_only=True)
class Job(LeaseDemand):
    """A driver, a submitted command, or the owner of what a detached actor creates."""

    kind = DemandKind.JOB

    spec: JobSpec
    state: JobState
    sequence: int
    created_ms: int
    node_id: str = ""
    exit_code: int | None = None
    # Why it ended, unless it succeeded. Until then, why it last lost its node.
    cause: Cause | None = None
    # The ids of the demands that end with it.
    owned: set[str] = field(default_factory=set)
    # The nodes where it has had leases, and so may have left idle workers.
    used_node_ids: set[str] = field(default_factory=set)
    # What its cap leaves, if it has one.
    allowance: FreeResources | None = None
    # The ids of the live drivers that its command has started.
    driver_ids: set[str] = field(default_factory=set)
    # These four are only for a job that `may_run_again`. A lost try used a retry or gave way, and
    # the next does not start before the leases that were revoked with it have ended.
    lost_tries: int = 0
    preemptions: int = 0
    try_started: bool = False
    lost_lease_ids: tuple[int, ...] = ()
    ended_ms: int | None = None
    # A deleted job is shown nowhere. Its record stays, as its drivers' and its leases' name it.
    deleted: bool = False

    @property
    def may_run_again(self) -> bool:
        """True if its command may have several tries, each of which the GCS must then start."""
        return bool(self.spec.retries) or self.preemptible

    @property
    def tries(self) -> int:
        """How many times its command has been started. If it has only one, its lease starts it."""
        if not self.may_run_again:
            return 1 if self.spec.command and self.node_id else 0
        return self.lost_tries + 1 if self.try_started else self.lost_tries

    @property
    def accounts(self) -> tuple[str, ...]:
        return self.lease_ask.accounts

    @property
    def unmet(self) -> int:
        return int(self.state is JobState.PENDING)


@dataclass(slots=True)
class Reservation:
    """A placed bundle: what it took from its node, and how much of that is free inside it."""

    node_id: str
    allocation: Allocation
    resources: FreeResources
    # The number and the time of the batch that placed it.
    sequence: int
    started_ms: int
    leases: set[int] = field(default_factory=set)
    # True if its group was removed or has yielded, so that it is freed with its last lease.
    ending: bool = False


@dataclass(slots=True, kw_only=True)
class Group(Demand):
    """A placement group. `placed` has the reservations of its bundles, by position."""

    kind = DemandKind.GROUP

    spec: GroupSpec
    bundles: tuple[Shape, ...]
    strategy: Strategy
    created_ms: int
    accounts: tuple[str, ...] = ()
    state: GroupState = GroupState.PENDING
    placed_ms: int | None = None
    # The id of the node that last had one of its bundles freed.
    lost_node_id: str = ""
    placed: dict[int, Reservation] = field(default_factory=dict)
    # The ids of the demands that name one of its bundles.
    members: set[str] = field(default_factory=set)
    # True while it is warned that it must give way. Nothing new starts in it meanwhile.
    is_warned: bool = False

    @property
    def unmet(self) -> int:
        return int(self.state in (GroupState.PENDING, GroupState.RESCHEDULING))

    @property
    def creator_id(self) -> str:
        return self.spec.creator_id or self.job_id

    @property
    def unplaced(self) -> list[int]:
        """The positions of the bundles that it waits for: all, once it has given up the others."""
        kept = () if self.has_ending_bundles else self.placed
        return [index for index in range(len(self.bundles)) if index not in kept]

    @property
    def ask(self) -> GroupAsk:
        if not self.placed or self.has_ending_bundles:
            return GroupAsk(self.bundles, self.strategy, (), self.accounts)
        kept = sorted(reservation.node_id for reservation in self.placed.values())
        bundles = tuple(self.bundles[index] for index in self.unplaced)
        return GroupAsk(bundles, self.strategy, tuple(kept), self.accounts)

    @property
    def has_ending_bundles(self) -> bool:
        """True while bundles that it has given up still wait for their last leases to end."""
        return any(reservation.ending for reservation in self.placed.values())

    def usable(self, position: int) -> Reservation | None:
        """Return a bundle's reservation if it is placed and may take new leases."""
        reservation = self.placed.get(position)
        return None if reservation is None or reservation.ending or self.is_warned else reservation

    def named(self, position: int) -> range:
        """Return the positions of the bundles that an ask for this position may use."""
        return range(len(self.bundles)) if position == ANY_BUNDLE else range(position, position + 1)


@dataclass(slots=True, kw_only=True)
class Floor(Demand):
    """A `request_resources` call. It keeps nodes and reserves nothing, so it is never queued."""

    kind = DemandKind.REQUEST

    shapes: tuple[tuple[Shape, int], ...]

    @staticmethod
    def id_of(job_id: str) -> str:
        """Return the id of a job's floor. A job has only one, which each call replaces."""
        return f"request/{job_id}"
