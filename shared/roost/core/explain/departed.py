"""Names a node that could have held some work and is gone, for the words of NO_NODE_TYPE."""

from collections.abc import Sequence
from itertools import islice

from roost.core.explain.cause_words import cause_words
from roost.core.fit.resources import copies
from roost.core.model.shapes import Shape
from roost.core.state.cluster import State

_DEAD_NODES_SEARCHED = 100


def last_that_could(state: State, shapes: Sequence[Shape]) -> str:
    """Say what became of the last node that could hold one of these, or return ""."""
    for node in islice(reversed(state.nodes.past.values()), _DEAD_NODES_SEARCHED):
        if any(copies(node.empty, shape) for shape in shapes):
            return f"{node.title} could, and is gone: {cause_words(node.cause)}"
    return ""
