"""Reads what a worker prints, works out which task printed it, and passes it to the log and driver.

Tasks are pushed ahead, so one read can have the output of several. A worker that ends a task while
a pipe has something unread writes an *end mark* with the task's id there, and sends `Printed`. What
precedes a mark is that task's, and what follows the last mark is the next task's.

A task that found the pipe empty left no mark, and only its `Finished` shows that it is over. So a
pipe is read only if it has had something in it since the worker's messages were last handled up to
date: after catching up with them, or for a mark that is known to be in it.
"""

import asyncio
import re
from collections.abc import Callable
from typing import Protocol

from roost import protocol as p
from roost.internal.notices_pb2 import LeaseNotice
from roost.protocol.output_pieces import OutputPiece
from roost.protocol.wire import END_MARK
from roost.store.output import subjects
from roost_raylet.links.peers import Peers
from roost_raylet.logs.buffer import ProcessLog
from roost_raylet.logs.keeper import MAX_WORKER_LOG_BYTES, LogKeeper
from roost_raylet.processes.forks import ChildProcess
from roost_raylet.processes.output import MAX_UNSENT_BYTES, LineReader

_END_MARKS = re.compile(END_MARK.format(r"([^\0\n]+)"))
# A line that stays unfinished, as a progress bar does, is logged in parts this far apart.
_UNFINISHED_LINE_S = 0.5


class TaskOrder(Protocol):
    """What a worker's pipes need of the lease that it runs under."""

    def unfinished_task(self, id: p.ObjectId) -> p.Task | None: ...

    def running_task(self, after: p.ObjectId = "") -> p.Task | None: ...


class WorkerPipes:
    """One worker's stdout and stderr. `notice` is that of its first lease."""

    def __init__(
        self,
        child: ChildProcess,
        notice: LeaseNotice,
        job: p.JobInfo,
        peers: Peers,
        logs: LogKeeper,
        hostname: str,
    ) -> None:
        # The name that output is shown under, unless it is a task's.
        self.title = "worker"
        # These are set by the worker's handle. The second is shown all of stderr.
        self.lease: Callable[[], TaskOrder | None] = lambda: None
        self.on_stderr: Callable[[str], None] | None = None
        self._child, self._notice, self._peers, self._logs = child, notice, peers, logs
        self._hostname = hostname
        self._log: ProcessLog | None = None
        self._stdout, self._stderr = _Pipe(self, child, False), _Pipe(self, child, True)
        self.echo_to(job)

    def echo_to(self, job: p.JobInfo) -> None:
        """Send what the worker prints to this job's driver."""
        self._echo_job = job
        if job.home:
            # Connect ahead of time, so that the first output does not fall behind the results.
            self._peers.connect(job.home)

    def follow(self) -> None:
        self._stdout.follow()
        self._stderr.follow()

    def on_printed(self, printed: p.Printed) -> None:
        """Read the rest of a task's output, which then reaches the driver before its result."""
        if printed.stdout:
            self._stdout.read_up_to(printed.task)
        if printed.stderr:
            self._stderr.read_up_to(printed.task)

    def end_lines(self, task_id: p.ObjectId) -> None:
        """Pass on a line that a task has left unfinished at its end. This is the per-task path."""
        if self._stdout.reader.partial or self._stderr.reader.partial:
            self._stdout.end_line(task_id)
            self._stderr.end_line(task_id)

    def close(self) -> None:
        self._stdout.close()
        self._stderr.close()
        self.lease, self.on_stderr = lambda: None, None
        if self._log:
            self._logs.hurry()

    def keep(self, text: str, stderr: bool, task: p.Task | None) -> None:
        """Add to the worker's log."""
        log = self._log = self._log or self._new_log()
        log.pid = self._child.pid
        task_id = p.hex_of(task.id) if task else ""
        call_name = task.name if task and task.actor else ""
        self._logs.add(
            log, OutputPiece(text.encode(), stderr, self._name(task), task_id, call_name)
        )

    def echo(self, lines: str, stderr: bool, task: p.Task | None) -> None:
        """Send lines to the driver's home. They are dropped if too much is unsent there already."""
        if stderr and self.on_stderr:
            self.on_stderr(lines)
        job, peers = self._echo_job, self._peers
        if _echoes(job) and peers.unsent_bytes(job.home) <= MAX_UNSENT_BYTES:
            where = "" if self._hostname == job.options.hostname else f", host={self._hostname}"
            source = f"{self._name(task)} pid={self._child.pid}{where}"
            peers.send(job.home, p.Output(job.id, source, lines, stderr))

    def _name(self, task: p.Task | None) -> str:
        return task.name if task and not task.actor else self.title

    def _new_log(self) -> ProcessLog:
        """Return the worker's log, which is made only once it prints."""
        notice, job = self._notice, self._notice.job
        # A detached actor's job has no home, and its parent is only its creator.
        parent_id = job.parent_id if job.home_id else ""
        found_by = [subjects.workers_of(id) for id in (job.id, parent_id, notice.node_id) if id]
        if parent_id and not _echoes(self._echo_job):
            found_by.append(subjects.unechoed_workers_of(parent_id))
        if notice.actor.id:
            found_by.append(subjects.incarnations_of(notice.actor.id))
        return ProcessLog(
            # A lease starts one worker at most.
            f"{notice.node_id}:{notice.id}",
            parent_id or job.id,
            tuple(found_by),
            MAX_WORKER_LOG_BYTES,
            node_id=notice.node_id,
            actor_id=notice.actor.id,
        )


