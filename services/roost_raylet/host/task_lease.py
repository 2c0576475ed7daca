"""As host: a lease that runs a backlog's tasks."""

import asyncio
import time
from collections.abc import Callable

from roost import protocol as p
from roost.core.model.quantities import CPU
from roost.core.model.reasons import ReasonCode
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.protocol import Failure, NodeRef, ObjectId
from roost_raylet.environments.preparation import SetupFailed
from roost_raylet.host.lease import HostParts
from roost_raylet.host.memory_monitor import Stake
from roost_raylet.host.worker_lease import PushedTask, WorkerLease
from roost_raylet.host.workers import Exit, WorkerKey, WorkerProcess
from roost_raylet.reasons.call_queues import host_reason

# Queued tasks go back to their home once the one ahead of them has run this long.
_SLOW_S = 0.02
# Time for a result that is on its way to be read.
_LEAST_WATCH_S = 0.002
_MAX_NAME_CHARACTERS = 100


class TaskLease(WorkerLease):
    """It gets a worker with its first task, and ends if that worker does."""

    def __init__(
        self, site: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(site, notice, on_freed)
        self._started = False
        self._lent = False
        self._timer: asyncio.TimerHandle | None = None
        # What its tasks wait for while it has no worker: their environment, or free memory.
        self._delay: asyncio.Task[None] | None = None
        self._short_of_memory = False
        # Of its present run of tasks, and of the one that is first among them now.
        self._began_s = self._first_began_s = 0.0

    def run(self, home: NodeRef, task: p.Task) -> None:
        if not (self.worker or self._delay):
            try:
                self._find_worker(task.environment)
            except OSError as error:
                self._admit(home, task)
                self._could_not_start(error)
                return
        if (worker := self.worker) is None:
            self._admit(home, task)
            return
        if not self.visits:
            worker.title = task.name
            self._began_s = self._first_began_s = time.monotonic()
        elif self._timer is None:
            self._watch_first()
        self._send(worker, home, task, worker.issue_ticket())

    def describe(self) -> reports.HostedLease:
        if not self.exited:
            first = next(iter(self.visits.values()), None)
            self.status.task_name = first.task.name[:_MAX_NAME_CHARACTERS] if first else ""
        return self.status

    def progress(self) -> p.Progress:
        """Say which of its tasks has begun, and why the others have not."""
        node_id, begun, code = self.notice.node_id, set(), ReasonCode.STARTING
        if self.status.phase == reports.LEASE_PHASE_PREPARING:
            spent = f"{time.monotonic() - self._began_s:.0f} s"
            where = f"node {node_id} has been preparing its environment for {spent}"
            code, detail = ReasonCode.PREPARING_ENV, f"{where}: {self.status.step}"
        elif self._short_of_memory:
            detail = f"node {node_id} killed its worker for lack of memory, and it will run again"
        elif not self._started or self.exited:
            detail = f"a worker is starting for it on node {node_id}"
        elif len(self.visits) > 1:
            begun.add(next(iter(self.visits)))
            detail = f"it is behind a few short tasks on node {node_id}"
        else:
            return p.Progress()
        return p.Progress({p.ANY_GROUP: host_reason(code, detail)}, begun)

    def stake(self) -> tuple[Stake, float]:
        if not self.visits:
            stake = Stake.NOTHING
        elif not next(iter(self.visits.values())).task.retries:
            stake = Stake.UNRETRIED_TASK
        elif self.status.phase == reports.LEASE_PHASE_BLOCKED:
            stake = Stake.BLOCKED_TASK
        else:
            stake = Stake.RETRIED_TASK
        return stake, self._began_s

    def interrupt(self, cancel: p.Cancel) -> None:
        if cancel.id in self.visits:
            if self.worker:
                self._take_back(self.worker, keep_first=False)
            else:
                # The build goes on for its next task, or stops when the idle lease is given up.
                self._give_back([self.visits[cancel.id]])
        super().interrupt(cancel)
        if self.worker and cancel.id in self.visits and cancel.force:
            self.worker.kill()

    def stop(self) -> None:
        if (worker := self.worker) is None:
            if self._delay:
                self._delay.cancel()
            self._lose([], self.ending)
            self.end()
            return
        # An idle worker may still have memory on its GPU, which the next lease will want.
        unfit = self.notice.devices or worker.killed or self.evicted or not self._started
        if self.visits or unfit:
            worker.kill()
            return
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
                self._first_began_s = time.monotonic()
                if message.duration_s > _SLOW_S / 4:
                    self._take_back(worker)
        elif type(message) is p.Blocked and self.visits:
            self._set_blocked(message.blocked)
            if message.blocked:
                self._lent = CPU in self.notice.amounts
                self._take_back(worker)
        elif type(message) is p.LeaseStarted:
            self._started = True

    def on_exit(self, ended: Exit) -> None:
        worker, self.worker = self.worker, None
        # The tickets that are left show which tasks never began. Those lose no retry.
        unused = worker.take_tickets_back() if worker else []
        begun = [visit for visit in self.visits.values() if visit.ticket not in unused]
        if worker and not worker.tasks_finished:
            # Or workers that cannot even start would be tried for ever.
            begun = begun or list(self.visits.values())[:1]
        # The last report names the function that the worker died in, for the history.
        self.status.task_name = begun[0].task.name[:_MAX_NAME_CHARACTERS] if begun else ""
        self.status.crashed = bool(begun) and not self.ending
        shortage = worker.shortage if worker else None
        if self.ending:
            self._lose(begun, self.ending)
        elif shortage and shortage.pause_s and begun and all(each.task.retries for each in begun):
            self._give_back([visit for visit in self.visits.values() if visit not in begun])
            self._delay = self.site.home.background.spawn(self._pause(shortage.pause_s, ended))
            return
        else:
            # Alone, or beside work that does not end, it would only be killed again.
            self._lose(begun, ended.cause, shortage is not None, ended.failure)
        # A worker that has made its `max_calls` exits between tasks, which is no loss to record.
        retired = ended.code == 0 and not begun
        self.end(ended.code, self.ending or (None if retired else ended.cause))

    async def _pause(self, pause_s: float, ended: Exit) -> None:
        """Other tasks shared the blame, so it uses no retry. Nothing takes its place meanwhile."""
        self._short_of_memory = True
        await asyncio.sleep(pause_s)
        self._lose([], ended.cause)
        self.end(ended.code, ended.cause)

    def _find_worker(self, environment: p.Environment | None) -> None:
        kind, workers = self._kind(environment), self.site.workers
        if idle := workers.take_idle(kind):
            self._employ(idle)
        elif prepared := workers.environments.at_once(job := self.job(), environment):
            self._employ(workers.start(job, kind, prepared))
        else:
            self._began_s = time.monotonic()
            self._delay = self.site.home.background.spawn(self._start_later(kind, environment))

    async def _start_later(self, kind: WorkerKey, environment: p.Environment | None) -> None:
        try:
            prepared = await self._prepare(self.job(), environment)
            self._employ(self.site.workers.start(self.job(), kind, prepared))
        except SetupFailed as error:
            self._lose([], error.cause, True, Failure.ENVIRONMENT_FAILED)
            self.end(1, Cause(code=Cause.ENVIRONMENT_FAILED))
        except OSError as error:
            self._could_not_start(error)
        else:
            waiting, self.visits, self._delay = self.visits, {}, None
            for visit in waiting.values():
                self.run(visit.home, visit.task)
                self.site.home.objects.remove_refs(visit.task.refs)

    def _could_not_start(self, error: OSError) -> None:
        cause = Cause(code=Cause.WORKER_NOT_STARTED, text=error.strerror or "")
        self._lose(list(self.visits.values()), cause)
        self.end(1, cause)

    def _employ(self, worker: WorkerProcess) -> None:
        self.worker, worker.employer = worker, self
        worker.send(self.assignment())

    def _set_blocked(self, blocked: bool) -> None:
        phase = reports.LEASE_PHASE_BLOCKED if blocked else reports.LEASE_PHASE_RUNNING
        if phase != self.status.phase:
            self.status.phase = phase
            (self.site.reporter.urgent if blocked else self.site.reporter.changed)()

    def _watch_first(self) -> None:
        first = next(iter(self.visits))
        left_s = max(self._first_began_s + _SLOW_S - time.monotonic(), _LEAST_WATCH_S)
        self._timer = asyncio.get_running_loop().call_later(left_s, self._check_first, first)

    def _check_first(self, first: ObjectId) -> None:
        self._timer = None
        if self.worker and first in self.visits:
            self._take_back(self.worker)
        if len(self.visits) > 1:
            self._watch_first()

    def _take_back(self, worker: WorkerProcess, keep_first: bool = True) -> None:
        """Return the tasks that have not begun to their home, so that none sits behind a slow one.

        The worker may begin a task at this very moment, or be stuck in C code and read no message.
        The tickets settle it: each goes either to the worker or to this read.
        """
        if keep_first and len(self.visits) < 2:
            return
        unused = set(worker.take_tickets_back())
        self._give_back([visit for visit in self.visits.values() if visit.ticket in unused])

    def _give_back(self, returned: list[PushedTask]) -> None:
        for visit in returned:
            del self.visits[visit.task.id]
            self.site.home.objects.remove_refs(visit.task.refs)
        if returned:
            ids = [visit.task.id for visit in returned]
            self.site.peers.send(returned[0].home, p.TasksReturned(self.demand_id, self.grant, ids))
