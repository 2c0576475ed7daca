"""The GCS leader's loop around the production core, with virtual raylets and a virtual clock.

Nothing here decides anything: it only passes on reports, calls and notices.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from roost.core.decide import Decision, Input, decide, review, review_is_due
from roost.core.model.errors import Refused
from roost.core.model.spec import ClusterSpec
from roost.core.state.cluster import State
from roost.internal.calls_pb2 import Call
from roost.internal.events_pb2 import Batch
from roost.internal.notices_pb2 import NodeBatch
from roost.internal.types_pb2 import NodeInfo
from roost.simulation.provider import VirtualProvider
from roost.simulation.raylet import VirtualRaylet


class SimulatedCluster(ABC):
    """A leader and its raylets. A subclass moves the clock, and says when each part acts.

    A worker's node id is its instance id.
    """

    def __init__(self, provider: VirtualProvider) -> None:
        self.now_ms = 0
        self.state = State()
        self.provider = provider
        self.raylets: dict[str, VirtualRaylet] = {}
        self.review_due = False

    @abstractmethod
    def append(self, batch: Batch) -> None:
        """Take the log's next batch, which the state already reflects."""

    @abstractmethod
    def notify(self, raylet: VirtualRaylet, batch: NodeBatch) -> None:
        """Pass a batch of notices to its raylet."""

    @abstractmethod
    def new_raylet(self, info: NodeInfo) -> VirtualRaylet:
        """Return the raylet of a node that is about to join."""

    def turn(self, *inputs: Input) -> None:
        """Run one turn of the leader on these inputs, and raise its first refusal, if any."""
        decision = decide(self.state, inputs, self.now_ms)
        self.review_due |= bool(decision.events)
        self.store(decision)
        for refusal in decision.refusals.values():
            raise Refused(refusal.code, refusal.message)

    def call(self, **kind: Any) -> None:
        self.turn(Call(**kind))

    def send(self, *reports: Input) -> None:
        self.turn(*reports)

    def review(self) -> None:
        """Review the reasons, but only when the leader would."""
        if self.review_due or review_is_due(self.state, self.now_ms):
            self.review_due = False
            self.store(review(self.state, self.now_ms))

    def store(self, decision: Decision) -> None:
        """Append a decision's events to the log, and deliver its notices."""
        if decision.events:
            state = self.state
            self.append(
                Batch(sequence=state.sequence, time_ms=state.time_ms, events=decision.events)
            )
        for id, batch in decision.notices.items():
            if id in self.raylets:
                self.notify(self.raylets[id], batch)

    def apply(self, spec: ClusterSpec) -> None:
        self.call(apply_spec=spec.to_proto())

    def join(
        self,
        id: str,
        resources: Mapping[str, int],
        labels: Mapping[str, str] | None = None,
        **more: Any,
    ) -> VirtualRaylet:
        """Start a raylet, which joins with its first report. `more` has fields of `NodeInfo`."""
        info = NodeInfo(id=id, resources=resources, labels=labels, **more)
        raylet = self.raylets[id] = self.new_raylet(info)
        self.send(raylet.report())
        return raylet
