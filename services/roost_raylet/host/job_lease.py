"""As host: a submitted job's command."""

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
from roost.system.errors import Unavailable
from roost.system.service import pauses
from roost_raylet.host.lease import HostParts, LocalLease, announced_cause
from roost_raylet.processes.forks import Child

_GRACE_S = 3.0
_COULD_NOT_START = 126


class JobLease(LocalLease):
    def __init__(
        self, site: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(site, notice, on_freed)
        self._child: Child | None = None
        self._last_word: Cause | None = None
        site.home.background.spawn(self._run())

    def stop(self) -> None:
        if child := self._child:
            forks = self.site.workers.forks
            forks.signal(child, signal.SIGTERM)
            asyncio.get_running_loop().call_later(_GRACE_S, forks.signal, child)

    async def _run(self) -> None:
        if self.ending:
            self.end(_COULD_NOT_START if self.evicted else 0, self.evicted)
            return
        try:
            child = self._child = self.site.workers.forks.fork()
        except OSError as error:
            cause = Cause(code=Cause.PROCESS_NOT_STARTED, text=error.strerror or "")
            await self._store_words(cause)
            self.end(_COULD_NOT_START, cause)
            return
        os.close(child.tickets_in)
        os.close(child.tickets_out)
        exits: asyncio.Queue[int] = asyncio.Queue(1)
        child.on_exit, child.link.on_messages = exits.put_nowait, self._on_messages
        child.link.send(self._command())
        # All the output is stored before the exit is reported, which ends `roost submit`.
        await asyncio.gather(self._copy(child.stdout, False), self._copy(child.stderr, True))
        exit_code = await exits.get()
        if self._last_word:
            await self._store_words(self._last_word)
        how = self.site.workers.describe_exit(exit_code, killed=bool(self.ending))[0]
        cause = self.evicted or self._last_word or Cause(code=Cause.COMMAND_ENDED, behind=how)
        self.end(exit_code, cause if exit_code else None)

    def _command(self) -> p.RunCommand:
        job = self.notice.job
        cluster = {ADDRESS.variable: self.notice.node_address, TOKEN.variable: self.site.token}
        cluster |= {JOB_ID_VARIABLE: job.id, JOB_PRIORITY_VARIABLE: str(job.priority)}
        # Python holds back what it writes to a pipe, and `roost logs` would show nothing for long.
        variables = {"PYTHONUNBUFFERED": "1", **job.env, **cluster, **self.gpu_variables()}
        return p.RunCommand(list(job.command), variables, job.working_dir)

    def _on_messages(self, messages: list[p.Message]) -> None:
        for message in messages:
            if isinstance(message, p.Exiting):
                self._last_word = announced_cause(message)

    async def _copy(self, pipe: int, stderr: bool) -> None:
        """While Redis is away the pipe fills, and the command waits at its next write."""
        reader = asyncio.StreamReader(limit=2**20)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(pipe, "rb", buffering=0)
        )
        with contextlib.closing(transport):
            while data := await reader.read(OUTPUT_CHUNK_BYTES):
                await self._store(data, stderr)

    async def _store_words(self, cause: Cause) -> None:
        """Put why the command could not start in its output."""
        await self._store(f"{cause_words(cause)}\n".encode(), stderr=True)

    async def _store(self, data: bytes, stderr: bool) -> None:
        for pause_s in pauses():
            with contextlib.suppress(Unavailable):
                return await write_output(self.site.cluster_store, self.notice.job.id, data, stderr)
            await asyncio.sleep(pause_s)
        return None
