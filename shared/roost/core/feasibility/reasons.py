"""Gives a reason to everything that waits.

The GCS leader runs this in each review, and whoever answers `why` or shows the status runs it too.
The reasons are valid until the state next changes.
"""

from roost.core.feasibility.blockers import blocker_of, is_in_constructor, outlook_behind
from roost.core.feasibility.call_cycles import call_cycles
from roost.core.feasibility.deadlocks import DeadlockDetector, half_placed
from roost.core.feasibility.evidence import (
    BuildingEnvironment,
    BundleInUse,
    BundleLacksLabels,
    CrashingActor,
    GaveWay,
    GroupNotPlaced,
    InCallCycle,
    InConstructor,
    InDeadlock,
    InputNotReady,
    OverJobLimit,
    OverQueueLimit,
    ProvedImpossible,
    ReasonsById,
    StoreIsFull,
    WaitReason,
)
from roost.core.feasibility.forecast_reader import ForecastReader
from roost.core.feasibility.impossible import ImpossibilityCheck
from roost.core.feasibility.preemption import blocked_guarantees, gave_way, preempting
from roost.core.feasibility.queue_shares import share_reasons
from roost.core.fit.resources import FreeResources, copies
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.model.shapes import Shape
from roost.core.model.states import ActorState
from roost.core.plan.forecast import Forecast
from roost.core.plan.inputs import planning_inputs
from roost.core.plan.job_caps import Allowed, within_caps
from roost.core.plan.packing import plan_greedily
from roost.core.plan.problem import Planner
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Ask, BundleKey, Demand, Group, GroupAsk
from roost.core.state.job_limits import queue_of, times_allowed, whole_caps
from roost.core.state.nodes import Lease


def wait_reasons(state: State, now_ms: int) -> ReasonsById:
    """Return the reasons of what the scheduler has yet to serve, and of what is delayed later."""
    reasons: ReasonsById = {}
    if words := state.leader_local.store_full:
        code, full = ReasonCode.STORE_FULL, StoreIsFull(words)
        for queue in state.queues.values():
            for demand in queue:
                times = 1 if isinstance(demand, Group) else demand.unmet
                reasons[demand.id] = [WaitReason(code, code.outlook, times, full)]
    elif state.queues:
        forecast, reasons = forecast_reasons(state, now_ms)
        reasons |= share_reasons(forecast, reasons)
        reasons |= blocked_guarantees(state, reasons)
        reasons |= gave_way(state, reasons)
        reasons |= _inside_groups(state, reasons)
        if stuck := _deadlocks(state, reasons):
            # Work inside a group takes its outlook from the group's, which may just have changed.
            reasons |= _inside_groups(state, reasons | stuck) | stuck
    for floor in state.floors.values():
        if verdict := ImpossibilityCheck(state).on_floor(floor):
            reasons[floor.id] = [_never(ProvedImpossible(floor, verdict), 1)]
    # These tasks have their leases, so they come before the rest of their backlog.
    for id, preparing in _preparing(state).items():
        reasons[id] = [*preparing, *reasons.get(id, ())]
    # These come last, as holds and recalls go by a waiting demand's first reason.
    for id, looping in loop_reasons(state).items():
        reasons[id] = [*reasons.get(id, ()), *looping]
    return reasons


def forecast_reasons(
    state: State, now_ms: int, planner: Planner = plan_greedily
) -> tuple[Forecast, ReasonsById]:
    """Return the forecast for all possible demand, and the reasons of the demand outside groups."""
    reasons: ReasonsById = {}
    check = ImpossibilityCheck(state)
    allowed = within_caps(state, lambda ask: not check.on_ask(ask))
    inputs = planning_inputs(state, {id: each.times for id, each in allowed.items()})
    possible = []
    for queue in inputs.queues:
        if verdict := check.on_ask(queue.ask):
            proof = ProvedImpossible(queue.ask, verdict)
            reasons |= {
                demand.id: [_never(proof, state.unnominated(demand))] for demand in queue.demands
            }
        else:
            possible.append(queue)
    forecast = Forecast(state, now_ms, inputs._replace(queues=possible), planner)
    if possible:
        reasons |= ForecastReader(forecast).reasons()
    if allowed:
        _add_limits(state, allowed, reasons)
    return forecast, reasons | preempting(state, reasons)


