"""Seats name wants by position, and earmarks name demands: the way from each to the other."""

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
    """Give it a plan's lots in order: each line's oldest demand gets the soonest node."""

    def __init__(self, queues: Sequence[DemandQueue]) -> None:
        self._queues = queues
        # For each line: the demand that is next, and how many of its leases have had their turn.
        self._next = [(0, 0)] * len(queues)

    def planned_launches(self, planned: PlannedNodes) -> Iterator[PlannedLaunch]:
        nodes = planned.nodes
        while nodes:
            fills = (
                self._owed(assignment.request_index) // assignment.leases
                for assignment in planned.assignments
                if assignment.leases
            )
            run = max(min([nodes, *fills]), 1)
            yield PlannedLaunch(
                planned.node_type,
                run,
                [e for s in planned.assignments for e in self._earmarks(s, run)],
            )
            nodes -= run

    def _owed(self, request_index: int) -> int:
        at, done_here = self._next[request_index]
        return self._queues[request_index].counts[at] - done_here

    def _earmarks(self, assignment: Assignment, nodes: int) -> Iterator[Earmark]:
        queue = self._queues[assignment.request_index]
        if isinstance(group := queue.demands[assignment.copy], Group):
            positions = _positions(queue, group)
            yield Earmark(demand_id=group.id, bundles=[positions[i] for i in assignment.bundles])
        left = assignment.leases
        while left:
            (at, done_here), owed = (
                self._next[assignment.request_index],
                self._owed(assignment.request_index),
            )
            count = min(left, owed)
            self._next[assignment.request_index] = (
                (at + 1, 0) if count * nodes == owed else (at, done_here + count * nodes)
            )
            left -= count
            yield Earmark(demand_id=queue.demands[at].id, count=count)


class EarmarkReader:
    """Earmarks as seats. Those of demand that no longer waits are dropped."""

    def __init__(self, queues: Sequence[DemandQueue]) -> None:
        self._queues = queues
        self._places = {
            demand.id: (request_index, copy)
            for request_index, queue in enumerate(queues)
            for copy, demand in enumerate(queue.demands)
        }

    def assignments_of(self, earmarks: Iterable[Earmark]) -> tuple[Assignment, ...]:
        assignments: dict[tuple[int, int], Assignment] = {}
        for earmark in earmarks:
            if (place := self._places.get(earmark.demand_id)) is None:
                continue
            request_index, copy = place
            if isinstance(group := self._queues[request_index].demands[copy], Group):
                marked, positions = (
                    set(earmark.bundles),
                    _positions(self._queues[request_index], group),
                )
                if bundles := tuple(i for i, p in enumerate(positions) if p in marked):
                    assignments[place] = Assignment(request_index, copy=copy, bundles=bundles)
            elif earmark.count:
                assignments[request_index, 0] = Assignment(
                    request_index,
                    assignments.get((request_index, 0), Assignment(request_index)).leases
                    + earmark.count,
                )
        return tuple(assignments.values())


def _positions(queue: DemandQueue, group: Group) -> list[int]:
    """Which of a group's bundles are planned."""
    return [position for position in group.unplaced if position not in queue.earmarked_positions]
