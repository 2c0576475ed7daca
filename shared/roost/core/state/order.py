"""Who goes first. Every comparison of one demand's claim with another's is stated here.

`rank` is the order of service: the state's queues are sorted by it, and the scheduler, the planner
and the list of what waits all follow it. The other functions are the places where policy departs
from it: earmarks, the hold for a demand that was passed, and recalls of task leases. Nothing else
in the core reads a demand's priority or depth to decide an order.
"""

from typing import NamedTuple

from roost.core.fit.resources import UNLIMITED
from roost.core.model.states import GroupState
from roost.core.state.demands import Backlog, Demand, Group, Moment


class Rank(NamedTuple):
    """A demand's position in the order of service. The lowest goes first, and no two are equal."""

    minus_priority: int
    # False for a group that was placed and has to be placed again, which goes before new work.
    is_first_wait: bool
    # Tasks that other tasks have submitted go first, as their parents wait for them.
    minus_depth: int
    age: int


def rank(demand: Demand) -> Rank:
    """Return a demand's position in the order of service."""
    if isinstance(demand, Backlog):
        return Rank(-demand.priority, True, -demand.depth, demand.age)
    was_placed = isinstance(demand, Group) and demand.state is GroupState.RESCHEDULING
    return Rank(-demand.priority, not was_placed, 0, demand.age)


def urgency(demand: Demand) -> int:
    """Return the part of the order that no earmark or hold overrides. The highest goes first."""
    return demand.priority


def is_more_urgent(demand: Demand, other: Demand) -> bool:
    """True if a demand may take what is earmarked or held for the other."""
    return urgency(demand) > urgency(other)


def planning_order(demand: Demand, has_earmarked_nodes: bool) -> tuple[int, bool, Rank]:
    """Return the planner's sort key. Among the equally urgent, a group with nodes goes first."""
    return -urgency(demand), not has_earmarked_nodes, rank(demand)


def job_limit_order(demand: Demand, makes_way: bool, has_hold: bool) -> tuple[bool, bool, Rank]:
    """Return the sort key by which the planner shares out what a job's cap leaves.

    First comes the demand that the hold does not bind, then the claimant, and last the demand that
    `makes_way` for it.
    """
    return makes_way, has_hold, rank(demand)


def hold_order(demand: Demand) -> tuple[int, Moment, Rank]:
    """Return the sort key of the candidates for the hold: most urgent, then longest passed.

    If age came before that, old classes of tasks could hand the one hold round among themselves.
    """
    return -urgency(demand), demand.passed_since, rank(demand)


def makes_way_for(demand: Demand, claimant: Demand) -> bool:
    """True if a demand must keep off what is held, or would be held, for `claimant`."""
    if isinstance(claimant, Backlog) and claimant.leases:
        # The claimant already makes progress, so it can claim more only from less urgent work.
        return is_more_urgent(claimant, demand)
    if isinstance(demand, Backlog):
        # A backlog that is never empty stays the oldest for ever, so its age counts for nothing.
        return not is_more_urgent(demand, claimant)
    return rank(demand) > rank(claimant)


def may_recall_from(demand: Demand, backlog: Backlog) -> bool:
    """True if a waiting demand goes before the next task that would reuse a backlog's lease."""
    # Age alone takes no last lease from one class for another that has some: both must progress.
    if len(backlog.leases) == 1 and isinstance(demand, Backlog) and demand.leases:
        return (urgency(demand), demand.depth) > (urgency(backlog), backlog.depth)
    return rank(demand) < rank_of_next_task(backlog)


def rank_of_next_task(backlog: Backlog) -> Rank:
    """Return the rank of the next task that would reuse one of a backlog's leases.

    If the backlog waits for no further lease, that task counts as younger than any demand.
    """
    return rank(backlog) if backlog.queued else rank(backlog)._replace(age=UNLIMITED)
