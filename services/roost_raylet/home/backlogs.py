"""Keeps one backlog for each task class, and passes on to it what concerns its leases.

That is the GCS's notices, tasks that a host gives back, and the deaths of nodes.
"""

from collections.abc import Iterator

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.internal import notices_pb2 as notices
from roost.internal.causes_pb2 import Cause
from roost.protocol import Failure, NodeRef, Value, failed
from roost_raylet.home.backlog import TaskBacklog
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.home.withdrawals import Withdrawals
from roost_raylet.ports import Network, Reports


class Backlogs:
    """The backlogs of this home. One is made when a task of a new class has its inputs."""

    def __init__(
        self, peers: Network, tasks: Tasks, withdrawals: Withdrawals, reporter: Reports
    ) -> None:
        self._peers = peers
        self._tasks = tasks
        self._withdrawals = withdrawals
        self._reporter = reporter
        self._by_class: dict[bytes, TaskBacklog] = {}
        self._is_review_due = False

    def __iter__(self) -> Iterator[TaskBacklog]:
        return iter(list(self._by_class.values()))

    def get(self, backlog_id: str) -> TaskBacklog | None:
        queue = self._tasks.queues.get(backlog_id)
        return queue if isinstance(queue, TaskBacklog) else None

    def submit(self, pending: PendingTask) -> None:
        """Admit a task, and add it to its backlog once it has its inputs."""
        if self._tasks.admit(pending):
            self._tasks.await_inputs(pending, self._add)

    def on_values_lost(self, ids: list[p.ObjectId]) -> None:
        """Take the tasks whose inputs are lost out of their backlogs, in the next turn."""
        if not self._is_review_due:
            self._is_review_due = True
            self._tasks.loop.soon(self._review_inputs)

    def _review_inputs(self) -> None:
        self._is_review_due = False
        for backlog in self:
            self._tasks.loop.in_slices(list(backlog.queue), backlog.review_inputs)

    def _await_inputs(self, pending: PendingTask) -> None:
        self._tasks.await_inputs(pending, self._add)

    def on_lease(self, notice: notices.LeaseNotice, sequence: int) -> None:
        """Apply a notice about a lease. One that is not taken up is left out of the next report."""
        backlog, node = self.get(notice.demand_id), p.node_ref(notice.node_id, notice.node_address)
        if backlog is None:
            return
        if notice.state == notices.LEASE_STATE_GRANTED:
            if not self._peers.death_of(node):
                backlog.grant(notice.id, node, sequence)
        else:
            # The notice that a lease has ended can overtake its last results. So this only stops
            # the pushing: the host's Done or GrantLost, or its death, accounts for each task.
            backlog.recall(notice.id)

    def on_refused(self, notice: notices.BacklogRefusedNotice) -> None:
        """Fail all the tasks of a backlog that the GCS has refused."""
        if (backlog := self.get(notice.id)) is None:
            return
        group_removed = notice.cause.code == Cause.GROUP_REMOVED
        kind = Failure.GROUP_REMOVED if group_removed else Failure.REFUSED
        failure = failed(kind, f"{backlog.name}() cannot run: {cause_words(notice.cause)}")
        if not (group_removed and backlog.job.options.fail_impossible):
            backlog.fail_all(failure)
            return

        def fail(withdrawal: Value | None) -> None:
            if self.get(backlog.id):
                backlog.fail_all(withdrawal or failure)

        self._withdrawals.find_failure(backlog.job, [backlog.task_class.bundle.group_id], fail)

    def _add(self, pending: PendingTask) -> None:
        if (backlog := self._by_class.get(pending.task.task_class)) is None:
            backlog = TaskBacklog(
                pending, self._tasks, self._reporter, self._forget, self._await_inputs
            )
            self._by_class[backlog.key] = self._tasks.queues[backlog.id] = backlog
            self._reporter.urgent()
        backlog.add(pending)

    def _forget(self, backlog: TaskBacklog) -> None:
        del self._by_class[backlog.key], self._tasks.queues[backlog.id]

    def on_returned(self, host: NodeRef, returned: p.TasksReturned) -> None:
        if backlog := self.get(returned.demand):
            backlog.on_returned(returned)

    def on_death(self, node: NodeRef, detail: str) -> None:
        for backlog in self:
            backlog.on_death(node, detail, self._peers.may_have_begun(node))
