"""Runs a backlog's tasks under one lease, one at a time in one worker. This is the per-task path.

A home pushes short tasks ahead, so that the worker never waits for the next one. When the running
task turns out slow or blocks, the lease gives the queued ones back to their home.
"""

import asyncio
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
from roost_raylet.host.memory_monitor import KillCost
from roost_raylet.host.worker_lease import PushedTask, WorkerLease
from roost_raylet.host.workers import ExitInfo, WorkerKey, WorkerProcess
from roost_raylet.reasons.call_queues import host_reason

# Queued tasks go back to their home once the one ahead of them has run this long.
_SLOW_TASK_S = 0.02
# The timer waits at least this long, so that a result which is on its way can be read.
_MIN_TIMER_S = 0.002
_MAX_NAME_CHARACTERS = 100


class TaskLease(WorkerLease):
    """A lease for tasks. It gets a worker with its first task, and ends if that worker exits."""

    def __init__(
        self, host: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(host, notice, on_freed)
        # True once the worker has acknowledged this lease.
        self._worker_ready = False
        # True once a task has blocked and lent out its CPU. It may resume while that CPU is in use,
        # so the home must not reuse the lease, and the overdraft ends with that task.
        self._lent_cpu = False
        self._slow_task_timer: asyncio.TimerHandle | None = None
        # What the tasks wait for while there is no worker: their environment, or free memory.
        self._delay: asyncio.Task[None] | None = None
        self._short_of_memory = False
        # When the lease last went from having no task to having one.
        self._began_s = 0.0
        # When the oldest unfinished task began to run.
        self._first_began_s = 0.0

    def run(self, home: NodeRef, task: p.Task) -> None:
        """Send a task to the worker, or keep it until there is one."""
        if not (self.worker or self._delay):
            try:
                self._find_worker(task.environment)
            except OSError as error:
                self._keep_until_started(home, task)
                self._could_not_start(error)
                return
        if (worker := self.worker) is None:
            self._keep_until_started(home, task)
            return
        if not self.unfinished:
            worker.output.title = task.name
            self._began_s = self._first_began_s = self._now_s()
        elif self._slow_task_timer is None:
            self._start_slow_task_timer()
        self._send_task(worker, home, task, worker.issue_ticket())

    def describe(self) -> reports.HostedLease:
        if not self.exited:
            first = next(iter(self.unfinished.values()), None)
            self.status.task_name = first.task.name[:_MAX_NAME_CHARACTERS] if first else ""
        return self.status

    def progress(self) -> p.Progress:
        """Say which of the lease's tasks has begun, and why the others have not."""
        node_id = self.notice.node_id
        code = ReasonCode.STARTING
        begun, running_s = set(), self._now_s() - self._first_began_s
        if self.status.phase == reports.LEASE_PHASE_PREPARING:
            spent = f"{self._now_s() - self._began_s:.0f} s"
            where = f"node {node_id} has been preparing its environment for {spent}"
            code, detail = ReasonCode.PREPARING_ENV, f"{where}: {self.status.step}"
        elif self._short_of_memory:
            detail = f"node {node_id} killed its worker for lack of memory, and it will run again"
        elif not self._worker_ready or self.exited:
            detail = f"a worker is starting for it on node {node_id}"
        elif len(self.unfinished) > 1:
            begun.add(next(iter(self.unfinished)))
            detail = f"it is behind a few short tasks on node {node_id}"
        else:
            return p.Progress(running_s=running_s)
        return p.Progress({p.ANY_GROUP: host_reason(code, detail)}, begun, running_s=running_s)

    def kill_cost(self) -> tuple[KillCost, float]:
        """Return what killing the worker would cost, which depends on the task that runs."""
        if not self.unfinished:
            cost = KillCost.NOTHING
        elif not next(iter(self.unfinished.values())).task.retries:
            cost = KillCost.UNRETRIED_TASK
        elif self.status.phase == reports.LEASE_PHASE_BLOCKED:
            cost = KillCost.BLOCKED_TASK
        else:
            cost = KillCost.RETRIED_TASK
        return cost, self._began_s

    def interrupt(self, cancel: p.Cancel) -> None:
        """Cancel a task: give it back if it has not begun, or else interrupt or kill its worker."""
        if cancel.id in self.unfinished:
            if self.worker:
                self._take_back(self.worker, keep_first=False)
            else:
                # The environment's build goes on for the next task, or stops with the idle lease.
                self._give_back([self.unfinished[cancel.id]])
        super().interrupt(cancel)
        if self.worker and cancel.id in self.unfinished and cancel.force:
            self.worker.kill()

    def stop(self) -> None:
        """Return the worker to the pool if it is idle and reusable, and otherwise kill it."""
        if (worker := self.worker) is None:
            if self._delay:
                self._delay.cancel()
            self._report_lost([], self.stop_cause)
            self.end()
            return
        # An idle worker may still have memory on its GPU, which the next lease will want.
        must_not_reuse = (
            self.notice.devices or worker.killed or self.evicted or not self._worker_ready
        )
        if self.unfinished or must_not_reuse:
            worker.kill()
            return
        self.host.workers.keep_idle(worker)
        self.worker = None
        self.end()

    def on_message(self, message: p.Message) -> None:
        """Handle what the worker says: that it has started, has finished a task, or is blocked."""
        if (worker := self.worker) is None:
            return
        if type(message) is p.Finished:
            worker.output.end_lines(message.task)
            worker.tasks_finished += 1
            self._on_finished(message, self._lent_cpu)
            self._set_blocked(False)
            if self.unfinished:
                self._first_began_s = self._now_s()
                # After a task that was not short, the queued ones are better run elsewhere.
                if message.duration_s > _SLOW_TASK_S / 4:
                    self._take_back(worker)
        elif type(message) is p.Blocked and self.unfinished:
            self._set_blocked(message.blocked)
            if message.blocked:
                self._lent_cpu = CPU in self.notice.amounts
                self._take_back(worker)
        elif type(message) is p.InputLost and message.task in self.unfinished:
            self._give_back([self.unfinished[message.task]])
            self._first_began_s = self.host.home.background.now_s()
        elif type(message) is p.LeaseStarted:
            self._worker_ready = True
        elif type(message) is p.Exiting and message.kind is p.ExitKind.GAVE_WAY:
            self.evicted = self.stop_cause or self.warning

    def on_exit(self, ended: ExitInfo) -> None:
        """Tell the home which tasks had begun when the worker exited, and end the lease.

        A task that was killed for memory while others ran gets a pause in place of the loss.
        """
        worker, self.worker = self.worker, None
        if ended.failure is Failure.ENVIRONMENT_FAILED and not self.stop_cause:
            self._environment_failed(ended.cause)
            return
        # The tickets that are left show which tasks never began. Those lose no retry.
        unread_tickets = worker.take_tickets_back() if worker else []
        begun = [each for each in self.unfinished.values() if each.ticket not in unread_tickets]
        if worker and not worker.tasks_finished and not begun:
            # The first task uses a retry, or workers that cannot start would be tried for ever.
            begun = list(self.unfinished.values())[:1]
        # The last report names the function that the worker died in, for the history.
        self.status.task_name = begun[0].task.name[:_MAX_NAME_CHARACTERS] if begun else ""
        self.status.crashed = bool(begun) and not self.stop_cause
        memory_kill = worker.memory_kill if worker else None
        can_retry = bool(begun) and all(each.task.retries for each in begun)
        if self.stop_cause:
            self._report_lost(begun, self.stop_cause)
        elif memory_kill and memory_kill.pause_s and can_retry:
            self._give_back([pushed for pushed in self.unfinished.values() if pushed not in begun])
            self._delay = self.host.home.background.spawn(
                self._retry_after_pause(memory_kill.pause_s, ended)
            )
            return
        else:
            # A task killed for memory while it ran alone, or beside work that does not end,
            # would only be killed again. So that loss is final.
            self._report_lost(
                begun, ended.cause, final=memory_kill is not None, failure=ended.failure
            )
        # A worker that has made its `max_calls` exits between tasks, which is no loss to record.
        retired = ended.code == 0 and not begun
        cause = self.stop_cause
        if cause is None and not retired:
            cause = ended.cause
        self.end(ended.code, cause)

    async def _retry_after_pause(self, pause_s: float, ended: ExitInfo) -> None:
        """Wait for other tasks to free memory, and then have the killed task run again.

        It uses no retry, as those tasks shared the blame. The lease keeps its resources meanwhile,
        so that no other task takes its place.
        """
        self._short_of_memory = True
        await asyncio.sleep(pause_s)
        self._report_lost([], ended.cause)
        self.end(ended.code, ended.cause)

    def _find_worker(self, environment: p.Environment | None) -> None:
        """Take an idle worker, start a new one, or begin to prepare its environment."""
        key, workers = self._worker_key(environment), self.host.workers
        if idle := workers.take_idle(key):
            self._attach_worker(idle)
            return
        job = self.job()
        if prepared := workers.environments.without_building(job, environment):
            self._attach_worker(workers.start(self.notice, job, key, prepared))
        else:
            self._began_s = self._now_s()
            self._delay = self.host.home.background.spawn(self._prepare_and_start(key, environment))

    async def _prepare_and_start(self, key: WorkerKey, environment: p.Environment | None) -> None:
        """Prepare the environment, start a worker in it, and send it the tasks that waited."""
        try:
            prepared = await self._prepare(self.job(), environment)
            self._attach_worker(self.host.workers.start(self.notice, self.job(), key, prepared))
        except SetupFailed as error:
            self._environment_failed(error.cause)
        except OSError as error:
            self._could_not_start(error)
        else:
            self._delay = None
            waiting, self.unfinished = self.unfinished, {}
            for pushed in waiting.values():
                self.run(pushed.home, pushed.task)
                self.host.home.objects.remove_refs(pushed.task.refs)

    def _environment_failed(self, cause: Cause) -> None:
        self._report_lost([], cause, final=True, failure=Failure.ENVIRONMENT_FAILED)
        self.end(1, Cause(code=Cause.ENVIRONMENT_FAILED))

    def _could_not_start(self, error: OSError) -> None:
        cause = Cause(code=Cause.WORKER_NOT_STARTED, text=error.strerror or "")
        self._report_lost(list(self.unfinished.values()), cause)
        self.end(1, cause)

    def _attach_worker(self, worker: WorkerProcess) -> None:
        self.worker, worker.lease = worker, self
        worker.send(self.start_message())

    def _set_blocked(self, blocked: bool) -> None:
        phase = reports.LEASE_PHASE_BLOCKED if blocked else reports.LEASE_PHASE_RUNNING
        if phase != self.status.phase:
            self.status.phase = phase
            if blocked:
                self.host.reporter.urgent()
            else:
                self.host.reporter.changed()

    def _start_slow_task_timer(self) -> None:
        """Set a timer for the moment at which the running task will count as slow."""
        first = next(iter(self.unfinished))
        left_s = max(self._first_began_s + _SLOW_TASK_S - self._now_s(), _MIN_TIMER_S)
        self._slow_task_timer = asyncio.get_running_loop().call_later(
            left_s, self._on_slow_task_timer, first
        )

    def _on_slow_task_timer(self, first: ObjectId) -> None:
        """Take the queued tasks back if the same task still runs, and time the next one."""
        self._slow_task_timer = None
        if self.worker and first in self.unfinished:
            self._take_back(self.worker)
        if len(self.unfinished) > 1:
            self._start_slow_task_timer()

    def _take_back(self, worker: WorkerProcess, keep_first: bool = True) -> None:
        """Return the tasks that have not begun to their home, so that none sits behind a slow one.

        The worker may begin a task at this very moment, or be stuck in C code and read no message.
        The tickets settle it: each goes either to the worker or to this read.
        """
        if keep_first and len(self.unfinished) < 2:
            return
        unread_tickets = set(worker.take_tickets_back())
        self._give_back(
            [pushed for pushed in self.unfinished.values() if pushed.ticket in unread_tickets]
        )

    def _give_back(self, returned: list[PushedTask]) -> None:
        """Drop tasks that the worker will not run, and send them back to their home."""
        for pushed in returned:
            del self.unfinished[pushed.task.id]
            self.host.home.objects.remove_refs(pushed.task.refs)
        if returned:
            ids = [pushed.task.id for pushed in returned]
            self.host.peers.send(returned[0].home, p.TasksReturned(self.demand_id, self.grant, ids))
