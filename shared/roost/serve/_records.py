"""Internal. What Serve's processes tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from roost._pickled import pickled_as
from roost.actor import ActorHandle
from roost.core.model.escapes import escaped

# What `follow` takes for the route table. For a deployment's Targets, it takes its id.
ROUTES = "routes"


@pickled_as("DeploymentId")
class DeploymentId(NamedTuple):
    app: str
    name: str

    def __str__(self) -> str:
        return escaped(f"{self.app}/{self.name}")


class Route(NamedTuple):
    deployment: DeploymentId

    @property
    def app(self) -> str:
        return self.deployment.app


class Notice(NamedTuple):
    """It stands in the route table for an application that has no deployment to answer yet."""

    app: str
    text: str


class Targets(NamedTuple):
    """All that a router knows of a deployment."""

    replicas: dict[str, ActorHandle[Any]]
    max_ongoing_requests: int
    max_queued_requests: int
    # Whether the controller wants to hear of queued requests.
    autoscales: bool
    # Why it has no replica and will get none.
    failure: str = ""
    # Why it has none yet.
    trouble: str = ""
    # Whether that is a reason whose outlook is never.
    hopeless: bool = False


@pickled_as("ServeTuning")
class Tuning(NamedTuple):
    """The options that a running replica can take on."""

    # Pickled, as the controller may lack the modules that it needs.
    user_config: bytes | None
    max_ongoing_requests: int


# What a replica has while it changes its config, or after that has failed. No plan has this, so
# whichever tuning is wanted next is sent.
UNSETTLED = Tuning(b"", 0)


class Tuned(NamedTuple):
    """How a replica's change to another Tuning has turned out."""

    # What it has now.
    tuning: Tuning
    # What `reconfigure` raised.
    error: str = ""
    # Whether it has kept its config, for requests that did not end in time.
    busy: bool = False


class Profile(NamedTuple):
    """What a replica says of itself, so that a controller needs no memory of it."""

    tuning: Tuning
    # Its own first, and then those of its group.
    node_ids: tuple[str, ...]
    resources: dict[str, float]
    draining: bool


class Kind(Enum):
    UNARY = auto()
    STREAM = auto()
    HTTP = auto()


class Request(NamedTuple):
    kind: Kind
    method: str = "__call__"


class Admission(NamedTuple):
    """The first item of a replica's reply. Unless it has accepted, that is the last one too."""

    accepted: bool
    # From all callers, this request included.
    ongoing: int
    draining: bool = False
    # If it has accepted: what the router passes to `begin`, before which nothing runs.
    ticket: int = 0


@pickled_as("ServeImport")
@dataclass(frozen=True)
class Import:
    """An application that the cluster is to import, or to build with `args`."""

    import_path: str
    args: Mapping[str, Any] = field(default_factory=dict)
    runtime_env: Mapping[str, Any] = field(default_factory=dict)
    # Options, by the name of the deployment.
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # A percentage, by which every count of replicas is scaled.
    target_capacity: float | None = None
