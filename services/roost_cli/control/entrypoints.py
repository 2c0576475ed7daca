"""Submits a RayJob's entrypoint, for `up`, `apply` and the Helm chart.

The job's submission id comes from the manifest, so the same file never runs it twice.
"""

import contextlib
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from roost.config.files.cluster import STDIN
from roost.config.manifest_job import ManifestJob
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import NODE_TYPE_LABEL
from roost.core.model.providers import PROCESS_PROVIDER
from roost.core.model.quantities import to_numbers
from roost.rpc.as_json import to_json
from roost.system.errors import ClusterError
from roost.system.ids import new_id
from roost.v1 import control_plane_pb2 as api
from roost.v1.status_pb2 import Job
from roost_cli.inputs import cluster_file, runtime_envs
from roost_cli.inputs.cluster_file import FileFinding, LoadedFile

if TYPE_CHECKING:
    from roost_cli.control.client import ControlClient


class SubmitOutcome(NamedTuple):
    """A RayJob's job, and whether it was submitted just now."""

    job: Job
    is_new: bool

    def as_json(self) -> dict[str, Any]:
        return to_json(self.job)

    def line(self) -> str:
        name = self.job.name
        if self.is_new:
            return (
                f"Submitted job {name}: follow it with `roost logs --follow {shlex.quote(name)}`."
            )
        return f"Job {name} is not run again: it is {self.job.state}. A new run needs a new jobId."


def submit(loaded: LoadedFile, file: Path, client: "ControlClient") -> SubmitOutcome | None:
    """Submit the file's entrypoint, unless that has been done. Return None if it has none."""
    cluster = loaded.cluster()
    if (job := cluster.job) is None:
        return None
    if known := client.job(job.submission_id):
        return SubmitOutcome(known, is_new=False)
    cluster_file.report(FileFinding(loaded.file, finding) for finding in job.ignored_keys)
    folder = (file.parent if str(file) != STDIN and file.is_file() else Path()).absolute()
    try:
        request = _request(job, folder, cluster.spec.head_type, client)
        return SubmitOutcome(client.submit(request), is_new=True)
    except InvalidInput as error:
        message = f"job {job.submission_id} was not submitted: {error}"
        raise ClusterError(f"{message}. Correct the file, and apply it.") from None


def _request(
    job: ManifestJob, folder: Path, head_type: str, client: "ControlClient"
) -> api.SubmitJobRequest:
    """Upload the job's files, and return the request for it. Local paths start at `folder`."""
    from roost.config.job_environment import SHELL
    from roost_cli.control.job_uploads import uploaded_as_json

    with contextlib.chdir(folder):
        runtime_env = runtime_envs.checked(job.runtime_env)
    status, shape = client.status(), api.Shape(resources=to_numbers(job.shape.amounts))
    if not shape.resources:
        # Manifests often mount the code only in the head's pod. That pod may not have joined yet.
        heads = (node.labels for node in status.nodes if node.head)
        labels = next(heads, {NODE_TYPE_LABEL: head_type})
        shape.label_selector.update({k: v for k, v in labels.items() if k == NODE_TYPE_LABEL})
    is_in_folder = status.provider == PROCESS_PROVIDER and "working_dir" not in runtime_env
    return api.SubmitJobRequest(
        job_id=new_id(),
        submission_id=job.submission_id,
        command=[*SHELL, job.entrypoint],
        shape=shape,
        working_dir=str(folder) if is_in_folder else "",
        runtime_env_json=uploaded_as_json(client, runtime_env),
        metadata=job.metadata,
        retries=job.retries,
        as_ray=True,
    )
