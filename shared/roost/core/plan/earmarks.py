"""Seats name wants by position, and earmarks name demands: the way from each to the other."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from roost.core.plan.problem import Assignment, DemandQueue, PlannedNodes
from roost.core.state.demands import Group
from roost.internal.types_pb2 import Earmark


class Intent(NamedTuple):
    """Equal nodes of a plan, each with these earmarks."""

    node_type: str
    nodes: int
    earmarks: list[Earmark]


class Earmarker:
    """Give it a plan's lots in order: each line's oldest demand gets the soonest node."""

    def __init__(self, lines: Sequence[DemandQueue]) -> None:
        self._lines = lines
        # For each line: the demand that is next, and how many of its leases have had their turn.
        self._next = [(0, 0)] * len(lines)

    def intents(self, lot: PlannedNodes) -> Iterator[Intent]:
        nodes = lot.nodes
        while nodes:
            fills = (self._owed(seat.want) // seat.leases for seat in lot.seats if seat.leases)
            run = max(min([nodes, *fills]), 1)
            yield Intent(lot.node_type, run, [e for s in lot.seats for e in self._earmarks(s, run)])
            nodes -= run

    def _owed(self, want: int) -> int:
        at, dealt = self._next[want]
        return self._lines[want].counts[at] - dealt

    def _earmarks(self, seat: Assignment, nodes: int) -> Iterator[Earmark]:
        line = self._lines[seat.want]
        if isinstance(group := line.demands[seat.copy], Group):
            positions = _positions(line, group)
            yield Earmark(demand_id=group.id, bundles=[positions[i] for i in seat.bundles])
        left = seat.leases
        while left:
            (at, dealt), owed = self._next[seat.want], self._owed(seat.want)
            count = min(left, owed)
            self._next[seat.want] = (
                (at + 1, 0) if count * nodes == owed else (at, dealt + count * nodes)
            )
            left -= count
            yield Earmark(demand_id=line.demands[at].id, count=count)


class Seater:
    """Earmarks as seats. Those of demand that no longer waits are dropped."""

    def __init__(self, lines: Sequence[DemandQueue]) -> None:
        self._lines = lines
        self._places = {
            demand.id: (want, copy)
            for want, line in enumerate(lines)
            for copy, demand in enumerate(line.demands)
        }

    def seats(self, earmarks: Iterable[Earmark]) -> tuple[Assignment, ...]:
        seats: dict[tuple[int, int], Assignment] = {}
        for earmark in earmarks:
            if (place := self._places.get(earmark.demand_id)) is None:
                continue
            want, copy = place
            if isinstance(group := self._lines[want].demands[copy], Group):
                marked, positions = set(earmark.bundles), _positions(self._lines[want], group)
                if bundles := tuple(i for i, p in enumerate(positions) if p in marked):
                    seats[place] = Assignment(want, copy=copy, bundles=bundles)
            elif earmark.count:
                seats[want, 0] = Assignment(
                    want, seats.get((want, 0), Assignment(want)).leases + earmark.count
                )
        return tuple(seats.values())


def _positions(line: DemandQueue, group: Group) -> list[int]:
    """Which of a group's bundles are planned."""
    return [position for position in group.unplaced if position not in line.held]
