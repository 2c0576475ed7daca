"""Cancels the tasks of a worker that has ended, once nobody refers to their results.

When a task returns, the tasks that it submitted stop depending on its worker. An actor's never do.
Cancelling a running task kills its worker, so that task's own tasks are orphans next. If the worker
gave way, a running task is cancelled only if it is preemptible too.
"""

from collections import deque

from roost import protocol as p
from roost.internal.types_pb2 import TaskClass
from roost.protocol import ObjectId
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import SLICE


class Submitter:
    """Follows the unfinished tasks that would be orphans if one process ended now."""

    def __init__(self, tasks: Tasks, objects: ObjectTable) -> None:
        self.is_actor = False
        self._gave_way = False
        self._tasks = tasks
        self._objects = objects
        self._children: dict[ObjectId, PendingTask] = {}
        # The calls of actors that the process was waiting for when it ended.
        self._awaited: set[ObjectId] = set()
        # A queue, as ending one orphan frees its inputs, and a chain of those may be long.
        self._to_review: deque[PendingTask] = deque()

    def add(self, pending: PendingTask) -> None:
        """Note a task that the process has submitted. A driver's end with their job instead."""
        if pending.task.parent or self.is_actor:
            self._children[pending.task.id] = pending
            pending.siblings = self._children

    def on_finished(self) -> None:
        """Forget the children of a task that has returned. An actor keeps its children."""
        if self._children and not self.is_actor:
            self._children = {}

    def on_gone(self, gave_way: bool) -> None:
        """Make orphans of the process's tasks. Call this before its references are removed."""
        self._gave_way, review_later = gave_way, self._review_later
        # The youngest go first, so that none is pushed because an older one left its queue.
        for pending in reversed(self._children.values()):
            task = pending.task
            if task.actor and any(map(self._objects.is_awaited, task.result_ids())):
                self._awaited.add(task.id)
            pending.on_result_freed = review_later
            review_later(pending)

    def _review_later(self, pending: PendingTask) -> None:
        if not self._to_review:
            self._tasks.loop.soon(self._review_slice)
        self._to_review.append(pending)

    def _review_slice(self) -> None:
        try:
            for _ in range(SLICE):
                if not self._to_review:
                    return
                self._review(self._to_review.popleft())
        finally:
            if self._to_review:
                self._tasks.loop.soon(self._review_slice)

    def _review(self, pending: PendingTask) -> None:
        """Cancel an orphan if nobody refers to its results, unless it must be delivered."""
        task, is_referenced = pending.task, self._objects.is_referenced
        if (
            pending.ended
            or not pending.on_result_freed
            or any(map(is_referenced, task.result_ids()))
        ):
            return
        if pending.stream and is_referenced(p.stream_id(task.id)):
            return
        pending.on_result_freed = None
        # A generator must stop all the same, as nobody would read its items.
        is_running_task = pending.push and not (task.actor or pending.stream)
        if self._gave_way and is_running_task and not _is_preemptible(task):
            return
        # A call that was sent as a message, with no wait for its result, is still delivered. So is
        # one that an async actor may have begun, as cancelling would leave its work half done.
        can_be_dropped = task.id in self._awaited and (task.ordered or not pending.push)
        if not task.actor or pending.stream or can_be_dropped:
            self._tasks.cancel(p.Cancel(task.id, force=not task.actor, recursive=False))
        if task.actor:
            # An actor that only orphans kept alive ends with them.
            self._tasks.remove_callee_ref(pending)


def _is_preemptible(task: p.Task) -> bool:
    return TaskClass.FromString(task.task_class).preemptible
