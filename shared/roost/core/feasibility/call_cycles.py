"""Finds the running work that waits, in the end, for itself.

No resource would end such a deadlock, as everything in it has its lease. An actor that gets the
result of a call to itself is the shortest example.
"""

from collections import defaultdict

from roost.core.state.awaited import awaited_by
from roost.core.state.cluster import State
from roost.core.state.nodes import Lease

# By the id of each lease that is in a cycle or waits behind one: one such lease that it waits for.
Cycles = dict[int, int]


def call_cycles(state: State) -> Cycles:
    """Return the leases that wait with no timeout, less all those that could still wake."""
    stalled = {id for id, awaited in state.awaited.items() if awaited.untimed}
    blockers: dict[int, set[int]] = {}
    waiters: defaultdict[int, list[int]] = defaultdict(list)
    for id in stalled:
        leases = (each for each in awaited_by(state, id) if isinstance(each, Lease))
        blockers[id] = {lease.id for lease in leases if lease.id in stalled}
        for blocker in blockers[id]:
            waiters[blocker].append(id)
    could_wake = [id for id, awaited_ids in blockers.items() if not awaited_ids]
    while could_wake:
        id = could_wake.pop()
        for waiter in waiters[id]:
            blockers[waiter].remove(id)
            if not blockers[waiter]:
                could_wake.append(waiter)
    return {id: min(awaited_ids) for id, awaited_ids in sorted(blockers.items()) if awaited_ids}
