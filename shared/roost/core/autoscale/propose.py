"""The autoscaler's decision: which launches, cancellations and drains to propose."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from roost.core.feasibility.impossible import ImpossibilityCheck
from roost.core.plan.caps import Pace
from roost.core.plan.earmarks import Earmarker, Intent
from roost.core.plan.forecast import Forecast, idle_since_ms, lot_id
from roost.core.plan.inputs import admitted, present
from roost.core.plan.planner import plan_cheapest
from roost.core.plan.problem import Origin, new_nodes
from roost.core.state.cluster import State
from roost.core.state.demands import GroupAsk
from roost.internal.reports_pb2 import Launch, Proposal, Purpose

# Bounds one report. The rest follows in the next round, which these launches set off.
MAX_LAUNCHES_PROPOSED = 2000


class ScalingDecision(NamedTuple):
    """`proposal` is None if all is well. Unless an event comes first, plan again at `again_ms`.

    `intents` is the part of the plan that the pace held back. Pass it to the next round, which then
    carries that plan on. Losing it costs only a new plan.
    """

    proposal: Proposal | None
    again_ms: int | None
    intents: list[Intent]


def propose(state: State, now_ms: int, intents: Sequence[Intent] = ()) -> ScalingDecision:
    start = present(state, admitted(state, ImpossibilityCheck(state).is_possible))
    forecast = Forecast(state, now_ms, start, plan_cheapest, intents)
    proposal = Proposal(sequence=state.sequence)
    awaited = _awaited(forecast)
    later = _add_launches(proposal, state, _add_purposes(proposal, forecast, awaited))
    times = _add_departures(proposal, forecast, awaited)
    times += [b.retry_at_ms for b in state.back_offs.values() if b.retry_at_ms > now_ms]
    proposal.deferred_groups.extend(sorted(_deferred(state, proposal, later)))
    changes = proposal.launches or proposal.purposes or proposal.cancels or proposal.drains
    news = changes or set(proposal.deferred_groups) != state.deferred
    return ScalingDecision(proposal if news else None, min(times, default=None), later)


def _add_purposes(proposal: Proposal, forecast: Forecast, awaited: set[str]) -> list[Intent]:
    """Earmark the starting nodes anew, and return the nodes to launch."""
    lots, earmarker, wanted = forecast.now.plan.lots, Earmarker(forecast.lines), []
    instances = forecast.state.instances.live
    open_to_change = {lot.id for lot in lots if lot.origin is Origin.STARTING} - awaited
    for lot in lots:
        for intent in earmarker.intents(lot):
            if lot.origin is Origin.NEW:
                wanted.append(intent)
            elif lot.id in open_to_change and intent.earmarks != instances[lot.id].earmarks:
                proposal.purposes.append(Purpose(instance_id=lot.id, earmarks=intent.earmarks))
    # A floor must not take the places that are being cleared for waiting work.
    if not any(lot.seats for lot in forecast.after_leaving.plan.lots):
        for_floors = new_nodes(forecast.floors.plan.lots) - new_nodes(lots)
        wanted += [Intent(name, nodes, []) for name, nodes in for_floors.items()]
    return wanted


def _add_launches(proposal: Proposal, state: State, wanted: list[Intent]) -> list[Intent]:
    """Launch in order, as far as the pace allows, and return the rest."""
    pace, rest = Pace.of(state), deque(wanted)
    gathering: dict[str, list[Intent]] = {}
    while rest and len(proposal.launches) < MAX_LAUNCHES_PROPOSED:
        name, nodes, earmarks = rest[0]
        hosts, replica = state.spec.types[name].hosts, gathering.setdefault(name, [])
        if len(replica) + 1 == hosts and not pace.allows(name, hosts):
            break
        replica.append(rest.popleft()._replace(nodes=1))
        if nodes > 1:
            rest.appendleft(Intent(name, nodes - 1, earmarks))
        if len(replica) == hosts:
            pace.add(name, hosts)
            purposes = [Purpose(earmarks=host.earmarks) for host in gathering.pop(name)]
            proposal.launches.append(Launch(node_type=name, hosts=purposes))
    return [*(host for replica in gathering.values() for host in replica), *rest]


def _deferred(state: State, proposal: Proposal, later: list[Intent]) -> set[str]:
    purposes = [
        *proposal.purposes,
        *(host for launch in proposal.launches for host in launch.hosts),
    ]
    begun = {earmark.demand_id for purpose in purposes for earmark in purpose.earmarks}
    groups = {e.demand_id for intent in later for e in intent.earmarks if e.bundles}
    return groups & (begun | state.gathering.keys())


def _add_departures(proposal: Proposal, forecast: Forecast, awaited: set[str]) -> list[int]:
    """Returns when each replica that is only waiting out its idle timeout will be due."""
    state, headroom, later_ms = forecast.state, forecast.now.headroom.copy(), []
    planned, in_the_way = _make_way(forecast)
    needed = awaited | {lot.id for lot in forecast.floors.plan.lots if lot.seats}
    for replica in sorted(forecast.spare, key=lambda r: r[0].replica_id not in in_the_way):
        id, name = replica[0].replica_id, replica[0].node_type.name
        if id in planned or not headroom.may_lose(name, len(replica)):
            continue
        idle_ms = idle_since_ms(state, replica)
        if id not in in_the_way:
            if any(lot_id(host) in needed for host in replica):
                continue
            timeout_ms = state.spec.idle_timeout_of(state.spec.types[name])
            if idle_ms is not None and idle_ms + timeout_ms > forecast.now_ms:
                later_ms.append(idle_ms + timeout_ms)
                continue
        headroom.add(name, -len(replica))
        (proposal.cancels if idle_ms is None else proposal.drains).append(id)
    return later_ms


def _awaited(forecast: Forecast) -> set[str]:
    """Starting instances whose group cannot be completed just now, but still waits.

    Cancelling them would let a brief task, or one failed launch, undo minutes of start-up.
    """
    blocked = {
        demand.id
        for line, unseated in zip(forecast.lines, forecast.now.plan.unseated, strict=True)
        if unseated and isinstance(line.ask, GroupAsk)
        for demand in line.demands[-unseated:]
    }
    instances = forecast.state.instances.live
    return {
        lot.id
        for lot in forecast.now.plan.lots
        if lot.origin is Origin.STARTING and not lot.seats
        if any(earmark.demand_id in blocked for earmark in instances[lot.id].earmarks)
    }


def _make_way(forecast: Forecast) -> tuple[set[str], set[str]]:
    """Where spare replicas fill a cap: those that waiting work will use, and those that must go."""
    planned: set[str] = set()
    in_the_way: set[str] = set()
    plan, headroom = forecast.after_leaving
    if any(lot.seats for lot in plan.lots):
        bought = new_nodes(plan.lots) - new_nodes(forecast.now.plan.lots)
        places = headroom.nodes_left()
        for replica in reversed(forecast.displaced):
            id, name = replica[0].replica_id, replica[0].node_type.name
            if bought[name] > 0:
                bought[name] -= len(replica)
                planned.add(id)
            elif places >= len(replica):
                places -= len(replica)
            else:
                in_the_way.add(id)
    return planned, in_the_way
