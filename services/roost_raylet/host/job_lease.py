"""Runs the command of a submitted job on its host, and copies its output to the cluster store."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.protocol.job_variables import JOB_ID_VARIABLE, JOB_PRIORITY_VARIABLE
from roost.state_dir.folder import ADDRESS, TOKEN
from roost.store.job_output import OUTPUT_CHUNK_BYTES, write_output
from roost.system.concurrency import backoff_delays
from roost.system.errors import Unavailable
from roost_raylet.host.lease import HostParts, LocalLease, announced_cause
from roost_raylet.processes.forks import ChildProcess

_TERMINATE_TIMEOUT_S = 3.0
_COULD_NOT_START_EXIT_CODE = 126


class JobLease(LocalLease):
    """The lease of a job's command, which is one child of the fork server."""

    def __init__(
        self, host: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(host, notice, on_freed)
        self._child: ChildProcess | None = None
        # Why the child could not run the command, if it has said so.
        self._start_failure: Cause | None = None
        host.home.background.spawn(self._run())

    def stop(self) -> None:
        """Send the command SIGTERM, and SIGKILL if it outlasts the grace period."""
        if child := self._child:
            forks = self.host.workers.forks
            forks.signal(child, signal.SIGTERM)
            asyncio.get_running_loop().call_later(_TERMINATE_TIMEOUT_S, forks.signal, child)

    async def _run(self) -> None:
        """Start the command, store its output, and end the lease with its exit code."""
        if self.stop_cause:
            self.end(_COULD_NOT_START_EXIT_CODE if self.evicted else 0, self.evicted)
            return
        try:
            child = self._child = self.host.workers.forks.fork()
        except OSError as error:
            cause = Cause(code=Cause.PROCESS_NOT_STARTED, text=error.strerror or "")
            await self._store_cause(cause)
            self.end(_COULD_NOT_START_EXIT_CODE, cause)
            return
        os.close(child.tickets_write)
        os.close(child.tickets_read)
        exits: asyncio.Queue[int] = asyncio.Queue(1)
        child.on_exit = exits.put_nowait
        child.link.on_messages = self._on_messages
        child.link.send(self._command())
        # All the output is stored before the exit is reported, which ends `roost submit`.
        await asyncio.gather(
            self._copy_output(child.stdout, stderr=False),
            self._copy_output(child.stderr, stderr=True),
        )
        exit_code = await exits.get()
        if self._start_failure:
            await self._store_cause(self._start_failure)
        how, _ = self.host.workers.describe_exit(exit_code, killed=bool(self.stop_cause))
        cause = self.evicted or self._start_failure or Cause(code=Cause.COMMAND_ENDED, behind=how)
        self.end(exit_code, cause if exit_code else None)

    def _command(self) -> p.RunCommand:
        """Return the message that starts the command, with the variables that lead it to this
        cluster.
        """
        job = self.notice.job
        cluster_variables = {
            ADDRESS.variable: self.notice.node_address,
            TOKEN.variable: self.host.token,
        }
        cluster_variables |= {JOB_ID_VARIABLE: job.id, JOB_PRIORITY_VARIABLE: str(job.priority)}
        # Python buffers what it writes to a pipe, and `roost logs` would show nothing for long.
        variables = {
            "PYTHONUNBUFFERED": "1",
            **job.env,
            **cluster_variables,
            **self.gpu_variables(),
        }
        return p.RunCommand(list(job.command), variables, job.working_dir)

    def _on_messages(self, messages: list[p.Message]) -> None:
        for message in messages:
            if isinstance(message, p.Exiting):
                self._start_failure = announced_cause(message)

    async def _copy_output(self, pipe: int, stderr: bool) -> None:
        """Copy a pipe to the job's output until it closes.

        While Redis is away the pipe fills, and the command blocks at its next write.
        """
        reader = asyncio.StreamReader(limit=2**20)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(pipe, "rb", buffering=0)
        )
        with contextlib.closing(transport):
            while data := await reader.read(OUTPUT_CHUNK_BYTES):
                await self._store_output(data, stderr)

    async def _store_cause(self, cause: Cause) -> None:
        """Add to the job's output why its command could not start."""
        await self._store_output(f"{cause_words(cause)}\n".encode(), stderr=True)

    async def _store_output(self, data: bytes, stderr: bool) -> None:
        """Append to the job's output, retrying for as long as Redis is away."""
        for pause_s in backoff_delays():
            with contextlib.suppress(Unavailable):
                return await write_output(self.host.cluster_store, self.notice.job.id, data, stderr)
            await asyncio.sleep(pause_s)
        return None
