"""A core with no raylets and no checks, for tests and benchmarks of where much work goes."""

from roost.core.decide import decide
from roost.core.fold.turn import Turn
from roost.core.model.labels import node_labels
from roost.core.model.quantities import to_amounts
from roost.core.state.cluster import State
from roost.internal.calls_pb2 import Call, KillActor
from roost.internal.events_pb2 import Event
from roost.internal.types_pb2 import ActorSpec


class BareCluster:
    """Nodes that were joined by hand, each given as (resources, labels) and named by its index."""

    def __init__(self, nodes):
        self.state, self.now_ms, self.asked = State(), 0, 0
        turn = Turn(self.state, 0)
        turn.emit(Event(node_joined={"id": "head", "head": True}))
        turn.emit(Event(job_started={"id": "main", "home_id": "head"}))
        for id, (resources, labels) in enumerate(nodes):
            info = {"id": str(id), "resources": to_amounts(resources)}
            turn.emit(Event(node_joined=info | {"labels": node_labels(labels, "", str(id))}))

    def place(self, shape, count=1):
        return self.place_all([shape] * count)

    def place_all(self, shapes):
        """Create actors in one turn, and withdraw those that wait. Return the others' nodes."""
        ids = [f"a{self.asked + n}" for n in range(len(shapes))]
        self.asked += len(shapes)
        calls = [
            Call(create_actor=ActorSpec(id=id, job_id="main", home_id="head", shape=x.to_proto()))
            for id, x in zip(ids, shapes, strict=True)
        ]
        decide(self.state, calls, 0)
        actors = [self.state.actors.live[id] for id in ids]
        if waiting := [Call(kill_actor=KillActor(id=each.id)) for each in actors if each.unmet]:
            decide(self.state, waiting, 0)
        return [int(each.node_id) for each in actors if each.node_id]

    def allocated(self, resource):
        """Return the part of a resource that is allocated, in percent."""
        nodes = [node for node in self.state.nodes.live.values() if resource in node.empty.amounts]
        total = sum(node.empty.amounts[resource] for node in nodes)
        return 100 * sum(node.used(resource) for node in nodes) / total
