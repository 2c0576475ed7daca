"""Reads reason codes off the same forecast that the autoscaler acts on.

Each stage of the forecast takes one obstacle away and assigns more of the waiting demand to nodes.
The stage that assigns a lease or group, and the kind of node that it gets, decide its code.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import groupby, repeat
from typing import NamedTuple

from roost.core.feasibility.evidence import (
    Evidence,
    Foreseen,
    HeldForOthers,
    ReasonsById,
    WaitReason,
)
from roost.core.feasibility.held import HeldCheck
from roost.core.model.reasons import ReasonCode
from roost.core.plan.forecast import Forecast
from roost.core.plan.problem import Origin, Plan, PlannedNodes

_Planned = tuple[PlannedNodes, ...]


class _QueueSegment(NamedTuple):
    """The next `times` leases or groups of a demand queue, and the nodes planned for them."""

    code: ReasonCode
    times: int
    planned: _Planned = ()


class ForecastReader:
    """Cuts each demand queue into segments with one code, and shares them out among its demands."""

    def __init__(self, forecast: Forecast) -> None:
        self._forecast, self._state = forecast, forecast.state
        # Both are by the index of the demand queue.
        self._segments: list[deque[_QueueSegment]] = [deque() for _ in forecast.queues]
        self._held: dict[int, HeldForOthers] = {}

    def reasons(self) -> ReasonsById:
        """Return the reasons of every demand in the forecast. Call it only once."""
        forecast = self._forecast
        plan = forecast.now.plan
        self._add_segments(plan, self._code_now)
        gave_up = set(plan.gave_up)
        if any(plan.unassigned):
            self._add_segments(forecast.after_leaving.plan, self._code_after_leaving)
            plan = forecast.after_back_off.plan
            self._add_segments(plan, lambda _: self._unless_down(ReasonCode.LAUNCH_FAILING))
            gave_up |= plan.gave_up
        reasons: ReasonsById = {}
        check = HeldCheck(forecast)
        for index, queue in enumerate(forecast.queues):
            code_of_rest = ReasonCode.SEARCH_LIMIT if index in gave_up else ReasonCode.BUSY
            if plan.unassigned[index] and (held := check.on_queue(queue)):
                code_of_rest, self._held[index] = ReasonCode.HELD_FOR_OTHER, held
            self._segments[index].append(_QueueSegment(code_of_rest, plan.unassigned[index]))
            ids = (demand.id for demand in queue.demands)
            reasons.update(zip(ids, self._share_out(index, queue.counts), strict=True))
        return reasons

    def _add_segments(self, plan: Plan, code_of: Callable[[_Planned], ReasonCode]) -> None:
        for index, times, planned in _assignments(plan):
            self._segments[index].append(_QueueSegment(code_of(planned), times, planned))

    def _code_now(self, planned: _Planned) -> ReasonCode:
        latest = max(planned, key=lambda nodes: nodes.origin)
        if latest.origin is Origin.RUNNING:
            return ReasonCode.BUSY
        if latest.origin is Origin.STARTING:
            return ReasonCode.NODE_LAUNCHING
        name = latest.node_type
        may_launch = self._forecast.rate_limit.allows(name, self._state.spec.types[name].hosts)
        return self._unless_down(ReasonCode.PLANNING if may_launch else ReasonCode.RATE_LIMITED)

    def _code_after_leaving(self, planned: _Planned) -> ReasonCode:
        cannot_stop = any(instance.stop_failure for instance in self._forecast.leaving)
        return self._unless_down(ReasonCode.LAUNCH_FAILING if cannot_stop else ReasonCode.PLANNING)

    def _unless_down(self, code: ReasonCode) -> ReasonCode:
        return code if self._state.autoscaler_up else ReasonCode.AUTOSCALER_DOWN

    def _share_out(self, index: int, counts: list[int]) -> Iterator[list[WaitReason]]:
        """Yield the reasons of each demand of a queue. Equal demands in a segment share a list."""
        segments = self._segments[index]
        for count, run in groupby(counts):
            demands = len(list(run))
            while demands:
                equal = max(min(demands, segments[0].times // count), 1)
                yield from repeat(self._take(index, count * equal, equal), equal)
                demands -= equal

    def _take(self, index: int, times: int, demands: int) -> list[WaitReason]:
        """Use up the next `times` of a queue, and return what each of `demands` gets of them."""
        segments = self._segments[index]
        counts: dict[ReasonCode, int] = {}
        planned: dict[ReasonCode, list[PlannedNodes]] = {}
        while times:
            code, length, nodes = segments.popleft()
            taken = min(length, times)
            if length > taken:
                segments.appendleft(_QueueSegment(code, length - taken, nodes))
            counts[code] = counts.get(code, 0) + taken
            planned.setdefault(code, []).extend(nodes)
            times -= taken
        reasons = []
        for code, count in counts.items():
            evidence: Evidence
            if code is ReasonCode.HELD_FOR_OTHER:
                evidence = self._held[index]
            else:
                evidence = Foreseen(self._forecast, index, planned[code])
            reasons.append(WaitReason(code, code.outlook, count // demands, evidence))
        return reasons


def _assignments(plan: Plan) -> Iterator[tuple[int, int, _Planned]]:
    """Yield (queue index, how many, on which nodes), in the order that each queue is served in."""
    groups: dict[tuple[int, int], list[PlannedNodes]] = {}
    for planned in plan.planned_nodes:
        for assignment in planned.assignments:
            if assignment.bundles:
                groups.setdefault((assignment.request_index, assignment.copy), []).append(planned)
            else:
                yield assignment.request_index, assignment.leases * planned.nodes, (planned,)
    for index, copy in sorted(groups):
        yield index, 1, tuple(groups[index, copy])