def loop_reasons(state: State) -> ReasonsById:
    """Return the reasons that no resource would end: crash loops and cycles of calls."""
    found: ReasonsById = {}
    for id in sorted(state.crashing_actors):
        actor = state.actors.live[id]
        if not actor.unmet:
            crashing = CrashingActor(actor)
            found[id] = [
                WaitReason(ReasonCode.CRASH_LOOP, Outlook.STUCK, 1, crashing, outside_queue=True)
            ]
    cycles = call_cycles(state)
    by_task: dict[tuple[str, str], list[int]] = {}
    for lease_id in cycles:
        name = "" if is_in_constructor(state, lease_id) else state.awaited[lease_id].task_name
        by_task.setdefault((state.leases[lease_id].demand_id, name), []).append(lease_id)
    for (demand_id, name), lease_ids in by_task.items():
        reason = WaitReason(
            ReasonCode.DEADLOCK,
            Outlook.STUCK,
            len(lease_ids),
            InCallCycle(cycles, lease_ids[0]),
            outside_queue=True,
            task_name=name,
            since_ms=min(state.awaited[lease_id].since_ms for lease_id in lease_ids),
        )
        found.setdefault(demand_id, []).append(reason)
    return found


def unqueued_reasons(state: State, demand: Demand) -> list[WaitReason]:
    """Return the reason of an actor that does not run, and yet asks nothing of the scheduler.

    These reasons are never logged, and `wait_reasons` leaves them out.
    """
    if not isinstance(demand, Actor):
        return []
    if demand.awaits_inputs and (words := state.leader_local.store_full):
        # Its backup, which counts as an input, cannot be stored.
        code = ReasonCode.STORE_FULL
        return [WaitReason(code, code.outlook, 1, StoreIsFull(words))]
    if demand.awaits_inputs:
        code = ReasonCode.WAITING_FOR_INPUT
        return [WaitReason(code, code.outlook, 1, InputNotReady())]
    if demand.state is ActorState.STARTING:
        code, blocker = ReasonCode.STARTING, blocker_of(state, min(demand.leases))
        outlook = outlook_behind(blocker, code.outlook)
        return [WaitReason(code, outlook, 1, InConstructor(demand, blocker))]
    return []


def _never(proof: ProvedImpossible, times: int) -> WaitReason:
    return WaitReason(proof.verdict.code, Outlook.NEVER, times, proof)


def _add_limits(state: State, allowed: dict[str, Allowed], reasons: ReasonsById) -> None:
    """Give JOB_LIMIT or QUEUE_LIMIT to the part of each demand that is beyond what is allowed."""
    for ask, demands in state.queues.items():
        if demands[0].id not in allowed:
            continue
        of_job = of_queue = WaitReason(ReasonCode.JOB_LIMIT, Outlook.QUEUED, 0, OverJobLimit(ask))
        is_too_low = False
        if limit := whole_caps(state, filter(queue_of, ask.accounts)):
            is_too_low = not times_allowed(limit, ask)
            evidence = OverQueueLimit(ask, demands[0].queue, is_too_low)
            outlook = Outlook.NEVER if is_too_low else Outlook.QUEUED
            of_queue = WaitReason(ReasonCode.QUEUE_LIMIT, outlook, 0, evidence)
        for demand in demands:
            times, by_its_queue = allowed[demand.id]
            if excess := state.unnominated(demand) - times:
                capped = (of_queue if by_its_queue or is_too_low else of_job)._replace(times=excess)
                reasons[demand.id] = [*reasons.get(demand.id, ()), capped]


