"""What `serve.status()` returns."""

from dataclasses import dataclass, field

from roost.protocol import Reason
from roost.serve._enums import TextEnum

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
    STARTING = "STARTING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"


class ApplicationStatus(TextEnum):
    NOT_STARTED = "NOT_STARTED"
    DEPLOYING = "DEPLOYING"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    RUNNING = "RUNNING"
    UNHEALTHY = "UNHEALTHY"
    DELETING = "DELETING"


class DeploymentStatus(TextEnum):
    UPDATING = "UPDATING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    UPSCALING = "UPSCALING"
    DOWNSCALING = "DOWNSCALING"


class DeploymentStatusTrigger(TextEnum):
    CONFIG_UPDATE_STARTED = "CONFIG_UPDATE_STARTED"
    CONFIG_UPDATE_COMPLETED = "CONFIG_UPDATE_COMPLETED"
    AUTOSCALING = "AUTOSCALING"
    REPLICA_STARTUP_FAILED = "REPLICA_STARTUP_FAILED"
    HEALTH_CHECK_FAILED = "HEALTH_CHECK_FAILED"
    DELETING = "DELETING"


class ReplicaState(TextEnum):
    STARTING = "STARTING"
    UPDATING = "UPDATING"
    RUNNING = "RUNNING"
    PENDING_MIGRATION = "PENDING_MIGRATION"
    STOPPING = "STOPPING"


@dataclass
class DeploymentStatusOverview:
    status: DeploymentStatus
    status_trigger: DeploymentStatusTrigger
    # By the values of ReplicaState.
    replica_states: dict[str, int]
    message: str
    # By replica, for those that are not up: what `roost.why` says.
    waiting: dict[str, Reason] = field(default_factory=dict)


@dataclass
class ApplicationStatusOverview:
    status: ApplicationStatus
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatusOverview]
    # Those of all its deployments, and under "import" that of the task which imports it.
    waiting: dict[str, Reason] = field(default_factory=dict)


@dataclass
class ServeStatus:
    # By the id of its node.
    proxies: dict[str, ProxyStatus] = field(default_factory=dict)
    applications: dict[str, ApplicationStatusOverview] = field(default_factory=dict)


def __dir__() -> list[str]:
    return __all__
