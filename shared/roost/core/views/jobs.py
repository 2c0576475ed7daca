"""Shows jobs in more detail than the status does, for `GetJob` and `ListJobs`."""

from collections.abc import Iterator, Sequence

from roost.core.model.causes import has_code
from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.states import JobState
from roost.core.state.cluster import State
from roost.core.state.demands import Job
from roost.core.state.submitted_jobs import is_listed, job_known_as
from roost.core.views import status as views
from roost.core.views.answers import StateReader
from roost.internal.causes_pb2 import Cause
from roost.v1.control_plane_pb2 import JobDetails, ListJobsResponse
from roost.v1.status_pb2 import Waiting

_MAX_LISTED = 10_000
_MAX_LIST_BYTES = 32 * 2**20


def job_details(reader: StateReader, id: str) -> JobDetails:
    """Return the job with this id or submission id, or raise `Refused`."""
    if (job := job_known_as(reader.state, id)) is None:
        raise Refused(RefusalCode.NOT_FOUND, f"there is no job {id!r}")
    return next(_details(reader, [job]))


def job_list(reader: StateReader) -> ListJobsResponse:
    """Return the newest jobs, as many as fit in a message."""
    state = reader.state
    kept = (*state.jobs.live.values(), *state.jobs.past.values())
    jobs = sorted((job for job in kept if is_listed(state, job)), key=lambda job: -job.sequence)
    shown, total_bytes = ListJobsResponse(), 0
    for details in _details(reader, jobs[:_MAX_LISTED]):
        if (total_bytes := total_bytes + details.ByteSize()) > _MAX_LIST_BYTES:
            break
        shown.jobs.append(details)
    shown.omitted = len(jobs) - len(shown.jobs)
    return shown


def _details(reader: StateReader, jobs: Sequence[Job]) -> Iterator[JobDetails]:
    waits: dict[str, list[Waiting]] = {}
    for entry in reader.why_not_started(jobs):
        waits.setdefault(entry.id, []).append(entry)
    offset_ms = reader.state.clock_offset_ms
    for job in jobs:
        yield JobDetails(
            job=views.job(job, reader.now_ms),
            submission_id=job.spec.submission_id,
            runtime_env_json=job.spec.runtime_env_json,
            started_ms=job.created_ms + offset_ms,
            ended_ms=None if job.ended_ms is None else job.ended_ms + offset_ms,
            waiting=waits.get(job.id),
            preparing=_is_preparing(reader.state, job),
            environment_failed=has_code(job.cause, Cause.ENVIRONMENT_FAILED_ON_NODE),
        )


def _is_preparing(state: State, job: Job) -> bool:
    """True if the job's host sets up its environment, or has yet to say whether it must."""
    if job.state is not JobState.RUNNING or not job.spec.runtime_env_json:
        return False
    return any(
        id in state.preparing or not state.leader_local.of(state.leases[id]).id for id in job.leases
    )
