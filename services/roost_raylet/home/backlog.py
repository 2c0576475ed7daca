"""Queues the tasks of one class that have their inputs, and pushes them to their leases.

The node's reports tell the GCS how many leases each backlog wants. A lease is reused for task after
task, and given up by leaving it out of the next report. This is the per-task path.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby, islice

from roost import protocol as p
from roost.internal import reports_pb2
from roost.internal.types_pb2 import FunctionCount, TaskClass
from roost.protocol import CANCELLED, Failure, NodeRef, ObjectId, Value, failed
from roost_raylet.home.crash_pauses import CrashPauses
from roost_raylet.home.task_records import node_loss
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.home.tasks import Tasks
from roost_raylet.ports import Cancellable, Reports

# An idle lease is kept this long, as the next task is often on its way.
LINGER_S = 0.1
# A worker is sent about this much work ahead, going by how long its last task took.
_PIPELINE_S = 0.01
MAX_PIPELINED = 128
# Nothing limits the leases of tasks that take no resources, and each lease is a process. So they
# ask for this many more at a time, and only while none of them has proved short for this long.
ZERO_RESOURCE_LEASES_STEP = 8
_ZERO_RESOURCE_LEASES_PAUSE_S = 0.1
# With a longer queue than this, the class is using all the free resources that there are. A new
# grant could then only choose the node that has just come free, so leases are reused.
SATURATING_QUEUE = 100
# A backlog streams while one of its leases has gone on from one task to another this recently.
_STREAMING_S = 60.0
# These keep a backlog's list of functions, which is logged, short.
_MAX_TASKS_IN_ORDER = 200
_MAX_RUNS_IN_ORDER = 8
_MAX_FUNCTIONS_NAMED = 20


class BacklogLease:
    """A lease as its backlog sees it, with the tasks that are pushed under it."""

    __slots__ = ("done_s", "id", "idle_since_s", "node", "pushed", "recalled", "sequence", "window")

    def __init__(self, lease_id: int, node: NodeRef, sequence: int) -> None:
        self.id = lease_id
        self.node = node
        self.sequence = sequence
        self.pushed: dict[ObjectId, PendingTask] = {}
        # How many tasks may be pushed under it at once.
        self.window = 1
        self.recalled = False
        self.idle_since_s = 0.0
        # When a task last finished under it.
        self.done_s = -math.inf


class QueuedTasks:
    """The tasks that wait for a lease. Deeper ones go first, as parents wait; then older ones."""

    def __init__(self) -> None:
        self._by_depth: dict[int, OrderedDict[ObjectId, PendingTask]] = {}
        self.count = 0
        self._count_by_name: dict[str, int] = {}

    def __iter__(self) -> Iterator[PendingTask]:
        depths = sorted(self._by_depth, reverse=True)
        return chain.from_iterable(self._by_depth[depth].values() for depth in depths)

    def functions(self) -> list[tuple[str, int]]:
        """Count the tasks by function: exactly in order at the front, and in total further back.

        The list is empty if there is only one function. Those past a limit are counted under no
        name.
        """
        if len(self._count_by_name) < 2:
            return []
        front = groupby(each.task.name for each in islice(self, _MAX_TASKS_IN_ORDER))
        runs = [(name, len(list(run))) for name, run in islice(front, _MAX_RUNS_IN_ORDER)]
        rest = Counter(dict(islice(self._count_by_name.items(), _MAX_FUNCTIONS_NAMED)))
        for name, count in runs:
            rest[name] -= count
        runs += [(name, count) for name, count in rest.items() if count > 0]
        unnamed = self.count - sum(count for _, count in runs)
        return [*runs, ("", unnamed)] if unnamed else runs

    def firsts(self) -> Iterator[PendingTask]:
        """Yield the next task at each depth."""
        return (next(iter(tasks.values())) for tasks in self._by_depth.values())

    def add(self, pending: PendingTask, first: bool = False) -> None:
        task = pending.task
        if (tasks := self._by_depth.get(task.depth)) is None:
            tasks = self._by_depth[task.depth] = OrderedDict()
        tasks[task.id] = pending
        if first:
            tasks.move_to_end(task.id, last=False)
        self.count += 1
        self._count_by_name[task.name] = self._count_by_name.get(task.name, 0) + 1

    def pop(self) -> PendingTask:
        pending = next(iter(self._by_depth[max(self._by_depth)].values()))
        self.remove(pending)
        return pending

    def remove(self, pending: PendingTask) -> None:
        tasks = self._by_depth[pending.task.depth]
        del tasks[pending.task.id]
        if not tasks:
            del self._by_depth[pending.task.depth]
        self.count -= 1
        name = pending.task.name
        if left := self._count_by_name[name] - 1:
            self._count_by_name[name] = left
        else:
            del self._count_by_name[name]


class TaskBacklog:
    """The TaskQueue of one task class.

    It ends when it has neither tasks nor leases. The next task of its class starts a backlog with a
    new id.
    """

    def __init__(
        self,
        first: PendingTask,
        tasks: Tasks,
        reporter: Reports,
        on_end: Callable[["TaskBacklog"], None],
        on_input_lost: Callable[[PendingTask], None],
    ) -> None:
        self.id = tasks.loop.new_id()
        self.job = first.job
        self.key = first.task.task_class
        self.task_class = TaskClass.FromString(self.key)
        self.name = first.task.name
        self.queue = QueuedTasks()
        self.leases: dict[int, BacklogLease] = {}
        # Every task that has its inputs and has not finished, whether queued, paused or pushed.
        self.wanted = 0
        self._loop = tasks.loop
        # When a lease was last granted, or a task last finished.
        self.progress_s = self._loop.now_s()
        self._tasks = tasks
        self._reporter = reporter
        self._on_end = on_end
        self._on_input_lost = on_input_lost
        # The tasks in a crash loop, which want no lease until they are back in the queue.
        self.paused = CrashPauses(self._loop, self._resume)
        self._idle: dict[int, BacklogLease] = {}
        # The busy leases whose windows are not full. A plain dict would be slow to pop from the
        # front.
        self._open: OrderedDict[int, BacklogLease] = OrderedDict()
        self._linger: Cancellable | None = None
        self._ended = self._streaming = False
        self._zero_resource_leases = ZERO_RESOURCE_LEASES_STEP
        self._zero_resource_leases_due_s = self.progress_s + _ZERO_RESOURCE_LEASES_PAUSE_S

    @property
    def runnable(self) -> int:
        """How many of its tasks could use a lease now."""
        return self.wanted - len(self.paused)

    def describe(self) -> reports_pb2.Backlog:
        """Return this backlog's entry in a report."""
        first = next(iter(self.queue), None)
        if first:
            self.name = first.task.name
        # A lease that is between two tasks just now does not change the answer.
        since_s = self._loop.now_s() - _STREAMING_S
        self._streaming = any(
            lease.done_s > since_s and (lease.pushed or self._streaming)
            for lease in self.leases.values()
        )
        return reports_pb2.Backlog(
            streaming=self._streaming,
            id=self.id,
            task_class=self.task_class,
            wanted=self.runnable
            if self.task_class.shape.amounts
            else self._zero_resource_leases_wanted(),
            name=self.name,
            depth=first.task.depth if first else 0,
            oldest_submitted_us=self._oldest_submitted_us(),
            functions=[FunctionCount(name=name, count=n) for name, n in self.queue.functions()],
        )

    def _oldest_submitted_us(self) -> int | None:
        """Return when the oldest task that has not begun was submitted, if there is one."""
        waiting = list(self.queue.firsts())
        for lease in self.leases.values():
            # The first task under a lease is running, so the second is the oldest that waits.
            waiting += islice(lease.pushed.values(), 1, 2)
        return min((pending.submitted_us for pending in waiting), default=None)

    def _zero_resource_leases_wanted(self) -> int:
        """Return how many leases to ask for, for tasks that take no resources."""
        if (
            self.runnable > self._zero_resource_leases
            and self._loop.now_s() >= self._zero_resource_leases_due_s
        ):
            self._zero_resource_leases = len(self.leases) + ZERO_RESOURCE_LEASES_STEP
            self._zero_resource_leases_due_s = self._loop.now_s() + _ZERO_RESOURCE_LEASES_PAUSE_S
            self._loop.later(_ZERO_RESOURCE_LEASES_PAUSE_S, self._reporter.changed)
        return min(self.runnable, self._zero_resource_leases)

    def add(self, pending: PendingTask) -> None:
        pending.transition(TaskState.QUEUED)
        pending.queue = self
        if not self.wanted:
            self.name = pending.task.name
        self.wanted += 1
        # A rerun is older than all that wait, and other tasks wait for it.
        self.queue.add(pending, first=pending.remake is not None)
        self._dispatch()
        if self.wanted > len(self.leases):
            self._reporter.backlog_grew()
        # This is the first task for which there is no lease, so it waits for the next report.
        if self.queue.count == 1 and self.runnable == len(self.leases) + 1:
            self._reporter.urgent()

    def remove(self, pending: PendingTask) -> None:
        self.wanted -= 1
        if pending.push:
            lease = self.leases[pending.push[1]]
            del lease.pushed[pending.task.id]
            self._classify(lease)
        elif not self.paused.remove(pending):
            self.queue.remove(pending)
        self._dispatch()

    def grant(self, lease_id: int, node: NodeRef, sequence: int) -> None:
        """Take up a new lease. `sequence` is that of the log batch which granted it."""
        if lease_id not in self.leases:
            self.leases[lease_id] = BacklogLease(lease_id, node, sequence)
            self.progress_s = self._loop.now_s()
            self._classify(self.leases[lease_id])
            self._dispatch()

    def recall(self, lease_id: int) -> None:
        """Push nothing more under a lease, and give it up once its tasks are accounted for."""
        if lease := self.leases.get(lease_id):
            lease.recalled = True
            self._classify(lease)
            self._dispatch()
        self._reporter.urgent()

    def on_done(self, done: p.Done) -> bool:
        """Finish or retry a task, and size its lease's window by how long the task took."""
        # A result may come after its task was retried elsewhere. It counts only under the lease
        # that has the task at present.
        lease, finished = self.leases.get(done.grant), done.finished
        pending = lease.pushed.pop(finished.task, None) if lease else None
        if lease is None or pending is None:
            return False
        self.progress_s = lease.done_s = self._loop.now_s()
        affordable = int(_PIPELINE_S / max(finished.duration_s, 1e-6))
        if affordable > 1:
            self._zero_resource_leases_due_s = self.progress_s + _ZERO_RESOURCE_LEASES_PAUSE_S
        lease.window = max(1, min(lease.window + 1, affordable, MAX_PIPELINED))
        # A task that blocked lent out its CPU, and may have resumed while that was in use. Its
        # lease is not reused, so the overdraft ends with that task.
        lease.recalled |= done.lent
        if self._wants_new_choice(lease):
            lease.window = 1
            lease.recalled |= self.queue.count <= SATURATING_QUEUE
        self._classify(lease)
        if finished.retry and pending.use_retry():
            self._tasks.discard(finished)
            if not self.paused.after_exception(pending):
                self._requeue([pending])
        else:
            self.wanted -= 1
            self._tasks.on_answered(pending, finished)
        self._dispatch()
        return True

    def _wants_new_choice(self, lease: BacklogLease) -> bool:
        """True if a lease's next task should get a new choice of node.

        The GCS chooses a node only when it grants a lease. That matters for SPREAD, and for a lease
        that spilled from its preferred node.
        """
        preference = self.task_class.preference
        spilled = preference.spills and p.id_of(lease.node) != preference.node_id
        return preference.spread or spilled

    def on_returned(self, returned: p.TasksReturned) -> None:
        """Put the tasks that a host gave back at the front of the queue."""
        if lease := self.leases.get(returned.grant):
            lease.window = 1
            taken = [lease.pushed.pop(key) for key in returned.tasks if key in lease.pushed]
            self._classify(lease)
            self._requeue(taken)
            self._dispatch()

    def on_lost(self, lost: p.GrantLost) -> None:
        """Give up a lease that has ended. Its tasks that had begun use a retry, or fail."""
        if (lease := self.leases.get(lost.grant)) is None:
            return
        self._give_up(lease)
        if lost.failure is Failure.ENVIRONMENT_FAILED:
            # The queued tasks have the same environment, and would each build it again.
            failure = failed(lost.failure, f"{self.name}() cannot run: {lost.detail}")
            self._fail(list(lease.pushed.values()), lambda _: failure)
            self.fail_waiting(failure)
            return
        again, crashed, begun = [], [], set(lost.begun)
        for key, pending in lease.pushed.items():
            if key not in begun:
                again.append(pending)
            elif lost.final or not pending.use_retry():
                crashed.append(pending)
                pending.loss = lost.cause
            elif not (lost.crashed and self.paused.after_crash(pending, lost.detail)):
                again.append(pending)
        self._requeue(again)
        self._fail(crashed, lambda task: _crashed(task, lost))
        self._dispatch()

    def _resume(self, pending: PendingTask) -> None:
        """Queue a task again after its pause in a crash loop."""
        self.queue.add(pending)
        self._dispatch()
        self._reporter.urgent()

    def on_death(self, node: NodeRef, detail: str, may_have_begun: bool = True) -> None:
        """Lose every lease on a dead node. Its tasks use a retry if they may have begun."""
        for lease in [lease for lease in self.leases.values() if lease.node == node]:
            begun = list(lease.pushed) if may_have_begun else []
            lost = p.GrantLost(self.id, lease.id, begun, detail, failure=Failure.NODE_DIED)
            lost.crashed, lost.cause = False, node_loss(node)
            self.on_lost(lost)

    def fail_all(self, failure: Value) -> None:
        """Fail every task, pushed ones included, and end the backlog."""
        unfinished = [each for lease in self.leases.values() for each in lease.pushed.values()]
        unfinished += [*self.queue, *self.paused.remove_all()]
        self.queue = QueuedTasks()
        self._end()
        self._fail(unfinished, lambda _: failure)

    def fail_waiting(self, failure: Value) -> None:
        """Fail the queued tasks. Those that are pushed may still finish."""
        waiting, self.queue = list(self.queue), QueuedTasks()
        self._fail(waiting, lambda _: failure)
        self._dispatch()

    def _requeue(self, again: list[PendingTask]) -> None:
        """Put tasks back at the front of the queue, in their order. Cancelled ones fail."""
        cancelled = []
        for pending in reversed(again):
            if pending.cancelled:
                cancelled.append(pending)
            else:
                pending.transition(TaskState.QUEUED)
                self.queue.add(pending, first=True)
        self._set_aside(again)
        self._fail(cancelled, lambda _: CANCELLED)

    def review_inputs(self, queued: Sequence[PendingTask]) -> None:
        """Give up those of these tasks that are queued here and have lost an input."""
        self._set_aside(queued)
        self._dispatch()

    def _set_aside(self, tasks: Sequence[PendingTask]) -> None:
        """Have queued tasks with a lost input wait for it again, so that they want no lease."""
        for pending in tasks:
            is_queued = pending.queue is self and pending.state is TaskState.QUEUED
            if is_queued and self._tasks.has_lost_input(pending):
                self.queue.remove(pending)
                self.wanted -= 1
                pending.queue = None
                pending.transition(TaskState.WAITING)
                self._on_input_lost(pending)

    def _fail(self, failing: list[PendingTask], failure_of: Callable[[p.Task], Value]) -> None:
        self.wanted -= len(failing)
        self._tasks.fail_each(failing, failure_of)

    def _dispatch(self) -> None:
        """Push queued tasks while a lease can take them, and end the backlog if nothing is left."""
        if self._ended:
            return
        while self.queue.count and (self._idle or self._open):
            # Take the lease that went idle last, so that unneeded ones expire; or else each open
            # one in turn.
            _, lease = self._idle.popitem() if self._idle else self._open.popitem(last=False)
            pending = self.queue.pop()
            lease.pushed[pending.task.id] = pending
            self._tasks.push(pending, self, lease.node, lease.id, lease.sequence)
            if len(lease.pushed) < lease.window:
                self._open[lease.id] = lease
        if self._idle and self._linger is None:
            self._linger = self._loop.later(LINGER_S, self._give_up_idle)
        if not self.wanted and not self.leases:
            self._end()
        self._reporter.changed()

    def _classify(self, lease: BacklogLease) -> None:
        """Sort a lease into idle, open or full, or give it up if it is recalled and empty."""
        self._open.pop(lease.id, None)
        if lease.recalled:
            if not lease.pushed:
                self._give_up(lease)
        elif not lease.pushed:
            lease.idle_since_s = self._loop.now_s()
            self._idle[lease.id] = lease
        elif len(lease.pushed) < lease.window:
            self._open[lease.id] = lease

    def _give_up_idle(self) -> None:
        self._linger = None
        for lease in list(self._idle.values()):
            if (left_s := lease.idle_since_s + LINGER_S - self._loop.now_s()) > 0:
                self._linger = self._loop.later(left_s, self._give_up_idle)
                break
            self._give_up(lease)
        self._dispatch()

    def _give_up(self, lease: BacklogLease) -> None:
        for leases in (self.leases, self._idle, self._open):
            leases.pop(lease.id, None)
        self._reporter.urgent()

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            if self._linger:
                self._linger.cancel()
            self._on_end(self)
            self._reporter.urgent()


def _crashed(task: p.Task, lost: p.GrantLost) -> Value:
    """Return the failure of a task whose last try was lost."""
    tries = f" in {task.retries + 1} tries" if task.retries > 0 else ", and has no retries"
    detail = f"{task.name}() did not finish{'' if lost.final else tries}: {lost.detail}"
    return failed(lost.failure or Failure.WORKER_CRASHED, detail)
