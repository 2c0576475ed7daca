"""Frees places under the cluster-wide cap, for a guarantee that needs nodes of another type.

Recalls and preemption free resources only on the nodes that exist. If those cannot serve the
guarantee, some that run only borrowed tasks or preemptible actors are drained, and the autoscaler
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
from roost.core.schedule.preemptions import call_off, preempt
from roost.core.schedule.reclaims import PREEMPT_AFTER_MS
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Ask, Backlog, Demand, Group, GroupAsk
from roost.core.state.holds import HeldCapacity
from roost.core.state.nodes import Instance, Lease, Node
from roost.core.state.order import Shares
from roost.core.state.placement import open_nodes
from roost.core.state.usage import counted_cost
from roost.core.state.victims import may_preempt, protected_until_ms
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
    victims: tuple[Lease, ...] = ()
    warn_ms: int | None = None


class _Claim(NamedTuple):
    """The part of a guarantee that no node is planned for, with the first demand that wants it."""

    demand: Demand
    times: int
    forecast: Forecast


def plan_guarantee_drains(state: State, reasons: ReasonsById, now_ms: int) -> GuaranteeDrains:
    """Return the drains to start or call off. None starts until the last ones' nodes have gone."""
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
                demand.passed_since.time_ms + PREEMPT_AFTER_MS,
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
    turn.state.leader_local.guarantee_drains_lapse_ms = drains.lapse_ms
    if drains.warn_ms is not None and drains.warn_ms <= turn.now_ms:
        for victim in drains.victims:
            why = turn.state.nodes.live[victim.node_id].cause
            if why and may_preempt(turn.state, victim):
                preempt(turn, victim, why)
    if drains.cause is None:
        return
    for node in drains.call_off:
        for id in sorted(node.leases & turn.state.preemptions.keys()):
            if _is_ours(turn.state.preemptions[id].cause.behind):
                call_off(turn, turn.state.leases[id])
        call_off_drain(turn, node, drains.cause)
    for replica in drains.start:
        if replica[0].state is InstanceState.LAUNCHING:
            stop_instance(turn, replica[0], drains.cause)
        else:
            start_drain(turn, replica, drains.cause, idle=False)


def _is_ours(cause: Cause | None) -> bool:
    return has_code(cause, Cause.MAKES_ROOM_FOR_GUARANTEE)


def _victims_on(state: State, nodes: list[Node], demand: Demand) -> tuple[Lease, ...] | None:
    """Return the work to warn on some draining nodes, or None unless that would empty them."""
    leases = [state.leases[id] for node in nodes for id in sorted(node.leases)]
    if not any(each.id in state.preemptible for each in leases):
        return None
    staying = [x for x in leases if x.id not in state.revoked and x.id not in state.preemptions]
    shares = Shares(state.spec, state.usage.copy())
    may_go = all(_may_stop(state, x, demand) and shares.give_up_if_borrowed(x) for x in staying)
    return tuple(staying) if may_go else None


def _may_stop(state: State, lease: Lease, demand: Demand) -> bool:
    """True for a task or actor that a demand may preempt, and that waits for no other work."""
    if not may_preempt(state, lease) or lease.share_key.queue == demand.queue:
        return False
    is_plain = lease.kind in (Backlog.kind, Actor.kind) and lease.id not in state.awaited
    return is_plain and state.shares.is_within_guarantee(demand.queue, demand.ask)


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
    shares, chosen = Shares(state.spec, state.usage.copy()), []
    for replica in _candidates(state, claim, useful) if needed > 0 else ():
        name, leases = replica[0].node_type.name, _leases_on(state, replica)
        trial = Shares(state.spec, shares.usage.copy())
        if headroom.may_lose(name, len(replica)) and all(map(trial.give_up_if_borrowed, leases)):
            shares = trial
            headroom.add(name, -len(replica))
            chosen.append(replica)
            if (needed := needed - len(replica)) <= 0:
                break
    return [] if is_group and needed > 0 else chosen


def _free_once_reclaimed(state: State) -> dict[str, FreeResources]:
    """Return, by node id, what would be free after all possible recalls and preemptions."""
    shares = Shares(state.spec, state.usage.copy())
    leases = (
        lease
        for lease in state.leases.values()
        if _is_for_tasks(lease) or (lease.id in state.preemptible and may_preempt(state, lease))
    )
    groups = (
        group
        for group in state.groups.live.values()
        if group.id in state.preemptible and may_preempt(state, group)
    )
    borrowed = filter(shares.give_up_if_borrowed, groups)
    bundles = (each for group in borrowed for each in group.placed.values())
    return free_without(state, filter(shares.give_up_if_borrowed, leases), bundles)


def _is_for_tasks(lease: Lease) -> bool:
    return lease.kind == Backlog.kind and not lease.bundle


def _candidates(state: State, claim: _Claim, useful: set[str]) -> list[list[Instance]]:
    """Return the replicas that only tasks and preemptible actors use, the least used first."""

    def may_leave(host: Instance) -> bool:
        if host.state is InstanceState.LAUNCHING:
            # A cancelled launch frees its place at once, which would be too soon for a group.
            served = (state.demand(each.demand_id) for each in host.earmarks)
            return not isinstance(claim.demand, Group) and all(map(is_borrower, served))
        node = state.nodes.live[host.node_id]
        is_needed = node.pinned or node.bundles or node.id in useful
        return not is_needed and all(may_end_soon(state.leases[id]) for id in node.leases)

    def is_borrower(demand: Demand | None) -> bool:
        return isinstance(demand, Backlog) and not state.shares.leases_guaranteed(demand)

    def may_end_soon(lease: Lease) -> bool:
        if _may_stop(state, lease, claim.demand):
            return True
        # A lease that was recalled and is still there runs a long task, for all that is known.
        is_blocked = lease.lent or lease.id in state.awaited
        return _is_for_tasks(lease) and lease.state is not LeaseState.RECALLED and not is_blocked

    replicas = [
        replica
        for replica in map(state.replica, reversed(state.replicas))
        if len({host.state for host in replica}) == 1
        if all(stays(state, host) and may_leave(host) for host in replica)
    ]
    return sorted(replicas, key=lambda replica: len(_leases_on(state, replica)))


def _leases_on(state: State, replica: list[Instance]) -> list[Lease]:
    nodes = filter(None, (state.nodes.live.get(host.node_id) for host in replica))
    return [state.leases[id] for node in nodes for id in sorted(node.leases)]
