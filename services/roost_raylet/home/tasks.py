"""Follows each task and actor call that was submitted on this node, up to its result.

It creates the result objects, waits for the inputs, keeps references to what the task needs, and
cancels or fails it. Where and when a task runs is up to its TaskQueue: a backlog, or the route to
an actor.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace

from roost import protocol as p
from roost.protocol import CANCELLED, Failure, NodeRef, ObjectId, Value, failed
from roost_raylet.home.faults import fault
from roost_raylet.home.generators import Stream
from roost_raylet.home.results import Results
from roost_raylet.home.task_records import TaskRecords
from roost_raylet.home.task_state import PendingTask, TaskQueue, TaskState
from roost_raylet.home.unread_errors import print_to_driver
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import COUNTED_FROM_BYTES, Loop, Network

MAX_UNFINISHED_TASKS = 5_000_000
# With fewer, sharing fields between tasks would cost time and save little.
_SHARE_FROM_TASKS = 1000
_MAX_SHARED_ENVIRONMENTS = 256


class Tasks:
    """All the unfinished tasks of this home. It handles hosts' messages about them."""

    def __init__(self, peers: Network, objects: ObjectTable, loop: Loop) -> None:
        self._peers = peers
        self._objects = objects
        self.loop = loop
        self._results = Results(peers, objects, loop)
        self.records = TaskRecords(p.id_of(peers.me), loop)
        # The queue of each backlog or actor, by demand id.
        self.queues: dict[str, TaskQueue] = {}
        self._unfinished: dict[ObjectId, PendingTask] = {}
        # The unfinished tasks that each task submitted, oldest first.
        self._children: defaultdict[ObjectId, dict[ObjectId, None]] = defaultdict(dict)
        # The latest environment of each task class.
        self._environments: dict[bytes, p.Environment] = {}

    @property
    def any_unfinished(self) -> bool:
        return bool(self._unfinished)

    def unfinished(self) -> list[PendingTask]:
        """Return the unfinished tasks, oldest first."""
        return list(self._unfinished.values())

    def oldest(self, count: int) -> list[PendingTask]:
        """Return the oldest few of the unfinished tasks."""
        return list(islice(self._unfinished.values(), count))

    def get(self, task_id: ObjectId) -> PendingTask | None:
        """Return the unfinished task with this id, if there is one."""
        return self._unfinished.get(task_id)

    def admit(self, pending: PendingTask) -> bool:
        """Create a task's results, and add references to what it needs. False if refused.

        A rerun has its results already.
        """
        task = pending.task
        if task.environment:
            self._share_environment(task, task.environment)
        if len(self._unfinished) >= _SHARE_FROM_TASKS:
            self._share_fields(task)
        if task.parent:
            self._children[task.parent][task.id] = None
        if not pending.remake:
            for result_id in task.result_ids():
                self._objects.create(result_id, pending)
            if task.yields and task.yields.returns is p.Returns.STREAMING:
                pending.stream = self._open_stream(pending, task.yields)
        pending.callee = task.code or task.actor
        self._objects.add_refs((pending.callee, *task.refs))
        self._unfinished[task.id] = pending
        self.records.on_admitted(pending)
        size_bytes = len(task.arguments)
        if size_bytes >= COUNTED_FROM_BYTES and not self._objects.values.count(size_bytes):
            self._store_arguments(pending)
        if len(self._unfinished) > MAX_UNFINISHED_TASKS:
            detail = f"this node already has {MAX_UNFINISHED_TASKS:,} unfinished tasks"
            self.fail(pending, failed(Failure.REFUSED, detail))
            return False
        return True

    def await_inputs(self, pending: PendingTask, then: Callable[[PendingTask], None]) -> None:
        """Call `then` once a task has its inputs. If one has failed, fail the task with it."""
        if not pending.task.inputs:
            then(pending)
            return
        missing = len(pending.task.inputs)

        def on_ready(input_id: ObjectId, value: Value) -> None:
            """Fail the task with an input that has failed, or go on once the last has come."""
            nonlocal missing
            if pending.ended:
                return
            if value.failure:
                if value.failure is not Failure.RAISED and not value.needed_by:
                    value = replace(value, needed_by=pending.task.name)
                self.withdraw(pending, value if value.origin else replace(value, origin=input_id))
                return
            missing -= 1
            if missing:
                return
            if self.has_lost_input(pending):
                # One that had come was lost while the task waited for the others.
                self.await_inputs(pending, then)
                return
            try:
                then(pending)
            except Exception as error:
                self.withdraw(pending, fault(Failure.REFUSED, error))
                raise

        for input_id in pending.task.inputs:
            if not pending.ended:
                self._objects.when_ready(input_id, on_ready)

    def has_lost_input(self, pending: PendingTask) -> bool:
        """True if one of a task's inputs is being made again."""
        lost = self._objects.lost
        return bool(lost) and any(input_id in lost for input_id in pending.task.inputs)

    def push(
        self, pending: PendingTask, queue: TaskQueue, node: NodeRef, grant: int, sequence: int
    ) -> None:
        """Send a task to the host of a grant."""
        pending.transition(TaskState.PUSHED, (node, grant))
        pending.host, pending.began = node, None
        if pending.yielded:
            pending.yielded = 0
            self._results.forget_items(pending)
        self._objects.send(node, p.Push(queue.id, grant, sequence, pending.task), pending.task.refs)

    def on_answered(self, pending: PendingTask, finished: p.Finished) -> None:
        """Finish a task with what its worker has answered. It has left its queue already."""
        self.records.on_ran(pending, finished)
        self.finish(pending, finished.values)

    def finish(self, pending: PendingTask, values: Sequence[Value], ran: bool = True) -> None:
        """Give a task its results, and remove its references. It has left its queue already."""
        pending.transition(TaskState.FINISHED)
        task = pending.task
        del self._unfinished[task.id]
        if pending.siblings:
            del pending.siblings[task.id]
        if len(task.arguments) >= COUNTED_FROM_BYTES:
            self._objects.values.uncount(len(task.arguments))
        if task.parent:
            del self._children[task.parent][task.id]
            if not self._children[task.parent]:
                del self._children[task.parent]
        self._results.on_finished(pending, values, ran)
        callee, pending.callee = pending.callee, ""
        self._objects.remove_refs((callee, *task.refs) if callee else task.refs)

    def remove_callee_ref(self, pending: PendingTask) -> None:
        """Stop a call from keeping its actor alive."""
        if callee := pending.callee:
            pending.callee = ""
            self._objects.remove_refs([callee])

    def discard(self, finished: p.Finished) -> None:
        """Free the results of a try that does not count."""
        self._objects.discard(finished.values)

    def fail(self, pending: PendingTask, failure: Value) -> None:
        """Finish a task that is in no queue with a failure, or as cancelled if it was."""
        if pending.state is TaskState.FINISHED:
            return
        failure = CANCELLED if pending.cancelled else failure
        self.records.on_failed(pending, failure)
        self.finish(pending, [failure] * pending.task.num_returns, ran=False)

    def fail_each(self, failing: list[PendingTask], failure_of: Callable[[p.Task], Value]) -> None:
        """Fail many tasks that are in no queue. All count as ended at once, and fail in slices."""

        def fail(some: Sequence[PendingTask]) -> None:
            for pending in some:
                if pending.state is TaskState.FAILING:
                    self.fail(pending, failure_of(pending.task))

        for pending in failing:
            pending.transition(TaskState.FAILING)
        self.loop.in_slices(failing, fail)

    def withdraw(self, pending: PendingTask, failure: Value) -> None:
        """Fail a task that may still be in a queue."""
        if not pending.ended:
            if pending.queue:
                pending.queue.remove(pending)
            self.fail(pending, failure)

    def cancel(self, cancel: p.Cancel) -> None:
        """Cancel the task behind an object, through its home and, if it is pushed, its host."""
        if (home := p.owner_of(cancel.id)) != self._peers.me:
            self._peers.send(home, cancel)
            return
        if (pending := self._producer_of(cancel.id)) is None:
            return
        pending.cancelled = True
        if pending.push and pending.queue:
            node, grant = pending.push
            cancel = p.Cancel(pending.task.id, cancel.force, cancel.recursive)
            self._peers.send(node, p.Interrupt(pending.queue.id, grant, cancel))
            if pending.stream:
                pending.stream.stop_pausing()
        else:
            self.withdraw(pending, CANCELLED)

    def give_up(self, task_id: ObjectId, failure: Value) -> None:
        """Fail a task whose submission stopped at some unknown step."""
        if pending := self._unfinished.get(task_id):
            self.withdraw(pending, failure)

    def force_cancel(
        self, request: p.ForceCancel, reply: Callable[[p.Ack | p.Refusal], None]
    ) -> None:
        """Cancel a task by killing its worker. This is refused for an actor's call."""
        if (home := p.owner_of(request.id)) != self._peers.me:
            self._peers.request(home, request, lambda answer: reply(answer or p.Ack()))
        elif (pending := self._producer_of(request.id)) and pending.task.actor:
            detail = (
                f"force=True cannot cancel {pending.task.name}(), which is a call of an "
                "actor: leave it out, or end the actor with kill"
            )
            reply(p.Refusal(detail))
        else:
            self.cancel(p.Cancel(request.id, True, request.recursive))
            reply(p.Ack())

    def await_stream_capacity(
        self, request: p.AwaitStreamCapacity, reply: Callable[[p.StreamCapacity], None]
    ) -> None:
        """Reply once a generator may yield more. If its stream is gone, it may at once."""
        whole_window = p.StreamCapacity(request.index + p.WINDOW_ITEMS)
        if (home := p.owner_of(request.task)) != self._peers.me:
            self._peers.request(home, request, lambda answer: reply(answer or whole_window))
        elif (pending := self._unfinished.get(request.task)) and pending.stream:
            pending.stream.await_capacity(request.index, reply)
        else:
            reply(whole_window)

    def cancel_children(self, cancel: p.Cancel) -> None:
        """Cancel the tasks that a task submitted. It runs here, so this node is their home."""

        def cancel_each(children: Sequence[ObjectId]) -> None:
            for child in children:
                self.cancel(p.Cancel(child, cancel.force, recursive=True))

        if children := self._children.get(cancel.id):
            # The youngest go first, as in `end_job`.
            self.loop.in_slices(list(reversed(children)), cancel_each)

    def end_job(self, job_id: str, detail: str) -> None:
        """Fail every unfinished task of a job that has ended."""
        failure = failed(Failure.CANCELLED, f"the task's job ended: {detail}")
        self.records.end_job(job_id)
        self._objects.lineage.end_job(job_id)
        self._objects.free_released()

        def withdraw(some: Sequence[PendingTask]) -> None:
            for pending in some:
                if pending.job.id == job_id:
                    if pending.stream and pending.task.actor and pending.push:
                        # The actor may outlive the job, and would yield for ever.
                        self.cancel(p.Cancel(pending.task.id, force=False, recursive=False))
                    self.withdraw(pending, failure)

        # The youngest go first, so that none is pushed because an older one left its queue.
        self.loop.in_slices(list(reversed(self._unfinished.values())), withdraw)

    def _share_fields(self, task: p.Task) -> None:
        """Make a task use the same strings as others of its function, to save memory.

        Each message brings its own copy of what all calls of a function have in common.
        """
        task.name, task.task_class, task.code, task.digest, task.actor, task.method, task.parent = (
            _first_equal(
                task.name,
                task.task_class,
                task.code,
                task.digest,
                task.actor,
                task.method,
                task.parent,
            )
        )

    def _share_environment(self, task: p.Task, environment: p.Environment) -> None:
        """Make a task use the same Environment as the last of its class, if they are equal.

        Its variables and requirements may be far larger than the rest of a task.
        """
        if (shared := self._environments.get(task.task_class)) == environment:
            task.environment = shared
            return
        if len(self._environments) >= _MAX_SHARED_ENVIRONMENTS:
            self._environments.clear()
        self._environments[task.task_class] = environment

    def _store_arguments(self, pending: PendingTask) -> None:
        """Make arguments that are past the cap the task's last input, as large ones always are.

        They then wait on disk, and reach a worker only when it is about to run the task.
        """
        task, object_id = pending.task, f"{self._peers.me}/{self.loop.new_id()}"
        self._objects.create(object_id)
        self._objects.fulfil(object_id, Value(task.arguments))
        task.arguments = b""
        task.inputs += (object_id,)
        task.refs += (object_id,)

    def _open_stream(self, pending: PendingTask, yields: p.Yields) -> Stream:
        task, job, objects = pending.task, pending.job, self._objects
        remove_refs = functools.partial(self.loop.in_slices, handle=objects.remove_refs)
        text = f"{task.name}() has too many unread items, and is paused until some are read"
        on_full = functools.partial(print_to_driver, self._peers, job, text)
        return Stream(task.id, yields, pending, objects, remove_refs, on_full)

    def on_yielded(self, host: NodeRef, item: p.Yielded) -> None:
        """Take a generator's item, unless it comes from a host that the task has left."""
        pending = self._unfinished.get(item.task)
        if pending and pending.push and pending.push[0] == host:
            self._results.on_yielded(pending, item.index, item.value)
        else:
            self._objects.discard([item.value])

    def _producer_of(self, result_id: ObjectId) -> PendingTask | None:
        """Return the unfinished task behind a result or a stream's item, if there is one."""
        pending = self._unfinished.get(result_id) or self._objects.producer_of(result_id)
        if (yielder := self._unfinished.get(p.task_of(result_id))) and yielder.stream:
            pending = yielder
        return pending if isinstance(pending, PendingTask) and not pending.ended else None

    def on_done(self, host: NodeRef, done: p.Done) -> None:
        queue = self.queues.get(done.demand)
        if queue is None or not queue.on_done(done):
            self.discard(done.finished)

    def on_lost(self, host: NodeRef, lost: p.GrantLost) -> None:
        if queue := self.queues.get(lost.demand):
            queue.on_lost(lost)


@functools.lru_cache(maxsize=256)
def _first_equal(*fields: str | bytes) -> tuple[Any, ...]:
    """Return the arguments, or the equal ones of an earlier call, which the cache keeps."""
    return fields
