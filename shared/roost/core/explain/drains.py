"""Adds to the words of a reason the draining nodes that stand between work and a node."""

from collections.abc import Collection

from roost.core.explain.cause_words import cause_words
from roost.core.explain.holders import lease_title, tally
from roost.core.fit.resources import copies
from roost.core.model.phrases import counted, listed, sentence
from roost.core.model.reasons import Wording
from roost.core.model.shapes import Shape
from roost.core.plan.caps import Headroom, empty_resources
from roost.core.state.cluster import State
from roost.core.state.nodes import Node


class DrainWords:
    """Words the drains that are under way. Valid until the state next changes."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._nodes = [node for node in state.nodes.live.values() if node.drain]
        self._headroom = Headroom.of(state) if self._nodes else Headroom(state.spec)

    def added_to(self, words: Wording, shapes: Collection[Shape]) -> Wording:
        """Name the first drain that is in the way of these shapes, if there is one."""
        blocking = []
        for node in self._nodes:
            fills_a_cap = self._fills_a_cap(node, shapes)
            if fills_a_cap or any(copies(node.empty, shape) for shape in shapes):
                blocking.append((node, fills_a_cap))
        if not blocking:
            return words
        node, fills_a_cap = blocking[0]
        cause = cause_words(node.cause)
        detail = f"{node.title} is draining, as {cause}, so it takes no new work"
        if fills_a_cap:
            detail += ", and no node replaces it until it has left"
        parts, fix = [words.detail, sentence(detail)], words.fix
        if awaited := self._awaited(node):
            parts.append(f"It leaves after {awaited}.")
        if len(blocking) > 1:
            parts.append(f"The same goes for {counted(len(blocking) - 1, 'more node')}.")
        if fills_a_cap and fix and node.drain and node.drain.deadline_ms is None:
            command = f"roost drain {node.info.instance_id} --deadline 0"
            fix += f" `{command}` ends that node's work at once."
        elif not any(fills_a_cap for _, fills_a_cap in blocking) and self._are_last(shapes):
            fix = "Join another node, or add a node type that can hold it."
        return Wording(" ".join(parts), fix)

    def _are_last(self, shapes: Collection[Shape]) -> bool:
        """True if only nodes that drain could hold some shape, so that no wait would help."""
        state, spec = self._state, self._state.spec
        others = [node.empty for node in state.nodes.live.values() if not node.drain]
        others += [
            empty_resources(each) for each in spec.node_types if spec.bounds[each.name].maximum
        ]
        return not all(any(copies(empty, shape) for empty in others) for shape in shapes)

    def _fills_a_cap(self, node: Node, shapes: Collection[Shape]) -> bool:
        """True if a node that could hold a shape may launch only once this one has left."""
        state = self._state
        if (instance := state.instances.live.get(node.info.instance_id)) is None:
            return False
        after = self._headroom.copy()
        after.existing[instance.node_type.name] -= len(state.replica(instance.replica_id))
        return any(
            any(copies(empty_resources(node_type), shape) for shape in shapes)
            for node_type in state.spec.node_types
            if _can_add(after, node_type.name) and not _can_add(self._headroom, node_type.name)
        )

    def _awaited(self, node: Node) -> str:
        """List what must happen before a draining node leaves."""
        state = self._state
        titles = [lease_title(state, state.leases[id]) for id in sorted(node.leases)]
        titles += sorted({state.groups.live[bundle.group_id].title for bundle in node.bundles})
        titles += [state.jobs.live[id].title for id in sorted(node.drivers)]
        heartbeat = state.leader_local.nodes.get(node.id)
        awaited = [f"the end of {tally(titles)}"] if titles else []
        if heartbeat and heartbeat.obstacle:
            awaited.append(f"this is settled: {heartbeat.obstacle}")
        return listed(awaited)


def _can_add(headroom: Headroom, name: str) -> bool:
    return headroom.may_launch(name) or headroom.replicas_due(name) > 0
