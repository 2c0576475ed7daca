"""Limits how much demand one job may have waiting, so that a runaway loop cannot swamp the GCS."""

from roost.core.fold.turn import Turn
from roost.core.model.errors import RefusalCode, Refused
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Demand

# The most actors, groups and task classes. A class counts once, however many tasks it has.
MAX_PENDING = 100_000


def check_demand_limit(turn: Turn, job_id: str) -> None:
    """Raise `Refused` if a job already has the most waiting demands that it may.

    What no job owns shares one allowance, under the empty id.
    """
    state = turn.state
    if job_id:
        live = len(state.jobs.live[job_id].owned)
    else:
        live = len(state.jobs.live) + len(state.groups.live)
    if live < MAX_PENDING:
        return
    # The demands that do not wait are counted once a turn, or a flood of refused calls would
    # stall the leader.
    if job_id not in turn.not_waiting:
        turn.not_waiting[job_id] = live - sum(map(_waits, _demands_of(state, job_id)))
    if live - turn.not_waiting[job_id] >= MAX_PENDING:
        what = (
            f"actors, groups and classes of task of job {job_id}"
            if job_id
            else "submitted jobs, detached actors and detached groups"
        )
        raise Refused(
            RefusalCode.RESOURCE_EXHAUSTED,
            f"{MAX_PENDING:,} {what} are waiting already, which is the limit: let some start, or "
            "end them. `roost why` says why they wait",
        )


def _demands_of(state: State, job_id: str) -> list[Demand | None]:
    if job_id:
        return [state.demand(id) for id in state.jobs.live[job_id].owned]
    # A detached actor has a job of its own with the same id, and `state.demand` finds the actor.
    return [
        *map(state.demand, state.jobs.live),
        *(g for g in state.groups.live.values() if not g.job_id),
    ]


def _waits(demand: Demand | None) -> bool:
    if isinstance(demand, Actor) and demand.awaits_inputs:
        return True
    return demand is not None and demand.unmet > 0
