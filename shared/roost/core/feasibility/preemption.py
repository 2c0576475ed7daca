"""Gives the reasons that preemption adds: PREEMPTING, GUARANTEE_BLOCKED and GAVE_WAY."""

from roost.core.feasibility.evidence import (
    BlockedGuarantee,
    GaveWay,
    ReasonsById,
    VictimsLeaving,
    WaitReason,
)
from roost.core.feasibility.queue_shares import finds_no_room
from roost.core.fit.group_search import Placed
from roost.core.fit.resources import FreeResources, copies
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Demand, GroupAsk
from roost.core.state.nodes import Node
from roost.core.state.order import may_preempt_class
from roost.core.state.placement import open_nodes, search_on
from roost.core.state.victims import (
    Borrowed,
    Victim,
    demand_of,
    holders_on,
    is_leaving,
    lost_with,
    may_preempt,
    places_of,
)

# The most asks that are checked for a blocked guarantee, as each may take a look at every lease.
_MAX_CHECKS = 8


def preempting(state: State, reasons: ReasonsById) -> ReasonsById:
    """Return the reasons of the demands with nominations, whose other reasons leave those out."""
    code, found = ReasonCode.PREEMPTING, {}
    for demand in filter(None, map(state.demand, state.nominations)):
        times = len(state.nominations[demand.id])
        first = WaitReason(code, code.outlook, times, VictimsLeaving(demand))
        found[demand.id] = [first, *reasons.get(demand.id, ())]
    return found


def gave_way(state: State, reasons: ReasonsById) -> ReasonsById:
    """Return new reasons for preempted demand. Only a wait for other work changes its code."""
    found: ReasonsById = {}
    for queue in state.queues.values():
        for demand in queue:
            if demand.gave_way and demand.id in reasons:
                first, *rest = reasons[demand.id]
                code = ReasonCode.GAVE_WAY if first.outlook is Outlook.QUEUED else first.code
                evidence = GaveWay(demand.gave_way, first)
                found[demand.id] = [first._replace(code=code, evidence=evidence), *rest]
    return found


def blocked_guarantees(state: State, reasons: ReasonsById) -> ReasonsById:
    """Return new reasons for BUSY demand whose guarantee is lent to work that may not stop."""
    if not any(queue.guaranteed for queue in state.spec.queues):
        return {}
    found: ReasonsById = {}
    checked: dict[tuple[Ask | GroupAsk, str, int], list[Victim]] = {}
    for share_key, by_ask in state.waiting.by_job.items():
        for ask, demands in by_ask.items():
            if not state.shares.is_within_guarantee(share_key.queue, ask):
                continue
            for demand in (each for each in demands if finds_no_room(reasons[each.id][0])):
                key = ask, demand.queue, demand.priority
                if key not in checked and len(checked) < _MAX_CHECKS:
                    checked[key] = _Borrowers(state, demand).blockers()
                if blockers := checked.get(key):
                    busy, *rest = reasons[demand.id]
                    evidence = BlockedGuarantee(busy, ask, demand.queue, blockers)
                    blocked = busy._replace(code=ReasonCode.GUARANTEE_BLOCKED, evidence=evidence)
                    found[demand.id] = [blocked, *rest]
    return found


class _Borrowers:
    """The work that stands between one demand and its queue's guarantee."""

    def __init__(self, state: State, demand: Demand) -> None:
        self._state, self._demand = state, demand
        self._shapes = set(demand.ask.shapes)
        self._wanted = {name for shape in self._shapes for name, _ in shape.amounts}

    def blockers(self) -> list[Victim]:
        """Return borrowed work that may not be stopped, if the demand fits only without that."""
        state, ask = self._state, self._demand.ask
        nodes: list[Node] = []
        at_best: list[FreeResources] = []
        if_all_went: list[FreeResources] = []
        staying: list[list[Victim]] = []
        for node in open_nodes(state, state.nodes.live):
            if not any(copies(node.empty, shape) for shape in self._shapes):
                continue
            willing, unwilling = self._on(node)
            nodes.append(node)
            at_best.append(_free_without(node, willing))
            if_all_went.append(_free_without(node, [*willing, *unwilling]))
            staying.append(unwilling)
            # With nothing to preempt, the first node that would do settles it.
            is_enough = isinstance(ask, Ask) and copies(if_all_went[-1], ask.to_place)
            if is_enough and not state.preemptible:
                break
        if not any(staying) or isinstance(search_on(ask, nodes, at_best), Placed):
            return []
        if not isinstance(found := search_on(ask, nodes, if_all_went), Placed):
            return []
        return list({x.id: x for at, _ in found.locations for x in staying[at]}.values())

    def _on(self, node: Node) -> tuple[list[Victim], list[Victim]]:
        """Return the work on a node that may go for the demand, and borrowed work that may not."""
        state, own = self._state, self._demand.queue
        willing, unwilling = list[Victim](), list[Victim]()
        for victim in holders_on(state, [node]):
            holder, amounts = demand_of(state, victim), lost_with(state, victim)
            queue = victim.share_key.queue
            if holder is None or is_leaving(state, victim):
                willing.append(victim)
            elif self._wanted.isdisjoint(amounts):
                continue
            elif queue == own:
                is_lower = may_preempt_class(self._demand, True, queue, holder.priority)
                willing += [victim] if is_lower and may_preempt(state, victim) else []
            elif Borrowed(state, in_part=True).take(victim):
                (willing if may_preempt(state, victim) else unwilling).append(victim)
        return willing, unwilling


def _free_without(node: Node, victims: list[Victim]) -> FreeResources:
    free = node.resources.copy()
    for node_id, allocation in (place for victim in victims for place in places_of(victim)):
        if node_id == node.id:
            free.give(allocation)
    return free
