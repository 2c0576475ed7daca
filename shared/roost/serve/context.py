"""What a replica's own code can learn about itself, from `serve.get_replica_context()`."""

from dataclasses import dataclass, field
from typing import Any

__all__ = ["ReplicaContext", "ReplicaID"]


@dataclass(frozen=True)
class ReplicaID:
    """The identity of one replica. A replica that replaces it gets another `unique_id`."""

    unique_id: str


@dataclass
class ReplicaContext:
    """The application, deployment and identity of the replica that this process runs.

    `servable_object` is the instance of the deployment's class, or its function. That field is None
    until the constructor has returned.
    """

    app_name: str
    deployment: str
    replica_id: ReplicaID
    servable_object: Any = None
    _max_ongoing_requests: int = field(default=0, repr=False, compare=False)

    @property
    def replica_tag(self) -> str:
        """The same as `replica_id.unique_id`."""
        return self.replica_id.unique_id


# The replica's actor sets this as it starts. It stays None in every other process.
_current: ReplicaContext | None = None


def __dir__() -> list[str]:
    return __all__