def _deadlocks(state: State, reasons: ReasonsById) -> ReasonsById:
    """Return new reasons for the demands that seem to be queued, but would wait for ever."""
    if not state.awaited and not half_placed(state):
        return {}
    firsts = {ask: reasons[queue[0].id][0] for ask, queue in state.queues.items()}
    queued = [ask for ask, first in firsts.items() if first.outlook is Outlook.QUEUED]
    detector = DeadlockDetector(state, queued)
    found: ReasonsById = {}
    for ask, queue in state.queues.items():
        if ask in detector.asks and firsts[ask].code is not ReasonCode.WAITING_FOR_GROUP:
            for demand in (each for each in queue if each.id not in state.nominations):
                stuck = InDeadlock(detector, demand)
                found[demand.id] = [
                    WaitReason(ReasonCode.DEADLOCK, Outlook.STUCK, demand.unmet, stuck)
                ]
    # A group that could not be placed even if it gave up its bundles is impossible, not deadlocked.
    for group in half_placed(state):
        if group.id in found:
            whole = GroupAsk(group.bundles, group.strategy)
            if verdict := ImpossibilityCheck(state).afresh(whole):
                found[group.id] = [_never(ProvedImpossible(whole, verdict, group.lost_node_id), 1)]
    return found


def _inside_groups(state: State, reasons: ReasonsById) -> ReasonsById:
    """Return the reasons of the work that names a bundle. `reasons` must have the groups' own."""
    found: ReasonsById = {}
    for ask, queue in state.queues.items():
        if isinstance(ask, Ask) and ask.bundle:
            reason = _inside_group(state, ask, ask.bundle, reasons)
            found |= {demand.id: [reason._replace(times=demand.unmet)] for demand in queue}
    return found


def _inside_group(state: State, ask: Ask, bundle: BundleKey, reasons: ReasonsById) -> WaitReason:
    """Return why work in a group waits: its bundles are unplaced, lack labels, or are full."""
    group = state.groups.live[bundle.group_id]
    if preemption := state.preemptions.get(group.id):
        return WaitReason(ReasonCode.GAVE_WAY, Outlook.QUEUED, 1, GaveWay(preemption.cause, None))
    named, amounts = group.named(bundle.position), Shape(ask.to_place.amounts)
    large_shapes = {
        shape
        for shape in set(group.bundles[named.start : named.stop])
        if copies(FreeResources.of(dict(shape.amounts), {}), amounts)
    }
    large_enough = [index for index in named if group.bundles[index] in large_shapes]
    if any(not group.usable(index) for index in large_enough):
        of_group = reasons[group.id][0]
        evidence = GroupNotPlaced(group, of_group)
        return WaitReason(ReasonCode.WAITING_FOR_GROUP, of_group.outlook, 1, evidence)
    selector = Shape(selector=ask.to_place.selector)
    if not any(copies(group.placed[index].resources, selector) for index in large_enough):
        return WaitReason(ReasonCode.NO_NODE_TYPE, Outlook.NEVER, 1, BundleLacksLabels(ask, group))
    in_use = BundleInUse(ask, group, bundle.position)
    return WaitReason(ReasonCode.BUNDLE_FULL, Outlook.QUEUED, 1, in_use)


def _preparing(state: State) -> ReasonsById:
    """Return one PREPARING_ENV for each demand and function whose environment is being built."""
    by_task: dict[tuple[str, str], list[Lease]] = {}
    for lease_id in state.preparing:
        lease = state.leases[lease_id]
        name = state.leader_local.of(lease).task_name
        by_task.setdefault((lease.demand_id, name), []).append(lease)
    found: ReasonsById = {}
    for (demand_id, name), leases in by_task.items():
        reason = WaitReason(
            ReasonCode.PREPARING_ENV,
            Outlook.COMING,
            len(leases),
            BuildingEnvironment(leases),
            outside_queue=True,
            task_name=name,
        )
        found.setdefault(demand_id, []).append(reason)
    return found
