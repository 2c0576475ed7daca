"""A reason for everything that waits. Codes are worked out at once, and words only when asked."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import groupby, repeat
from typing import NamedTuple

from roost.core.explain import growth, holders
from roost.core.explain.blocked import call_cycle, is_in_constructor, with_blocker
from roost.core.explain.busy import Busy, being_freed
from roost.core.explain.deadlock import deadlock
from roost.core.explain.drains import Drains
from roost.core.explain.limits import JobLimits
from roost.core.explain.preparing import preparing_env
from roost.core.feasibility.call_cycles import call_cycles
from roost.core.feasibility.deadlocks import DeadlockDetector, half_placed
from roost.core.feasibility.held import HeldForOther
from roost.core.feasibility.impossible import ImpossibilityCheck, Verdict
from roost.core.fit.resources import FreeResources, copies
from roost.core.model.crash_loops import crash_loop
from roost.core.model.phrases import needs
from roost.core.model.reasons import Outlook, ReasonCode, Wording
from roost.core.model.shapes import Shape
from roost.core.plan.forecast import Forecast
from roost.core.plan.inputs import admitted, present
from roost.core.plan.packing import plan_greedily
from roost.core.plan.problem import Origin, Plan, PlannedNodes, Planner
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, ActorState, Ask, BundleKey, Demand, Group
from roost.core.state.nodes import Lease
from roost.internal.events_pb2 import LoggedReason


class Reason(NamedTuple):
    """Why `times` leases of a demand, or one group, wait."""

    code: ReasonCode
    outlook: Outlook
    times: int
    wording: Callable[[], Wording]
    # These are as in LoggedReason.
    outside_queue: bool = False
    task_name: str = ""
    since_ms: int = 0

    def logged(self) -> LoggedReason:
        detail, fix = self.wording()
        return LoggedReason(
            code=self.code,
            outlook=self.outlook,
            detail=detail,
            fix=fix,
            count=self.times,
            outside_queue=self.outside_queue,
            task_name=self.task_name,
            since_ms=self.since_ms,
        )


class _Part(NamedTuple):
    """The next so many of a line, and the lots that the forecast seats them on."""

    code: ReasonCode
    times: int
    lots: tuple[PlannedNodes, ...] = ()


def explain(state: State, now_ms: int) -> dict[str, list[Reason]]:
    """By demand id: for what the scheduler has yet to serve, and what is held up after that.

    Equal demands may share one list.
    """
    reasons: dict[str, list[Reason]] = {}
    if state.queues:
        reasons = foresee(state, now_ms)[1]
        reasons |= _inside_groups(state, reasons)
        if stuck := _deadlocks(state, reasons):
            # Work inside a group takes its outlook from the group's.
            reasons |= _inside_groups(state, reasons | stuck) | stuck
    for floor in state.floors.values():
        if verdict := ImpossibilityCheck(state).on_floor(floor):
            reasons[floor.id] = [_never(verdict, 1)]
    # These tasks have their leases, so they come before the rest of their backlog.
    for id, its in _preparing(state, now_ms).items():
        reasons[id] = [*its, *reasons.get(id, ())]
    # These come last, as holds and recalls go by a waiting demand's first reason.
    for id, its in going_nowhere(state, now_ms).items():
        reasons[id] = [*reasons.get(id, ()), *its]
    return reasons


def _deadlocks(state: State, reasons: dict[str, list[Reason]]) -> dict[str, list[Reason]]:
    if not state.awaited and not half_placed(state):
        return {}
    firsts = {ask: reasons[queue[0].id][0] for ask, queue in state.queues.items()}
    knot = DeadlockDetector(
        state, [ask for ask, first in firsts.items() if first.outlook is Outlook.QUEUED]
    )
    found = {
        each.id: [
            Reason(ReasonCode.DEADLOCK, Outlook.STUCK, each.unmet, partial(deadlock, knot, each))
        ]
        for ask, queue in state.queues.items()
        if ask in knot.asks and firsts[ask].code is not ReasonCode.WAITING_FOR_GROUP
        for each in queue
    }
    for group in half_placed(state):
        if group.id in found and (verdict := ImpossibilityCheck(state).on_whole_group(group)):
            found[group.id] = [_never(verdict, 1)]
    return found


def _inside_groups(state: State, reasons: dict[str, list[Reason]]) -> dict[str, list[Reason]]:
    found: dict[str, list[Reason]] = {}
    for ask, queue in state.queues.items():
        if isinstance(ask, Ask) and ask.bundle:
            reason = _inside_group(state, ask, ask.bundle, reasons)
            found |= {demand.id: [reason._replace(times=demand.unmet)] for demand in queue}
    return found


def _preparing(state: State, now_ms: int) -> dict[str, list[Reason]]:
    by_name: dict[tuple[str, str], list[Lease]] = {}
    for lease in (state.leases[id] for id in state.preparing):
        by_name.setdefault((lease.demand_id, state.leader_local.of(lease).task_name), []).append(
            lease
        )
    found: dict[str, list[Reason]] = {}
    for (id, name), leases in by_name.items():
        wording = partial(preparing_env, state, leases, now_ms)
        reason = Reason(ReasonCode.PREPARING_ENV, Outlook.COMING, len(leases), wording, True, name)
        found.setdefault(id, []).append(reason)
    return found


def going_nowhere(state: State, now_ms: int) -> dict[str, list[Reason]]:
    """By demand id, the reasons that no resource would end: crash loops and cycles of calls."""
    found: dict[str, list[Reason]] = {}
    for actor in (state.actors.live[id] for id in sorted(state.crashing_actors)):
        if not actor.unmet:
            left_ms = None if actor.restart_at_ms is None else actor.restart_at_ms - now_ms
            looping = partial(crash_loop, actor.early_crashes, actor.detail, left_ms)
            found[actor.id] = [Reason(ReasonCode.CRASH_LOOP, Outlook.STUCK, 1, looping, True)]
    cycles = call_cycles(state)
    by_name: dict[tuple[str, str], list[int]] = {}
    for id in cycles:
        name = "" if is_in_constructor(state, id) else state.awaited[id].task_name
        by_name.setdefault((state.leases[id].demand_id, name), []).append(id)
    for (demand_id, name), ids in by_name.items():
        wording = partial(call_cycle, state, cycles, ids[0])
        since_ms = min(state.awaited[id].since_ms for id in ids)
        reason = Reason(ReasonCode.DEADLOCK, Outlook.STUCK, len(ids), wording, True, name, since_ms)
        found.setdefault(demand_id, []).append(reason)
    return found


def outside_the_queues(state: State, demand: Demand) -> list[Reason]:
    """For an actor that is not running, and yet wants nothing of the scheduler."""
    if not isinstance(demand, Actor):
        return []
    if demand.awaits_inputs:
        code = ReasonCode.WAITING_FOR_INPUT
        words = Wording(
            "An argument of its constructor is not ready.",
            "See why the task that makes that argument waits.",
        )
    elif demand.state is ActorState.STARTING:
        code, node = ReasonCode.STARTING, state.nodes.live[demand.node_id]
        words = Wording(f"It has its resources on {node.title}; its constructor has not returned.")
        outlook, words = with_blocker(state, min(demand.leases), code.outlook, words)
        return [Reason(code, outlook, 1, lambda: words)]
    else:
        return []
    return [Reason(code, code.outlook, 1, lambda: words)]


def foresee(
    state: State, now_ms: int, planner: Planner = plan_greedily
) -> tuple[Forecast, dict[str, list[Reason]]]:
    """The forecast for all that is possible, and the reasons of the demand outside groups."""
    reasons: dict[str, list[Reason]] = {}
    judge, limits = ImpossibilityCheck(state), JobLimits(state)
    allowed = admitted(state, lambda ask: not judge.on_ask(ask))
    start, lines = present(state, allowed), []
    for line in start.lines:
        if verdict := judge.on_ask(line.ask):
            reasons |= {demand.id: [_never(verdict, demand.unmet)] for demand in line.demands}
        else:
            lines.append(line)
    forecast = Forecast(state, now_ms, start._replace(lines=lines), planner)
    reasons |= _Explainer(forecast).reasons() if lines else {}
    for ask, queue in state.queues.items() if allowed else ():
        wording = cache(partial(limits.wording, ask))
        for demand in queue:
            if left := demand.unmet - allowed.get(demand.id, demand.unmet):
                capped = Reason(ReasonCode.JOB_LIMIT, Outlook.QUEUED, left, wording)
                reasons[demand.id] = [*reasons.get(demand.id, ()), capped]
    return forecast, reasons


def _never(verdict: Verdict, times: int) -> Reason:
    return Reason(verdict[0], Outlook.NEVER, times, lambda: verdict[1])


def _inside_group(
    state: State, ask: Ask, bundle: BundleKey, reasons: dict[str, list[Reason]]
) -> Reason:
    group = state.groups.live[bundle.group_id]
    named, amounts = group.named(bundle.position), Shape(ask.place.amounts)
    shapes = set(group.bundles[named.start : named.stop])
    shapes = {
        shape for shape in shapes if copies(FreeResources.of(dict(shape.amounts), {}), amounts)
    }
    large_enough = [index for index in named if group.bundles[index] in shapes]
    if any(not group.usable(index) for index in large_enough):
        cause = reasons[group.id][0]
        wording = cache(lambda: waiting_for(group, cause.code, cause.wording()))
        return Reason(ReasonCode.WAITING_FOR_GROUP, cause.outlook, 1, wording)
    selector = Shape(selector=ask.place.selector)
    if not any(copies(group.placed[index].room, selector) for index in large_enough):
        detail = f"{needs(ask)} Its bundle in {group.title} is on a node without those labels."
        fix = "Move the selector to the group's bundle_label_selector."
        return _never((ReasonCode.NO_NODE_TYPE, Wording(detail, fix)), 1)
    wording = cache(partial(holders.bundle_full, state, ask, group, bundle.position))
    return Reason(ReasonCode.BUNDLE_FULL, Outlook.QUEUED, 1, wording)


def waiting_for(group: Group, code: str, cause: Wording) -> Wording:
    detail, fix = cause
    return Wording(f"It waits for {group.title}, whose reason is {code}. {detail}", fix)


class _Explainer:
    """Reads the reasons off the same forecast that the autoscaler acts on."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast, self.state = forecast, forecast.state
        self.parts: list[deque[_Part]] = [deque() for _ in forecast.lines]
        self.busy, self.held = Busy(forecast), HeldForOther(forecast)

    def reasons(self) -> dict[str, list[Reason]]:
        forecast = self.forecast
        plan = forecast.now.plan
        self._add(plan, self._code_now)
        gave_up = set(plan.gave_up)
        if any(plan.unseated):
            self._add(forecast.after_leaving.plan, self._code_after_leaving)
            plan = forecast.after_back_off.plan
            self._add(plan, lambda lots: self._unless_down(ReasonCode.LAUNCH_FAILING))
            gave_up |= plan.gave_up
        reasons: dict[str, list[Reason]] = {}
        for want, line in enumerate(forecast.lines):
            rest = ReasonCode.SEARCH_LIMIT if want in gave_up else ReasonCode.BUSY
            if plan.unseated[want] and self.held.applies_to(line):
                rest = ReasonCode.HELD_FOR_OTHER
            self.parts[want].append(_Part(rest, plan.unseated[want]))
            ids = (demand.id for demand in line.demands)
            reasons.update(zip(ids, self._deal(want, line.counts), strict=True))
        return reasons

    def _add(self, plan: Plan, code_of: Callable[[tuple[PlannedNodes, ...]], ReasonCode]) -> None:
        for want, times, lots in _seatings(plan):
            self.parts[want].append(_Part(code_of(lots), times, lots))

    def _code_now(self, lots: tuple[PlannedNodes, ...]) -> ReasonCode:
        latest = max(lots, key=lambda lot: lot.origin)
        if latest.origin is Origin.RUNNING:
            return ReasonCode.BUSY
        if latest.origin is Origin.STARTING:
            return ReasonCode.NODE_LAUNCHING
        name = latest.node_type
        paced = not self.forecast.pace.allows(name, self.state.spec.types[name].hosts)
        return self._unless_down(ReasonCode.RATE_LIMITED if paced else ReasonCode.PLANNING)

    def _code_after_leaving(self, lots: tuple[PlannedNodes, ...]) -> ReasonCode:
        stuck = any(instance.stop_error for instance in self.forecast.leaving)
        return self._unless_down(ReasonCode.LAUNCH_FAILING if stuck else ReasonCode.PLANNING)

    def _unless_down(self, code: ReasonCode) -> ReasonCode:
        return code if self.state.autoscaler_up else ReasonCode.AUTOSCALER_DOWN

    def _deal(self, want: int, counts: list[int]) -> Iterator[list[Reason]]:
        """The reasons of each demand of a line. Equal demands within one part are treated once."""
        parts = self.parts[want]
        for count, run in groupby(counts):
            demands = len(list(run))
            while demands:
                equal = max(min(demands, parts[0].times // count), 1)
                yield from repeat(self._take(want, count * equal, equal), equal)
                demands -= equal

    def _take(self, want: int, times: int, demands: int) -> list[Reason]:
        """The reasons of the next so many of a line, one for each code, for each of its demands."""
        counts: dict[ReasonCode, int] = {}
        lots: dict[ReasonCode, list[PlannedNodes]] = {}
        while times:
            code, has, its_lots = self.parts[want].popleft()
            taken = min(has, times)
            if has > taken:
                self.parts[want].appendleft(_Part(code, has - taken, its_lots))
            counts[code] = counts.get(code, 0) + taken
            lots.setdefault(code, []).extend(its_lots)
            times -= taken
        return [
            Reason(
                code, code.outlook, count // demands, partial(self._word, code, want, lots[code])
            )
            for code, count in counts.items()
        ]

    @cached_property
    def _drains(self) -> Drains:
        return Drains(self.state)

    def _word(self, code: ReasonCode, want: int, lots: list[PlannedNodes]) -> Wording:
        words = self._word_of_code(code, want, lots)
        waits_for_room = code is ReasonCode.BUSY or (
            code is ReasonCode.PLANNING and not all(map(self.forecast.is_planned_now, lots))
        )
        shapes = set(self.forecast.lines[want].ask.shapes)
        return self._drains.added_to(words, shapes) if waits_for_room else words

    def _word_of_code(self, code: ReasonCode, want: int, lots: list[PlannedNodes]) -> Wording:
        ask = self.forecast.lines[want].ask
        if code is ReasonCode.BUSY:
            freed = lots and not self.forecast.after_back_off.plan.unseated[want]
            return being_freed(ask) if freed else self.busy.wording(want)
        if code is ReasonCode.HELD_FOR_OTHER:
            return self.held.wording(self.forecast.lines[want])
        return growth.WORDINGS[code](self.forecast, ask, lots)


def _seatings(plan: Plan) -> Iterator[tuple[int, int, tuple[PlannedNodes, ...]]]:
    """(want, how many, where), in the order in which each want's demands are served."""
    groups: dict[tuple[int, int], list[PlannedNodes]] = {}
    for lot in plan.lots:
        for seat in lot.seats:
            if seat.bundles:
                groups.setdefault((seat.want, seat.copy), []).append(lot)
            else:
                yield seat.want, seat.leases * lot.nodes, (lot,)
    for want, copy in sorted(groups):
        yield want, 1, tuple(groups[want, copy])
