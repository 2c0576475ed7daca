"""Proves that demand can never run: it would not fit an empty cluster that has grown to its caps.

This gives the three codes whose outlook is *never*, and tells the autoscaler what not to plan for.
Verdicts are cached in `state.verdicts`.
"""

from collections.abc import Collection, Sequence
from functools import cached_property

from roost.core.feasibility.empty_cluster import EmptyClusterTrial, named_nodes, shapes_of
from roost.core.feasibility.spec_search import smallest_changes
from roost.core.fit.index import ids_in
from roost.core.fit.resources import copies
from roost.core.model.quantities import MEMORY
from roost.core.model.reasons import ReasonCode
from roost.core.model.shapes import Shape
from roost.core.plan.caps import empty_resources
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Floor, GroupAsk
from roost.core.state.nodes import Node
from roost.core.state.verdicts import EmptyNode, Verdict


class ImpossibilityCheck:
    """Gives a verdict on demand that cannot fit, and None on any that may.

    An instance is valid until the state next changes.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    def on_ask(self, ask: Ask | GroupAsk) -> Verdict | None:
        # Workers come and go without clearing the cache, so a verdict on a named node is not kept.
        if named_nodes(ask.shapes):
            return None if self._fits_its_node(ask) else self.afresh(ask)
        verdicts = self._state.verdicts
        if ask not in verdicts:
            verdicts[ask] = self.afresh(ask)
        return verdicts[ask]

    def on_floor(self, floor: Floor) -> Verdict | None:
        verdicts = self._state.verdicts
        if floor.id not in verdicts or named_nodes(shapes_of(floor)):
            verdicts[floor.id] = self.afresh(floor)
        return verdicts[floor.id]

    def afresh(self, subject: Ask | GroupAsk | Floor) -> Verdict | None:
        """Work out a verdict without reading or filling the cache."""
        spec, trial = self._state.spec, self._trial(subject)
        if trial.may_fit():
            return None
        changes = smallest_changes(spec, trial.fits, trial.most_nodes)
        if changes is None:
            code = ReasonCode.NO_NODE_TYPE
        elif changes.raises_a_cap(spec):
            code = ReasonCode.MAX_WORKERS
        else:
            code = ReasonCode.SUSPENDED
        return Verdict(code, changes, trial.fixed_nodes)

    def is_possible(self, ask: Ask | GroupAsk) -> bool:
        """True if the ask may fit. This takes one plan, where a verdict takes many."""
        return self._trial(ask).may_fit()

    def _trial(self, subject: Ask | GroupAsk | Floor) -> EmptyClusterTrial:
        return EmptyClusterTrial(self._state, subject, self._fixed_nodes(shapes_of(subject)))

    def _fixed_nodes(self, shapes: Sequence[Shape]) -> list[list[EmptyNode]]:
        """Return the nodes that no launch could replace, with equal ones together.

        They are the head, those joined by hand, those that the shapes are pinned to, and those
        with memory that a shape needs and that a new node of their type would lack.
        """
        mentioned, larger = ids_in(shapes), self._larger_than_their_type(shapes)
        if not mentioned and not larger:
            return self._nodes_without_instances
        nodes, needed = self._state.nodes.live.values(), named_nodes(shapes) | larger
        fixed = [node for node in nodes if not node.info.instance_id or node.id in needed]
        return self._group_equal(fixed, mentioned)

    def _larger_than_their_type(self, shapes: Sequence[Shape]) -> set[str]:
        state = self._state
        detected = [each.detected_memory for each in state.spec.node_types if each.detected_memory]
        if not detected or (most := max((s.amount(MEMORY) for s in shapes), default=0)) <= min(
            detected
        ):
            return set()
        return {
            node.id
            for node in state.nodes.live.values()
            if (node_type := state.smaller_replacement(node)) and node_type.detected_memory < most
        }

    @cached_property
    def _nodes_without_instances(self) -> list[list[EmptyNode]]:
        nodes = self._state.nodes.live.values()
        return self._group_equal([node for node in nodes if not node.info.instance_id])

    def _group_equal(self, nodes: list[Node], apart: Collection[str] = ()) -> list[list[EmptyNode]]:
        """Group the nodes, leaving those in `apart` alone, and add the head if it is missing."""
        equal: dict[str, list[EmptyNode]] = {}
        for node in nodes:
            key = node.id if node.id in apart else node.signature
            equal.setdefault(key, []).append(EmptyNode(node.title, node.empty))
        grouped, spec = list(equal.values()), self._state.spec
        if not any(node.info.head for node in nodes):
            grouped.append([EmptyNode("the head", empty_resources(spec.types[spec.head_type]))])
        return grouped

    def _fits_its_node(self, ask: Ask | GroupAsk) -> bool:
        nodes = map(self._state.nodes.live.get, named_nodes(ask.shapes))
        return isinstance(ask, Ask) and any(n and copies(n.empty, ask.to_place) for n in nodes)
