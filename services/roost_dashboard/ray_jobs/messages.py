"""Translates the JSON of Ray's Jobs API to a request of Roost's."""

import json
from http import HTTPStatus
from typing import Any

import msgspec

from roost.config.job_environment import SHELL
from roost.core.model.quantities import CPU, GPU, MEMORY
from roost.system.ids import new_id
from roost.v1 import control_plane_pb2 as api
from roost_dashboard.errors import HttpError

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
