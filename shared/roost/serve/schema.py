"""The classes and enums of what `serve.status()` returns, under Ray Serve's names."""

from dataclasses import dataclass, field

from roost.protocol import Reason
from roost.serve._common.enums import TextEnum

__all__ = [
    "ApplicationStatus",
    "ApplicationStatusOverview",
    "DeploymentStatus",
    "DeploymentStatusOverview",
    "DeploymentStatusTrigger",
    "ProxyStatus",
    "ReplicaState",
    "ServeStatus",
]


class ProxyStatus(TextEnum):
    """The state of the HTTP proxy. `UNHEALTHY` means that it cannot listen on its port."""

    STARTING = "STARTING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"


class ApplicationStatus(TextEnum):
    """How far an application's latest release has got.

    After `DEPLOY_FAILED`, the release before it goes on serving. `UNHEALTHY` means that the release
    has run, and a deployment lacks replicas. `NOT_STARTED` exists for Ray's programs.
    """

    NOT_STARTED = "NOT_STARTED"
    DEPLOYING = "DEPLOYING"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    RUNNING = "RUNNING"
    UNHEALTHY = "UNHEALTHY"
    DELETING = "DELETING"


class DeploymentStatus(TextEnum):
    """Whether a deployment has the replicas that it should have, or how it is getting there."""

    UPDATING = "UPDATING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    UPSCALING = "UPSCALING"
    DOWNSCALING = "DOWNSCALING"


class DeploymentStatusTrigger(TextEnum):
    """What has put a deployment in its `DeploymentStatus`."""

    CONFIG_UPDATE_STARTED = "CONFIG_UPDATE_STARTED"
    CONFIG_UPDATE_COMPLETED = "CONFIG_UPDATE_COMPLETED"
    AUTOSCALING = "AUTOSCALING"
    REPLICA_STARTUP_FAILED = "REPLICA_STARTUP_FAILED"
    HEALTH_CHECK_FAILED = "HEALTH_CHECK_FAILED"
    DELETING = "DELETING"


class ReplicaState(TextEnum):
    """The state of one replica.

    An `UPDATING` replica is taking new options, such as a `user_config`. One that is
    `PENDING_MIGRATION` is on a draining node, and serves until its replacement is up.
    """

    STARTING = "STARTING"
    UPDATING = "UPDATING"
    RUNNING = "RUNNING"
    PENDING_MIGRATION = "PENDING_MIGRATION"
    STOPPING = "STOPPING"


@dataclass
class DeploymentStatusOverview:
    """The status of one deployment.

    `replica_states` counts its replicas by the values of `ReplicaState`. `waiting` has, by the id
    of each replica that is not up, the reason that `roost.why` gives. `message` says in words what
    is wrong or slow, and is empty if nothing is.
    """

    status: DeploymentStatus
    status_trigger: DeploymentStatusTrigger
    replica_states: dict[str, int]
    message: str
    waiting: dict[str, Reason] = field(default_factory=dict)


@dataclass
class ApplicationStatusOverview:
    """The status of one application, with that of its `deployments` by name.

    `last_deployed_time_s` is the Unix time of its latest release. `waiting` has the reasons of all
    its deployments, and under "import" that of the task which imports the application.
    """

    status: ApplicationStatus
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatusOverview]
    waiting: dict[str, Reason] = field(default_factory=dict)


@dataclass
class ServeStatus:
    """All of Serve: its `proxies` by the id of their node, and its `applications` by name."""

    proxies: dict[str, ProxyStatus] = field(default_factory=dict)
    applications: dict[str, ApplicationStatusOverview] = field(default_factory=dict)


def __dir__() -> list[str]:
    return __all__
