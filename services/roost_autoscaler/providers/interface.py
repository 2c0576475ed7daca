"""What the autoscaler needs of a provider, and what a provider is given."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

from roost.config.raylet_flags import raylet_flags
from roost.core.autoscale.reconcile import Sighting
from roost.core.model.spec import ClusterSpec, NodeType
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError


class ProviderError(ClusterError):
    """Its message is shown to users as the cause of their wait, so it holds no secret."""


class ProviderContext(NamedTuple):
    """The cluster that a provider launches for."""

    state_dir: StateDir
    # The tag of its instances. No other cluster has it.
    cluster_id: str
    # What the autoscaler listens on.
    host: str


class LaunchRequest(NamedTuple):
    # Unique within the cluster: up to 40 of `A-Za-z0-9_.-`, a dash and a number.
    instance_id: str
    node_type: NodeType
    # The id of the first of the hosts that come and go together, and which of them this is.
    replica_id: str
    host_index: int = 0

    @property
    def raylet_flags(self) -> list[str]:
        return [f"--instance-id={self.instance_id}", *raylet_flags(self.node_type)]


class Provider(ABC):
    """Making one does no I/O. Every method may raise `ProviderError`, and is safe to call again.

    Calls overlap, two autoscalers may make the same one, and one may be cancelled at any point.
    """

    # How often `instances` may be called while nothing changes.
    poll_s: ClassVar[float]
    # For how long `instances` may lack one that another autoscaler, or an earlier one, launched.
    list_lag_s: ClassVar[float] = 0.0

    def __init__(self, site: ProviderContext, spec: ClusterSpec) -> None:
        self.site = site
        # The autoscaler replaces it when the log has a new one.
        self.spec = spec

    @property
    def settings(self) -> dict[str, Any]:
        """The file's `provider` section."""
        return self.spec.provider_settings

    @abstractmethod
    async def instances(self) -> dict[str, Sighting]:
        """By instance id, all that carry this cluster's tag and have not been terminated.

        It has every instance whose `launch` has returned, however late its API is to list it.
        """

    @abstractmethod
    async def launch(self, launch: LaunchRequest) -> None:
        """Start a raylet that joins under this id, unless there is one. Does not wait for it."""

    @abstractmethod
    async def terminate(self, instance_id: str) -> None:
        """Start to end it, if it is there and carries this cluster's tag."""

    async def check(self, needed: Collection[str] = ()) -> None:
        """Before the spec is used: find what would stop every launch, and change nothing.

        It is enough to stop the launches of one of the `needed` node types.
        """
        await self.instances()

    async def reserve(self) -> None:  # noqa: B027
        """Bring what the cluster has beside its instances in line with the spec.

        Called before launches, whenever the spec changes, and again until it succeeds.
        """

    async def release(self) -> None:  # noqa: B027
        """The cluster is over, and its instances are terminated: remove whatever else it had."""

    async def close(self) -> None:  # noqa: B027
        """End its connections and tasks. Instances go on."""
