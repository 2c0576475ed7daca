"""Frees places under the cluster-wide cap, for a guarantee that needs nodes of another type.

Recalls and preemption free resources only on the nodes that exist. If those cannot serve the
guarantee, some that run only borrowed tasks or preemptible work are drained, and the autoscaler
launches what the guarantee needs in their place. Work is stopped only once all that is left there
is preemptible. A review calls this, for one claim at a time.
"""

from typing import NamedTuple

from roost.core.feasibility.evidence import Foreseen, ReasonsById
from roost.core.fit.resources import FreeResources
from roost.core.fold.turn import Turn
from roost.core.model.causes import has_code
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.model.states import InstanceState, LeaseState
from roost.core.plan.caps import backed_off, stays
from roost.core.plan.forecast import Forecast
from roost.core.plan.inputs import free_without
from roost.core.plan.packing import plan_greedily
from roost.core.plan.problem import Origin, PlannedNodes, Problem, Request, new_nodes
from roost.core.schedule.drains import call_off_drain, start_drain
from roost.core.schedule.endings import stop_instance
from roost.core.schedule.preemptions import call_off, may_call_off, preempt
from roost.core.schedule.reclaims import may_preempt_from_ms
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Backlog, Demand, Group, GroupAsk, Job
from roost.core.state.holds import HeldCapacity
from roost.core.state.nodes import Instance, Lease, Node
from roost.core.state.order import Shares
from roost.core.state.placement import open_nodes
from roost.core.state.usage import counted_cost
from roost.core.state.victims import (
    Borrowed,
    Victim,
    demand_of,
    holders_on,
    is_leaving,
    may_preempt,
    places_of,
    protected_until_ms,
    victim_with,
)
from roost.internal.causes_pb2 import Cause

# The tasks in the way may never end. So the drains lapse after this long, or after as long as the
# guarantee had waited before, and other nodes are tried.
MIN_DRAIN_TIMEOUT_MS = 120_000


class GuaranteeDrains(NamedTuple):
    """What one review does about these drains. `cause` is why they start, or are called off."""

    cause: Cause | None = None
    start: tuple[list[Instance], ...] = ()
    call_off: tuple[Node, ...] = ()
    lapse_ms: int | None = None
    # The work on the draining nodes that is to be warned, and when.
    victims: tuple[Victim, ...] = ()
    warn_ms: int | None = None
    # The warned work whose drain has been called off.
    spared: tuple[Victim, ...] = ()


class _Claim(NamedTuple):
    """The part of a guarantee that no node is planned for, with the first demand that wants it."""

    demand: Demand
    times: int
    forecast: Forecast


def plan_guarantee_drains(state: State, reasons: ReasonsById, now_ms: int) -> GuaranteeDrains:
    """Return the drains to start or call off. None starts until the last ones' nodes have gone."""
    if spared := _warned_for_no_drain(state):
        return GuaranteeDrains(lapse_ms=state.leader_local.guarantee_drains_lapse_ms, spared=spared)
    if not any(queue.guaranteed for queue in state.spec.queues):
        # Applying a spec calls off the drains that there were.
        return GuaranteeDrains()
    claims = _claims(state, reasons) if state.autoscaler_up else []
    nodes = [node for node in state.nodes.live.values() if _is_ours(node.cause)]
    if any(node.in_use for node in nodes):
        lapse_ms = state.leader_local.guarantee_drains_lapse_ms or now_ms + MIN_DRAIN_TIMEOUT_MS
        ids = {node.cause.subject.id for node in nodes if node.cause}
        demand = next((each.demand for each in claims if each.demand.id in ids), None)
        if demand and (victims := _victims_on(state, nodes, demand)) is not None:
            warn_ms = max(
                may_preempt_from_ms(demand),
                max((protected_until_ms(state, each) for each in victims), default=0),
            )
            return GuaranteeDrains(lapse_ms=lapse_ms, victims=victims, warn_ms=warn_ms)
        if claims and now_ms < lapse_ms:
            return GuaranteeDrains(lapse_ms=lapse_ms)
        code = Cause.TASKS_TOO_LONG if claims else Cause.GUARANTEE_NOT_WAITING
        return GuaranteeDrains(Cause(code=code), call_off=tuple(nodes))
    if nodes or any(_is_ours(each.cause) for each in state.instances.live.values()):
        return GuaranteeDrains()
    for claim in claims:
        if replicas := _replicas_to_give_up(state, claim):
            cause = Cause(code=Cause.MAKES_ROOM_FOR_GUARANTEE, subject=claim.demand.as_subject())
            timeout_ms = max(now_ms - claim.demand.waiting_since_ms, MIN_DRAIN_TIMEOUT_MS)
            return GuaranteeDrains(cause, tuple(replicas), lapse_ms=now_ms + timeout_ms)
    return GuaranteeDrains()


