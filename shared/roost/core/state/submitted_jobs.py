"""Shows a submitted command and the drivers that it starts as one job, as users think of them.

The state keeps a record for each driver, since its work ends when it leaves. Answers show that work
under the submitted job.
"""

from collections.abc import Iterable
from itertools import chain

from roost.core.state.cluster import State
from roost.core.state.demands import Job
from roost.v1 import status_pb2 as v1
from roost.v1.control_plane_pb2 import GetStatusResponse


def whole_job(state: State, job: Job) -> Job:
    """Return the submitted job that started this driver, or else the job itself.

    A driver that outlives its command stands alone, so that it can be seen and cancelled.
    """
    parent = state.jobs.get(job.spec.parent_id) if job.spec.home_id else None
    if parent is None or not parent.spec.command:
        return job
    return parent if parent.id in state.jobs.live or job.id not in state.jobs.live else job


def is_listed(state: State, job: Job) -> bool:
    """True for a job that users see: no deleted one, submitted one's driver, or actor's own."""
    return not (job.deleted or state.actors.get(job.id)) and whole_job(state, job) is job


def job_known_as(state: State, id: str) -> Job | None:
    """Return the job with this id or submission id, unless it is deleted."""
    if job := state.jobs.get(id):
        job = whole_job(state, job)
        return None if job.deleted else job
    jobs = chain(state.jobs.live.values(), reversed(state.jobs.past.values())) if id else ()
    return next((job for job in jobs if job.spec.submission_id == id and not job.deleted), None)


def credit_to_whole_jobs(
    state: State, entries: Iterable[v1.Waiting | v1.Actor | v1.Group | v1.Holder]
) -> None:
    """Replace each id that names a submitted job's driver with that job's id."""
    for entry in entries:
        if (job := state.jobs.get(entry.job_id)) and job.spec.parent_id:
            entry.job_id = whole_job(state, job).id
            # Tasks that lack arguments are listed under their job's id.
            if entry.id == job.id:
                entry.id = entry.job_id


def merge_drivers(state: State, status: GetStatusResponse) -> None:
    """Leave the unlisted jobs out of a status, and show a driver's work as its submitted job's."""
    merged = [
        index
        for index, shown in enumerate(status.jobs)
        if not is_listed(state, state.jobs[shown.id])
    ]
    for index in reversed(merged):
        del status.jobs[index]
    if merged:
        holders = [holder for node in status.nodes for holder in node.holders]
        members = (member for holder in holders for member in holder.members)
        for work in (status.waiting, status.actors, status.groups, holders, members):
            credit_to_whole_jobs(state, work)
