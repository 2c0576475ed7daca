"""The contract between the autoscaler and a provider, and what a provider is given."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

from roost.config.raylet_flags import raylet_flags
from roost.core.autoscale.reconcile import Sighting
from roost.core.model.spec import ClusterSpec, NodeType
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError


class ProviderError(ClusterError):
    """A provider's call has failed. Users see the message, so it must contain no secret."""


class ProviderContext(NamedTuple):
    """The cluster that a provider launches for."""

    state_dir: StateDir
    # The tag of the cluster's instances. No other cluster has it.
    cluster_id: str
    # The address that the autoscaler listens on.
    host: str


class LaunchRequest(NamedTuple):
    """One instance to launch."""

    # Unique within the cluster: up to 40 of `A-Za-z0-9_.-`, a dash and a number.
    instance_id: str
    node_type: NodeType
    # The id of the replica's first host, and this instance's index among the replica's hosts.
    replica_id: str
    host_index: int = 0
    # When the GCS logged the launch. It tells apart instances that have had the same id.
    launched_ms: int = 0

    @property
    def raylet_flags(self) -> list[str]:
        return [f"--instance-id={self.instance_id}", *raylet_flags(self.node_type)]


class Provider(ABC):
    """Launches, lists and terminates the instances of one cluster.

    Creating a provider does no I/O. Every method may raise `ProviderError`, and is safe to call
    again. Calls overlap, two autoscalers may make the same one, and one may be cancelled at any
    point.
    """

    # The interval between calls of `instances` while nothing changes.
    poll_s: ClassVar[float]
    # How long `instances` may omit an instance that another or an earlier autoscaler launched.
    list_lag_s: ClassVar[float] = 0.0

    def __init__(self, context: ProviderContext, spec: ClusterSpec) -> None:
        self.context = context
        # The autoscaler replaces it when the log has a new one.
        self.spec = spec

    @property
    def settings(self) -> dict[str, Any]:
        """The cluster file's `provider` section."""
        return self.spec.provider_settings

    @abstractmethod
    async def instances(self) -> dict[str, Sighting]:
        """Return, by id, every instance that has this cluster's tag and is not terminated.

        The result includes every instance whose `launch` has returned, even if the platform's API
        does not list it yet.
        """

    @abstractmethod
    async def launch(self, launch: LaunchRequest) -> None:
        """Start a raylet that joins under this id, unless one exists. Do not wait for it."""

    @abstractmethod
    async def terminate(self, instance_id: str) -> None:
        """Begin to terminate an instance, if it exists and has this cluster's tag."""

    async def check(self, needed: Collection[str] = ()) -> None:
        """Raise `ProviderError` if no launch could succeed. Change nothing.

        This is called before a spec is used. It also raises if one of the `needed` node types could
        not launch.
        """
        await self.instances()

    async def reserve(self) -> None:  # noqa: B027
        """Create or update what the cluster needs besides instances, such as a Secret.

        This is called before launches, whenever the spec changes, and again until it succeeds.
        """

    async def release(self) -> None:  # noqa: B027
        """Remove whatever else the cluster had, once all its instances are terminated."""

    async def close(self) -> None:  # noqa: B027
        """Close the provider's connections and end its tasks. Instances keep running."""
