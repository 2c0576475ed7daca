"""Starts the tries of submitted jobs that may run again, and refuses the calls of lost tries.

A host runs such a job's command only once `try_started` is logged. A grant to a node that is
already gone, as after a restart of the machine, therefore uses no retry. `schedule.endings` decides
what the loss of a node means for a job.
"""

from roost.core.fold.turn import Turn
from roost.core.model.crash_loops import MAX_JOB_RETRIES
from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Event, TryStarted


def check_retries(retries: int) -> None:
    if not 0 <= retries <= MAX_JOB_RETRIES:
        raise InvalidInput(f"a job's retries must be from 0 to {MAX_JOB_RETRIES:,}, not {retries}")


def check_not_lost(state: State, job_id: str, try_number: int) -> None:
    """Refuse a call from a lost try, whose node may only be cut off. 0 names no try."""
    job = state.jobs.get(job_id)
    if job and 0 < try_number <= job.lost_tries:
        fate = "was stopped or lost" if job.preemptions else "was lost with its node"
        message = f"try {try_number} of job {job.id} {fate}"
        raise Refused(RefusalCode.FAILED_PRECONDITION, message)


def start_tries(turn: Turn) -> None:
    """Start each try whose host is ready, once the processes of the last try are gone."""
    state, turn.trigger_id = turn.state, "scheduler"
    ready = state.leader_local.ready_job_leases
    for lease_id in sorted(ready):
        lease = state.leases.get(lease_id)
        job = state.jobs.live.get(lease.demand_id) if lease else None
        if job and lease_id in job.leases and not job.try_started:
            if any(id in state.leases for id in job.lost_lease_ids):
                continue
            started = TryStarted(id=lease_id, job_id=job.id, try_number=job.tries + 1)
            turn.emit(Event(try_started=started))
        ready.remove(lease_id)
