"""The nodes or bundles on which one ask is still to be tried, in one round of the scheduler.

Free resources only shrink during a round, so a target that has refused the ask is dropped.
"""

from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator

from roost.core.model.shapes import Shape
from roost.core.schedule.placer import Target
from roost.core.state.cluster import State
from roost.core.state.demands import Ask
from roost.core.state.nodes import Node


class ListedTargets:
    """Targets that are all known at the start: a group's bundles, or the nodes for SPREAD."""

    def __init__(self, state: State, ask: Ask, targets: Iterable[Target]) -> None:
        self._state, self._ask = state, ask
        if ask.to_place.any_of or not ask.bundle:
            targets = sorted(targets, key=self._order)
        self._targets = deque(targets)

    def first(self) -> Target | None:
        return self._targets[0] if self._targets else None

    def note_grant(self) -> None:
        """Note that the first target has granted a lease."""
        if self._ask.spread:
            insort(self._targets, self._targets.popleft(), key=self._order)

    def drop_first(self) -> None:
        self._targets.popleft()

    def _order(self, target: Target) -> tuple[int, ...]:
        """Return a target's sort key: first the best choice of labels that its node meets.

        SPREAD then goes by the fewest such leases, and the longest time without a new one.
        """
        node, any_of = self._state.nodes.live[target.node_id], self._ask.to_place.any_of
        choice = any_of.rank(node.empty.labels) if any_of else 0
        return (choice, node.spread_leases, node.last_spread) if self._ask.spread else (choice,)


class BestNodes:
    """Nodes in the index's order, found as they are needed.

    Each of the `searches` is a shape and the mask of the nodes to look among. One is used up before
    the next begins.
    """

    def __init__(self, state: State, searches: list[tuple[Shape, int]]) -> None:
        self._state, self._searches = state, searches
        self._found: Iterator[Node] | None = None
        self._first: Target | None = None
        self._dropped = 0
        # The id of a node with devices that has just granted a lease.
        self._last_granted = ""

    def first(self) -> Target | None:
        state = self._state
        while self._first is None and self._searches:
            (shape, among), index = self._searches[0], state.node_index
            if last := self._last_granted:
                self._last_granted = ""
                if node := index.least_loss(state, shape, among & ~self._dropped, last):
                    self._first = Target(node.id, node.resources)
                    break
            self._found = self._found or index.fitting(state, shape, among & ~self._dropped)
            if node := next(self._found, None):
                self._first = Target(node.id, node.resources)
            else:
                self._searches, self._found = self._searches[1:], None
        return self._first

    def note_grant(self) -> None:
        """Note that the first node has granted a lease. One with devices may not stay the best."""
        if (first := self._first) and first.resources.devices and self._searches[0][0].amounts:
            self._last_granted, self._first, self._found = first.node_id, None, None

    def drop_first(self) -> None:
        if self._first:
            self._dropped |= self._state.node_index.mask_of(self._first.node_id)
        self._first = None
