"""Starts this node's worker processes, keeps idle ones for reuse, and describes how each one ended.

A worker runs under one lease at a time, which gets its results and its exit. This raylet is also
the worker's home, through a `Client`. `worker_output` reads what the worker prints.
"""

import asyncio
import itertools
import os
import signal
import socket
from typing import NamedTuple, Protocol

from roost import protocol as p
from roost.core.model.causes import exit_cause, gave_way
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.internal.reports_pb2 import HostedLease
from roost.protocol import tickets
from roost_raylet.clients.client import Client, HomeParts
from roost_raylet.environments.preparation import Environments, PreparedEnvironment
from roost_raylet.host.custom_start import CustomStart
from roost_raylet.host.memory_monitor import KillCost, MemoryKill, MemoryMonitor
from roost_raylet.host.worker_output import TaskOrder, WorkerPipes
from roost_raylet.links.peers import Peers
from roost_raylet.logs.keeper import LogKeeper
from roost_raylet.machine.memory import MemoryReader
from roost_raylet.processes.fork_protocol import TemplateSpec
from roost_raylet.processes.forks import ForkClient, ServerLink
from roost_raylet.processes.templates import Templates

_IDLE_TIMEOUT_S = 60.0
_RETIRE_TIMEOUT_S = 30.0


class WorkerKey(NamedTuple):
    """What two workers must have in common for one to serve in place of the other."""

    job_id: str
    # The digest of the runtime environment.
    environment: str
    variables: tuple[tuple[str, str], ...]


class ExitInfo(NamedTuple):
    """How a worker ended."""

    code: int
    cause: Cause
    # Set if the cause is known to be more than a crash.
    failure: p.Failure | None


class LeaseOfWorker(TaskOrder, Protocol):
    """What a worker needs of the lease that it runs under."""

    status: HostedLease

    @property
    def stop_cause(self) -> Cause | None: ...

    def kill_cost(self) -> tuple[KillCost, float]: ...

    def on_message(self, message: p.Message) -> None: ...

    def on_exit(self, ended: ExitInfo) -> None: ...


class WorkerProcess:
    """The raylet's handle on one worker: its link, its tickets and its output."""

    def __init__(
        self,
        pool: "WorkerPool",
        server: ServerLink,
        notice: LeaseNotice,
        job: p.JobInfo,
        key: WorkerKey,
        prepared: PreparedEnvironment,
    ) -> None:
        self.key = key
        # None while the worker is idle.
        self.lease: LeaseOfWorker | None = None
        self.tasks_finished = 0
        self.killed = False
        self.memory_kill: MemoryKill | None = None
        self._artifacts = prepared.artifacts
        self._pool = pool
        self._tickets = itertools.count(1)
        self._server = server
        self._child = child = server.fork()
        self.client = Client(pool.home, child.link, job)
        self.output = WorkerPipes(child, notice, job, pool.peers, pool.logs, pool.hostname)
        self.output.lease = lambda: self.lease
        for message_type in (
            p.LeaseStarted,
            p.ActorConstructed,
            p.Finished,
            p.InputLost,
            p.Blocked,
            p.Exiting,
        ):
            self.client.handlers[message_type] = self._pass_to_lease
        self.client.handlers[p.Printed] = self.output.on_printed
        child.link.on_close = lambda: server.signal(child)
        child.on_forked, child.on_exit = self.output.follow, self._on_exit
        self.send = child.link.send
        self.send(prepared.launch)
        variables = prepared.fill_working_dir(key.variables)
        self.client.welcome(variables)
        self._custom_start: CustomStart | None = None
        if prepared.launch.py_executable or prepared.launch.setup_hook:
            self._custom_start = CustomStart(prepared, variables, self.kill)
            self.client.handlers[p.LeaseStarted] = self._on_custom_start_done
            self.output.on_stderr = self._custom_start.add_stderr
        self.client.show_waits_in(lambda: self.lease.status if self.lease else None)

    @property
    def pid(self) -> int:
        """The process id, or 0 until the fork server has forked it."""
        return self._child.pid

    @property
    def is_dying(self) -> bool:
        """True if something has killed the process, though its exit has yet to be reported."""
        return self._server.is_dying(self._child)

    @property
    def has_lost_its_environment(self) -> bool:
        """True if the system has removed a folder that the worker's environment was built in."""
        return any(artifact.is_missing for artifact in self._artifacts)

    def kill_cost(self) -> tuple[KillCost, float]:
        return self.lease.kill_cost() if self.lease else (KillCost.NOTHING, 0.0)

    def issue_ticket(self) -> int:
        """Write and return the ticket that the worker must read to begin its next task."""
        ticket = next(self._tickets)
        tickets.issue(self._child.tickets_write, ticket)
        return ticket

    def take_tickets_back(self) -> list[int]:
        """Read the tickets that the worker has not. Their tasks can then never begin there."""
        return tickets.take(self._child.tickets_read, tickets.MAX_TICKETS)

    def kill(self) -> None:
        self.killed = True
        self._server.signal(self._child)

    def kill_for_memory(self, memory_kill: MemoryKill) -> None:
        """Kill the worker for lack of memory, unless it has been killed for another cause."""
        if not self.killed:
            self.memory_kill = memory_kill
            self._pool.cancel_timeout(self)
            self.kill()

    def _pass_to_lease(self, message: p.Message) -> None:
        if self.lease:
            self.lease.on_message(message)

    def _on_custom_start_done(self, started: p.LeaseStarted) -> None:
        if self._custom_start:
            self._custom_start.stop_timer()
            self._custom_start = self.output.on_stderr = None
        self._pass_to_lease(started)

    def _on_exit(self, exit_code: int) -> None:
        """Clean up after the process, and tell its lease how it ended."""
        self.output.close()
        self._pool.cancel_timeout(self)
        self._pool.alive.remove(self)
        self._pool.environments.artifacts.release(self._artifacts)
        if self._custom_start:
            self._custom_start.stop_timer()
        was_preempted = self.lease is not None and gave_way(self.lease.stop_cause)
        if self.lease:
            node_id = p.id_of(self._pool.peers.me)
            how, failure = self._pool.describe_exit(exit_code, self.killed)
            if self.memory_kill:
                how, failure = self.memory_kill.cause, p.Failure.OUT_OF_MEMORY
            cause = Cause(code=Cause.WORKER_ENDED, pid=self.pid, node_id=node_id, behind=how)
            if self._custom_start and (failed := self._custom_start.failure(exit_code, node_id)):
                cause, failure = failed, p.Failure.ENVIRONMENT_FAILED
            self.lease.on_exit(ExitInfo(exit_code, cause, failure))
        self.client.leave(was_preempted)
        os.close(self._child.tickets_write)
        os.close(self._child.tickets_read)


