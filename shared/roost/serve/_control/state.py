"""The controller's state: its applications, with their releases, deployments and replicas.

The actor wrappers write what they observe here, and `decide` reads that and writes what it has
decided. Both run on the controller's one event loop. None of it is stored.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from roost.protocol import Reason
from roost.serve._common.actor_names import ReleaseName, ReplicaName
from roost.serve._common.messages import DeploymentId, LiveConfig
from roost.serve._deploying.build import DeploymentSpec

_REPLICAS_PER_SURGE = 5
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0


class NodeSummary(NamedTuple):
    """What the controller needs of a live node, to choose which replicas to stop."""

    is_head: bool
    draining: bool
    total: dict[str, float]
    available: dict[str, float]
    # Whether its drain is called off if its replicas cannot move, so that none need stop early.
    drain_is_optional: bool = False


class ReplicaPhase(Enum):
    """Where a replica is in its life. Only `decide` changes this, and only forwards."""

    STARTING = auto()
    RUNNING = auto()
    # The replica has been replaced, and stays only until its long requests have ended.
    FINISHING = auto()
    STOPPING = auto()


class ReplicaFault(NamedTuple):
    """Why a replica could not start, has died, or is unhealthy."""

    text: str
    # Whether another replica would fail in the same way, so that retrying is of no use.
    final: bool = False
    # Whether its health checks found this, so that it still runs.
    unhealthy: bool = False


class ReplicaFaultKind(Enum):
    """What a replica was doing when it failed. The value is the wording for users."""

    START = "could not start"
    RUN = "failed"
    RECONFIGURE = "could not be reconfigured"


class DeploymentFault(NamedTuple):
    """A replica's fault, as its deployment remembers and reports it."""

    kind: ReplicaFaultKind
    text: str

    def __str__(self) -> str:
        return f"a replica {self.kind.value}: {self.text}"


@dataclass(eq=False)
class DeploymentReplica:
    """What the controller knows of one replica."""

    name: ReplicaName
    phase: ReplicaPhase = ReplicaPhase.STARTING
    running_since_s: float = 0.0
    # The config that the replica has reported. It is None until the replica is up.
    live_config: LiveConfig | None = None
    node_ids: tuple[str, ...] = ()
    resources: dict[str, float] = field(default_factory=dict)
    # The mean number of its ongoing requests, over the last sample period.
    load: float = 0.0
    # The multiplexed models that it has loaded, or is loading.
    models: frozenset[str] = frozenset()
    # Why it is not up yet, and when the cluster was asked that.
    reason: Reason | None = None
    reason_at_s: float = 0.0
    # The config that it has been asked to take, until it answers, and its error if it could not.
    pending_config: LiveConfig | None = None
    reconfigure_started_s: float = 0.0
    reconfigure_error: str = ""
    # Whether its requests outlasted the pause for a reconfigure, so that it must be replaced.
    pause_timed_out: bool = False
    # Whether it is FINISHING, and its last request has ended.
    finished: bool = False
    fault: ReplicaFault | None = None
    # Whether its actor and its placement group are gone.
    ended: bool = False


@dataclass(eq=False)
class RoomQuestion:
    """A question to the cluster: which replicas must stop for one of the blocked ones to start."""

    blocked: list[DeploymentReplica]
    # Those that had better stop come first.
    stoppable: list[DeploymentReplica]
    # The draining nodes that may be emptied, if a launch needs their place under a cap.
    draining_node_ids: list[str]
    # None until the cluster answers, and empty if stopping them would not help.
    answer: list[DeploymentReplica] | None = None
    answered_s: float = 0.0


@dataclass
class AutoscalingState:
    """What autoscaling remembers of one deployment between steps."""

    # Recent samples of the load: a time, and the requests that were ongoing or queued then.
    samples: deque[tuple[float, float]] = field(default_factory=deque)
    # By router: the time of its last report, and the length of its queue.
    queues: dict[str, tuple[float, int]] = field(default_factory=dict)
    # The change that the load calls for (1 up, -1 down, 0 none), and since when it has.
    direction: int = 0
    since_s: float = 0.0


