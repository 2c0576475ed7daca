"""An index of which alive nodes are worth trying for a shape, so that placing need not try all.

It only narrows the search: it remembers each *refusal* by the fit function until that node changes.
A set of nodes is a mask, an integer with one bit for each, and the bits are in the order of
joining. The fold notes which nodes have changed, and the index catches up when it is next asked.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from itertools import islice

from roost.core.fit.index import ids_in
from roost.core.fit.resources import copies
from roost.core.model.shapes import Shape
from roost.core.model.states import NodeState
from roost.core.state.nodes import Node

EVERY_NODE = -1
# How many refusals are remembered. Each costs a step whenever a node has changed.
_REFUSALS_KEPT = 256

Live = Mapping[str, Node]


class NodeIndex:
    """The index. It is built at its first use, so a process that only folds pays nothing for it."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        """Empty the index."""
        self._nodes: list[Node] = []
        self._bits: dict[str, int] = {}
        self._changed: set[str] = set()
        # Alive nodes, in sets that any shape prefers equally, apart from their order of joining.
        self._by_preference = _Partition()
        # Alive nodes, in sets with the same labels and free resources. Only groups need these, so
        # the nodes in `_unfiled` are not filed until one asks.
        self._alike = _Partition()
        self._unfiled = 0
        # The nodes that refused a shape, all of a group's shapes, or any amount of a named
        # resource.
        self._refusals: dict[Hashable, int] = {}

    def note_change(self, node: Node) -> None:
        """Note that a node has joined or died, or that its resources, use or state have changed."""
        if self._nodes:
            self._changed.add(node.id)

    def named(self, live: Live, ids: Iterable[str]) -> int:
        """Return the mask of the nodes with these ids."""
        self._catch_up(live)
        return sum({self._bits.get(id, 0) for id in ids})

    def fitting(self, live: Live, shape: Shape, among: int = EVERY_NODE) -> Iterator[Node]:
        """Return the nodes that a shape fits, in the order that `Node.preference` has now.

        Each is checked only when the iterator reaches it, so the caller may grant leases meanwhile.
        """
        self._catch_up(live)
        if pins := shape.named_nodes:
            among &= self.named(live, pins)
        among &= ~self._refusals.get(shape, 0)
        for name, _ in shape.amounts:
            among &= ~self._refusals.get(name, 0)
        tiers: dict[tuple[bool, bool], int] = {}
        for part in self._by_preference.parts.values():
            if part := part & among:
                tier = self._first(part).preference(shape)[:2]
                tiers[tier] = tiers.get(tier, 0) | part
        return (
            node
            for _, nodes in sorted(tiers.items())
            for node in self._each(nodes)
            if self._may_take(node, shape)
        )

    def samples(
        self, live: Live, shapes: Collection[Shape], most: int, special: Iterable[str]
    ) -> list[tuple[Node, int]]:
        """Return alive nodes that could take one of the shapes, and how many each stands for.

        Of nodes that are alike it gives the first `most`. The `special` nodes, and those that a
        selector names, are each given for themselves, whether or not a shape fits.
        """
        key = frozenset(shapes)
        apart = self.named(live, (*special, *ids_in(key)))
        open_nodes = sum(self._by_preference.parts.values())
        found = [(node, 1) for node in self._each(open_nodes & apart)]
        left = open_nodes & ~apart & ~self._refusals.get(key, 0)
        for node in self._each(left & self._unfiled):
            self._alike.put(node.id, self._bits[node.id], _likeness(node))
        self._unfiled &= ~left
        while left:
            first = self._first(left)
            alike = self._alike.part_of(first.id) & left
            left ^= alike
            if any(copies(first.resources, shape) for shape in key):
                others = list(islice(self._each(alike), 1, most))
                found += [(first, alike.bit_count() - len(others)), *((n, 1) for n in others)]
            else:
                self._refuse(key, alike)
        return found

    def _may_take(self, node: Node, shape: Shape) -> bool:
        """True if a shape fits a node. A refusal is remembered."""
        if copies(node.resources, shape):
            return True
        # A node that has none of a resource refuses shapes that were never tried there, too.
        lacking = (name for name, _ in shape.amounts if not copies(node.resources, _least(name)))
        self._refuse(next(lacking, shape), self._bits[node.id])
        return False

    def _refuse(self, key: Hashable, nodes: int) -> None:
        """Remember a refusal. If there are too many, forget the one updated longest ago."""
        self._refusals[key] = self._refusals.pop(key, 0) | nodes
        if len(self._refusals) > _REFUSALS_KEPT:
            del self._refusals[next(iter(self._refusals))]

    def _catch_up(self, live: Live) -> None:
        """File the nodes that have changed again, and forget their refusals."""
        # The bits of dead nodes are not used again, so now and then it starts afresh.
        if not self._nodes or len(self._nodes) > 2 * len(live) + 64:
            self._clear()
            self._changed.update(live)
        if not self._changed:
            return
        joined = (live[id] for id in self._changed if id not in self._bits and id in live)
        for node in sorted(joined, key=lambda node: node.order):
            self._bits[node.id] = 1 << len(self._nodes)
            self._nodes.append(node)
        changed = 0
        for id in self._changed:
            bit, found = self._bits.get(id, 0), live.get(id)
            changed |= bit
            if found and found.state is NodeState.ALIVE:
                self._by_preference.put(id, bit, (tuple(found.empty.devices), found.could_leave))
            else:
                self._by_preference.put(id, bit, None)
                self._alike.put(id, bit, None)
            if found is None:
                self._bits.pop(id, None)
        self._changed.clear()
        self._unfiled |= changed
        self._refusals = {
            key: still for key, nodes in self._refusals.items() if (still := nodes & ~changed)
        }

    def _first(self, nodes: int) -> Node:
        return self._nodes[(nodes & -nodes).bit_length() - 1]

    def _each(self, nodes: int) -> Iterator[Node]:
        while nodes:
            yield self._first(nodes)
            nodes &= nodes - 1


class _Partition:
    """Masks of nodes by a key. A node is in at most one."""

    def __init__(self) -> None:
        self.parts: dict[Hashable, int] = {}
        self._keys: dict[str, Hashable] = {}

    def part_of(self, id: str) -> int:
        return self.parts[self._keys[id]]

    def put(self, id: str, bit: int, key: Hashable) -> None:
        """Move a node to the part with this key, or with None out of every part."""
        if (old := self._keys.get(id)) == key:
            return
        if old is not None:
            del self._keys[id]
            self.parts[old] ^= bit
            if not self.parts[old]:
                del self.parts[old]
        if key is not None:
            self._keys[id] = key
            self.parts[key] = self.parts.get(key, 0) | bit


def _least(resource: str) -> Shape:
    """Return the shape that asks for the smallest amount of a resource."""
    return Shape(((resource, 1),))


def _likeness(node: Node) -> Hashable:
    """Return a key that is equal for nodes which the group search cannot tell apart."""
    free = node.resources
    rows = tuple(tuple(row.values()) for row in free.devices.values())
    return node.signature, node.could_leave, tuple(free.amounts.values()), rows
