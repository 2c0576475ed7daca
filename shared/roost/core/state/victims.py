"""Says which running work Roost may stop, and what ends with it.

A *victim* is a lease outside any bundle, or a whole group. Preemption and consolidation choose
victims, and `schedule.preemptions` stops them.
"""

from collections.abc import Iterator

from roost.core.state.cluster import State
from roost.core.state.demands import Demand, Group, Job, LeaseDemand
from roost.core.state.nodes import Lease

Victim = Lease | Group


def victim_with(state: State, id: int | str) -> Victim:
    """Return the lease or group with an id from `state.preemptible` or `state.preemptions`."""
    return state.leases[id] if isinstance(id, int) else state.groups.live[id]


def demand_of(state: State, victim: Victim) -> Demand | None:
    return victim if isinstance(victim, Group) else state.lease_demand(victim.demand_id)


def may_preempt(state: State, victim: Victim) -> bool:
    """True if it is preemptible, is not leaving yet, and so is all that would end with it."""
    if victim.id not in state.preemptible or victim.id in state.preemptions:
        return False
    if isinstance(victim, Group) and (not victim.placed or victim.has_ending_bundles):
        return False
    return all(each.preemptible for each in running_within(state, victim))


def protected_until_ms(state: State, victim: Victim) -> int:
    """Return when its minimum running time ends. A group's counts from its last bundle."""
    parts = victim.placed.values() if isinstance(victim, Group) else [victim]
    return max((each.started_ms for each in parts), default=0) + state.spec.min_runtime_ms


def running_within(state: State, victim: Victim) -> Iterator[Demand]:
    """Yield the other running work that would end with a group, or with a job's command."""
    demand = demand_of(state, victim)
    if isinstance(demand, Group):
        ids = sorted(demand.members)
    elif isinstance(demand, Job):
        jobs = (state.jobs.live[id] for id in (demand.id, *demand.driver_ids))
        ids = sorted(id for job in jobs for id in job.owned)
    else:
        return
    for each in map(state.demand, ids):
        if isinstance(each, LeaseDemand) and each.leases:
            yield each
        elif isinstance(each, Group) and each.placed:
            yield each
            yield from running_within(state, each)


def leases_inside(group: Group) -> list[int]:
    return sorted(id for reservation in group.placed.values() for id in reservation.leases)
