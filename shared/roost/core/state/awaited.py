"""Follows what blocked work waits for.

Raylets report the demands and leases that each blocked lease awaits. Holds and the detection of
deadlocks use this to find the work that must run before a lease can end.
"""

from collections.abc import Iterable

from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Demand
from roost.core.state.nodes import Lease


def awaited_by(state: State, lease_id: int) -> list[Demand | Lease]:
    """Return what a lease awaits directly: demands that need resources, and leases with them."""
    if (awaited := state.awaited.get(lease_id)) is None:
        return []
    demands, lease_ids = [], list(awaited.lease_ids)
    for id in awaited.demand_ids:
        if (demand := state.demand(id)) and demand.unmet:
            demands.append(demand)
        elif actor := state.actors.live.get(id):
            lease_ids += actor.leases
    return [*demands, *(state.leases[id] for id in lease_ids if id in state.leases)]


def all_awaited(state: State, lease_ids: Iterable[int]) -> dict[str, Demand]:
    """Return, by id, the waiting demands that these leases await, directly or through others."""
    found: dict[str, Demand] = {}
    pending = sorted(id for id in lease_ids if id in state.awaited)
    seen = set(pending)
    while pending:
        for each in awaited_by(state, pending.pop()):
            if isinstance(each, Demand):
                found[each.id] = each
                if isinstance(ask := each.ask, Ask) and ask.bundle:
                    found[ask.bundle.group_id] = state.groups.live[ask.bundle.group_id]
            elif each.id not in seen:
                seen.add(each.id)
                pending.append(each.id)
    return {id: demand for id, demand in found.items() if demand.unmet}
