"""Worker processes, and the pool of idle ones."""

import asyncio
import functools
import itertools
import os
import signal
import socket
from typing import NamedTuple, Protocol

from roost import protocol as p
from roost.core.model.causes import exit_cause
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import HostedLease
from roost.protocol import tickets
from roost_raylet.clients.client import Client, HomeParts
from roost_raylet.environments.preparation import Environments, Prepared
from roost_raylet.host.memory_monitor import Memory, Monitor, Shortage, Stake
from roost_raylet.links.peers import Peers
from roost_raylet.processes.forks import Forks
from roost_raylet.processes.output import MAX_UNSENT_BYTES, Lines

_IDLE_KEPT_S = 60.0
_RETIRE_PATIENCE_S = 30.0


class WorkerKey(NamedTuple):
    """Workers of one kind can stand in for each other."""

    job_id: str
    # Its digest.
    environment: str
    variables: tuple[tuple[str, str], ...]


class Exit(NamedTuple):
    code: int
    cause: Cause
    # Set if the cause is known to be more than a crash.
    failure: p.Failure | None


class WorkerOwner(Protocol):
    """The lease that a worker runs under."""

    status: HostedLease

    def stake(self) -> tuple[Stake, float]: ...

    def on_message(self, message: p.Message) -> None: ...

    def on_exit(self, ended: Exit) -> None: ...


class WorkerProcess:
    def __init__(
        self, workers: "WorkerPool", job: p.JobInfo, kind: WorkerKey, prepared: Prepared
    ) -> None:
        self.kind = kind
        self.employer: WorkerOwner | None = None
        # What its output is put down to.
        self.title = "worker"
        self.tasks_finished = 0
        self.killed = False
        self.shortage: Shortage | None = None
        self._parts = prepared.parts
        self._workers = workers
        self._tickets = itertools.count(1)
        self._child = child = workers.forks.fork()
        self._client = Client(workers.home, child.link, job)
        self._output = [
            Lines(child.stdout, functools.partial(self._forward, stderr=False)),
            Lines(child.stderr, functools.partial(self._forward, stderr=True)),
        ]
        for message in (p.LeaseStarted, p.ActorConstructed, p.Finished, p.Blocked, p.Exiting):
            self._client.handlers[message] = self._tell_employer
        self._on_messages = child.link.on_messages
        child.link.on_messages = self._read_output_first
        child.link.on_close = lambda: workers.forks.signal(child)
        child.on_forked, child.on_exit = self._follow_output, self._on_exit
        self.send = child.link.send
        self.send(prepared.launch)
        self._client.welcome(prepared.complete(kind.variables))
        self._client.show_waits_in(lambda: self.employer.status if self.employer else None)
        self.send_output_to(job)

    @property
    def pid(self) -> int:
        """0 until it has been forked."""
        return self._child.pid

    @property
    def has_lost_its_environment(self) -> bool:
        """Whether the system has swept away a folder that its environment was built in."""
        return any(part.is_swept for part in self._parts)

    def stake(self) -> tuple[Stake, float]:
        return self.employer.stake() if self.employer else (Stake.NOTHING, 0.0)

    def send_output_to(self, job: p.JobInfo) -> None:
        self._audience = job
        if job.home:
            # Its output then has a link ready, and does not fall behind its results.
            self._workers.peers.connect(job.home)

    def issue_ticket(self) -> int:
        tickets.issue(self._child.tickets_in, ticket := next(self._tickets))
        return ticket

    def take_tickets_back(self) -> list[int]:
        return tickets.take(self._child.tickets_out, tickets.MAX_TICKETS)

    def kill(self) -> None:
        self.killed = True
        self._workers.forks.signal(self._child)

    def kill_for(self, shortage: Shortage) -> None:
        if not self.killed:
            self.shortage = shortage
            self._workers.forget(self)
            self.kill()

    def _follow_output(self) -> None:
        for lines in self._output:
            lines.follow()

    def _read_output_first(self, messages: list[p.Message]) -> None:
        """What a task printed must be ahead of its result, as the script may end on that."""
        if any(type(message) is p.Finished for message in messages):
            for lines in self._output:
                lines.drain()
        self._on_messages(messages)

    def _forward(self, text: str, stderr: bool) -> None:
        job, peers = self._audience, self._workers.peers
        if not (job.home and job.options.log_to_driver):
            return
        host = self._workers.hostname
        where = "" if host == job.options.hostname else f", host={host}"
        if peers.unsent_bytes(job.home) <= MAX_UNSENT_BYTES:
            source = f"{self.title} pid={self._child.pid}{where}"
            peers.send(job.home, p.Output(job.id, source, text, stderr))

    def _tell_employer(self, message: p.Message) -> None:
        if self.employer:
            self.employer.on_message(message)

    def _on_exit(self, exit_code: int) -> None:
        for lines in self._output:
            lines.close()
        self._workers.forget(self)
        self._workers.alive.remove(self)
        self._workers.environments.parts.release(self._parts)
        if self.employer:
            node_id = p.id_of(self._workers.peers.me)
            how, failure = self._workers.describe_exit(exit_code, self.killed)
            if self.shortage:
                how, failure = self.shortage.cause, p.Failure.OUT_OF_MEMORY
            cause = Cause(code=Cause.WORKER_ENDED, pid=self.pid, node_id=node_id, behind=how)
            self.employer.on_exit(Exit(exit_code, cause, failure))
        self._client.leave()
        os.close(self._child.tickets_in)
        os.close(self._child.tickets_out)


