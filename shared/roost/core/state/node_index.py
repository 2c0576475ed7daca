"""Which alive nodes are worth trying for a shape, and in what order, so that few need be tried.

Nodes go by tier (`Node.preference`). In a tier, those with devices go by the shape's loss on them
(`fit/ranking.py`), and equal nodes go oldest first.

The index only narrows the search: it remembers each *refusal* by the fit function until that node
changes. A set of nodes is a mask, an integer with one bit for each, and the bits are in the order
of joining. The fold notes which nodes have changed, and the index catches up when it is next asked.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Protocol

from roost.core.fit.index import ids_in
from roost.core.fit.ranking import LossRanking
from roost.core.fit.resources import copies
from roost.core.fit.usual_shapes import UsualShapes
from roost.core.model.shapes import Shape
from roost.core.model.spec import ClusterSpec
from roost.core.model.states import NodeState
from roost.core.state.nodes import Node

EVERY_NODE = -1
# For how many shapes the tiers and the refusals are remembered.
_SHAPES_KEPT = 256

Live = Mapping[str, Node]


class _NodeTable(Protocol):
    """The state's table of nodes."""

    @property
    def live(self) -> Live: ...


class IndexedState(Protocol):
    """What the order of nodes depends on, of the `State` that has the index."""

    spec: ClusterSpec
    usual_shapes: UsualShapes

    @property
    def nodes(self) -> _NodeTable: ...


