"""Turns a request to submit a job into the spec that is logged. `control_plane` calls it."""

import json
from collections.abc import Awaitable, Callable

from roost.config.job_environment import UPLOAD_SCHEME, checked_job_environment, paths_in
from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import to_cap
from roost.core.model.shapes import Shape
from roost.core.views.answers import StateReader
from roost.core.views.descriptions import default_job_name
from roost.internal.types_pb2 import JobSpec
from roost.system.ids import new_id
from roost.v1.control_plane_pb2 import SubmitJobRequest
from roost_gcs.jobs.uploads import UploadKeeper

_MAX_UPLOADS = 100

_Read = Callable[[Callable[[StateReader], dict[str, str]]], Awaitable[dict[str, str]]]


async def job_spec(request: SubmitJobRequest, uploads: UploadKeeper, read: _Read) -> JobSpec:
    """Return the job's spec, with its runtime_env checked and its uploads found.

    `read` is the leader's.
    """
    runtime_env = checked_job_environment(request.runtime_env_json)
    if request.working_dir and "working_dir" in runtime_env:
        raise InvalidInput("give working_dir in the request or in its runtime_env, and not in both")
    spec = JobSpec(
        id=request.job_id or new_id(),
        name=request.name or request.submission_id or default_job_name(request.command),
        command=request.command,
        shape=Shape.parse(request.shape.resources, request.shape.label_selector).to_proto(),
        priority=request.priority,
        preemptible=request.preemptible,
        queue=request.queue,
        env=request.env,
        working_dir=request.working_dir,
        max_resources=to_cap(request.max_resources),
        retries=request.retries,
        metadata=request.metadata,
        runtime_env_json=json.dumps(runtime_env) if runtime_env else "",
        as_ray=request.as_ray,
        submission_id=request.submission_id,
    )
    uris = [path for path in paths_in(runtime_env) if path.startswith(UPLOAD_SCHEME)]
    if len(uris) > _MAX_UPLOADS:
        raise InvalidInput(f"a job has at most {_MAX_UPLOADS} uploads, and not {len(uris):,}")
    if uris:
        # A repeated request keeps its first uploads, though their names may have been used again.
        spec.uploads.update(await read(lambda reader: _uploads_of(reader, spec.id)))
    for uri in uris:
        if uri not in spec.uploads:
            spec.uploads[uri] = await uploads.find(uri.removeprefix(UPLOAD_SCHEME))
    return spec


def _uploads_of(reader: StateReader, job_id: str) -> dict[str, str]:
    job = reader.state.jobs.get(job_id)
    return dict(job.spec.uploads) if job else {}
