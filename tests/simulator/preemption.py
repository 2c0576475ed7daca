"""Checks preemption by brute force: who is stopped, and that none is spared who should go."""

from collections import Counter
from itertools import combinations

from roost.core.state.demands import Group
from roost.internal.causes_pb2 import Cause
from tests.simulator import capacity
from tests.simulator.capacity import Request

_MOST_VICTIMS = 3


class Warnings:
    """Follows the log's warnings, and checks each warning and each stop."""

    def __init__(self):
        self._warned = set()

    def check(self, state, events, now_ms):
        for event in events:
            if event.HasField("preemption_started"):
                started = event.preemption_started
                self._warned.add(id := started.group_id or started.id)
                assert started.deadline_ms == now_ms + state.spec.preemption_grace_ms
                if victim := state.leases.get(id) or state.groups.live.get(id):
                    _check_victim(state, victim, started.cause.behind, now_ms)
            elif event.group_yielded.cause.code == Cause.GAVE_WAY:
                assert event.group_yielded.id in self._warned, "a group gave way unwarned"
            elif event.lease_revoked.cause.code == Cause.GAVE_WAY:
                assert event.lease_revoked.id in self._warned, "a lease gave way unwarned"


def _check_victim(state, victim, why, now_ms):
    if (demand := _demand_of(state, victim)) is None:
        return
    assert demand.preemptible, f"{demand.id} was stopped, and is not preemptible"
    if victim.id not in state.preemptions or getattr(victim, "bundle", None):
        return
    assert _is_willing(state, victim), f"{demand.id} was stopped, with work that is not preemptible"
    parts = victim.placed.values() if isinstance(victim, Group) else [victim]
    ran_ms = now_ms - max(each.started_ms for each in parts)
    assert ran_ms >= state.spec.min_runtime_ms, f"{demand.id} was stopped after {ran_ms} ms"
    if why.code == Cause.FOR_PRIORITY and (waiter := state.demand(why.subject.id)):
        assert waiter.queue == demand.queue
        assert waiter.priority > demand.priority, f"{demand.id} gave way to no higher priority"
    elif why.code == Cause.FOR_GUARANTEE and not state.nominations.keys() - {why.subject.id}:
        gone = [
            x for x in _work(state) if state.preemptions.get(x.id) == state.preemptions[victim.id]
        ]
        assert _were_borrowed(state, gone, max), f"{demand.queue} lost what it is guaranteed"


def check_none_would_serve(state, demand):
    """Check that no few victims would let a demand run that has a right to them."""
    if state.awaited:
        return
    # What ends with a job's command is left to the transcripts.
    pool = [x for x in _work(state) if x.kind != "job" and _is_willing(state, x)]
    pool = [x for x in pool if x is not demand and _has_a_right(state, demand, x)]
    if not (pool and runs_beside(state, demand, *staying(state, pool))):
        return
    for size in range(1, _MOST_VICTIMS + 1):
        for victims in combinations(pool, size):
            borrowed = [x for x in victims if x.share_key.queue != demand.queue]
            serves = _were_borrowed(state, borrowed, min) and runs_beside(
                state, demand, *staying(state, victims)
            )
            assert not serves, f"{demand.id} waits, and could preempt {[x.id for x in victims]}"


def is_blocked(state, demand):
    """True if a guarantee covers the demand, and other queues' unwilling work is in its way."""
    theirs = [x for x in _work(state) if _has_a_right(state, demand, x)]
    lent = [x for x in theirs if x.share_key.queue != demand.queue and not _is_willing(state, x)]
    return bool(lent) and capacity.fits_beside(state, Request.of(demand), *staying(state, theirs))


def staying(state, victims=()):
    """Return the leases and the groups that are left once these and all that is leaving go."""
    gone = {*state.preemptions, *(x.id for x in victims)}
    leases = [x for x in state.leases.values() if x.id not in gone and x.state != "REVOKED"]
    groups = state.groups.live.values()
    return leases, [x for x in groups if x.id not in gone and not x.has_ending_bundles]


def runs_beside(state, demand, leases, groups):
    leases = [x for x in leases if not x.bundle or x.bundle.group_id in {g.id for g in groups}]
    is_capped = capacity.cap_shortfall(state, demand, capacity.cost(demand), leases, groups)
    return not is_capped and capacity.fits_beside(state, Request.of(demand), leases, groups)


def _work(state):
    leases = [x for x in state.leases.values() if not x.bundle]
    return leases + [x for x in state.groups.live.values() if x.placed]


def _demand_of(state, victim):
    return victim if isinstance(victim, Group) else state.lease_demand(victim.demand_id)


def _is_willing(state, victim):
    """True if the victim is preemptible, and so is all running work that would end with it."""
    if not ((demand := _demand_of(state, victim)) and demand.preemptible):
        return False
    if isinstance(victim, Group):
        within = [x for x in state.leases.values() if x.bundle and x.bundle.group_id == victim.id]
    elif victim.kind == "job":
        owned = (state.jobs.live[id].owned for id in (demand.id, *demand.driver_ids))
        ids = set().union(*owned)
        within = [x for x in _work(state) if getattr(x, "demand_id", x.id) in ids]
    else:
        return True
    live = (x for x in within if isinstance(x, Group) or x.state != "REVOKED")
    return all(_is_willing(state, x) for x in live if _demand_of(state, x))


def _has_a_right(state, demand, victim):
    if victim.share_key.queue == demand.queue:
        holder = _demand_of(state, victim)
        return holder is None or holder.priority < demand.priority
    guaranteed, cost = state.spec.queue(demand.queue).guaranteed, capacity.cost(demand)
    held = _held(demand.queue, _work(state))
    claimed = cost.keys() & {*guaranteed, "GPU"}
    return bool(claimed) and all(held[n] + cost[n] <= guaranteed.get(n, 0) for n in claimed)


def _were_borrowed(state, victims, last):
    """True if each queue is above its guarantee until its `last` victim goes.

    That is `max` for its largest. With `min` it holds in whatever order they go.
    """
    for queue in {x.share_key.queue for x in victims}:
        guaranteed = state.spec.queue(queue).guaranteed
        held, lost = _held(queue, _work(state)), _held(queue, victims)
        names = lost.keys() & guaranteed.keys()
        met = [name for name in names if held[name] >= guaranteed[name]]
        sizes = [_held(queue, [x]) for x in victims]
        before_last = {n: held[n] - lost[n] + last(x[n] for x in sizes if x[n]) for n in met}
        if names and not (met and all(before_last[n] > guaranteed[n] for n in met)):
            return False
    return True


def _held(queue, work) -> Counter:
    groups = [x for x in work if isinstance(x, Group)]
    return capacity.held_by(queue, [x for x in work if not isinstance(x, Group)], groups)
