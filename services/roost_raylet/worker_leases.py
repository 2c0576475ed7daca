"""As host: the leases that run a worker, for a backlog's tasks or for an actor."""

import asyncio
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec import msgpack

from roost.core.quantities import CPU, ONE
from roost.core.reasons import Code
from roost.internal import reports_pb2 as reports
from roost.internal.notices_pb2 import LeaseNotice
from roost.sdk import protocol as p
from roost.sdk.protocol import NodeRef, ObjectId, Reason
from roost_raylet import kills
from roost_raylet.hosted import Hosted, Site
from roost_raylet.why import coming
from roost_raylet.workers import Kind, Worker

# Queued tasks go back to their home once the one ahead of them has run this long.
_SLOW_S = 0.02
_THREADS_VARIABLE = "OMP_NUM_THREADS"
_UNSET_VARIABLE = re.compile(r"\$\{[A-Z0-9_]+\}")


class Visit(NamedTuple):
    """A task that has been pushed here, and has not finished."""

    home: NodeRef
    task: p.Task
    ticket: int


class WorkerLease(Hosted):
    def __init__(self, site: Site, notice: LeaseNotice, on_freed: Callable[[int], None]) -> None:
        super().__init__(site, notice, on_freed)
        self.demand_id = notice.demand_id
        self.grant = notice.incarnation or notice.id
        self.worker: Worker | None = None
        self.visits: dict[ObjectId, Visit] = {}

    def run(self, home: NodeRef, task: p.Task) -> None:
        raise NotImplementedError

    def interrupt(self, cancel: p.Cancel) -> None:
        if self.worker and cancel.id in self.visits:
            self.worker.send(cancel)
            if cancel.recursive:
                self.site.home.tasks.cancel_children(cancel)

    def on_message(self, message: p.Message) -> None:
        raise NotImplementedError

    def _kind(self, environment: p.Environment | None) -> Kind:
        # Numerical libraries would otherwise start a thread for each of the machine's CPUs.
        threads = max(self.notice.amounts.get(CPU, 0) // ONE, 1)
        variables = {_THREADS_VARIABLE: os.environ.get(_THREADS_VARIABLE, str(threads))}
        if environment:
            variables |= {name: _expanded(text) for name, text in environment.env_vars.items()}
        variables |= self.gpu_variables()
        return Kind(self.notice.job.id, tuple(variables.items()))

    def _send(self, worker: Worker, home: NodeRef, task: p.Task, ticket: int) -> None:
        self.visits[task.id] = Visit(home, task, ticket)
        values = {}
        if task.refs:
            objects, blobs = self.site.home.objects, self.site.home.blobs
            objects.hold(task.refs)
            for input_id in task.inputs:
                if (value := objects.value_of(input_id)) is None:
                    # Asked for now, while the tasks ahead of this one run.
                    objects.when_ready(input_id, lambda *_: None)
                elif value := blobs.at_hand(value):
                    values[input_id] = value
        worker.send(p.Run(task, values, ticket))

    def _finished(self, finished: p.Finished, lent: bool = False) -> None:
        objects, visit = self.site.home.objects, self.visits.pop(finished.task)
        refs: tuple[ObjectId, ...] = ()
        for value in finished.values:
            refs += value.refs
            if value.blob:
                self.site.home.blobs.adopt(value.blob)
        objects.send(visit.home, p.Done(self.demand_id, self.grant, finished, lent), refs)
        if visit.task.refs:
            objects.release(visit.task.refs)

    def _lose(self, begun: list[Visit], detail: str, final: bool = False) -> None:
        for home in {visit.home for visit in self.visits.values()}:
            ids = [visit.task.id for visit in begun if visit.home == home]
            self.site.peers.send(home, p.Lost(self.demand_id, self.grant, ids, detail, final))
        for visit in self.visits.values():
            self.site.home.objects.release(visit.task.refs)
        self.visits.clear()


class TaskLease(WorkerLease):
    """It gets a worker with its first task, and ends if that worker does."""

    def __init__(self, site: Site, notice: LeaseNotice, on_freed: Callable[[int], None]) -> None:
        super().__init__(site, notice, on_freed)
        self._started = False
        self._lent = False
        self._timer: asyncio.TimerHandle | None = None

    def run(self, home: NodeRef, task: p.Task) -> None:
        try:
            worker = self.worker or self._employ(task.environment)
        except OSError as error:
            detail = f"its worker could not start: {error.strerror}"
            self.site.peers.send(home, p.Lost(self.demand_id, self.grant, [task.id], detail))
            self.end(1, detail)
            return
        if not self.visits:
            worker.title = task.name
        elif self._timer is None:
            self._watch_first()
        self._send(worker, home, task, worker.issue_ticket())

    def why(self, task_id: ObjectId) -> Reason | None:
        node_id = self.notice.node_id
        if not self._started or self.exited:
            return coming(Code.STARTING, f"a worker is starting for it on node {node_id}")
        if task_id in self.visits and task_id != next(iter(self.visits)):
            return coming(Code.STARTING, f"it is behind a few short tasks on node {node_id}")
        return None

    def interrupt(self, cancel: p.Cancel) -> None:
        if self.worker and cancel.id in self.visits:
            self._take_back(self.worker, keep_first=False)
        super().interrupt(cancel)
        if self.worker and cancel.id in self.visits and cancel.force:
            self.worker.kill()

    def stop(self) -> None:
        worker = self.worker
        # An idle worker may still have memory on its GPU, which the next lease will want.
        if worker and (self.visits or self.notice.devices or worker.killed or not self._started):
            worker.kill()
            return
        if worker:
            self.site.workers.keep_idle(worker)
        self.worker = None
        self.end()

    def on_message(self, message: p.Message) -> None:
        if (worker := self.worker) is None:
            return
        if type(message) is p.Finished:
            worker.tasks_finished += 1
            self._finished(message, self._lent)
            self._set_blocked(False)
            if self.visits:
                worker.title = next(iter(self.visits.values())).task.name
                if message.duration_s > _SLOW_S / 4:
                    self._take_back(worker)
        elif type(message) is p.Blocked and self.visits:
            self._set_blocked(message.blocked)
            if message.blocked:
                self._lent = CPU in self.notice.amounts
                self._take_back(worker)
        elif type(message) is p.Started:
            self._started = True

    def on_exit(self, exit_code: int, detail: str) -> None:
        worker, self.worker = self.worker, None
        unused = worker.take_tickets_back() if worker else []
        begun = [visit for visit in self.visits.values() if visit.ticket not in unused]
        if worker and not worker.tasks_finished:
            # Or workers that cannot even start would be tried for ever.
            begun = begun or list(self.visits.values())[:1]
        self._lose(begun, self.revoked or detail)
        self.end(exit_code, detail)

    def _employ(self, environment: p.Environment | None) -> Worker:
        kind, workers = self._kind(environment), self.site.workers
        worker = self.worker = workers.take_idle(kind) or workers.start(self.job(), kind)
        worker.employer = self
        worker.send(self.assignment())
        return worker

    def _set_blocked(self, blocked: bool) -> None:
        phase = reports.LEASE_PHASE_BLOCKED if blocked else reports.LEASE_PHASE_RUNNING
        if phase != self.status.phase:
            self.status.phase = phase
            (self.site.reporter.urgent if blocked else self.site.reporter.changed)()

    def _watch_first(self) -> None:
        first = next(iter(self.visits))
        self._timer = asyncio.get_running_loop().call_later(_SLOW_S, self._check_first, first)

    def _check_first(self, first: ObjectId) -> None:
        self._timer = None
        if self.worker and first in self.visits:
            self._take_back(self.worker)
        if len(self.visits) > 1:
            self._watch_first()

    def _take_back(self, worker: Worker, keep_first: bool = True) -> None:
        """Return the tasks that have not begun."""
        if keep_first and len(self.visits) < 2:
            return
        unused = set(worker.take_tickets_back())
        returned = [visit for visit in self.visits.values() if visit.ticket in unused]
        for visit in returned:
            del self.visits[visit.task.id]
            self.site.home.objects.release(visit.task.refs)
        if returned:
            ids = [visit.task.id for visit in returned]
            self.site.peers.send(returned[0].home, p.Returned(self.demand_id, self.grant, ids))


class ActorLease(WorkerLease):
    """One incarnation of an actor, always in a new worker."""

    def __init__(self, site: Site, notice: LeaseNotice, on_freed: Callable[[int], None]) -> None:
        super().__init__(site, notice, on_freed)
        self.status.phase = reports.LEASE_PHASE_STARTING
        self._last_word = ""
        self._constructor = msgpack.decode(notice.actor.payload, type=p.ActorPayload).constructor
        self._constructed = asyncio.Event()
        self._starting = site.home.background.spawn(self._start())

    def run(self, home: NodeRef, task: p.Task) -> None:
        if self.worker:
            self._send(self.worker, home, task, 0)

    def stop(self) -> None:
        self._starting.cancel()
        if self.worker is None:
            self.end()
        elif self.revoked == kills.UNWANTED and self._constructed.is_set():
            self.site.workers.retire(self.worker)
        else:
            self.worker.kill()

    def on_message(self, message: p.Message) -> None:
        if type(message) is p.Finished:
            self._finished(message)
        elif type(message) is p.Constructed and self.worker:
            self.worker.title = message.title
            self._constructed.set()
        elif type(message) is p.Exiting:
            self._last_word, self.status.final = message.detail, True

    def on_exit(self, exit_code: int, detail: str) -> None:
        self.worker, detail = None, self.revoked or self._last_word or detail
        self._starting.cancel()
        final = self.status.final or self.revoked not in (None, kills.RESTARTED)
        self._lose(list(self.visits.values()), detail, final)
        self.end(exit_code, detail)

    async def _start(self) -> None:
        objects = self.site.home.objects
        objects.hold([self._constructor])
        try:
            value = await objects.ready(self._constructor)
            if value.failure:
                self.status.final = True
                self.end(1, f"its class and arguments are lost: {value.data.decode()}")
                return
            self._construct(msgpack.decode(value.data, type=p.Constructor))
            await self._constructed.wait()
            # The owner lets go of the arguments when it hears that the actor is alive.
            await objects.settle(value.refs)
            self.status.phase = reports.LEASE_PHASE_RUNNING
            self.site.reporter.urgent()
        except OSError as error:
            self.end(1, f"its worker could not start: {error.strerror}")
        finally:
            objects.release([self._constructor])

    def _construct(self, constructor: p.Constructor) -> None:
        kind = self._kind(constructor.task.environment)
        worker = self.worker = self.site.workers.start(self.job(), kind)
        worker.employer, worker.title = self, constructor.task.name
        worker.send_output_to(constructor.creator)
        worker.send(self.assignment())
        worker.send(p.Construct(constructor, self.notice.actor.name, restarted=self.grant > 1))


def _expanded(text: str) -> str:
    """As in Ray, a value of `env_vars` may refer to the node's own variables."""
    return _UNSET_VARIABLE.sub("", os.path.expandvars(text))
