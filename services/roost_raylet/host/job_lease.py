"""Runs the command of a submitted job on its host, and copies its output to the cluster store."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable

from msgspec import json
from msgspec.structs import replace

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import SHUTDOWN_EXIT_CODES, gave_way
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.protocol.job_variables import (
    JOB_ENVIRONMENT_VARIABLE,
    JOB_ID_VARIABLE,
    JOB_PREEMPTIBLE_VARIABLE,
    JOB_PRIORITY_VARIABLE,
    JOB_TRY_VARIABLE,
)
from roost.ray_compat.ray_module import STAND_IN_FOLDER
from roost.state_dir.folder import ADDRESS, TOKEN
from roost.store.output.logs import OUTPUT_CHUNK_BYTES, write_output
from roost.system.concurrency import backoff_delays, first_to_end
from roost.system.errors import Unavailable
from roost_raylet.environments import submitted
from roost_raylet.environments.cache import Artifact
from roost_raylet.environments.preparation import SetupFailed
from roost_raylet.environments.variables import expand_variables, with_working_dir
from roost_raylet.host.lease import HostParts, LocalLease, announced_cause
from roost_raylet.machine.folder import restore
from roost_raylet.processes.command_output import CommandOutput
from roost_raylet.processes.forks import ChildProcess

_TERMINATE_TIMEOUT_S = 3.0
_COULD_NOT_START_EXIT_CODE = 126
# A machine that goes down may signal a command before its raylet. For a job with retries, such an
# exit is reported this late, so that the loss of the node is known first.
_SHUTDOWN_WAIT_S = 2.0


class JobLease(LocalLease):
    """The lease of a job's command, which is one child of the fork server."""

    def __init__(
        self, host: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(host, notice, on_freed)
        self._child: ChildProcess | None = None
        # Why the child could not run the command, if it has said so.
        self._start_failure: Cause | None = None
        # Set once the GCS has started the try, or the lease is stopped before that.
        self._decided = asyncio.Event()
        self._stopping = asyncio.Event()
        self._environment, self._launch = p.Environment(), p.StartWorker("", (), (), "")
        self._artifacts: list[Artifact] = []
        self._files = contextlib.ExitStack()
        if notice.job.runtime_env_json:
            self.status.phase = reports.LEASE_PHASE_PREPARING
        self.on_notice(notice)
        host.home.background.spawn(self._run())

    @property
    def pid(self) -> int:
        return self._child.pid if self._child and not self.exited else 0

    def on_notice(self, notice: LeaseNotice) -> None:
        """Let the command start if the notice has a try's number, or else report the lease."""
        if notice.try_number:
            self.notice = notice
            self._decided.set()
        else:
            self.host.reporter.urgent()
        super().on_notice(notice)

    def warn(self, cause: Cause, is_warned: bool) -> None:
        """Send the command SIGTERM. However it then ends, it has given way."""
        if self._child:
            self.evicted = cause
            self.host.workers.forks.signal(self._child, signal.SIGTERM)
        else:
            self.evict(cause)

    def stop(self) -> None:
        """Send the command SIGTERM, and SIGKILL if it does not exit in time."""
        self._decided.set()
        self._stopping.set()
        if child := self._child:
            forks = self.host.workers.forks
            if gave_way(self.revoked):
                # Its warning was the SIGTERM, and its time to exit is over.
                forks.signal(child)
                return
            forks.signal(child, signal.SIGTERM)
            asyncio.get_running_loop().call_later(_TERMINATE_TIMEOUT_S, forks.signal, child)

    def job(self) -> p.JobInfo:
        """Return the job as the installers need it, as if it had a driver on this machine."""
        spec = self.notice.job
        options = p.JobOptions(self.host.workers.hostname, cwd=spec.working_dir, as_ray=spec.as_ray)
        return p.JobInfo(spec.id, "", "", options)

    async def _run(self) -> None:
        """Set up the job's environment, and keep that for as long as its command runs."""
        await self._decided.wait()
        if self.notice.try_number > 1:
            await self._store_separator()
        try:
            await first_to_end(self._set_up(), self._stopping.wait())
            await self._run_command()
        except SetupFailed as error:
            await self._store_cause(error.cause)
            self.end(_COULD_NOT_START_EXIT_CODE, self.evicted or error.cause)
        finally:
            self.host.workers.environments.artifacts.release(self._artifacts)
            with contextlib.suppress(OSError):
                self._files.close()

    async def _set_up(self) -> None:
        spec, environments = self.notice.job, self.host.workers.environments
        self._environment = await submitted.environment_of(
            spec, environments, self.host.cluster_store, self._artifacts
        )
        if spec.runtime_env_json:
            environment = replace(self._environment, has_script_modules=False)
            prepared = await self._prepare(self.job(), environment)
            self._launch = prepared.launch
            self._artifacts += prepared.artifacts
            self.status.phase = reports.LEASE_PHASE_RUNNING

    async def _run_command(self) -> None:
        """Start the command, store its output, and end the lease with its exit code."""
        if self.stop_cause:
            self.end(_COULD_NOT_START_EXIT_CODE if self.evicted else 0, self.evicted)
            return
        try:
            command = self._command()
            child = self._child = self.host.workers.forks.fork()
        except OSError as error:
            cause = Cause(code=Cause.PROCESS_NOT_STARTED, text=error.strerror or "")
            await self._store_cause(cause)
            self.end(_COULD_NOT_START_EXIT_CODE, cause)
            return
        os.close(child.tickets_write)
        os.close(child.tickets_read)
        # The exit code, and the eviction if that came first.
        exits: asyncio.Queue[tuple[int, Cause | None]] = asyncio.Queue(1)
        child.on_exit = lambda exit_code: exits.put_nowait((exit_code, self.evicted))
        child.link.on_messages = self._on_messages
        child.link.send(command)
        # All the output is stored before the exit is reported, which ends `roost submit`.
        with contextlib.closing(CommandOutput(child.stdout, child.stderr)) as output:
            async for data, stderr in output.chunks(OUTPUT_CHUNK_BYTES):
                await self._store_output(data, stderr)
        exit_code, evicted = await exits.get()
        if self._start_failure:
            await self._store_cause(self._start_failure)
        how, _ = self.host.workers.describe_exit(exit_code, killed=bool(self.stop_cause))
        if self.notice.job.retries and exit_code in SHUTDOWN_EXIT_CODES and not self.stop_cause:
            await asyncio.sleep(_SHUTDOWN_WAIT_S)
            evicted = self.evicted
        failure = self._start_failure or Cause(code=Cause.COMMAND_ENDED, behind=how)
        # An evicted command that catches SIGTERM and exits with 0 has not finished its work.
        self.end(exit_code, evicted or (failure if exit_code else None))

    def _command(self) -> p.RunCommand:
        """Return the message that starts the command in its environment, led to this cluster."""
        job, environment, launch = self.notice.job, self._environment, self._launch
        copy = os.path.realpath(launch.cwd) if environment.working_dir else ""
        cluster_variables = {
            ADDRESS.variable: self.notice.node_address,
            TOKEN.variable: self.host.token,
            JOB_ID_VARIABLE: job.id,
            JOB_PREEMPTIBLE_VARIABLE: "1" if job.preemptible else "",
            JOB_PRIORITY_VARIABLE: str(job.priority),
            JOB_TRY_VARIABLE: str(self.notice.try_number),
            JOB_ENVIRONMENT_VARIABLE: self._write_environment(copy),
        }
        # Python buffers what it writes to a pipe, and `roost logs` would show nothing for long.
        variables, folders = {"PYTHONUNBUFFERED": "1"}, launch.folders
        if job.as_ray or job.runtime_env_json:
            variables["PATH"] = _path_with_own_python()
        if job.as_ray:
            cluster_variables["RAY_ADDRESS"] = self.notice.node_address
            folders = (STAND_IN_FOLDER, *folders)
        variables |= with_working_dir(expand_variables(environment).items(), copy)
        variables |= cluster_variables | self.device_variables()
        folder = copy or job.working_dir
        return p.RunCommand(list(job.command), variables, folder, folders, launch.venv)

    def _write_environment(self, copy: str) -> str:
        """Write the environment for the command's drivers, and return the file's path, if any.

        It is too large for a variable, which Linux limits to 128 KiB. The file goes with the lease.
        """
        if self._environment == p.Environment():
            return ""
        restore(folder := self.host.workers.forks.folder)
        file = self._files.enter_context(tempfile.NamedTemporaryFile(prefix="job-", dir=folder))  # noqa: SIM115
        file.write(json.encode(p.SubmittedEnvironment(self._environment, copy)))
        file.flush()
        return file.name

    def _on_messages(self, messages: list[p.Message]) -> None:
        for message in messages:
            if isinstance(message, p.Exiting):
                self._start_failure = announced_cause(message)

    async def _store_separator(self) -> None:
        """Add the line that parts this try's output from the last one's, and shuts that one out."""
        notice = self.notice
        which = f"try {notice.try_number:,}"
        if not notice.job.preemptible:
            which += f" of {notice.job.retries + 1:,}"
        line = f"--- roost: {which} starts, as {cause_words(notice.last_loss)}"
        await self._store_output(f"{line.splitlines()[0]}\n".encode(), stderr=True)

    async def _store_cause(self, cause: Cause) -> None:
        """Add to the job's output why its command could not start."""
        await self._store_output(f"{cause_words(cause)}\n".encode(), stderr=True)

    async def _store_output(self, data: bytes, stderr: bool) -> None:
        """Append to the job's output, retrying for as long as Redis is away."""
        store, job_id, try_number = (
            self.host.cluster_store,
            self.notice.job.id,
            self.notice.try_number,
        )
        for pause_s in backoff_delays():
            with contextlib.suppress(Unavailable):
                return await write_output(store, job_id, data, stderr, try_number=try_number)
            await asyncio.sleep(pause_s)
        return None


def _path_with_own_python() -> str:
    """Return a PATH on which `python` has Roost, even if the raylet's was never activated."""
    own, folders = os.path.dirname(sys.executable), os.get_exec_path()
    return os.pathsep.join(folders if own in folders else [own, *folders])
