"""Decides which launches, cancellations and drains the autoscaler proposes.

The autoscaler service calls `propose` on its own fold of the log. A proposal changes nothing by
itself: the GCS checks it against its own state, and logs what it accepts.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from roost.core.feasibility.impossible import ImpossibilityCheck
from roost.core.plan.caps import LaunchRateLimit
from roost.core.plan.earmarks import EarmarkWriter, PlannedLaunch
from roost.core.plan.forecast import Forecast, idle_since_ms, planned_id
from roost.core.plan.inputs import planning_inputs
from roost.core.plan.job_caps import counts_within_caps
from roost.core.plan.planner import plan_cheapest
from roost.core.plan.problem import Origin, Planner, new_nodes
from roost.core.state.cluster import State
from roost.core.state.demands import GroupAsk
from roost.internal.reports_pb2 import Launch, Proposal, Purpose

# This bounds the size of one report. The rest follows in the round that these launches set off.
MAX_LAUNCHES_PROPOSED = 2000


class ScalingDecision(NamedTuple):
    """The outcome of one round of the autoscaler."""

    # None if nothing needs to change.
    proposal: Proposal | None
    # When to plan again, unless an event comes first.
    again_ms: int | None
    # The launches that the rate limit put off. Pass them to the next round, which carries on with
    # the same plan. Losing them costs only a new plan.
    planned_launches: list[PlannedLaunch]


def propose(
    state: State,
    now_ms: int,
    planned_launches: Sequence[PlannedLaunch] = (),
    planner: Planner = plan_cheapest,
) -> ScalingDecision:
    """Plan for all waiting demand that is possible, and return what should change."""
    inputs = planning_inputs(
        state, counts_within_caps(state, ImpossibilityCheck(state).is_possible)
    )
    forecast = Forecast(state, now_ms, inputs, planner, planned_launches)
    proposal = Proposal(sequence=state.sequence)
    awaited = _awaited(forecast)
    wanted = _add_purposes(proposal, forecast, awaited)
    held_back = _add_launches(proposal, state, wanted)
    times_ms = _add_departures(proposal, forecast, awaited)
    times_ms += [b.retry_at_ms for b in state.back_offs.values() if b.retry_at_ms > now_ms]
    proposal.deferred_groups.extend(sorted(_deferred(state, proposal, held_back)))
    has_steps = any((proposal.launches, proposal.purposes, proposal.cancels, proposal.drains))
    is_news = has_steps or set(proposal.deferred_groups) != state.deferred
    return ScalingDecision(proposal if is_news else None, min(times_ms, default=None), held_back)


def _add_purposes(proposal: Proposal, forecast: Forecast, awaited: set[str]) -> list[PlannedLaunch]:
    """Earmark the starting nodes anew, and return the nodes to launch."""
    planned, writer, wanted = forecast.now.plan.planned_nodes, EarmarkWriter(forecast.queues), []
    instances = forecast.state.instances.live
    open_to_change = {nodes.id for nodes in planned if nodes.origin is Origin.STARTING} - awaited
    for nodes in planned:
        if nodes.origin is Origin.RUNNING and not nodes.assignments:
            continue
        for planned_launch in writer.planned_launches(nodes):
            if nodes.origin is Origin.NEW:
                wanted.append(planned_launch)
            elif (
                nodes.id in open_to_change
                and planned_launch.earmarks != instances[nodes.id].earmarks
            ):
                proposal.purposes.append(
                    Purpose(instance_id=nodes.id, earmarks=planned_launch.earmarks)
                )
    # A floor must not take the space under the caps that is being cleared for waiting work.
    if not any(nodes.assignments for nodes in forecast.after_leaving.plan.planned_nodes):
        for_floors = new_nodes(forecast.floors.plan.planned_nodes) - new_nodes(planned)
        wanted += [PlannedLaunch(name, count, []) for name, count in for_floors.items()]
    return wanted


def _add_launches(
    proposal: Proposal, state: State, wanted: list[PlannedLaunch]
) -> list[PlannedLaunch]:
    """Launch in order, as far as the rate limit allows, and return the rest."""
    rate_limit, rest = LaunchRateLimit.of(state), deque(wanted)
    partial_replicas: dict[str, list[PlannedLaunch]] = {}
    while rest and len(proposal.launches) < MAX_LAUNCHES_PROPOSED:
        name, nodes, earmarks = rest[0]
        hosts, replica = state.spec.types[name].hosts, partial_replicas.setdefault(name, [])
        if len(replica) + 1 == hosts and not rate_limit.allows(name, hosts):
            break
        replica.append(rest.popleft()._replace(nodes=1))
        if nodes > 1:
            rest.appendleft(PlannedLaunch(name, nodes - 1, earmarks))
        if len(replica) == hosts:
            rate_limit.add(name, hosts)
            purposes = [Purpose(earmarks=host.earmarks) for host in partial_replicas.pop(name)]
            proposal.launches.append(Launch(node_type=name, hosts=purposes))
    return [*(host for replica in partial_replicas.values() for host in replica), *rest]


def _deferred(state: State, proposal: Proposal, held_back: list[PlannedLaunch]) -> set[str]:
    """Return the ids of the groups that have some launches, and others still deferred."""
    purposes = [
        *proposal.purposes,
        *(host for launch in proposal.launches for host in launch.hosts),
    ]
    begun = {earmark.demand_id for purpose in purposes for earmark in purpose.earmarks}
    groups = {
        e.demand_id for planned_launch in held_back for e in planned_launch.earmarks if e.bundles
    }
    return groups & (begun | state.earmarked_instances.keys())


def _add_departures(proposal: Proposal, forecast: Forecast, awaited: set[str]) -> list[int]:
    """Propose to cancel or drain the replicas that are not needed.

    Return when each replica that only waits out its idle timeout will be due.
    """
    state, headroom, later_ms = forecast.state, forecast.now.headroom.copy(), []
    planned, in_the_way = _make_way(forecast)
    needed = awaited | {
        nodes.id for nodes in forecast.floors.plan.planned_nodes if nodes.assignments
    }
    # A move keeps the nodes that its work is to go to, and lets go of its own.
    for move in state.moves.values():
        ids = [*move.node_ids, *move.instance_ids, *(each.target_id for each in move.destinations)]
        needed.update(node.id if (node := state.target_node(id)) else id for id in ids)
    for replica in sorted(
        forecast.unused_replicas, key=lambda r: r[0].replica_id not in in_the_way
    ):
        id, name = replica[0].replica_id, replica[0].node_type.name
        if id in planned or not headroom.may_lose(name, len(replica)):
            continue
        idle_ms = idle_since_ms(state, replica)
        if id not in in_the_way:
            if any(planned_id(host) in needed for host in replica):
                continue
            timeout_ms = state.spec.idle_timeout_of(state.spec.types[name])
            if idle_ms is not None and idle_ms + timeout_ms > forecast.now_ms:
                later_ms.append(idle_ms + timeout_ms)
                continue
        headroom.add(name, -len(replica))
        (proposal.cancels if idle_ms is None else proposal.drains).append(id)
    return later_ms


def _awaited(forecast: Forecast) -> set[str]:
    """Return the starting instances whose group still waits, but cannot be completed just now.

    Cancelling them would let a brief task, or one failed launch, undo minutes of start-up.
    """
    blocked = {
        demand.id
        for queue, unassigned in zip(forecast.queues, forecast.now.plan.unassigned, strict=True)
        if unassigned and isinstance(queue.ask, GroupAsk)
        for demand in queue.demands[-unassigned:]
    }
    instances = forecast.state.instances.live
    return {
        nodes.id
        for nodes in forecast.now.plan.planned_nodes
        if nodes.origin is Origin.STARTING and not nodes.assignments
        if any(earmark.demand_id in blocked for earmark in instances[nodes.id].earmarks)
    }


def _make_way(forecast: Forecast) -> tuple[set[str], set[str]]:
    """Sort out the unused replicas that fill a cap which waiting work needs.

    Return the ids of those that the work will use, and of those that must leave for it.
    """
    planned: set[str] = set()
    in_the_way: set[str] = set()
    plan, headroom = forecast.after_leaving
    if any(nodes.assignments for nodes in plan.planned_nodes):
        bought = new_nodes(plan.planned_nodes) - new_nodes(forecast.now.plan.planned_nodes)
        nodes_left = headroom.nodes_left()
        for replica in reversed(forecast.displaced):
            id, name = replica[0].replica_id, replica[0].node_type.name
            if bought[name] > 0:
                bought[name] -= len(replica)
                planned.add(id)
            elif nodes_left >= len(replica):
                nodes_left -= len(replica)
            else:
                in_the_way.add(id)
    bought_again = _bought_again(forecast, in_the_way)
    return planned | bought_again, in_the_way - bought_again


def _bought_again(forecast: Forecast, in_the_way: set[str]) -> set[str]:
    """Return the starting replicas in the way that the next round would only launch again.

    With room under the cap, that round may lay the work out differently. Cancelling these would
    then repeat for ever, and no node would finish starting.
    """
    replicas = [replica for replica in forecast.displaced if replica[0].replica_id in in_the_way]
    starting = [replica for replica in replicas if idle_since_ms(forecast.state, replica) is None]
    if not starting:
        return set()
    next_plan, ids = forecast.now_without(replicas).plan, set()
    bought = new_nodes(next_plan.planned_nodes) - new_nodes(forecast.now.plan.planned_nodes)
    for replica in reversed(starting):
        if bought[name := replica[0].node_type.name] > 0:
            bought[name] -= len(replica)
            ids.add(replica[0].replica_id)
    return ids
