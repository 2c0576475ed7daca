"""Reads what a worker prints, works out which task printed it, and passes it to the log and driver.

Tasks are pushed ahead, so the pipes alone do not show where one task's output ends. A worker that
ends a task with output unread says `Printed`, and begins no other until this has read it. So output
is always that of the oldest task whose `Finished` the worker has yet to send.
"""

import functools
from collections.abc import Callable

from roost import protocol as p
from roost.internal.notices_pb2 import LeaseNotice
from roost.store.output import subjects
from roost_raylet.links.peers import Peers
from roost_raylet.logs.buffer import OutputPiece, ProcessLog
from roost_raylet.logs.keeper import MAX_WORKER_LOG_BYTES, LogKeeper
from roost_raylet.processes.forks import ChildProcess
from roost_raylet.processes.output import MAX_UNSENT_BYTES, LineReader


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
        # The name that the output is shown under.
        self.title = "worker"
        # These are set by the worker's handle. The first returns the task that runs, if just one
        # does, and the second is shown all of stderr.
        self.running_task: Callable[[], p.Task | None] = lambda: None
        self.on_stderr: Callable[[str], None] | None = None
        self._child, self._notice, self._peers, self._logs = child, notice, peers, logs
        self._hostname = hostname
        self._log: ProcessLog | None = None
        self._stdout, self._stderr = (
            LineReader(pipe, functools.partial(self._pass_on, stderr=pipe == child.stderr))
            for pipe in (child.stdout, child.stderr)
        )
        self.echo_to(job)

    def echo_to(self, job: p.JobInfo) -> None:
        """Send what the worker prints to this job's driver."""
        self._echo_job = job
        if job.home:
            # Connect ahead of time, so that the first output does not fall behind the results.
            self._peers.connect(job.home)

    def follow(self) -> None:
        """Begin to read. Results that were sent before some output are handled before it."""
        for reader in (self._stdout, self._stderr):
            reader.follow(before_each_read=self._child.link.catch_up)

    def on_printed(self, printed: p.Printed) -> None:
        """Read the rest of a task's output, which then reaches the driver before its result."""
        self._stdout.drain()
        self._stderr.drain()
        if printed.waits:
            self._child.link.send(p.OutputRead())

    def end_lines(self) -> None:
        """Pass on a line that the task which has just finished left open. This is per task."""
        if self._stdout.partial or self._stderr.partial:
            self._stdout.end_line()
            self._stderr.end_line()

    def close(self) -> None:
        self._stdout.close()
        self._stderr.close()
        self.running_task, self.on_stderr = lambda: None, None
        if self._log:
            self._logs.hurry()

    def _pass_on(self, text: str, stderr: bool) -> None:
        """Log some lines, and send them to the driver's home unless too much is unsent there."""
        if stderr and self.on_stderr:
            self.on_stderr(text)
        log = self._log = self._log or self._new_log()
        log.pid, task = self._child.pid, self.running_task()
        task_id = p.hex_of(task.id) if task else ""
        call_name = task.name if task and task.actor else ""
        data = f"{text}\n".encode()
        self._logs.add(log, OutputPiece(data, stderr, self.title, task_id, call_name))
        job, peers = self._echo_job, self._peers
        if _echoes(job) and peers.unsent_bytes(job.home) <= MAX_UNSENT_BYTES:
            where = "" if self._hostname == job.options.hostname else f", host={self._hostname}"
            source = f"{self.title} pid={self._child.pid}{where}"
            peers.send(job.home, p.Output(job.id, source, text, stderr))

    def _new_log(self) -> ProcessLog:
        """Return the worker's log, which is made only once it prints."""
        notice, job = self._notice, self._notice.job
        found_by = [subjects.workers_of(id) for id in (job.id, job.parent_id, notice.node_id) if id]
        if job.parent_id and not _echoes(self._echo_job):
            found_by.append(subjects.unechoed_workers_of(job.parent_id))
        if notice.actor.id:
            found_by.append(subjects.incarnations_of(notice.actor.id))
        return ProcessLog(
            # A lease has one worker at most.
            f"{notice.node_id}:{notice.id}",
            job.parent_id or job.id,
            tuple(found_by),
            MAX_WORKER_LOG_BYTES,
            node_id=notice.node_id,
            actor_id=notice.actor.id,
        )


def _echoes(job: p.JobInfo) -> bool:
    """True if a job has a driver that prints its workers' output."""
    return bool(job.home and job.options.log_to_driver)
