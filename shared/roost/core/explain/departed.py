"""Nodes that some work needs, and that have gone or are going."""

from collections.abc import Sequence
from itertools import islice

from roost.core.explain.near_misses import gaps
from roost.core.fit.resources import copies
from roost.core.model.shapes import Shape
from roost.core.state.cluster import State
from roost.core.state.nodes import NodeState
from roost.core.state.verdicts import EmptyNode

_DEAD_NODES_SEARCHED = 100


def why_not(state: State, node_id: str, shape: Shape) -> str:
    """Why a named node will never take a shape; empty if it may."""
    node = state.nodes.get(node_id)
    if node is None:
        return f"node {node_id} is not in the cluster"
    if node.state is NodeState.DEAD:
        return f"{node.title} is gone: {node.detail}"
    if node.drain and not node.drain.idle:
        return f"{node.title} is leaving: {node.detail}"
    if not copies(node.empty, shape):
        return f"its node can never hold it: {gaps(shape, [EmptyNode(node.title, node.empty)])}"
    return ""


def last_that_could(state: State, shapes: Sequence[Shape]) -> str:
    """What became of the last node that could hold one of these."""
    for node in islice(reversed(state.nodes.past.values()), _DEAD_NODES_SEARCHED):
        if any(copies(node.empty, shape) for shape in shapes):
            return f"{node.title} could, and is gone: {node.detail}"
    return ""
