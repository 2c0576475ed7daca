"""Estimates what could be saved if the work that keeps nodes were preemptible, for the status.

It is one greedy plan on shapes and counts, as a what-if for each lease would be too slow for that.
"""

from collections import Counter

from roost.core.consolidation.survey import requested_nodes, type_of
from roost.core.consolidation.work import Mobility, live_demand, mobility, work_on
from roost.core.plan.caps import Headroom, node_cost
from roost.core.plan.packing import plan_greedily
from roost.core.plan.problem import Origin, PlannedNodes, Problem, Request, new_nodes
from roost.core.schedule.drains import hosts_of
from roost.core.state.cluster import SavingEstimate, State
from roost.core.state.demands import Ask, Group, GroupAsk
from roost.core.state.nodes import Node

# In a larger cluster than this, an estimate is used again for a time.
_MANY_NODES = 100
_KEPT_MS = 30_000


def could_save(state: State, now_ms: int) -> SavingEstimate:
    last = state.saving_estimate
    if last is None or len(state.nodes.live) <= _MANY_NODES or now_ms - last.time_ms > _KEPT_MS:
        last = state.saving_estimate = SavingEstimate(now_ms, *_estimate(state, now_ms))
    return last


def _estimate(state: State, now_ms: int) -> tuple[int, int]:
    """Return the money in an hour, in millionths, and the number of nodes."""
    spec, headroom = state.spec, Headroom.of(state)
    if not (kept := _kept_by_unwilling_work(state, now_ms, headroom)):
        return 0, 0
    asks = Counter[Ask | GroupAsk]()
    for work in work_on(state, kept.values()):
        if not isinstance(work, Group):
            asks[live_demand(state, work).ask._replace(accounts=())] += 1
        else:
            places = {position: each.node_id for position, each in work.placed.items()}
            bundles = tuple(work.bundles[at] for at, id in places.items() if id in kept)
            others = tuple(id for id in places.values() if id not in kept)
            asks[GroupAsk(bundles, work.strategy, others)] += 1
    staying = [
        PlannedNodes(Origin.RUNNING, node.info.node_type, node.resources, id)
        for id, node in state.nodes.live.items()
        if id not in kept and not node.drain and not state.move_of(node)
        if not (node.could_leave and headroom.may_lose(node.info.node_type, 1))
    ]
    # Devices sort before CPU in reverse, so the work that is hardest to fit goes first.
    order = sorted(asks, key=lambda ask: ask.shapes[0].amounts[::-1], reverse=True)
    requests = [Request(ask, asks[ask]) for ask in order]
    plan = plan_greedily(Problem(staying, headroom.launch_budget(spec.node_types), requests))
    bought = new_nodes(plan.planned_nodes)
    cost = sum(node_cost(spec, type_of(state, node)) for node in kept.values())
    saving = cost - sum(node_cost(spec, spec.types[name]) * n for name, n in bought.items())
    if any(plan.unassigned) or saving <= 0:
        return 0, 0
    return saving if spec.is_priced else 0, max(len(kept) - bought.total(), 0)


def _kept_by_unwilling_work(state: State, now_ms: int, headroom: Headroom) -> dict[str, Node]:
    """Return the nodes that would move if their work were preemptible, and count them as gone."""
    kept: dict[str, Node] = {}
    seen = requested_nodes(state, now_ms)
    for node in reversed(state.nodes.live.values()):
        if not node.info.instance_id or node.drain or not node.in_use:
            continue
        hosts, name = hosts_of(state, node), node.info.node_type
        if any(x.id in seen or x.drivers or x.backlogs for x in hosts):
            continue
        seen.update(host.id for host in hosts)
        if headroom.may_lose(name, len(hosts)):
            kinds = {mobility(state, each) for each in work_on(state, hosts)}
            if {each for each in kinds if not each.can_move} == {Mobility.NOT_PREEMPTIBLE}:
                headroom.add(name, -len(hosts))
                kept.update((host.id, host) for host in hosts)
    return kept
