"""A provider whose instances take a set time to start, and which can be made to misbehave."""

from collections import Counter
from dataclasses import dataclass, field

from roost.core.autoscale.reconcile import Presence, Sighting


class Refusal(Exception):
    pass


@dataclass
class Provider:
    start_ms: int = 10_000
    # Launches past this many are accepted, and never start.
    room: int = 10**6
    # Node type to the error that its launches give.
    refuses: dict = field(default_factory=dict)
    # The node types whose launches are accepted, and never start.
    hangs: list = field(default_factory=list)
    # The instances that it fails to terminate.
    clings_to: list = field(default_factory=list)

    # Instance id to its node type and when it was launched.
    launched: dict = field(default_factory=dict)
    started: set = field(default_factory=set)
    # Over, but still listed.
    exited: set = field(default_factory=set)
    boots: Counter = field(default_factory=Counter)
    terminated: list = field(default_factory=list)

    def instances(self):
        return {
            id: Sighting(Presence.EXITED if id in self.exited else Presence.UP)
            for id in self.launched
        }

    def launch(self, id, node_type, now_ms):
        if error := self.refuses.get(node_type.name):
            raise Refusal(error)
        self.launched.setdefault(id, (node_type, now_ms))

    def terminate(self, id):
        if id in self.clings_to:
            raise Refusal("the request timed out")
        self.terminated.append(id)
        self.vanish(id)

    def vanish(self, id):
        self.launched.pop(id, None)
        self.started.discard(id)
        self.exited.discard(id)

    def arrivals(self, now_ms):
        """(instance id, node id, node type). One that is launched again is a new node."""
        for id, (node_type, launched_ms) in self.launched.items():
            due = now_ms - launched_ms >= self.start_ms and node_type.name not in self.hangs
            if due and id not in self.started and len(self.started) < self.room:
                self.started.add(id)
                self.boots[id] += 1
                yield id, id if self.boots[id] == 1 else f"{id}.{self.boots[id]}", node_type
