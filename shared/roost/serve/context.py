"""What a replica's own code can learn of where it runs."""

from dataclasses import dataclass
from typing import Any

__all__ = ["ReplicaContext", "ReplicaID"]


@dataclass(frozen=True)
class ReplicaID:
    unique_id: str


@dataclass
class ReplicaContext:
    app_name: str
    deployment: str
    replica_id: ReplicaID
    # The instance or the function. It is None until the constructor has returned.
    servable_object: Any = None

    @property
    def replica_tag(self) -> str:
        return self.replica_id.unique_id


# Set by the replica that this process is.
_current: ReplicaContext | None = None


def __dir__() -> list[str]:
    return __all__
