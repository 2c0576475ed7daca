"""Puts an ask, which is what one lease or group asks for, into words.

The other modules of `explain` use these phrases in the details and fixes of many reasons.
"""

from itertools import groupby

from roost.core.model.phrases import listed
from roost.core.state.demands import Ask, GroupAsk


def needs(ask: Ask | GroupAsk) -> str:
    """Return the sentence that opens most details: what the lease or group needs."""
    if isinstance(ask, Ask):
        return f"It needs {ask.to_place}."
    runs = [(len(list(run)), shape) for shape, run in groupby(sorted(ask.bundles))]
    bundles = listed([f"{count:,} x {shape}" if count > 1 else str(shape) for count, shape in runs])
    strategy = f" ({ask.strategy})" if len(ask.bundles) > 1 else ""
    return f"It needs {bundles}{strategy}."


def without_a_launch(ask: Ask | GroupAsk) -> str:
    """Return the fix for an ask that no node type can add resources for."""
    pinned = all(shape.named_nodes for shape in ask.shapes)
    return "let it run on other nodes too" if pinned else "join another node"
