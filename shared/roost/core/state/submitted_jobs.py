"""Shows a submitted command and the drivers that it starts as one job, as users think of them.

The state keeps a record for each driver, since its work ends when it leaves. Answers show that work
under the submitted job.
"""

from collections.abc import Iterable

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
    """Leave the drivers of submitted jobs out of a status, and show their work as those jobs'."""
    merged = [
        index
        for index, shown in enumerate(status.jobs)
        if whole_job(state, job := state.jobs[shown.id]) is not job
    ]
    for index in reversed(merged):
        del status.jobs[index]
    if merged:
        holders = [holder for node in status.nodes for holder in node.holders]
        members = (member for holder in holders for member in holder.members)
        for work in (status.waiting, status.actors, status.groups, holders, members):
            credit_to_whole_jobs(state, work)