@dataclass(eq=False)
class DeploymentState:
    """One deployment: the spec that it should follow, its replicas, and its recent faults."""

    id: DeploymentId
    # This is None if a new controller has found the deployment's replicas, but no release yet.
    spec: DeploymentSpec | None = None
    # The serial of the release that the spec is from.
    serial: int = 0
    target_replicas: int = 0
    replicas: list[DeploymentReplica] = field(default_factory=list)
    scaling: AutoscalingState = field(default_factory=AutoscalingState)
    # The latest fault, until the target number of replicas runs again.
    current_fault: DeploymentFault | None = None
    # The latest fault other than a reconfigure's, until the replicas have run stably for a while.
    last_fault: DeploymentFault | None = None
    # Whether it has stopped trying to start replicas.
    failed: bool = False
    # The number of starts that have failed in a row.
    failed_starts: int = 0
    # Whether so many starts have failed that requests should fail and not wait. It may keep trying.
    cannot_start: bool = False
    # The number of steps with a fault since it last ran stably, which sets the backoff.
    fault_streak: int = 0
    next_start_s: float = 0.0
    # The last question on making room for its replicas, while some are blocked.
    room_question: RoomQuestion | None = None
    # Whether it has emptied a draining node, and no new replica has come up since.
    vacated_node: bool = False
    # Whether an old replica was stopped to free resources for a deployment that this one calls.
    freed_for_callee: bool = False
    # When a replica last ended, and so gave its resources back.
    last_end_s: float = float("-inf")
    # Whether a replica may leave a placement group behind.
    may_have_groups: bool = False

    def in_phase(self, phase: ReplicaPhase) -> list[DeploymentReplica]:
        return [replica for replica in self.replicas if replica.phase is phase]

    def live_replicas(self) -> list[DeploymentReplica]:
        """Return the replicas that are starting or running."""
        return [
            each
            for each in self.replicas
            if each.phase in (ReplicaPhase.STARTING, ReplicaPhase.RUNNING)
        ]

    def in_rollout(self) -> list[DeploymentReplica]:
        """Return the replicas that an update waits for. One that is FINISHING may take any time."""
        return [replica for replica in self.replicas if replica.phase is not ReplicaPhase.FINISHING]

    def is_up_to_date(self, replica: DeploymentReplica) -> bool:
        """True if the replica matches the spec, or can be reconfigured to match it.

        Reconfiguring cannot take a `user_config` away.
        """
        if (
            self.spec is None
            or replica.name.version != self.spec.version
            or replica.pause_timed_out
        ):
            return False
        has_config = replica.live_config is not None and replica.live_config.user_config is not None
        return not has_config or self.spec.live_config.user_config is not None

    @property
    def is_crash_looping(self) -> bool:
        """True if its replicas have failed often enough for starts to back off."""
        return self.fault_streak > 1 and bool(self.last_fault) and not self.failed

    @property
    def backoff_s(self) -> float:
        """The delay before the next start, which doubles with each fault in the streak."""
        return min(_FIRST_BACKOFF_S * 2.0 ** min(self.fault_streak - 2, 16), _MAX_BACKOFF_S)

    @property
    def max_surge(self) -> int:
        """How many replicas an update changes at a time."""
        return max(self.target_replicas // _REPLICAS_PER_SURGE, 1)


@dataclass(eq=False)
class ReleaseState:
    """What the controller knows of one deployed version of an application."""

    name: ReleaseName
    route_prefix: str | None
    # Whether it came from an import path, as a manifest's applications do.
    imported: bool = False
    ingress: str = ""
    # The specs by deployment, callees first. This is None until the release has been built.
    specs: dict[str, DeploymentSpec] | None = None
    # Why its import waits.
    reason: Reason | None = None
    deployed_s: float = 0.0
    # Whether it existed before this controller started.
    inherited: bool = False
    # Whether its route prefix was found free, so that its specs may take effect.
    admitted: bool = False
    # Whether it has been rolled out in full. After that, faults do not fail it.
    complete: bool = False
    failure: str = ""
    # Whether its actor has been told that it is complete or has failed.
    recorded: bool = False


@dataclass(eq=False)
class ApplicationState:
    """One application, with its releases and the deployments that they have asked for."""

    name: str
    # Oldest first. The last is the one to run, and an earlier one is the one to fall back on. An
    # application with no release is being deleted.
    releases: list[ReleaseState] = field(default_factory=list)
    deployments: dict[str, DeploymentState] = field(default_factory=dict)

    @property
    def active(self) -> ReleaseState | None:
        """The release in force: the last admitted one that has not failed, if there is one.

        Otherwise it is the last admitted one, or None.
        """
        admitted = [release for release in self.releases if release.admitted]
        not_failed = [release for release in admitted if not release.failure]
        return next(reversed(not_failed or admitted), None)

    def deployment(self, name: str) -> DeploymentState:
        """Return the deployment of that name, adding it if it is new."""
        if name not in self.deployments:
            self.deployments[name] = DeploymentState(DeploymentId(self.name, name))
        return self.deployments[name]


@dataclass
class ControllerState:
    """All applications by name, and the cluster's live nodes by id."""

    apps: dict[str, ApplicationState] = field(default_factory=dict)
    nodes: dict[str, NodeSummary] = field(default_factory=dict)

    def app(self, name: str) -> ApplicationState:
        """Return the application of that name, adding it if it is new."""
        return self.apps.setdefault(name, ApplicationState(name))

    def is_on_draining_node(self, replica: DeploymentReplica) -> bool:
        return any(map(self.is_draining, replica.node_ids))

    def must_leave(self, node_id: str) -> bool:
        """True if a node drains whether or not its replicas find another."""
        return self.is_draining(node_id) and not self.nodes[node_id].drain_is_optional

    def is_draining(self, node_id: str) -> bool:
        return node_id in self.nodes and self.nodes[node_id].draining
