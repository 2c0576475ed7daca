"""When the handler of a peer's message raises, fails whatever depended on that message.

The fault is Roost's own, and is logged. Without this, a caller would wait for ever for a result.
"""

import contextlib

from roost import protocol as p
from roost.protocol import Failure, Message, NodeRef, ObjectId, Value
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.links.peers import Peers
from roost_raylet.objects.table import ObjectTable


class HandlerFaults:
    """Knows what depends on each kind of message. `Peers` calls it when a handler raises."""

    def __init__(self, peers: Peers, objects: ObjectTable, tasks: Tasks) -> None:
        self._peers = peers
        self._objects = objects
        self._tasks = tasks

    def fail_dependents(self, sender: NodeRef, message: Message, fault: str) -> None:
        """Fail the task or object that waits for the effect of a message."""
        failure = p.failed(Failure.REFUSED, fault)
        match message:
            case p.Push(demand=demand, grant=grant, task=task):
                finished = p.Finished(task.id, [failure], 0.0)
                self._peers.send(sender, p.Done(demand, grant, finished))
            case p.RequestValue(id=object_id):
                self._peers.send(sender, p.Ready(object_id, failure))
            case p.Ready(id=object_id):
                self._objects.fulfil(object_id, failure)
            case p.Done(finished=p.Finished(task=task_id)) | p.Yielded(task=task_id):
                self._fail_task(task_id, failure)
            case p.GrantLost(begun=task_ids) | p.TasksReturned(tasks=task_ids):
                for task_id in task_ids:
                    self._fail_task(task_id, failure)

    def _fail_task(self, task_id: ObjectId, failure: Value) -> None:
        pending = self._objects.producer_of(task_id)
        if not isinstance(pending, PendingTask):
            return
        # The handler may have left the task half removed from its queue.
        with contextlib.suppress(Exception):
            self._tasks.withdraw(pending, failure)
        self._tasks.fail(pending, failure)
        for result_id in pending.task.result_ids():
            self._objects.fulfil(result_id, failure)
