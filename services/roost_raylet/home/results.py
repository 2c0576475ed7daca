"""Gives a task's results and a generator's items to their objects, and records their lineage.

`tasks` calls this for each task that finishes and each item that is yielded. A task that runs
again fills in only the objects that lack a value. This is the per-task path.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from roost import protocol as p
from roost.protocol import Failure, ObjectId, Value
from roost_raylet.home.creations import OwnedActor
from roost_raylet.home.not_remade import rerun_failed, too_few_items
from roost_raylet.home.task_state import PendingTask, Remake
from roost_raylet.home.unread_errors import PRINTED_IF_UNREAD, print_if_never_read
from roost_raylet.objects.lineage import NotRemade, why_no_retry
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import Loop, Network


class Results:
    """Passes values from this home's tasks to the object table."""

    def __init__(self, peers: Network, objects: ObjectTable, loop: Loop) -> None:
        self._peers = peers
        self._objects = objects
        self._lineage = objects.lineage
        self._loop = loop

    def on_finished(self, pending: PendingTask, values: Sequence[Value], ran: bool) -> None:
        """Give a finished task's objects their values. The task still has its references."""
        task, remake = pending.task, pending.remake
        if remake:
            self._fail_unmade(pending, remake, values)
        if task.yields:
            values = self._end_generator(pending, values, ran)
        if values and values[0].failure in PRINTED_IF_UNREAD and not pending.is_rerun:
            print_if_never_read(self._peers, self._objects, pending.job, task.id, values[0])
        if task.num_returns == 1:
            self._fulfil(pending, task.id, values[0])
        else:
            for index, result_id in enumerate(task.result_ids()):
                # A failure stands for all the results from there on.
                self._fulfil(pending, result_id, values[min(index, len(values) - 1)])
        if task.yields:
            self.forget_items(pending)
        if remake or task.yields or pending.cancelled:
            self._update_record(pending)

    def on_yielded(self, pending: PendingTask, index: int, value: Value) -> None:
        """Take the next item of a generator's present try."""
        item, stream = p.item_id(pending.task.id, index), pending.stream
        pending.yielded = index + 1
        if _is_dynamic(pending.task):
            self._hold_item(pending, item)
        if stream and index == stream.count:
            self._record(pending, item, value)
            if not stream.add(index, value):
                self._objects.discard([value])
        else:
            self._fulfil(pending, item, value)

    def forget_items(self, pending: PendingTask) -> None:
        """Remove a dynamic generator's references to its items, as its try is over."""
        items, pending.items = pending.items, ()
        self._loop.in_slices(items, self._objects.remove_refs)

    def _hold_item(self, pending: PendingTask, item: ObjectId) -> None:
        """Keep a dynamic generator's item until the result that lists it has come."""
        if self._objects.is_referenced(item) or item in self._lineage.tracked:
            self._objects.add_refs([item])
        else:
            self._objects.create(item)
        pending.items = pending.items or []
        pending.items.append(item)

    def _end_generator(
        self, pending: PendingTask, values: Sequence[Value], ran: bool
    ) -> Sequence[Value]:
        """Add what a generator raised as its last item, and return the task's own results."""
        if stream := pending.stream:
            if ran and values[0].failure is Failure.RAISED:
                next_id = stream.next_id
                print_if_never_read(self._peers, self._objects, pending.job, next_id, values[0])
                stream.add(stream.count, values[0])
                values = [Value()]
            stream.end()
            pending.stream = None
        elif _is_dynamic(pending.task) and not values[0].failure:
            if len(values) > 1:
                self.on_yielded(pending, pending.yielded, values[1])
            return [replace(values[0], refs=tuple(pending.items))]
        return values

    def _fulfil(self, pending: PendingTask, object_id: ObjectId, value: Value) -> None:
        objects = self._objects
        if value.blob:
            self._record(pending, object_id, value)
        elif value.failure and pending.is_rerun and object_id in objects.lost:
            # It was lost too late to count on this run, and gets one of its own.
            return
        objects.fulfil(object_id, value)

    def _record(self, pending: PendingTask, object_id: ObjectId, value: Value) -> None:
        """Note how a large value was made, if its object is going to take it."""
        objects = self._objects
        if value.blob and objects.wants_blob(object_id):
            callee = objects.producer_of(pending.task.actor)
            actor = callee.record if isinstance(callee, OwnedActor) and callee.refs else None
            self._lineage.add_result(object_id, pending.task, pending.job, pending.retries, actor)
            objects.free_released()

    def _fail_unmade(self, pending: PendingTask, remake: Remake, values: Sequence[Value]) -> None:
        """Fail the lost objects that a finished run was expected to make, and did not."""
        task, objects = pending.task, self._objects
        positions = {result_id: index for index, result_id in enumerate(task.result_ids())}
        for object_id in remake.ids:
            if (cause := objects.lost.get(object_id)) is None:
                continue
            if object_id in positions:
                outcome = values[min(positions[object_id], len(values) - 1)]
                if outcome.failure:
                    objects.fulfil(object_id, rerun_failed(cause, outcome))
            elif p.index_of(object_id) < pending.yielded:
                # This run had gone past the item before that was lost.
                objects.on_missing(object_id)
            elif values[-1].failure:
                objects.fulfil(object_id, rerun_failed(cause, values[-1]))
            else:
                objects.fulfil(object_id, too_few_items(cause, task.name, pending.yielded))

    def _update_record(self, pending: PendingTask) -> None:
        """Store how often a finished task may still run, and drop its record if that is never."""
        if (record := self._lineage.record_of(pending.task.id)) is None:
            return
        record.retries = pending.retries
        if pending.cancelled:
            self._lineage.drop(record, NotRemade.CANCELLED)
        elif not pending.retries:
            self._lineage.drop(record, why_no_retry(pending.task))
        self._objects.free_released()


def _is_dynamic(task: p.Task) -> bool:
    return task.yields is not None and task.yields.returns is p.Returns.DYNAMIC
