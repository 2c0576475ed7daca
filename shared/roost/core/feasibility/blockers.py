"""Finds what a running task, method or constructor is blocked on.

Work that waits for such a lease can be no better off than the lease is. The logged reasons are
enough to tell, so nothing is planned here.
"""

from typing import NamedTuple

from roost.core.model.reasons import Outlook
from roost.core.model.states import ActorState
from roost.core.state.awaited import all_awaited, awaited_by
from roost.core.state.cluster import State
from roost.core.state.demands import Demand
from roost.core.state.nodes import Lease
from roost.internal.events_pb2 import LoggedReason

_MAX_LEASES_FOLLOWED = 1000


class BlockedOnItself(NamedTuple):
    """A lease that waits for a call to its own actor, perhaps with a timeout."""

    lease_id: int


class BlockedOnDemand(NamedTuple):
    """The waiting demand with the worst outlook, of all that a lease needs to have run."""

    demand: Demand
    reason: LoggedReason
    # The lease waits with no timeout, and the demand will not run unless someone acts.
    is_stuck: bool


Blocker = BlockedOnItself | BlockedOnDemand


def blocker_of(state: State, lease_id: int) -> Blocker | None:
    """Return what a lease waits for, or None if that is nothing with a logged reason."""
    if lease_id not in state.awaited:
        return None
    if _waits_for_itself(state, lease_id):
        return BlockedOnItself(lease_id)
    demands = all_awaited(state, [lease_id]).values()
    found = [(demand, reason) for demand in demands for reason in demand.reasons]
    if not found:
        return None
    worst_first = list(Outlook)
    demand, reason = min(found, key=lambda pair: worst_first.index(Outlook(pair[1].outlook)))
    cannot_run = reason.outlook in (Outlook.NEVER, Outlook.STUCK)
    return BlockedOnDemand(demand, reason, state.awaited[lease_id].untimed and cannot_run)


def outlook_behind(blocker: Blocker | None, otherwise: Outlook) -> Outlook:
    """Return the outlook of work that waits for a lease with this blocker."""
    if isinstance(blocker, BlockedOnDemand) and blocker.is_stuck:
        return Outlook.STUCK
    return otherwise


def is_in_constructor(state: State, lease_id: int) -> bool:
    actor = state.actors.live.get(state.leases[lease_id].demand_id)
    return actor is not None and actor.state is ActorState.STARTING


def _waits_for_itself(state: State, lease_id: int) -> bool:
    pending, seen = [lease_id], set[int]()
    while pending and len(seen) < _MAX_LEASES_FOLLOWED and lease_id not in seen:
        found = {each.id for each in awaited_by(state, pending.pop()) if isinstance(each, Lease)}
        pending += found - seen
        seen |= found
    return lease_id in seen
