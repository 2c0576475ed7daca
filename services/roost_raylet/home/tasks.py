"""Follows each task and actor call that was submitted on this node, up to its result.

It creates the result objects, waits for the inputs, keeps references to what the task needs, and
cancels or fails it. Where and when a task runs is up to its TaskQueue: a backlog, or the route to
an actor.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import msgpack
from msgspec.structs import replace

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.protocol import CANCELLED, Failure, NodeRef, ObjectId, Value, failed
from roost.system.clock import now_us
from roost.system.ids import new_id
from roost_raylet.background import Background
from roost_raylet.home.generators import Stream
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.spill import Spilled, load
from roost_raylet.objects.store import COUNTED_FROM_BYTES
from roost_raylet.objects.table import ObjectTable

MAX_UNFINISHED_TASKS = 5_000_000
# With fewer, sharing fields between tasks would cost time and save little.
_SHARE_FROM_TASKS = 1000
_MAX_SHARED_ENVIRONMENTS = 256
_PRINTED_IF_UNREAD = frozenset(
    {
        Failure.RAISED,
        Failure.WORKER_CRASHED,
        Failure.NODE_DIED,
        Failure.ENVIRONMENT_FAILED,
        Failure.OUT_OF_MEMORY,
    }
)


class PendingTask:
    """A task that has not finished. It is the producer of its result objects."""

    __slots__ = (
        "callee",
        "caller",
        "cancelled",
        "crashes",
        "ended",
        "job",
        "missing_inputs",
        "on_result_freed",
        "push",
        "queue",
        "retries",
        "siblings",
        "stream",
        "submitted_us",
        "task",
    )

    def __init__(self, task: p.Task, job: p.JobInfo, caller: str) -> None:
        self.task = task
        self.job = job
        # The submitting process with the concurrency group. One caller's calls to an actor keep
        # their order.
        self.caller = caller
        self.submitted_us = now_us()
        self.missing_inputs = len(task.inputs)
        self.retries = task.retries
        # How often in a row it has crashed, and the last cause.
        self.crashes: tuple[int, str] | None = None
        self.queue: TaskQueue | None = None
        # The host and the grant, while the task is pushed.
        self.push: tuple[NodeRef, int] | None = None
        self.cancelled = False
        self.ended = False
        self.stream: Stream | None = None
        # The object of its function or actor, while the task has a reference to that.
        self.callee: ObjectId = ""
        # The unfinished tasks of its submitter, which it leaves when it finishes.
        self.siblings: dict[ObjectId, PendingTask] | None = None
        self.on_result_freed: Callable[[PendingTask], None] | None = None

    def on_freed(self) -> None:
        """Note that one of the results was freed. Unless the task is an orphan, it still runs."""
        if self.on_result_freed:
            self.on_result_freed(self)

    def use_retry(self) -> bool:
        """Take one retry. Return False if none is left, or the task has been cancelled."""
        if self.cancelled or not self.retries:
            return False
        # A negative number is unlimited.
        if self.retries > 0:
            self.retries -= 1
        return True


class TaskQueue(Protocol):
    """Where tasks wait for a place to run: a backlog, or the route to an actor."""

    id: str

    def add(self, pending: PendingTask) -> None:
        """Take a task that has all its inputs."""

    def remove(self, pending: PendingTask) -> None:
        """Remove a task that has ended without a result from its host."""

    def on_done(self, done: p.Done) -> bool:
        """Take a result. Return False if it is from a grant that has stopped counting."""

    def on_lost(self, lost: p.GrantLost) -> None:
        """Retry or fail the tasks that were pushed under a grant which has ended."""


class Tasks:
    """All the unfinished tasks of this home. It handles hosts' messages about them."""

    def __init__(self, peers: Peers, objects: ObjectTable, background: Background) -> None:
        self._peers = peers
        self._objects = objects
        self._background = background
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

    def admit(self, pending: PendingTask) -> bool:
        """Create a task's results, and add references to what it needs. False if refused."""
        task = pending.task
        if task.environment:
            self._share_environment(task, task.environment)
        if len(self._unfinished) >= _SHARE_FROM_TASKS:
            self._share_fields(task)
        if task.parent:
            self._children[task.parent][task.id] = None
        for result_id in task.result_ids():
            self._objects.create(result_id, pending)
        if task.yields and task.yields.returns is p.Returns.STREAMING:
            pending.stream = self._open_stream(pending, task.yields)
        pending.callee = task.code or task.actor
        self._objects.add_refs((pending.callee, *task.refs))
        self._unfinished[task.id] = pending
        size_bytes = len(task.arguments)
        if size_bytes >= COUNTED_FROM_BYTES and not self._objects.object_store.count(size_bytes):
            self._store_arguments(pending)
        if len(self._unfinished) > MAX_UNFINISHED_TASKS:
            detail = f"this node already has {MAX_UNFINISHED_TASKS:,} unfinished tasks"
            self.fail(pending, failed(Failure.REFUSED, detail))
        return not pending.ended

    def await_inputs(self, pending: PendingTask, then: Callable[[PendingTask], None]) -> None:
        """Call `then` once a task has its inputs. If one has failed, fail the task with it."""
        if not pending.missing_inputs:
            then(pending)
            return

        def on_ready(_: ObjectId, value: Value) -> None:
            """Fail the task with an input that has failed, or go on once the last has come."""
            if pending.ended:
                return
            if value.failure:
                if value.failure is not Failure.RAISED and not value.needed_by:
                    value = replace(value, needed_by=pending.task.name)
                self.withdraw(pending, value)
                return
            pending.missing_inputs -= 1
            if not pending.missing_inputs:
                try:
                    then(pending)
                except Exception as error:
                    self.withdraw(pending, fault(Failure.REFUSED, error))
                    raise

        for input_id in pending.task.inputs:
            if not pending.ended:
                self._objects.when_ready(input_id, on_ready)

    def push(
        self, pending: PendingTask, queue: TaskQueue, node: NodeRef, grant: int, sequence: int
    ) -> None:
        """Send a task to the host of a grant."""
        pending.push = node, grant
        self._objects.send(node, p.Push(queue.id, grant, sequence, pending.task), pending.task.refs)

    def finish(self, pending: PendingTask, values: Sequence[Value], ran: bool = True) -> None:
        """Give a task its results, and remove its references. It has left its queue already."""
        task, pending.ended = pending.task, True
        if self._unfinished.pop(task.id, None):
            if pending.siblings:
                del pending.siblings[task.id]
            if len(task.arguments) >= COUNTED_FROM_BYTES:
                self._objects.object_store.uncount(len(task.arguments))
            if task.parent:
                del self._children[task.parent][task.id]
                if not self._children[task.parent]:
                    del self._children[task.parent]
            if stream := pending.stream:
                # What a generator raises is its last item, and the task itself succeeds.
                if ran and values[0].failure is Failure.RAISED:
                    self._print_if_never_read(pending, stream.next_id, values[0])
                    stream.add(stream.count, values[0])
                    values = [Value()]
                stream.end()
                pending.stream = None
            if values and values[0].failure in _PRINTED_IF_UNREAD:
                self._print_if_never_read(pending, task.id, values[0])
            if task.num_returns == 1:
                self._objects.fulfil(task.id, values[0])
            else:
                for index, result_id in enumerate(task.result_ids()):
                    # A failure stands for all the results from there on.
                    self._objects.fulfil(result_id, values[min(index, len(values) - 1)])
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
        failure = CANCELLED if pending.cancelled else failure
        self.finish(pending, [failure] * pending.task.num_returns, ran=False)

    def fail_each(self, failing: list[PendingTask], failure_of: Callable[[p.Task], Value]) -> None:
        """Fail many tasks that are in no queue. All count as ended at once, and fail in slices."""

        def fail(some: Sequence[PendingTask]) -> None:
            for pending in some:
                self.fail(pending, failure_of(pending.task))

        for pending in failing:
            pending.ended = True
        self._background.in_slices(failing, fail)

    def withdraw(self, pending: PendingTask, failure: Value) -> None:
        """Fail a task that may still be in a queue."""
        if not pending.ended:
            pending.ended = True
            if pending.queue:
                pending.queue.remove(pending)
            self.fail(pending, failure)

    def cancel(self, cancel: p.Cancel) -> None:
        """Cancel the task behind an object, through its owner and, if it is pushed, its host."""
        if not self._objects.owns(cancel.id):
            self._peers.send_to_owner(cancel.id, cancel)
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

    async def force_cancel(self, request: p.ForceCancel) -> p.Ack | p.Refusal:
        """Cancel a task by killing its worker. This is refused for an actor's call."""
        if not self._objects.owns(request.id):
            try:
                return await self._peers.ask_owner(request.id, request)
            except NodeGone:
                return p.Ack()
        if (pending := self._producer_of(request.id)) and pending.task.actor:
            return p.Refusal(
                f"force=True cannot cancel {pending.task.name}(), which is a call of an "
                "actor: leave it out, or end the actor with kill"
            )
        self.cancel(p.Cancel(request.id, True, request.recursive))
        return p.Ack()

    async def await_stream_capacity(self, request: p.AwaitStreamCapacity) -> p.StreamCapacity:
        """Wait until a generator may yield more. If its stream is gone, it may at once."""
        if not self._objects.owns(request.task):
            with contextlib.suppress(NodeGone):
                return await self._peers.ask(p.owner_of(request.task), request)
        elif (pending := self._unfinished.get(request.task)) and pending.stream:
            return p.StreamCapacity(await pending.stream.await_capacity(request.index))
        return p.StreamCapacity(request.index + p.WINDOW_ITEMS)

    def cancel_children(self, cancel: p.Cancel) -> None:
        """Cancel the tasks that a task submitted. It runs here, so this node is their home."""

        def cancel_each(children: Sequence[ObjectId]) -> None:
            for child in children:
                self.cancel(p.Cancel(child, cancel.force, recursive=True))

        if children := self._children.get(cancel.id):
            # The youngest go first, as in `end_job`.
            self._background.in_slices(list(reversed(children)), cancel_each)

    def end_job(self, job_id: str, detail: str) -> None:
        """Fail every unfinished task of a job that has ended."""
        failure = failed(Failure.CANCELLED, f"the task's job ended: {detail}")

        def withdraw(some: Sequence[PendingTask]) -> None:
            for pending in some:
                if pending.job.id == job_id:
                    if pending.stream and pending.task.actor and pending.push:
                        # The actor may outlive the job, and would yield for ever.
                        self.cancel(p.Cancel(pending.task.id, force=False, recursive=False))
                    self.withdraw(pending, failure)

        # The youngest go first, so that none is pushed because an older one left its queue.
        self._background.in_slices(list(reversed(self._unfinished.values())), withdraw)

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
        task, object_id = pending.task, f"{self._peers.me}/{new_id()}"
        self._objects.create(object_id)
        self._objects.fulfil(object_id, Value(task.arguments))
        task.arguments = b""
        task.inputs += (object_id,)
        task.refs += (object_id,)
        pending.missing_inputs += 1

    def _open_stream(self, pending: PendingTask, yields: p.Yields) -> Stream:
        task, job, objects = pending.task, pending.job, self._objects
        remove_refs = functools.partial(self._background.in_slices, handle=objects.remove_refs)
        text = f"{task.name}() has too many unread items, and is paused until some are read"
        on_full = functools.partial(self._print, job, text)
        return Stream(task.id, yields, pending, objects, remove_refs, on_full)

    def on_yielded(self, host: NodeRef, item: p.Yielded) -> None:
        """Add an item to its stream, unless it comes from a host that the task has left."""
        pending = self._unfinished.get(item.task)
        stream = pending.stream if pending and pending.push and pending.push[0] == host else None
        if not (stream and stream.add(item.index, item.value)):
            self._objects.discard([item.value])

    def _print_if_never_read(self, pending: PendingTask, result_id: ObjectId, error: Value) -> None:
        """Have the driver print an error if its object is freed with nobody reading it.

        Otherwise a call whose result is dropped would fail in silence.
        """
        print_error = functools.partial(self._print_unread, pending.job)
        self._objects.if_never_read(result_id, error, print_error)

    def _print_unread(self, job: p.JobInfo, error: Value) -> None:
        """Send an error that nobody read to its job's driver, loading it if it is spilled."""
        if type(error) is Spilled:
            self._background.spawn(self._load_and_print(job, error))
            return
        raised = error.failure is Failure.RAISED
        text = (
            msgpack.decode(error.data, type=p.Raised).traceback if raised else error.data.decode()
        )
        self._print(job, f"Unhandled error: {text}")

    async def _load_and_print(self, job: p.JobInfo, error: Value) -> None:
        self._print_unread(job, *await load([error]))

    def _print(self, job: p.JobInfo, text: str) -> None:
        if job.home and job.options.log_to_driver:
            self._peers.send(job.home, p.Output(job.id, "roost", escaped(text, keep="\n\t"), True))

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


def fault(kind: Failure, error: Exception) -> Value:
    """Return the failure that takes the place of a value when the raylet's own code has raised."""
    return failed(kind, f"a fault in the raylet, whose log has the traceback: {error!r}")


@functools.lru_cache(maxsize=256)
def _first_equal(*fields: str | bytes) -> tuple[Any, ...]:
    """Return the arguments, or the equal ones of an earlier call, which the cache keeps."""
    return fields
