"""`roost submit` runs a command as a job, and `roost cancel` ends one."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roost.config.quantity import parse_quantity
from roost.core.model.crash_loops import MAX_JOB_RETRIES
from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import CPU, GPU, MEMORY, to_cap, to_numbers
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.model.shapes import Shape
from roost.core.model.states import DemandKind, JobState
from roost.rpc.as_json import to_json
from roost.system.errors import ClusterError, Unavailable
from roost.system.ids import new_id
from roost.v1 import control_plane_pb2 as api
from roost.v1.status_pb2 import Job
from roost_cli.control.client import POLL_S, ControlClient
from roost_cli.control.job_uploads import uploaded_as_json
from roost_cli.inputs import amounts
from roost_cli.output.display import note, show, spinner, text
from roost_cli.output.messages import print_json
from roost_cli.pages import status_page
from roost_cli.signals import Terminated, exit_status

MAX_PRIORITY = 2**31 - 1
_LONGEST_POLL_S = 1.0


def job_shape(cpu: str | None, gpu: str | None, memory: str | None, others: Sequence[str]) -> Shape:
    """Return what the job needs, from --cpu, --gpu, --memory and each --resource."""
    resources = amounts.resources(others)
    for name, flag, given in (
        (CPU, "--cpu", cpu),
        (GPU, "--gpu", gpu),
        (MEMORY, "--memory", memory),
    ):
        if given is not None:
            if name in resources:
                raise InvalidInput(f"{name} is given twice: by {flag} and by --resource")
            parse = parse_quantity if name == MEMORY else amounts.number
            resources[name] = parse(given, flag)
    return Shape.parse(resources)


def submit(
    command: Sequence[str],
    shape: Shape,
    *,
    name: str,
    priority: int,
    preemptible: bool,
    queue: str,
    cap: Sequence[str],
    retries: int,
    variables: Mapping[str, str],
    runtime_env: Mapping[str, Any],
    as_ray: bool,
    detach: bool,
    json: bool,
) -> int:
    """Submit the job and, unless `detach`, stream its output and return its exit status.

    An interrupt or a closed pipe cancels a job that is being followed.
    """
    if abs(priority) > MAX_PRIORITY:
        raise InvalidInput(f"--priority must lie within {MAX_PRIORITY:,} of zero")
    if not 0 <= retries <= MAX_JOB_RETRIES:
        raise InvalidInput(f"--retries must be from 0 to {MAX_JOB_RETRIES:,}, not {retries}")
    max_resources = to_cap(amounts.resources(cap, "--max-resource"))
    client = ControlClient.find()
    request = api.SubmitJobRequest(
        job_id=new_id(),
        command=command,
        shape=api.Shape(resources=to_numbers(shape.amounts)),
        name=name,
        priority=priority,
        preemptible=preemptible,
        queue=queue,
        env=variables,
        working_dir="" if "working_dir" in runtime_env else _current_folder(),
        runtime_env_json=uploaded_as_json(client, runtime_env),
        as_ray=as_ray,
        max_resources=to_numbers(max_resources.items()),
        retries=retries,
    )
    if detach:
        job = client.submit(request)
        if json:
            print_json(to_json(job))
        else:
            print(job.id)
            note(f"follow it with `roost logs --follow {job.id}`")
        return 0
    try:
        with client.following():
            client.submit(request)
            job = _follow(client, request.job_id, _writer(keep_stdout_clear=json))
    except (KeyboardInterrupt, Terminated, BrokenPipeError):
        _cancel_before_exit(client, request.job_id)
        raise
    if json:
        print_json(to_json(job))
    if job.state == JobState.SUCCEEDED:
        return 0
    note(_outcome(job))
    return exit_status(job.exit_code) or 1


def cancel(job_id: str, *, json: bool) -> None:
    job = ControlClient.find().cancel(job_id)
    if json:
        print_json(to_json(job))
    elif job.state == JobState.CANCELLED:
        show(text(f"Cancelled job {job.id}."))
    else:
        show(text(f"Job {job.id} had already ended: {job.state}."))


def _current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise InvalidInput("the job would run in the current folder, which was deleted") from None


def _follow(client: ControlClient, job_id: str, write: Callable[[bytes, bool], None]) -> Job:
    """Pass a new job's output to `write` until the job ends, and return the job."""
    try:
        wait_until_started(client, job_id)
        return _read_output(client, job_id, write)
    except Unavailable:
        note(f"job {job_id} may still run: follow it with `roost logs --follow {job_id}`")
        raise


def wait_until_started(client: ControlClient, job_id: str, again: bool = False) -> None:
    """Wait until the job stops waiting, and say why it waits each time that the reason changes."""
    shown, pause_s = "", POLL_S / 4
    # `roost logs` follows a job's later tries too, and there Ctrl-C cancels nothing.
    waiting = "Waiting for the next try" if again else "Waiting; Ctrl-C cancels the job"
    with spinner(f"Job {job_id} waits" if again else f"Job {job_id} is submitted") as say:
        # Once the job runs, `why` lists only its tasks, whose waits its own output reports.
        while entry := next(
            (found for found in client.why(job_id).waiting if found.kind == DemandKind.JOB), None
        ):
            if entry.reason != shown and entry.outlook != Outlook.COMING:
                show(status_page.waiting_list([entry]), stderr=True)
            elif entry.reason != shown and entry.reason == ReasonCode.NODE_LAUNCHING:
                note(f"{entry.reason}: {entry.detail}")
            shown = entry.reason
            say(entry.detail if entry.outlook == Outlook.COMING else waiting)
            pause_s = min(pause_s * 1.2, _LONGEST_POLL_S)
            time.sleep(pause_s)


def _read_output(client: ControlClient, job_id: str, write: Callable[[bytes, bool], None]) -> Job:
    """Pass each chunk of output to `write`, with whether it is stderr, and return the job.

    Between a job's tries, say why it waits.
    """
    job = Job()
    for reply in client.read_output(job_id):
        write(reply.data, reply.stderr)
        if reply.HasField("job"):
            job = reply.job
        elif reply.HasField("requeued_job"):
            wait_until_started(client, reply.requeued_job.id, again=True)
    return job


def _writer(keep_stdout_clear: bool) -> Callable[[bytes, bool], None]:
    """Return a function that copies a job's bytes to this process's own streams.

    With `keep_stdout_clear`, all go to stderr, so that stdout has only the JSON.
    """

    def write(data: bytes, stderr: bool) -> None:
        stream = sys.stderr if stderr or keep_stdout_clear else sys.stdout
        stream.buffer.write(data)
        stream.buffer.flush()

    return write


def _cancel_before_exit(client: ControlClient, job_id: str) -> None:
    try:
        note(_outcome(client.cancel(job_id)))
    except ClusterError as error:
        note(f"could not cancel job {job_id}: {error}")


def _outcome(job: Job) -> str:
    """Say how the job ended."""
    if job.state == JobState.CANCELLED:
        return f"job {job.id} was cancelled"
    outcome = f"job {job.id} {job.state.lower()}"
    if job.detail:
        return f"{outcome}: {job.detail}"
    return f"{outcome}: exit status {job.exit_code}" if job.exit_code else outcome