class NodeIndex:
    """The index. It is built at its first use, so a process that only folds pays nothing for it."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        """Empty the index."""
        self._nodes: list[Node] = []
        self._bits: dict[str, int] = {}
        self._changed: set[str] = set()
        # Alive nodes, in sets that have the same kinds of device, and all or none could leave.
        self._by_preference = _Partition()
        # The nodes with devices. Those in `_unranked` have changed since the ranking saw them.
        self._with_devices = self._unranked = 0
        self._ranking = LossRanking({})
        # Those of them that are alive and were launched, by node type.
        self._launched = _Partition()
        # The masks of the tiers under `_tiers_spec`, by a shape's amounts.
        self._known_tiers: dict[Hashable, list[int]] = {}
        self._tiers_spec: ClusterSpec | None = None
        # Alive nodes, in sets with the same labels and free resources. Only groups need these, so
        # the nodes in `_unfiled` are not filed until one asks.
        self._alike = _Partition()
        self._unfiled = 0
        # The nodes that refused a shape, all of a group's shapes, or any amount of a named
        # resource. `_refusing` has at least all of them.
        self._refusals: dict[Hashable, int] = {}
        self._refusing = 0

    def note_change(self, node: Node) -> None:
        """Note that a node has joined or died, or that its resources, use or state have changed."""
        if self._nodes:
            self._changed.add(node.id)

    def named(self, live: Live, ids: Iterable[str]) -> int:
        """Return the mask of the nodes with these ids."""
        self._catch_up(live)
        return sum({self._bits.get(id, 0) for id in ids})

    def mask_of(self, id: str) -> int:
        """Return the mask of a node that the index has just given."""
        return self._bits[id]

    def fitting(self, state: IndexedState, shape: Shape, among: int = EVERY_NODE) -> Iterator[Node]:
        """Yield the nodes that a shape fits, best first.

        Each is checked only when the iterator reaches it, so the caller may grant leases meanwhile.
        """
        self._catch_up(state.nodes.live)
        among = self._worth_trying(state, shape, among)
        for tier in self._tiers(state, shape):
            for nodes in self._by_loss(state, shape, tier & among) if tier & among else ():
                while nodes:
                    if self._may_take(node := self._first(nodes), shape):
                        yield node
                    nodes &= nodes - 1

    def least_loss(self, state: IndexedState, shape: Shape, among: int, last: str) -> Node | None:
        """Return the node that `fitting` would check first, after a lease went to the node `last`.

        That node has devices, and was the best, so the better tiers need no second look. This runs
        for each lease of a burst, and leaves the check of the fit to the caller.
        """
        self._catch_up(state.nodes.live)
        for tier in self._tiers(state, shape):
            if tier & self._bits[last]:
                nodes = self._worth_trying(state, shape, among & tier & self._with_devices)
                if best := self._ranked(state, nodes).best(shape, nodes, 1):
                    return self._first(best[0])
        return None

    def samples(
        self, state: IndexedState, shapes: Sequence[Shape], special: Iterable[str]
    ) -> list[tuple[Node, int]]:
        """Return alive nodes that could take one of a group's shapes, and how many each stands for.

        They go by the first shape's tiers, and then by the loss of the first shape with a device.
        Of nodes that are alike it gives one for each shape. The `special` nodes, and those that a
        selector names, are each given for themselves, whether or not a shape fits.
        """
        key = frozenset(shapes)
        apart = self.named(state.nodes.live, (*special, *ids_in(key)))
        left = sum(self._by_preference.parts.values()) & (apart | ~self._refusals.get(key, 0))
        for node in self._each(left & self._unfiled):
            self._alike.put(node.id, self._bits[node.id], _likeness(node))
        self._unfiled &= ~left
        leading = next((shape for shape in shapes if shape.uses_devices), shapes[0])
        found: list[tuple[Node, int]] = []
        for whole_tier in self._tiers(state, shapes[0]):
            if not (tier := whole_tier & left):
                continue
            # Nodes that are too small for the leading shape may still take another.
            for nodes in chain(self._by_loss(state, leading, tier), [tier]):
                nodes &= left
                left ^= nodes
                equal = [(node, 1) for node in self._each(nodes & apart)]
                equal += self._sample(nodes & ~apart, key, len(shapes))
                found += sorted(equal, key=lambda sample: sample[0].order)
        return found

    def _sample(self, nodes: int, shapes: frozenset[Shape], most: int) -> list[tuple[Node, int]]:
        """Return the first `most` of each set of alike nodes that one of the shapes fits."""
        found = []
        while nodes:
            first = self._first(nodes)
            alike = self._alike.part_of(first.id) & nodes
            nodes ^= alike
            if any(copies(first.resources, shape) for shape in shapes):
                others = list(islice(self._each(alike), 1, most))
                found += [(first, alike.bit_count() - len(others)), *((n, 1) for n in others)]
            else:
                self._refuse(shapes, alike)
        return found

    def _worth_trying(self, state: IndexedState, shape: Shape, nodes: int) -> int:
        """Return these nodes, less those that refused a shape or that its pins leave out."""
        if shape.selector and (pins := shape.named_nodes):
            nodes &= self.named(state.nodes.live, pins)
        if refusals := self._refusals:
            nodes &= ~refusals.get(shape, 0)
            for name, _ in shape.amounts:
                nodes &= ~refusals.get(name, 0)
        return nodes

    def _tiers(self, state: IndexedState, shape: Shape) -> list[int]:
        """Return the masks of the alive nodes in each tier, best first."""
        if self._tiers_spec is not state.spec:
            self._tiers_spec, self._known_tiers = state.spec, {}
        if (tiers := self._known_tiers.get(shape.amounts)) is None:
            if len(self._known_tiers) >= _SHAPES_KEPT:
                self._known_tiers = {}
            tiers = self._known_tiers[shape.amounts] = self._find_tiers(state.spec, shape)
        return tiers

    def _find_tiers(self, spec: ClusterSpec, shape: Shape) -> list[int]:
        at_minimum = sum(
            nodes
            for name, nodes in self._launched.parts.items()
            if name in spec.bounds and nodes.bit_count() <= spec.bounds[name].minimum
        )
        tiers: dict[tuple[bool, bool], int] = {}
        for part in self._by_preference.parts.values():
            for nodes, is_kept in ((part & at_minimum, True), (part & ~at_minimum, False)):
                if nodes:
                    tier = self._first(nodes).preference(shape, is_kept)
                    tiers[tier] = tiers.get(tier, 0) | nodes
        return [tiers[tier] for tier in sorted(tiers)]

    def _by_loss(self, state: IndexedState, shape: Shape, nodes: int) -> Iterator[int]:
        """Yield masks of equally good nodes, best first. Some that are too small are left out.

        The first is usually all that is wanted, so the others are found a few at a time.
        """
        left = nodes & self._with_devices if shape.amounts else 0
        if left != nodes:
            yield nodes ^ left
        if left.bit_count() == 1:
            yield left
            return
        most = 1
        while left and (best := self._ranked(state, left).best(shape, left, most)):
            yield from best
            left, most = left ^ sum(best), most * 8

    def _ranked(self, state: IndexedState, nodes: int) -> LossRanking:
        """Return the ranking, which is then up to date for these nodes."""
        if self._changed:
            self._catch_up(state.nodes.live)
        if self._ranking.counts is not state.usual_shapes.counts:
            self._ranking, self._unranked = LossRanking(state.usual_shapes.counts), EVERY_NODE
        due = nodes & self._unranked
        self._unranked ^= due
        while due:
            node = self._nodes[at := due.bit_length() - 1]
            self._ranking.file(at, node.resources, node.empty)
            due ^= 1 << at
        return self._ranking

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
        self._refusing |= nodes
        if len(self._refusals) > _SHAPES_KEPT:
            del self._refusals[next(iter(self._refusals))]

    def _catch_up(self, live: Live) -> None:
        """File the nodes that have changed again, and forget their refusals."""
        if not self._nodes or not self._bits.keys() >= self._changed:
            self._add_joined(live)
        changed = 0
        while self._changed:
            if (id := self._changed.pop()) in self._bits:
                changed |= self._bits[id]
                self._file(id, live.get(id))
        self._unfiled |= changed
        self._unranked |= changed
        if changed & self._refusing:
            self._refusing &= ~changed
            self._refusals = {
                key: still for key, nodes in self._refusals.items() if (still := nodes & ~changed)
            }

    def _add_joined(self, live: Live) -> None:
        """Give a bit to each node that has none.

        The bits of dead nodes are not used again, so now and then it starts afresh. Only a join
        causes that, so a mask stays valid for as long as no node joins.
        """
        if not self._nodes or len(self._nodes) > 2 * len(live) + 64:
            self._clear()
            self._changed.update(live)
        joined = (live[id] for id in self._changed if id not in self._bits and id in live)
        for node in sorted(joined, key=lambda node: node.order):
            self._bits[node.id] = 1 << len(self._nodes)
            self._nodes.append(node)
            if node.empty.devices:
                self._with_devices |= self._bits[node.id]

    def _file(self, id: str, node: Node | None) -> None:
        """Put a node in the sets that its tier depends on, or with None forget it."""
        bit = self._bits[id] if node else self._bits.pop(id)
        if node and node.state is NodeState.ALIVE:
            devices = tuple(node.empty.devices)
            if not self._by_preference.put(id, bit, (devices, node.could_leave)):
                return
            if devices and node.info.instance_id:
                self._launched.put(id, bit, node.info.node_type)
        else:
            for partition in (self._by_preference, self._launched, self._alike):
                partition.put(id, bit, None)
        self._known_tiers = {}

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

    def put(self, id: str, bit: int, key: Hashable) -> bool:
        """Move a node to the part with this key, or with None out of all. True if it moved."""
        if (old := self._keys.get(id)) == key:
            return False
        if old is not None:
            del self._keys[id]
            self.parts[old] ^= bit
            if not self.parts[old]:
                del self.parts[old]
        if key is not None:
            self._keys[id] = key
            self.parts[key] = self.parts.get(key, 0) | bit
        return True


def _least(resource: str) -> Shape:
    """Return the shape that asks for the smallest amount of a resource."""
    return Shape(((resource, 1),))


def _likeness(node: Node) -> Hashable:
    """Return a key that is equal for nodes which the group search cannot tell apart."""
    free = node.resources
    rows = tuple(tuple(row.values()) for row in free.devices.values())
    return node.signature, node.could_leave, tuple(free.amounts.values()), rows
