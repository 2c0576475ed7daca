"""Shows a job as Ray's Jobs API and state API do. The dashboard and `util.state` call it."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from roost.config.job_environment import SHELL
from roost.core.model.states import JobState
from roost.v1 import control_plane_pb2 as api

_STATUS_OF = {
    JobState.CANCELLED: "STOPPED",
    JobState.ENDED: "SUCCEEDED",
}


def job_info(details: api.JobDetails) -> dict[str, Any]:
    """Return a job as Ray's `JobDetails` has it."""
    job, error_type = details.job, None
    if details.environment_failed:
        error_type = "RUNTIME_ENV_SETUP_FAILURE"
    elif job.state == JobState.FAILED and job.command:
        has_exited = job.HasField("exit_code")
        error_type = "JOB_ENTRYPOINT_COMMAND_ERROR" if has_exited else "JOB_SUPERVISOR_ACTOR_DIED"
    has_exit_code = job.HasField("exit_code") and not details.environment_failed
    state = JobState.PENDING if details.preparing else JobState(job.state)
    return {
        "type": "SUBMISSION" if job.command else "DRIVER",
        "job_id": job.id,
        "submission_id": (details.submission_id or job.id) if job.command else None,
        "status": _STATUS_OF.get(state, state.value),
        "entrypoint": _entrypoint(job.command) or job.name,
        "message": _message(details),
        "error_type": error_type,
        "start_time": details.started_ms,
        "end_time": details.ended_ms if details.HasField("ended_ms") else None,
        "metadata": dict(job.metadata),
        "runtime_env": json.loads(details.runtime_env_json or "{}"),
        "driver_node_id": job.node_id or None,
        "driver_exit_code": job.exit_code if has_exit_code else None,
        "driver_info": None,
        "driver_agent_http_address": None,
    }


def _entrypoint(command: Sequence[str]) -> str:
    return command[-1] if tuple(command[:-1]) == SHELL else shlex.join(command)


def _message(details: api.JobDetails) -> str:
    """Say why a job waits, or how it stands."""
    job = details.job
    if details.waiting:
        return " ".join(
            f"{each.reason}: {each.detail}" + (f" Fix: {each.fix}" if each.fix else "")
            for each in details.waiting
        )
    if details.preparing or job.state == JobState.PENDING:
        return "The job is about to start."
    if job.state == JobState.RUNNING:
        return "The job is running."
    if job.state == JobState.CANCELLED:
        return "The job was stopped."
    return f"The job {job.state.lower()}" + (f": {job.detail}" if job.detail else ".")
