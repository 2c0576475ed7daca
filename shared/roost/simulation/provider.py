"""A provider whose instances are only records, and which always does as it is asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.spec import NodeType

_UP = Sighting(Presence.UP)


@dataclass
class VirtualProvider:
    """The instances of a simulated cluster. Its user decides when each has started."""

    # By instance id: its node type, and when it was launched.
    launched: dict[str, tuple[NodeType, int]] = field(default_factory=dict)

    def resources_of(self, node_type: NodeType) -> Mapping[str, int]:
        """Return what a node of this type offers."""
        return node_type.expected_resources

    def instances(self) -> dict[str, Sighting]:
        return dict.fromkeys(self.launched, _UP)

    def launch(self, id: str, node_type: NodeType, now_ms: int) -> None:
        self.launched.setdefault(id, (node_type, now_ms))

    def terminate(self, id: str) -> None:
        self.launched.pop(id, None)
