"""A provider whose instances take a set time to start, and which can be made to misbehave."""

from collections import Counter
from dataclasses import dataclass, field

from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.quantities import MEMORY, ONE
from roost.simulation.provider import VirtualProvider


class Refusal(Exception):
    """The provider's error for a launch or a termination."""


@dataclass
class Provider(VirtualProvider):
    """The virtual provider. Tests set the first group of fields to make it misbehave."""

    start_ms: int = 10_000
    # How many instances can run. Launches past that are accepted, and never start.
    capacity: int = 10**6
    # Node type to the error that its launches give.
    refuses: dict = field(default_factory=dict)
    # The node types whose launches are accepted, and never start.
    hangs: list = field(default_factory=list)
    # The instances that it fails to terminate.
    cannot_terminate: list = field(default_factory=list)
    # Node type to the memory, in bytes, that its nodes detect. The others' nodes have 16 GiB.
    memory: dict = field(default_factory=dict)

    started: set = field(default_factory=set)
    # The instances that have exited, but are still listed.
    exited: set = field(default_factory=set)
    boots: Counter = field(default_factory=Counter)
    terminated: list = field(default_factory=list)

    def resources_of(self, node_type):
        """Return what a node of this type offers."""
        if not node_type.detects_memory:
            return node_type.resources
        return {**node_type.resources, MEMORY: self.memory.get(node_type.name, 2**34) * ONE}

    def instances(self):
        return {
            id: Sighting(Presence.EXITED if id in self.exited else Presence.UP)
            for id in self.launched
        }

    def launch(self, id, node_type, now_ms):
        if error := self.refuses.get(node_type.name):
            raise Refusal(error)
        super().launch(id, node_type, now_ms)

    def terminate(self, id):
        if id in self.cannot_terminate:
            raise Refusal("the request timed out")
        self.terminated.append(id)
        self.vanish(id)

    def vanish(self, id):
        super().terminate(id)
        self.started.discard(id)
        self.exited.discard(id)

    def arrivals(self, now_ms):
        """Yield the instance id, node id and node type of each instance that starts by now.

        An instance that is launched again becomes a new node.
        """
        for id, (node_type, launched_ms) in self.launched.items():
            due = now_ms - launched_ms >= self.start_ms and node_type.name not in self.hangs
            if due and id not in self.started and len(self.started) < self.capacity:
                self.started.add(id)
                self.boots[id] += 1
                yield id, id if self.boots[id] == 1 else f"{id}.{self.boots[id]}", node_type
