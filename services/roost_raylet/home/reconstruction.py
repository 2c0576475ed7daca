"""Runs tasks again to make their lost results, at the owner of those results.

The object table says which objects have lost their values, and `objects/lineage` has the records.
A rerun is an ordinary task that uses one of the retries. Its references to inputs that were freed
make those lost in turn, so a chain is followed back one step at a time, with no recursion.

As in Ray, every lost result that has a reference is made again at once, whether or not it is
awaited.
"""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from roost import protocol as p
from roost.protocol import CANCELLED, ObjectId
from roost_raylet.home.creations import Creations
from roost_raylet.home.not_remade import not_remade
from roost_raylet.home.task_state import PendingTask, Remake
from roost_raylet.home.tasks import Tasks
from roost_raylet.objects.freeing import Freeing
from roost_raylet.objects.lineage import FinalResult, NotRemade, TaskRecord, why_no_retry
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import SLICE, Network

Submit = Callable[[PendingTask], None]


class Reconstruction:
    """Finds a run of a task for each lost object that this node owns, or fails the object."""

    def __init__(
        self,
        peers: Network,
        objects: ObjectTable,
        freeing: Freeing,
        tasks: Tasks,
        creations: Creations,
        submit_task: Submit,
        submit_call: Submit,
    ) -> None:
        self._peers = peers
        self._objects = objects
        self._freeing = freeing
        self._tasks = tasks
        self._creations = creations
        self._submit_task = submit_task
        self._submit_call = submit_call
        # The objects to find a run for, and the reruns that may have ceased to be needed. They wait
        # for a later turn, as the table calls in the middle of its own changes.
        self._due: deque[ObjectId | PendingTask] = deque()
        self._is_scheduled = False

    def review_later(self, due: ObjectId | PendingTask) -> None:
        """Look at a lost object, or at a rerun that has lost a reader, in a later turn."""
        self._due.append(due)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._tasks.loop.soon(self._review_slice)

    def _review_slice(self) -> None:
        try:
            for _ in range(SLICE):
                if not self._due:
                    break
                due = self._due.popleft()
                if isinstance(due, PendingTask):
                    self._withdraw_if_unneeded(due)
                elif due in self._objects.lost:
                    self._remake(due)
        finally:
            self._is_scheduled = bool(self._due)
            if self._due:
                self._tasks.loop.soon(self._review_slice)

    def _remake(self, object_id: ObjectId) -> None:
        """Give a lost object to its task's present run or to a new one, or else fail it."""
        origin = self._objects.lineage.origin_of(object_id) or FinalResult(NotRemade.PUT)
        if isinstance(origin, FinalResult):
            self._fail(object_id, origin)
        elif pending := self._tasks.get(origin.task.id):
            self._expect(pending, object_id)
        else:
            self._rerun(origin, object_id)

    def _fail(self, object_id: ObjectId, final: FinalResult) -> None:
        self._objects.fulfil(object_id, not_remade(self._objects.lost[object_id], final))

    def _rerun(self, record: TaskRecord, object_id: ObjectId) -> None:
        """Submit a finished task again."""
        objects = self._objects
        # A call of an actor goes ahead of its caller's later ones, which may need its result.
        task = replace(record.task, ordered=False)
        pending = PendingTask(task, record.job, task.id, self._tasks.loop.now_us())
        pending.retries = record.retries
        pending.attempts += task.retries - record.retries
        pending.use_retry()
        pending.remake = Remake(objects.lost[object_id], is_rerun=True)
        pending.on_result_freed = self.review_later
        self._expect(pending, object_id)
        self._freeing.remake(task.refs, pending.remake.cause)
        if record.actor:
            with self._creations.actor_for_rerun(record.actor, task) as actor:
                task.actor = actor
                self._submit_call(pending)
            if not pending.ended:
                self._tasks.await_inputs(pending, lambda _: self._creations.on_call_ready(actor))
        elif task.actor:
            self._submit_call(pending)
        else:
            self._submit_task(pending)
        for needed in task.refs:
            # An input that had been freed is made again because of the same loss.
            if objects.lost.get(needed) == "":
                objects.lost[needed] = pending.remake.cause

    def _expect(self, pending: PendingTask, object_id: ObjectId) -> None:
        """Have an unfinished task give a lost object its value."""
        stream = pending.stream
        is_past = stream and pending.push and p.index_of(object_id) < pending.yielded
        if is_past and not pending.retries:
            self._fail(object_id, FinalResult(why_no_retry(pending.task), pending.task.name))
            return
        pending.remake = pending.remake or Remake(self._objects.lost[object_id], is_rerun=False)
        pending.remake.ids[object_id] = None
        self._objects.set_producer(object_id, pending)
        if is_past:
            self._start_over(pending)

    def _start_over(self, pending: PendingTask) -> None:
        """End the present try of a generator that has gone past a lost item.

        It may be paused until its reader, who waits for that item, reads on. A task's worker is
        killed, which uses a retry. An actor must live, so its generator is let run to its end.
        """
        if pending.task.actor and pending.stream:
            pending.stream.stop_pausing()
        elif pending.push and pending.queue:
            node, grant = pending.push
            kill = p.Cancel(pending.task.id, force=True, recursive=False)
            self._peers.send(node, p.Interrupt(pending.queue.id, grant, kill))

    def _withdraw_if_unneeded(self, pending: PendingTask) -> None:
        """End a rerun that has not begun once nobody refers to what it was to make."""
        if pending.ended or pending.push or not pending.remake:
            return
        if not any(key in self._objects.lost for key in pending.remake.ids):
            if pending.retries >= 0:
                pending.retries += 1
            self._tasks.withdraw(pending, CANCELLED)