class WorkerPool:
    """All the workers of this node. Idle ones are kept for a time, up to a number."""

    def __init__(
        self,
        home: HomeParts,
        peers: Peers,
        forks: ForkClient,
        logs: LogKeeper,
        memory: MemoryReader,
        max_idle: int,
    ) -> None:
        self.home = home
        self.peers = peers
        self.forks = forks
        self.logs = logs
        self._templates = Templates(forks)
        self.hostname = socket.gethostname()
        self.environments = Environments(home, peers, forks)
        self.alive: set[WorkerProcess] = set()
        self._monitor = MemoryMonitor(lambda: self.alive, memory)
        home.background.spawn(self._monitor.run())
        self._max_idle = max_idle
        # Each with the timer that kills it. The worker that has been idle longest comes first.
        self._idle: dict[WorkerProcess, asyncio.TimerHandle] = {}
        self._retiring: dict[WorkerProcess, asyncio.TimerHandle] = {}

    def start(
        self,
        notice: LeaseNotice,
        job: p.JobInfo,
        key: WorkerKey,
        prepared: PreparedEnvironment,
        template: TemplateSpec | None = None,
    ) -> WorkerProcess:
        """Start a worker, which takes over the prepared artifacts. Raises OSError if it cannot."""
        try:
            server = self._templates.server_for(template) if template else self.forks
            worker = WorkerProcess(self, server, notice, job, key, prepared)
        except OSError:
            self.environments.artifacts.release(prepared.artifacts)
            raise
        self.alive.add(worker)
        return worker

    def describe_exit(self, exit_code: int, killed: bool) -> tuple[Cause, p.Failure | None]:
        """Return how a process ended, and its callers' error. `killed` is whether Roost did it."""
        how = exit_cause(exit_code)
        if killed or exit_code != -signal.SIGKILL:
            return how, None
        if self._monitor.kernel_has_just_killed():
            return Cause(code=Cause.KILLED_BY_KERNEL), p.Failure.OUT_OF_MEMORY
        how.code = Cause.SIGNALLED_BY_OTHER
        return how, None

    def close(self) -> None:
        """Remove the built environments. Call it once no process is left."""
        self.environments.artifacts.remove_all()

    def take_idle(self, key: WorkerKey) -> WorkerProcess | None:
        """Take the most recently used idle worker that has this key, if there is one."""
        worker = next((each for each in reversed(self._idle) if each.key == key), None)
        if worker is None:
            return None
        if worker.has_lost_its_environment:
            self._kill(worker)
            return self.take_idle(key)
        self.cancel_timeout(worker)
        return worker

    def keep_idle(self, worker: WorkerProcess) -> None:
        """Keep a worker for reuse. If there are too many, the one idle longest is killed."""
        worker.lease = None
        self._idle[worker] = asyncio.get_running_loop().call_later(
            _IDLE_TIMEOUT_S, self._kill, worker
        )
        if len(self._idle) > self._max_idle:
            self._kill(next(iter(self._idle)))

    def retire(self, worker: WorkerProcess) -> None:
        """Ask an actor to clean up and exit, and kill it if that takes too long."""
        worker.send(p.RetireActor())
        loop = asyncio.get_running_loop()
        self._retiring[worker] = loop.call_later(_RETIRE_TIMEOUT_S, self._kill, worker)

    def end_job(self, job_id: str) -> None:
        """Kill the idle and retiring workers of a job that has ended, and retire its templates."""
        self._templates.end_job(job_id)
        self.environments.end_job(job_id)
        for worker in [*self._idle, *self._retiring]:
            if worker.key.job_id == job_id:
                self._kill(worker)

    def cancel_timeout(self, worker: WorkerProcess) -> None:
        """Stop counting a worker as idle or retiring, and cancel the timer that would kill it."""
        if timer := self._idle.pop(worker, None) or self._retiring.pop(worker, None):
            timer.cancel()

    def _kill(self, worker: WorkerProcess) -> None:
        self.cancel_timeout(worker)
        worker.kill()
