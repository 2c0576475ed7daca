"""What the autoscaler needs of a provider."""

from typing import Protocol

from roost.bus.errors import ClusterError
from roost.core.scaling.reconcile import Sighting
from roost.core.spec import NodeType


class ProviderError(ClusterError):
    """Its message is shown to users as the cause of their wait."""


class Provider(Protocol):
    """Every method may raise `ProviderError`, and is safe to call again."""

    # How often `instances` may be called while nothing changes.
    poll_s: float

    async def instances(self) -> dict[str, Sighting]:
        """By instance id, all that carry this cluster's tag and have not been terminated."""

    async def launch(self, instance_id: str, node_type: NodeType) -> None:
        """Start a raylet that joins under this id, unless there is one. Does not wait for it."""

    async def terminate(self, instance_id: str) -> None: ...