class WorkerPool:
    def __init__(self, home: HomeParts, peers: Peers, forks: Forks, max_idle: int) -> None:
        self.home = home
        self.peers = peers
        self.forks = forks
        self.hostname = socket.gethostname()
        self.environments = Environments(home, peers, forks)
        self.alive: set[WorkerProcess] = set()
        self._monitor = Monitor(lambda: self.alive, Memory())
        home.background.spawn(self._monitor.run())
        self._max_idle = max_idle
        # The longest idle comes first.
        self._idle: dict[WorkerProcess, asyncio.TimerHandle] = {}
        self._retiring: dict[WorkerProcess, asyncio.TimerHandle] = {}

    def start(self, job: p.JobInfo, kind: WorkerKey, prepared: Prepared) -> WorkerProcess:
        """It takes over what was prepared. Raises OSError if there can be no more workers."""
        try:
            self.alive.add(worker := WorkerProcess(self, job, kind, prepared))
        except OSError:
            self.environments.parts.release(prepared.parts)
            raise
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
        """Once no process is left."""
        self.environments.parts.remove_all()

    def take_idle(self, kind: WorkerKey) -> WorkerProcess | None:
        worker = next((each for each in reversed(self._idle) if each.kind == kind), None)
        if worker and worker.has_lost_its_environment:
            self._end(worker)
            return self.take_idle(kind)
        if worker:
            self.forget(worker)
        return worker

    def keep_idle(self, worker: WorkerProcess) -> None:
        worker.employer = None
        self._idle[worker] = asyncio.get_running_loop().call_later(_IDLE_KEPT_S, self._end, worker)
        if len(self._idle) > self._max_idle:
            self._end(next(iter(self._idle)))

    def retire(self, worker: WorkerProcess) -> None:
        """Give an actor time to clean up."""
        worker.send(p.RetireActor())
        loop = asyncio.get_running_loop()
        self._retiring[worker] = loop.call_later(_RETIRE_PATIENCE_S, self._end, worker)

    def end_job(self, job_id: str) -> None:
        self.environments.end_job(job_id)
        for worker in [
            each for each in (*self._idle, *self._retiring) if each.kind.job_id == job_id
        ]:
            self._end(worker)

    def forget(self, worker: WorkerProcess) -> None:
        if expiry := self._idle.pop(worker, None) or self._retiring.pop(worker, None):
            expiry.cancel()

    def _end(self, worker: WorkerProcess) -> None:
        self.forget(worker)
        worker.kill()
