"""The values that pass between drivers, the controller, routers and replicas."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from roost._pickled import pickled_as
from roost.actor import ActorHandle
from roost.core.model.escapes import escaped

# The key under which the controller publishes the route table. It publishes a deployment's targets
# under its DeploymentId.
ROUTES_KEY = "routes"


@pickled_as("DeploymentId")
class DeploymentId(NamedTuple):
    """A deployment's name, with that of its application."""

    app: str
    name: str

    def __str__(self) -> str:
        return escaped(f"{self.app}/{self.name}")


class Route(NamedTuple):
    """An entry of the route table: the ingress that gets the requests under a prefix."""

    deployment: DeploymentId

    @property
    def app(self) -> str:
        return self.deployment.app


class UnavailableRoute(NamedTuple):
    """An entry of the route table for an application with no ingress yet, and its 503's text."""

    app: str
    text: str


class DeploymentTargets(NamedTuple):
    """A deployment's running replicas by id, and all else that a router needs to know of it."""

    replicas: dict[str, ActorHandle[Any]]
    max_ongoing_requests: int
    max_queued_requests: int
    # Whether the controller wants to hear of queued requests.
    autoscales: bool
    # Why no replica runs, if starts keep failing so that requests should fail and not wait.
    failure: str = ""
    # Why no replica runs, in one line for callers, if that is known.
    problem: str = ""
    # Whether no replica runs, and one waits for a reason whose outlook is never.
    infeasible: bool = False
    # For each replica that has any: the multiplexed models that it has loaded, or is loading.
    models: Mapping[str, frozenset[str]] = {}


@pickled_as("ServeTuning")
class LiveConfig(NamedTuple):
    """The options that a replica can change without a restart."""

    # This is pickled, as the controller may lack the modules that it needs.
    user_config: bytes | None
    max_ongoing_requests: int


# A replica reports this while it reconfigures, or after that has failed. It equals no spec's live
# config, so the controller will send whichever one it wants next.
INDETERMINATE_CONFIG = LiveConfig(b"", 0)


class ReconfigureResult(NamedTuple):
    """A replica's answer when it is asked to take another LiveConfig."""

    # The config that the replica has after the attempt.
    live_config: LiveConfig
    # What `reconfigure` raised.
    error: str = ""
    # Whether it kept its old config, because its requests did not end in time.
    pause_timed_out: bool = False


class ReplicaProfile(NamedTuple):
    """What a replica says about itself once it is up, so that a new controller can adopt it."""

    live_config: LiveConfig
    # The replica's own node, and then the other nodes of its placement group.
    node_ids: tuple[str, ...]
    resources: dict[str, float]
    draining: bool


class RequestKind(Enum):
    """What a replica sends back: a result, a generator's items, chunks, or lists of messages."""

    UNARY = auto()
    STREAM = auto()
    HTTP = auto()
    WEBSOCKET = auto()


class RequestMetadata(NamedTuple):
    """How a replica is to run a request. The arguments travel beside it."""

    kind: RequestKind
    method: str = "__call__"
    # The multiplexed model that it is for, or "".
    model_id: str = ""
    # The prefix of the route that it came by, or "" for a handle's request.
    route: str = ""


class Admission(NamedTuple):
    """The first item of a replica's reply: whether it accepts. If not, no other item follows."""

    accepted: bool
    # The replica's ongoing requests from all callers, with this one if it was accepted.
    ongoing: int
    draining: bool = False
    # The router passes this to the replica's `begin`. An accepted request runs only after that.
    ticket: int = 0


@pickled_as("ServeImport")
@dataclass(frozen=True)
class ImportSource:
    """An application that the cluster is to import, or to build by calling a function on `args`."""

    import_path: str
    args: Mapping[str, Any] = field(default_factory=dict)
    runtime_env: Mapping[str, Any] = field(default_factory=dict)
    # Options that replace the declared ones, by the name of the deployment.
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # A percentage, by which every count of replicas is scaled.
    target_capacity: float | None = None
