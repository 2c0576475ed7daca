"""As host: what the leases that run a worker share, whether for tasks or for an actor."""

import os
from collections.abc import Callable
from typing import NamedTuple

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.core.model.quantities import CPU, ONE
from roost.internal import reports_pb2 as reports
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost.protocol import Failure, NodeRef, ObjectId
from roost_raylet.environments.preparation import Prepared, variables_of
from roost_raylet.host.inputs import run_message
from roost_raylet.host.lease import HostParts, LocalLease
from roost_raylet.host.workers import WorkerKey, WorkerProcess

_THREADS_VARIABLE = "OMP_NUM_THREADS"


class PushedTask(NamedTuple):
    """A task that has been pushed here, and has not finished."""

    home: NodeRef
    task: p.Task
    ticket: int


class WorkerLease(LocalLease):
    def __init__(
        self, site: HostParts, notice: LeaseNotice, on_freed: Callable[[int], None]
    ) -> None:
        super().__init__(site, notice, on_freed)
        self.demand_id = notice.demand_id
        self.grant = notice.incarnation or notice.id
        self.worker: WorkerProcess | None = None
        self.visits: dict[ObjectId, PushedTask] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.visits)

    def run(self, home: NodeRef, task: p.Task) -> None:
        raise NotImplementedError

    def interrupt(self, cancel: p.Cancel) -> None:
        if self.worker and (visit := self.visits.get(cancel.id)):
            # Force kills a task's worker, which must not return first and so let go of its tasks.
            if visit.task.actor or not cancel.force:
                self.worker.send(cancel)
            if cancel.recursive:
                self.site.home.tasks.cancel_children(cancel)

    def _kind(self, environment: p.Environment | None) -> WorkerKey:
        # Numerical libraries would otherwise start a thread for each of the machine's CPUs.
        threads = max(self.notice.amounts.get(CPU, 0) // ONE, 1)
        variables = {_THREADS_VARIABLE: os.environ.get(_THREADS_VARIABLE, str(threads))}
        if environment:
            variables |= variables_of(environment)
        variables |= self.gpu_variables()
        return WorkerKey(self.notice.job.id, self.notice.environment, tuple(variables.items()))

    async def _prepare(self, job: p.JobInfo, environment: p.Environment | None) -> Prepared:
        """The lease keeps its resources meanwhile, and its reports say what it waits for."""
        status, reporter, phase = self.status, self.site.reporter, self.status.phase

        def on_step(step: str) -> None:
            # The cancellation of this coroutine takes effect a moment after the lease's end.
            if not self.exited:
                status.phase, status.step = reports.LEASE_PHASE_PREPARING, step
                reporter.changed()

        prepared = await self.site.workers.environments.prepare(job, environment, on_step)
        status.phase, status.step = phase, ""
        reporter.urgent()
        return prepared

    def _admit(self, home: NodeRef, task: p.Task) -> None:
        """A task for which there is no worker yet."""
        self.visits[task.id] = PushedTask(home, task, 0)
        self.site.home.objects.add_refs(task.refs)

    def _send(self, worker: WorkerProcess, home: NodeRef, task: p.Task, ticket: int) -> None:
        self.visits[task.id] = PushedTask(home, task, ticket)
        if task.refs:
            self.site.home.objects.add_refs(task.refs)
            worker.send(run_message(self.site.home, task, ticket, len(self.visits)))
        else:
            worker.send(p.Run(task, {}, ticket))

    def _finished(self, finished: p.Finished, lent: bool = False) -> None:
        objects, visit = self.site.home.objects, self.visits.pop(finished.task)
        refs: list[ObjectId] = []
        for value in finished.values:
            refs += value.refs
            if value.blob:
                self.site.home.blobs.adopt(value.blob)
        objects.send(visit.home, p.Done(self.demand_id, self.grant, finished, lent), tuple(refs))
        if visit.task.refs:
            objects.remove_refs(visit.task.refs)

    def _lose(
        self,
        begun: list[PushedTask],
        cause: Cause | None,
        final: bool = False,
        failure: Failure | None = None,
    ) -> None:
        for home in {visit.home for visit in self.visits.values()}:
            ids = [visit.task.id for visit in begun if visit.home == home]
            lost = p.GrantLost(self.demand_id, self.grant, ids, cause_words(cause), final, failure)
            self.site.peers.send(home, lost)
        refs = [ref for visit in self.visits.values() for ref in visit.task.refs]
        self.visits.clear()
        self.site.home.background.in_slices(refs, self.site.home.objects.remove_refs)
