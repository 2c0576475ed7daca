"""Where an ask would go on the nodes that run."""

from collections import Counter
from collections.abc import Iterable, Sequence

from roost.core.demands import Ask, GroupAsk
from roost.core.fit import Room
from roost.core.nodes import Node, NodeState
from roost.core.search import Candidate, Placed, Unplaced, search
from roost.core.shapes import Strategy
from roost.core.state import State


def open_nodes(state: State, ids: Iterable[str]) -> list[Node]:
    nodes = (state.nodes.live[id] for id in ids)
    return sorted((n for n in nodes if n.state is NodeState.ALIVE), key=lambda node: node.order)


def search_on(
    ask: Ask | GroupAsk, nodes: Sequence[Node], rooms: Sequence[Room]
) -> Placed | Unplaced:
    """`rooms` has what may be used of each node."""
    kept = Counter(ask.kept if isinstance(ask, GroupAsk) else ())
    candidates = [Candidate(room, kept[node.id]) for node, room in zip(nodes, rooms, strict=True)]
    return search(
        ask.shapes, ask.strategy if isinstance(ask, GroupAsk) else Strategy.PACK, candidates
    )
