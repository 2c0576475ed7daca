"""The base class of the leases that run a worker, for tasks or for an actor.

It sends pushed tasks to the worker, counts their references until they finish, and tells their
homes of each result or loss. This is the per-task path.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import gave_way
from roost.core.model.quantities import CPU, ONE
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.protocol import Failure, NodeRef, ObjectId
from roost_raylet.environments.variables import expand_variables
from roost_raylet.host.inputs import run_message
from roost_raylet.host.lease import HostParts, LocalLease
from roost_raylet.host.workers import WorkerKey, WorkerProcess

_THREADS_VARIABLE = "OMP_NUM_THREADS"


class PushedTask(NamedTuple):
    """A task that has been pushed here and has not finished. Its ticket is 0 if it has none."""

    home: NodeRef
    task: p.Task
    ticket: int


class WorkerLease(LocalLease):
    """A lease under which homes push tasks or actor calls to one worker."""

    def __init__(
        self, host: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(host, notice, on_freed)
        self._now_s = host.home.background.now_s
        self.demand_id = notice.demand_id
        # The number by which homes know this lease: an actor's incarnation, or else the lease's id.
        self.grant = notice.incarnation or notice.id
        self.worker: WorkerProcess | None = None
        # By task id, in the order of their arrival.
        self.unfinished: dict[ObjectId, PushedTask] = {}

    @property
    def pid(self) -> int:
        return self.worker.pid if self.worker else 0

    @property
    def is_busy(self) -> bool:
        return bool(self.unfinished)

    def run(self, home: NodeRef, task: p.Task) -> None:
        """Run a task that `home` has pushed under this lease."""
        raise NotImplementedError

    def warn(self, cause: Cause, is_warned: bool) -> None:
        if self.worker:
            self.worker.send(p.Preempt(is_warned))
        elif is_warned:
            self.evict(cause)

    def unfinished_task(self, id: ObjectId) -> p.Task | None:
        return pushed.task if (pushed := self.unfinished.get(id)) else None

    def running_task(self, after: ObjectId = "") -> p.Task | None:
        """Return the task that runs as far as the results show, or else the one after `after`."""
        tasks = (pushed.task for pushed in self.unfinished.values())
        if after in self.unfinished:
            next(task for task in tasks if task.id == after)
        return next(tasks, None)

    def interrupt(self, cancel: p.Cancel) -> None:
        """Pass a cancellation on to the worker, and if it is recursive to the task's children."""
        if self.worker and (pushed := self.unfinished.get(cancel.id)):
            # A forced cancel kills a task's worker, which is not sent the cancel too. The task
            # could otherwise return before the kill, and drop its references to the tasks that it
            # submitted.
            if pushed.task.actor or not cancel.force:
                self.worker.send(cancel)
            if cancel.recursive:
                self.host.home.tasks.cancel_children(cancel)

    def _worker_key(self, environment: p.Environment | None) -> WorkerKey:
        """Return the key of the workers that can serve this lease, with their variables."""
        # Numerical libraries would otherwise start a thread for each of the machine's CPUs.
        threads = max(self.notice.amounts.get(CPU, 0) // ONE, 1)
        variables = {_THREADS_VARIABLE: os.environ.get(_THREADS_VARIABLE, str(threads))}
        if environment:
            variables |= expand_variables(environment)
        variables |= self.device_variables()
        return WorkerKey(self.notice.job.id, self.notice.environment, tuple(variables.items()))

    def _keep_until_started(self, home: NodeRef, task: p.Task) -> None:
        """Keep a task for which there is no worker yet."""
        self.unfinished[task.id] = PushedTask(home, task, 0)
        self.host.home.objects.add_refs(task.refs)

    def _send_task(self, worker: WorkerProcess, home: NodeRef, task: p.Task, ticket: int) -> None:
        """Send a task to the worker, and count its references until it finishes."""
        self.unfinished[task.id] = PushedTask(home, task, ticket)
        if task.refs:
            self.host.home.objects.add_refs(task.refs)
            worker.send(run_message(self.host.home, task, ticket, len(self.unfinished)))
        else:
            worker.send(p.Run(task, {}, ticket))

    def _on_finished(self, finished: p.Finished, lent_cpu: bool = False) -> None:
        """Send a task's results to its home, and remove the task's references."""
        objects, pushed = self.host.home.objects, self.unfinished.pop(finished.task)
        refs: list[ObjectId] = []
        for value in finished.values:
            refs += value.refs
            if value.blob:
                self.host.home.blobs.adopt(value.blob)
        objects.send(
            pushed.home, p.Done(self.demand_id, self.grant, finished, lent_cpu), tuple(refs)
        )
        if pushed.task.refs:
            objects.remove_refs(pushed.task.refs)

    def _report_lost(
        self,
        begun: list[PushedTask],
        cause: Cause | None,
        final: bool = False,
        failure: Failure | None = None,
    ) -> None:
        """Tell each home with tasks here that the grant is lost, and which of them began.

        A task that gave way counts as not begun, so that it runs again and uses no retry.
        """
        if gave_way(cause):
            begun = []
        crashed = self.status.crashed or self.stop_cause is None
        for home in dict.fromkeys(pushed.home for pushed in self.unfinished.values()):
            ids = [pushed.task.id for pushed in begun if pushed.home == home]
            detail = cause_words(cause)
            lost = p.GrantLost(self.demand_id, self.grant, ids, detail, final, failure, crashed)
            lost.cause = cause.SerializeToString() if cause and ids else b""
            self.host.peers.send(home, lost)
        refs = [ref for pushed in self.unfinished.values() for ref in pushed.task.refs]
        self.unfinished.clear()
        self.host.home.background.in_slices(refs, self.host.home.objects.remove_refs)
