"""Says who pays for what a demand holds: its job as users think of it, or else detached work."""

from typing import NamedTuple

from roost.core.model.states import DemandKind
from roost.core.state.cluster import State
from roost.core.state.demands import Demand

DETACHED = "detached"


class Payer(NamedTuple):
    """A job, or detached work. That has no id, as all of one name is one payer."""

    kind: str
    name: str
    id: str = ""


# For a revoked lease whose backlog had ended, in a snapshot of format 1.
_FORGOTTEN = Payer(DemandKind.TASK, "(ended tasks)")


def payer_of(state: State, demand_id: str, job_id: str = "") -> Payer:
    """Return who pays for the leases or bundles of a demand, which may have ended.

    The job with `job_id` pays if the demand has left no record, as a backlog leaves none.
    """
    demand = state.demand(demand_id) or state.actors.get(demand_id) or state.jobs.get(demand_id)
    demand = demand or state.groups.get(demand_id) or state.jobs.get(job_id)
    if demand is None:
        return _FORGOTTEN
    if not demand.job_id:
        return _detached(demand)
    # A detached actor is the job of all that it creates.
    if actor := state.actors.get(demand.job_id):
        return _detached(actor)
    if (job := state.jobs.get(demand.job_id)) is None:
        return _FORGOTTEN
    # Unlike the status, the bill keeps a driver with its command even if it outlives that.
    parent = state.jobs.get(job.spec.parent_id) if job.spec.home_id else None
    if parent and parent.spec.command:
        job = parent
    return Payer(DemandKind.JOB, job.name or job.id[:8], job.id)


def _detached(demand: Demand) -> Payer:
    """Return the payer for a detached actor or group, which is named up to any `#`.

    So the replicas of a Serve deployment and their groups, as in `shop/Model#replica-3f`, are one.
    """
    return Payer(DETACHED, demand.name.partition("#")[0] or demand.title)
