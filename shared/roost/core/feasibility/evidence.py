"""The reason of a wait as data, and the kinds of evidence that it can rest on.

Scheduling policy reads a reason's code and outlook. `explain` reads its evidence, to make the
detail and the fix. Evidence refers to the state's own records, so it is valid only until the state
next changes. It compares by identity, so that reasons which share evidence can share its words.
"""

from dataclasses import dataclass
from typing import NamedTuple

from roost.core.feasibility.blockers import Blocker
from roost.core.feasibility.call_cycles import Cycles
from roost.core.feasibility.deadlocks import DeadlockDetector
from roost.core.model.reasons import Outlook, ReasonCode, Wording
from roost.core.plan.forecast import Forecast
from roost.core.plan.problem import PlannedNodes
from roost.core.state.demands import Actor, Ask, Demand, Floor, Group, GroupAsk
from roost.core.state.nodes import Lease
from roost.core.state.verdicts import Verdict
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import LoggedReason


class WaitReason(NamedTuple):
    """Why `times` leases of a demand, or one group, wait."""

    code: ReasonCode
    outlook: Outlook
    times: int
    evidence: "Evidence"
    # These three mean the same as in LoggedReason.
    outside_queue: bool = False
    task_name: str = ""
    since_ms: int = 0

    @property
    def plain(self) -> "WaitReason":
        """The reason as it would be with no mention of preemption. Policy goes by this."""
        evidence = self.evidence
        if isinstance(evidence, GaveWay | BlockedGuarantee) and evidence.reason:
            return evidence.reason.plain
        return self

    def logged(self, words: Wording) -> LoggedReason:
        """Return the reason as the log and the API have it, with words in place of evidence."""
        return LoggedReason(
            code=self.code,
            outlook=self.outlook,
            detail=words.detail,
            fix=words.fix,
            count=self.times,
            outside_queue=self.outside_queue,
            task_name=self.task_name,
            since_ms=self.since_ms,
        )


# By demand id. Equal demands may share one list, so nobody changes a list in place.
ReasonsById = dict[str, list[WaitReason]]


@dataclass(eq=False, slots=True)
class ProvedImpossible:
    """The subject would not fit even an empty cluster that has grown to its caps."""

    subject: Ask | GroupAsk | Floor
    verdict: Verdict
    # For a half-placed group: the node on which it last lost a bundle.
    lost_node_id: str = ""


@dataclass(eq=False, slots=True)
class Foreseen:
    """The forecast has part of one demand queue on these nodes, or on none if it found none."""

    forecast: Forecast
    queue_index: int
    planned: list[PlannedNodes]


@dataclass(eq=False, slots=True)
class HeldForOthers:
    """The ask would fit on running nodes, but what is free there is kept for other demand."""

    ask: Ask | GroupAsk
    # The groups that those nodes are earmarked for.
    groups: list[Group]
    # The demand that has the hold or a nomination, if one is in the way.
    claimant: Demand | None
    # Whether victims leave for the claimant. No priority gets past that.
    is_nominated: bool


@dataclass(eq=False, slots=True)
class OverJobLimit:
    """A job's max_resources leave too little for the ask."""

    ask: Ask | GroupAsk


@dataclass(eq=False, slots=True)
class OverQueueLimit:
    """A queue's limit leaves too little for the ask, or is too low for it ever to run."""

    ask: Ask | GroupAsk
    queue: str
    is_too_low: bool


@dataclass(eq=False, slots=True)
class BehindOtherQueues:
    """The nodes are in use, and these other queues wait for them with no worse a standing."""

    busy: Foreseen
    queue: str
    others: list[str]


@dataclass(eq=False, slots=True)
class GaveWay:
    """The work was preempted, and now waits for `reason`. With none, its group is giving way."""

    cause: Cause
    reason: WaitReason | None


@dataclass(eq=False, slots=True)
class VictimsLeaving:
    """The demand has nominations, whose places it gets once the victims there have gone."""

    demand: Demand


@dataclass(eq=False, slots=True)
class BlockedGuarantee:
    """A queue's guarantee covers the ask, which would fit if this borrowed work could be stopped.

    `reason` is its BUSY.
    """

    reason: WaitReason
    ask: Ask | GroupAsk
    queue: str
    blockers: list[Lease | Group]


@dataclass(eq=False, slots=True)
class InDeadlock:
    """The demand is among the work that the detector found stuck."""

    detector: DeadlockDetector
    demand: Demand


@dataclass(eq=False, slots=True)
class InCallCycle:
    """The running work of a lease is in a cycle of calls, or waits behind one."""

    cycles: Cycles
    lease_id: int


@dataclass(eq=False, slots=True)
class GroupNotPlaced:
    """The work needs a bundle of a group which itself waits, for `reason`."""

    group: Group
    reason: WaitReason


@dataclass(eq=False, slots=True)
class BundleInUse:
    """The bundles that the ask may use are placed, and other leases fill them."""

    ask: Ask
    group: Group
    position: int


@dataclass(eq=False, slots=True)
class BundleLacksLabels:
    """The bundles that the ask may use are on nodes that its label selector rules out."""

    ask: Ask
    group: Group


@dataclass(eq=False, slots=True)
class BuildingEnvironment:
    """These leases are granted, and their runtime environment is being built."""

    leases: list[Lease]


@dataclass(eq=False, slots=True)
class CrashingActor:
    """The actor has crashed early several times in a row."""

    actor: Actor


@dataclass(eq=False, slots=True)
class InputNotReady:
    """An argument of an actor's constructor has no value yet."""


@dataclass(eq=False, slots=True)
class InConstructor:
    """The actor has its lease, and its constructor has not returned."""

    actor: Actor
    blocker: Blocker | None


@dataclass(eq=False, slots=True)
class BehindRunningCall:
    """A raylet has reported that a call waits behind another, which may itself be blocked."""

    reported: LoggedReason
    blocker: Blocker | None


@dataclass(eq=False, slots=True)
class StoreIsFull:
    """The leader places nothing, since the store is full. Only the store's client has the words."""

    words: Wording


Evidence = (
    ProvedImpossible
    | StoreIsFull
    | Foreseen
    | HeldForOthers
    | OverJobLimit
    | OverQueueLimit
    | BehindOtherQueues
    | GaveWay
    | VictimsLeaving
    | BlockedGuarantee
    | InDeadlock
    | InCallCycle
    | GroupNotPlaced
    | BundleInUse
    | BundleLacksLabels
    | BuildingEnvironment
    | CrashingActor
    | InputNotReady
    | InConstructor
    | BehindRunningCall
)
