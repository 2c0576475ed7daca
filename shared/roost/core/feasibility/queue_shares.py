"""Finds the BUSY demand whose queue has its share of what other queues wait for (QUEUE_SHARE)."""

from roost.core.feasibility.evidence import BehindOtherQueues, Foreseen, ReasonsById, WaitReason
from roost.core.model.reasons import ReasonCode
from roost.core.plan.forecast import Forecast
from roost.core.state.order import QueueStanding
from roost.core.state.placement import open_nodes
from roost.core.state.usage import cost_of

# A queue, its standing, the resources that it waits for, and a bitmask of nodes that would do.
_Claim = tuple[str, QueueStanding, frozenset[str], int]


def share_reasons(forecast: Forecast, reasons: ReasonsById) -> ReasonsById:
    """Return new reasons for the demands that wait behind other queues."""
    state, shares = forecast.state, forecast.state.shares
    if len({key.queue for key in state.waiting.by_job}) < 2:
        return {}
    index = forecast.fit_index(node.empty for node in open_nodes(state, state.nodes.live))
    claims: dict[_Claim, list[str]] = {}
    for planned in forecast.queues:
        ask, by_queue = planned.ask, dict[str, list[str]]()
        for demand in planned.demands:
            if any(map(finds_no_room, reasons[demand.id])):
                by_queue.setdefault(demand.queue, []).append(demand.id)
        for queue, ids in by_queue.items():
            standing = shares.standing(queue, shares.guaranteed_for(queue, ask))
            claim = queue, standing, frozenset(dict(cost_of(ask))), index.fitting_any(ask.shapes)
            claims.setdefault(claim, []).extend(ids)
    # Claims may differ in their nodes alone, as when work is pinned to each.
    merged: dict[tuple[str, QueueStanding, frozenset[str]], int] = {}
    for claim in claims:
        merged[claim[:3]] = merged.get(claim[:3], 0) | claim[3]
    rivals = [(*rest, nodes) for rest, nodes in merged.items()]
    found: ReasonsById = {}
    for claim, ids in claims.items():
        if others := sorted({other[0] for other in rivals if _is_behind(claim, other)}):
            found |= _reworded(ids, reasons, claim[0], others)
    return found


def finds_no_room(reason: WaitReason) -> bool:
    busy = reason.evidence
    return reason.code is ReasonCode.BUSY and isinstance(busy, Foreseen) and not busy.planned


def _is_behind(claim: _Claim, other: _Claim) -> bool:
    queue, standing, resources, nodes = claim
    has_a_share = standing.has_its_guarantee and standing.share > 0
    competes = other[0] != queue and bool(resources & other[2] and nodes & other[3])
    return has_a_share and competes and other[1] <= standing


def _reworded(ids: list[str], reasons: ReasonsById, queue: str, others: list[str]) -> ReasonsById:
    """Turn these demands' BUSY into QUEUE_SHARE. Those that shared a list of reasons still do."""

    def changed(reason: WaitReason) -> WaitReason:
        if not (finds_no_room(reason) and isinstance(reason.evidence, Foreseen)):
            return reason
        evidence = BehindOtherQueues(reason.evidence, queue, others)
        return reason._replace(code=ReasonCode.QUEUE_SHARE, evidence=evidence)

    distinct = {id(reasons[each]): reasons[each] for each in ids}
    new = {key: list(map(changed, old)) for key, old in distinct.items()}
    return {each: new[id(reasons[each])] for each in ids}
