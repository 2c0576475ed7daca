"""What the controller knows. Its tasks write down what they see here, and `decide` acts on that."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from roost.protocol import Reason
from roost.serve._build import Plan
from roost.serve._names import ReleaseName, ReplicaName
from roost.serve._records import DeploymentId, Tuning

_REPLICAS_PER_SURGE = 5
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0


class Node(NamedTuple):
    is_head: bool
    draining: bool
    total: dict[str, float]
    available: dict[str, float]


class Phase(Enum):
    STARTING = auto()
    RUNNING = auto()
    # Another has taken its place, and it stays only until its long requests have ended.
    FINISHING = auto()
    STOPPING = auto()


class Fault(NamedTuple):
    text: str
    # Another try would only meet it again.
    final: bool = False


@dataclass(eq=False)
class Replica:
    name: ReplicaName
    phase: Phase = Phase.STARTING
    running_since_s: float = 0.0
    # The nodes that were full under max_replicas_per_node when it was started.
    avoids: frozenset[str] = frozenset()
    # The replica's own word. It is None until the replica is up.
    tuning: Tuning | None = None
    node_ids: tuple[str, ...] = ()
    resources: dict[str, float] = field(default_factory=dict)
    load: float = 0.0
    reason: Reason | None = None
    reason_at_s: float = 0.0
    # What it has been asked to take on, until it answers; and its error if it could not.
    tuning_to: Tuning | None = None
    tuning_since_s: float = 0.0
    tuning_error: str = ""
    # Its requests outlasted the wait for a reconfigure, so it is replaced instead.
    keeps_config: bool = False
    # It was FINISHING, and its last request has ended.
    finished: bool = False
    # It has died, could not start, or is unhealthy.
    fault: Fault | None = None
    # Its actor and its group are gone.
    ended: bool = False


@dataclass
class Scaling:
    """What autoscaling remembers."""

    # Times, with the requests that were ongoing or queued then.
    samples: deque[tuple[float, float]] = field(default_factory=deque)
    # By router: when it last spoke, and the length of its queue.
    queues: dict[str, tuple[float, int]] = field(default_factory=dict)
    # The sign of the change that the load calls for, and since when it has.
    direction: int = 0
    since_s: float = 0.0


@dataclass(eq=False)
class Deployment:
    id: DeploymentId
    # None for one that a new controller has found replicas of, but no release for yet.
    plan: Plan | None = None
    # The serial of the release that the plan is from.
    serial: int = 0
    wanted: int = 0
    replicas: list[Replica] = field(default_factory=list)
    scaling: Scaling = field(default_factory=Scaling)
    # The last fault, until all the wanted replicas run again.
    trouble: str = ""
    # The same, but kept until they have run steadily.
    last_fault: str = ""
    # Whether it has stopped trying to start replicas.
    failed: bool = False
    # In a row.
    failed_starts: int = 0
    # Whether those are so many that requests should fail and not wait, though it may try on.
    cannot_start: bool = False
    # Steps with a fault since it last ran steadily, which set the pause before the next start.
    setbacks: int = 0
    next_start_s: float = 0.0
    # Whether an old replica has made room, and no new one has come up since.
    made_room: bool = False
    # Whether an old replica has made room for a deployment that it calls.
    gave_room: bool = False
    last_end_s: float = float("-inf")
    # Whether a replica may leave a placement group behind.
    has_had_groups: bool = False

    def in_phase(self, phase: Phase) -> list[Replica]:
        return [replica for replica in self.replicas if replica.phase is phase]

    def living(self) -> list[Replica]:
        return [each for each in self.replicas if each.phase in (Phase.STARTING, Phase.RUNNING)]

    def in_rollout(self) -> list[Replica]:
        """The replicas that an update waits for. One that is FINISHING may take any time."""
        return [replica for replica in self.replicas if replica.phase is not Phase.FINISHING]

    def is_current(self, replica: Replica) -> bool:
        """Whether tuning can make it what the plan says. It cannot take a user_config away."""
        if self.plan is None or replica.name.version != self.plan.version or replica.keeps_config:
            return False
        has_config = replica.tuning is not None and replica.tuning.user_config is not None
        return not has_config or self.plan.tuning.user_config is not None

    @property
    def is_crash_looping(self) -> bool:
        """Whether its replicas have failed often enough for starts to be paced."""
        return self.setbacks > 1 and bool(self.last_fault) and not self.failed

    @property
    def pause_s(self) -> float:
        """The pause before a start, after the latest of its setbacks."""
        return min(_FIRST_PAUSE_S * 2.0 ** min(self.setbacks - 2, 16), _LONGEST_PAUSE_S)

    @property
    def surge(self) -> int:
        """How many replicas an update changes at a time."""
        return max(self.wanted // _REPLICAS_PER_SURGE, 1)


@dataclass(eq=False)
class Release:
    name: ReleaseName
    route_prefix: str | None
    imported: bool = False
    ingress: str = ""
    # None until it has been built.
    plans: dict[str, Plan] | None = None
    # Why its import waits.
    reason: Reason | None = None
    deployed_s: float = 0.0
    # It was there before this controller.
    inherited: bool = False
    # Its route is free, so its plans may take effect.
    admitted: bool = False
    # It has been rolled out in full, after which faults no longer fail it.
    complete: bool = False
    failure: str = ""
    # Whether its actor has been told that it is complete or has failed.
    recorded: bool = False


@dataclass(eq=False)
class App:
    name: str
    # Oldest first. The last is what is wanted, and another is what to fall back on. An application
    # with none is being deleted.
    releases: list[Release] = field(default_factory=list)
    deployments: dict[str, Deployment] = field(default_factory=dict)

    @property
    def active(self) -> Release | None:
        """The release whose plans are in force."""
        admitted = [release for release in self.releases if release.admitted]
        sound = [release for release in admitted if not release.failure]
        return next(reversed(sound or admitted), None)

    def deployment(self, name: str) -> Deployment:
        if name not in self.deployments:
            self.deployments[name] = Deployment(DeploymentId(self.name, name))
        return self.deployments[name]


@dataclass
class State:
    apps: dict[str, App] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)

    def app(self, name: str) -> App:
        return self.apps.setdefault(name, App(name))

    def is_leaving(self, replica: Replica) -> bool:
        return any(map(self.is_draining, replica.node_ids))

    def is_draining(self, node_id: str) -> bool:
        return node_id in self.nodes and self.nodes[node_id].draining
