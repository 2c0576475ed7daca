"""Translates between a plan's assignments and the earmarks that the log keeps on instances.

An assignment names a request by its index, which means something only within one plan. An earmark
names a demand by its id, so it lasts from one round of planning to the next.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from roost.core.plan.problem import Assignment, DemandQueue, PlannedNodes
from roost.core.state.demands import Group
from roost.internal.types_pb2 import Earmark


class PlannedLaunch(NamedTuple):
    """Equal nodes of a plan, each with these earmarks."""

    node_type: str
    nodes: int
    earmarks: list[Earmark]


class EarmarkWriter:
    """Turns assignments into earmarks.

    Give it a plan's nodes in order, so that each queue's oldest demand gets the soonest node.
    """

    def __init__(self, queues: Sequence[DemandQueue]) -> None:
        self._queues = queues
        # For each queue: the index of the next demand, and how many of its leases are earmarked.
        self._next = [(0, 0)] * len(queues)

    def planned_launches(self, planned: PlannedNodes) -> Iterator[PlannedLaunch]:
        """Split equal nodes into runs whose earmarks name the same demands."""
        nodes, leases = planned.nodes, Counter[int]()
        for assignment in planned.assignments:
            leases[assignment.request_index] += assignment.leases
        while nodes:
            nodes_filled = (self._owed(index) // each for index, each in leases.items() if each)
            run = max(min([nodes, *nodes_filled]), 1)
            earmarks: list[Earmark] = []
            for assignment in planned.assignments:
                earmarks += self._earmarks(assignment, run)
            yield PlannedLaunch(planned.node_type, run, earmarks)
            nodes -= run

    def _owed(self, request_index: int) -> int:
        """Return how many leases of a queue's next demand have no earmark yet."""
        at, done = self._next[request_index]
        return self._queues[request_index].counts[at] - done

    def _earmarks(self, assignment: Assignment, nodes: int) -> Iterator[Earmark]:
        """Yield one node's earmarks for an assignment, and advance the queue for `nodes` nodes."""
        queue = self._queues[assignment.request_index]
        if isinstance(group := queue.demands[assignment.copy], Group):
            positions = _positions(queue, group)
            yield Earmark(demand_id=group.id, bundles=[positions[i] for i in assignment.bundles])
        left = assignment.leases
        while left:
            at, done = self._next[assignment.request_index]
            owed = self._owed(assignment.request_index)
            count = min(left, owed)
            if count * nodes == owed:
                self._next[assignment.request_index] = at + 1, 0
            else:
                self._next[assignment.request_index] = at, done + count * nodes
            left -= count
            yield Earmark(demand_id=queue.demands[at].id, count=count)


class EarmarkReader:
    """Turns earmarks into assignments. It drops those of demand that has stopped waiting."""

    def __init__(self, queues: Sequence[DemandQueue]) -> None:
        self._queues = queues
        self._indexes = {
            demand.id: (request_index, copy)
            for request_index, queue in enumerate(queues)
            for copy, demand in enumerate(queue.demands)
        }

    def assignments_of(self, earmarks: Iterable[Earmark]) -> tuple[Assignment, ...]:
        """Return what a node's earmarks assign to it, leaving out demands that are in no queue."""
        assignments: dict[tuple[int, int], Assignment] = {}
        for earmark in earmarks:
            if (indexes := self._indexes.get(earmark.demand_id)) is None:
                continue
            request_index, copy = indexes
            if isinstance(group := self._queues[request_index].demands[copy], Group):
                marked = set(earmark.bundles)
                positions = _positions(self._queues[request_index], group)
                if bundles := tuple(i for i, p in enumerate(positions) if p in marked):
                    assignments[indexes] = Assignment(request_index, copy=copy, bundles=bundles)
            elif earmark.count:
                leases = earmark.count
                if earlier := assignments.get((request_index, 0)):
                    leases += earlier.leases
                assignments[request_index, 0] = Assignment(request_index, leases)
        return tuple(assignments.values())


def _positions(queue: DemandQueue, group: Group) -> list[int]:
    """Return the positions in a group of the bundles that are in its queue's `to_plan`."""
    return [position for position in group.unplaced if position not in queue.earmarked_positions]