class _Pipe:
    """A worker's stdout or stderr, and the task that it has been read up to."""

    def __init__(self, pipes: WorkerPipes, child: ChildProcess, is_stderr: bool) -> None:
        self.reader = LineReader(child.stderr if is_stderr else child.stdout, self._on_lines)
        self._pipes, self._link, self._is_stderr = pipes, child.link, is_stderr
        self._task: p.Task | None = None
        # The tasks whose marks have been read ahead of their `Printed`.
        self._marked: set[p.ObjectId] = set()
        # True if it has been read since the event loop may last have found it readable.
        self._may_be_empty = False
        # How much of the unfinished line is in the log, and the timer that adds more.
        self._kept_characters = 0
        self._timer: asyncio.TimerHandle | None = None

    def follow(self) -> None:
        self.reader.follow(self._on_readable)

    def read_up_to(self, task_id: p.ObjectId) -> None:
        if task_id not in self._marked:
            self._may_be_empty = True
            self._read()
        self._marked.discard(task_id)

    def end_line(self, task_id: p.ObjectId) -> None:
        if self._task is None or self._task.id == task_id:
            self.reader.end_line()

    def close(self) -> None:
        self._read()
        self.reader.close()
        self._task = None
        if self._timer:
            self._timer.cancel()

    def _on_readable(self) -> None:
        self._link.catch_up()
        # If there is more to read, the loop calls again.
        if not self._may_be_empty:
            self._read()
        self._may_be_empty = False

    def _read(self) -> None:
        lease = self._pipes.lease()
        self._task = lease.running_task() if lease else None
        self.reader.read()
        if not self.reader.partial:
            # A task's arguments must not stay alive while the worker idles.
            self._task = None
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_UNFINISHED_LINE_S, self._keep_part)

    def _on_lines(self, lines: str) -> None:
        *ended, rest = _END_MARKS.split(f"{lines}\n")
        lease = self._pipes.lease()
        for text, task_id in zip(ended[::2], ended[1::2], strict=True):
            if task := lease.unfinished_task(task_id) if lease else None:
                self._marked.add(task_id)
            self._pass_on(text, task)
        if ended and lease:
            self._task = lease.running_task(after=ended[-1])
        self._pass_on(rest, self._task)

    def _pass_on(self, text: str, task: p.Task | None) -> None:
        if text:
            lines, kept, self._kept_characters = text.removesuffix("\n"), self._kept_characters, 0
            self._pipes.keep(f"{lines[kept:]}\n", self._is_stderr, task)
            self._pipes.echo(lines, self._is_stderr, task)

    def _keep_part(self) -> None:
        self._timer = None
        if part := self.reader.partial[self._kept_characters :]:
            self._kept_characters += len(part)
            self._pipes.keep(part, self._is_stderr, self._task)


def _echoes(job: p.JobInfo) -> bool:
    """True if a job has a driver that prints its workers' output."""
    return bool(job.home and job.options.log_to_driver)
