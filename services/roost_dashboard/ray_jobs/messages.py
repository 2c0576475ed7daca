"""Translates the JSON of Ray's Jobs API to a request of Roost's, and Roost's jobs back."""

import json
import shlex
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import msgspec

from roost.config.job_environment import SHELL
from roost.core.model.quantities import CPU, GPU, MEMORY
from roost.core.model.states import JobState
from roost.system.ids import new_id
from roost.v1 import control_plane_pb2 as api
from roost_dashboard.errors import HttpError

_STATUS_OF = {
    JobState.CANCELLED: "STOPPED",
    # Ray, too, does not know how a driver that left has fared.
    JobState.ENDED: "SUCCEEDED",
}
# Ray's client adds these to a runtime_env by itself, for the installers of Ray's.
_CLIENTS_OWN_KEYS = ("_ray_commit", "_inject_current_ray")
_CLIENTS_OWN_CONFIG = {"eager_install": True, "log_files": []}


class _Submission(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a request to submit a job."""

    entrypoint: str
    submission_id: str | None = None
    # The older name of `submission_id`.
    job_id: str | None = None
    runtime_env: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    entrypoint_num_cpus: float | None = None
    entrypoint_num_gpus: float | None = None
    entrypoint_memory: float | None = None
    entrypoint_resources: dict[str, float] | None = None
    entrypoint_label_selector: dict[str, str] | None = None


def submit_request(body: bytes) -> api.SubmitJobRequest:
    """Return the request that a body of Ray's stands for. The GCS checks its values."""
    try:
        given = msgspec.json.decode(body, type=_Submission)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"the request is not valid: {error}") from None
    if not given.entrypoint.strip():
        raise HttpError(HTTPStatus.BAD_REQUEST, "the entrypoint is empty")
    job_id = new_id()
    return api.SubmitJobRequest(
        job_id=job_id,
        submission_id=given.submission_id or given.job_id or f"raysubmit_{job_id}",
        command=[*SHELL, given.entrypoint],
        shape=_shape(given),
        runtime_env_json=json.dumps(_users_own(given.runtime_env or {})),
        metadata=given.metadata,
        as_ray=True,
    )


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
        "status": _STATUS_OF.get(state, state),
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


def _shape(given: _Submission) -> api.Shape:
    resources = dict(given.entrypoint_resources or {})
    for name, amount in (
        (CPU, given.entrypoint_num_cpus),
        (GPU, given.entrypoint_num_gpus),
        (MEMORY, given.entrypoint_memory),
    ):
        if amount and name in resources:
            message = f"{name} is given twice: remove it from entrypoint_resources"
            raise HttpError(HTTPStatus.BAD_REQUEST, message)
        if amount:
            resources[name] = amount
    return api.Shape(resources=resources, label_selector=given.entrypoint_label_selector)


def _users_own(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """Return a runtime_env without what Ray's client has added to it."""
    kept = {key: value for key, value in runtime_env.items() if key not in _CLIENTS_OWN_KEYS}
    if isinstance(config := kept.get("config"), dict):
        defaults = _CLIENTS_OWN_CONFIG.items()
        kept["config"] = dict(entry for entry in config.items() if entry not in defaults)
    return kept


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