def carry_out_drains(turn: Turn, drains: GuaranteeDrains) -> None:
    state = turn.state
    state.leader_local.guarantee_drains_lapse_ms = drains.lapse_ms
    for victim in drains.spared:
        call_off(turn, victim)
    if drains.warn_ms is not None and drains.warn_ms <= turn.now_ms:
        for victim in drains.victims:
            if (why := _drain_under(state, victim)) and may_preempt(state, victim):
                preempt(turn, victim, why)
    if drains.cause is None:
        return
    for node in drains.call_off:
        call_off_drain(turn, node, drains.cause)
    for replica in drains.start:
        if replica[0].state is InstanceState.LAUNCHING:
            stop_instance(turn, replica[0], drains.cause)
        else:
            start_drain(turn, replica, drains.cause, idle=False)


def _is_ours(cause: Cause | None) -> bool:
    return has_code(cause, Cause.MAKES_ROOM_FOR_GUARANTEE)


def _drain_under(state: State, work: Victim) -> Cause | None:
    """Return the cause of one of these drains that the work is on, if it is on any."""
    causes = (state.nodes.live[place.node_id].cause for place in places_of(work))
    return next(filter(_is_ours, causes), None)


def _warned_for_no_drain(state: State) -> tuple[Victim, ...]:
    """Return the work that was warned for a drain, which a review or a new spec has called off."""
    warned = (
        victim_with(state, id)
        for id, preemption in state.preemptions.items()
        if _is_ours(preemption.cause.behind) and id in state.preemptible
    )
    return tuple(each for each in warned if may_call_off(each) and not _drain_under(state, each))


def _victims_on(state: State, nodes: list[Node], demand: Demand) -> tuple[Victim, ...] | None:
    """Return the work to warn on some draining nodes, or None unless that would empty them."""
    work = holders_on(state, nodes)
    if not any(each.id in state.preemptible for each in work):
        return None
    staying = tuple(each for each in work if not is_leaving(state, each))
    may_go = all(_may_stop(state, each, demand) for each in staying)
    return staying if may_go and Borrowed(state).take(*staying) else None


def _may_stop(state: State, work: Victim, demand: Demand) -> bool:
    """True if a demand may preempt this work, which waits for no other work."""
    if not may_preempt(state, work) or work.share_key.queue == demand.queue:
        return False
    is_guaranteed = state.shares.is_within_guarantee(demand.queue, demand.ask)
    return is_guaranteed and work.id not in state.awaited


def _claims(state: State, reasons: ReasonsById) -> list[_Claim]:
    """Return a claim for each ask that lacks nodes within a guarantee, in the order of service."""
    shares = Shares(state.spec, state.usage.copy())
    waiting = [
        demand
        for key, by_ask in state.waiting.by_job.items()
        if state.spec.queue(key.queue).guaranteed
        for demands in by_ask.values()
        if shares.leases_guaranteed(demands[0])
        for demand in demands
    ]
    busy: list[_Claim] = []
    for demand in sorted(waiting, key=state.shares.position):
        if nominations := state.nominations.get(demand.id):
            shares.usage.add(demand.share_key, counted_cost(demand.ask), len(nominations))
        for reason in (each.plain for each in reasons[demand.id]):
            if not isinstance(foreseen := reason.evidence, Foreseen):
                continue
            if foreseen.planned or reason.outlook is Outlook.COMING:
                shares.usage.add(demand.share_key, counted_cost(demand.ask), reason.times)
            elif reason.code is ReasonCode.BUSY:
                busy.append(_Claim(demand, reason.times, foreseen.forecast))
    claims: dict[Ask | GroupAsk, _Claim] = {}
    for demand, times, forecast in busy:
        if times := min(times, shares.leases_guaranteed(demand)):
            shares.usage.add(demand.share_key, counted_cost(demand.ask), times)
            first = claims.setdefault(demand.ask, _Claim(demand, 0, forecast))
            # Groups take turns, as each must get all its nodes at once.
            times = 1 if isinstance(demand, Group) else first.times + times
            claims[demand.ask] = first._replace(times=times)
    return list(claims.values())


def _replicas_to_give_up(state: State, claim: _Claim) -> list[list[Instance]]:
    """Return the replicas whose places a claim needs, as far as that helps it."""
    forecast, is_group = claim.forecast, isinstance(claim.demand, Group)
    headroom = forecast.after_leaving.headroom.copy()
    # One lease cannot wait for several places, as each that comes free is offered to others.
    types = [
        each
        for each in state.spec.node_types
        if headroom.replicas_left(each.name) and not backed_off(state, each.name, forecast.now_ms)
        if is_group or each.hosts == 1
    ]
    budget, places = headroom.launch_budget(types), headroom.nodes_left()
    if not types or places < 0 or (places and not is_group):
        return []
    free = _free_once_reclaimed(state)
    nodes = [
        PlannedNodes(
            Origin.RUNNING, node.info.node_type, free.get(node.id, node.resources), node.id
        )
        for node in open_nodes(state, state.nodes.live)
    ]
    requests = [Request(claim.demand.ask, claim.times)]
    budget = budget._replace(nodes=state.spec.max_workers)
    plan = plan_greedily(Problem(nodes, budget, requests, device_rule=forecast.device_rule))
    needed = new_nodes(plan.planned_nodes).total() - places
    useful = {each.id for each in plan.planned_nodes if each.assignments}
    useful.update(HeldCapacity(state).nominated)
    borrowed, chosen = Borrowed(state), []
    for replica in _candidates(state, claim, useful) if needed > 0 else ():
        name = replica[0].node_type.name
        if headroom.may_lose(name, len(replica)) and borrowed.take(*_work_on(state, replica)):
            headroom.add(name, -len(replica))
            chosen.append(replica)
            if (needed := needed - len(replica)) <= 0:
                break
    return [] if is_group and needed > 0 else chosen


def _free_once_reclaimed(state: State) -> dict[str, FreeResources]:
    """Return, by node id, what would be free after all possible recalls and preemptions."""
    borrowed = Borrowed(state, in_part=True)
    work = [
        each
        for each in holders_on(state, state.nodes.live.values())
        if (_is_for_tasks(each) or may_preempt(state, each)) and borrowed.take(each)
    ]
    bundles = (x for each in work if isinstance(each, Group) for x in each.placed.values())
    return free_without(state, (each for each in work if isinstance(each, Lease)), bundles)


def _is_for_tasks(work: Victim) -> bool:
    return work.kind == Backlog.kind


def _candidates(state: State, claim: _Claim, useful: set[str]) -> list[list[Instance]]:
    """Return the replicas that only tasks and preemptible work use, the least used first."""

    def may_leave(host: Instance) -> bool:
        if host.state is InstanceState.LAUNCHING:
            # A cancelled launch frees its place at once, which would be too soon for a group.
            served = (state.demand(each.demand_id) for each in host.earmarks)
            return not isinstance(claim.demand, Group) and all(map(is_borrower, served))
        node = state.nodes.live[host.node_id]
        work = holders_on(state, [node])
        is_needed = node.id in useful or (node.pinned and not _is_pinned_by(state, node, work))
        return not is_needed and all(map(may_end_soon, work))

    def is_borrower(demand: Demand | None) -> bool:
        return isinstance(demand, Backlog) and not state.shares.leases_guaranteed(demand)

    def may_end_soon(work: Victim) -> bool:
        if _may_stop(state, work, claim.demand):
            return True
        if isinstance(work, Group):
            return False
        # A lease that was recalled and is still there runs a long task, for all that is known.
        is_blocked = work.lent or work.id in state.awaited
        return _is_for_tasks(work) and work.state is not LeaseState.RECALLED and not is_blocked

    replicas = [
        replica
        for replica in map(state.replica, reversed(state.replicas))
        if len({host.state for host in replica}) == 1
        if all(stays(state, host) and may_leave(host) for host in replica)
    ]
    return sorted(replicas, key=lambda replica: len(_work_on(state, replica)))


def _is_pinned_by(state: State, node: Node, work: list[Victim]) -> bool:
    """True if the node is the home of drivers, and of nothing but what ends with this work."""
    jobs = (job for each in work if isinstance(job := demand_of(state, each), Job))
    drivers = {id for job in jobs for id in job.driver_ids}
    owners = node.drivers | {state.backlogs[id].job_id for id in node.backlogs}
    return bool(node.drivers) and owners <= drivers


def _work_on(state: State, replica: list[Instance]) -> list[Victim]:
    return holders_on(state, filter(None, (state.nodes.live.get(host.node_id) for host in replica)))
