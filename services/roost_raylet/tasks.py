"""As home: each task from its submission to its result, whichever line it waits in."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import msgpack

from roost.sdk import protocol as p
from roost.sdk.protocol import Failure, NodeRef, ObjectId, Value, failed
from roost_raylet.background import Background
from roost_raylet.objects import Objects
from roost_raylet.peers import NodeGone, Peers

MAX_UNFINISHED_TASKS = 5_000_000
CANCELLED = failed(Failure.CANCELLED, "the task was cancelled")
_WORTH_TELLING = (Failure.RAISED, Failure.WORKER_CRASHED)


class Pending:
    """A task that has not finished."""

    __slots__ = ("caller", "cancelled", "job", "line", "missing", "over", "push", "retries", "task")

    def __init__(self, task: p.Task, job: p.Job, caller: str) -> None:
        self.task = task
        self.job = job
        self.caller = caller
        self.missing = len(task.inputs)
        self.retries = task.retries
        self.line: Line | None = None
        # The host and the grant, while it is there.
        self.push: tuple[NodeRef, int] | None = None
        self.cancelled = False
        self.over = False

    def unwanted(self) -> None:
        """A task runs even if nobody keeps its result."""

    def use_retry(self) -> bool:
        if self.cancelled or not self.retries:
            return False
        self.retries -= self.retries > 0
        return True


class Line(Protocol):
    """Where tasks wait for a place to run: a backlog, or the route to an actor."""

    id: str

    def add(self, pending: Pending) -> None:
        """It has its inputs."""

    def remove(self, pending: Pending) -> None:
        """It has ended without running."""

    def on_done(self, done: p.Done) -> bool:
        """False if the result is from a grant that no longer counts."""

    def on_lost(self, lost: p.Lost) -> None: ...


class Tasks:
    def __init__(self, peers: Peers, objects: Objects, background: Background) -> None:
        self._peers = peers
        self._objects = objects
        self._background = background
        self.lines: dict[str, Line] = {}
        self._unfinished: dict[ObjectId, Pending] = {}
        peers.handle(p.Done, self._on_done)
        peers.handle(p.Lost, self._on_lost)
        peers.handle(p.Cancel, lambda _, cancel: self.cancel(cancel))
        peers.answer(p.ForceCancel, self.force_cancel)

    @property
    def any_unfinished(self) -> bool:
        return bool(self._unfinished)

    def admit(self, pending: Pending) -> bool:
        """Create its results, and hold all that it refers to."""
        task = pending.task
        for result_id in task.result_ids():
            self._objects.create(result_id, pending)
        self._objects.hold((task.code or task.actor, *task.refs))
        self._unfinished[task.id] = pending
        if len(self._unfinished) > MAX_UNFINISHED_TASKS:
            detail = f"this node already has {MAX_UNFINISHED_TASKS:,} unfinished tasks"
            self.fail(pending, failed(Failure.REFUSED, detail))
        return not pending.over

    def await_inputs(self, pending: Pending, then: Callable[[Pending], None]) -> None:
        """A task whose input failed fails in the same way, without running."""
        if not pending.missing:
            then(pending)
            return

        def on_ready(_: ObjectId, value: Value) -> None:
            if pending.over:
                return
            if value.failure:
                self.withdraw(pending, value)
                return
            pending.missing -= 1
            if not pending.missing:
                then(pending)

        for input_id in pending.task.inputs:
            if not pending.over:
                self._objects.when_ready(input_id, on_ready)

    def push(self, pending: Pending, line: Line, node: NodeRef, grant: int, sequence: int) -> None:
        pending.push = node, grant
        self._objects.send(node, p.Push(line.id, grant, sequence, pending.task), pending.task.refs)

    def finish(self, pending: Pending, values: Sequence[Value]) -> None:
        """Its line has let go of it."""
        task, pending.over = pending.task, True
        if self._unfinished.pop(task.id, None):
            if values and values[0].failure in _WORTH_TELLING:
                tell = functools.partial(self._tell_unread, pending.job, values[0])
                self._objects.if_never_read(task.id, tell)
            for result_id, value in zip(task.result_ids(), values, strict=True):
                self._objects.fulfil(result_id, value)
            self._objects.release((task.code or task.actor, *task.refs))

    def fail(self, pending: Pending, failure: Value) -> None:
        self.finish(
            pending, [CANCELLED if pending.cancelled else failure] * pending.task.num_returns
        )

    def fail_each(self, failures: list[tuple[Pending, Value]]) -> None:
        def fail(some: Sequence[tuple[Pending, Value]]) -> None:
            for pending, failure in some:
                self.fail(pending, failure)

        for pending, _ in failures:
            pending.over = True
        self._background.in_slices(failures, fail)

    def withdraw(self, pending: Pending, failure: Value) -> None:
        """Fail a task that may still be in a line."""
        if not pending.over:
            pending.over = True
            if pending.line:
                pending.line.remove(pending)
            self.fail(pending, failure)

    def cancel(self, cancel: p.Cancel) -> None:
        if not self._objects.owns(cancel.id):
            self._peers.send(p.owner_of(cancel.id), cancel)
            return
        if (pending := self._maker_of(cancel.id)) is None:
            return
        pending.cancelled = True
        if pending.push and pending.line:
            node, grant = pending.push
            cancel = p.Cancel(pending.task.id, cancel.force, cancel.recursive)
            self._peers.send(node, p.Interrupt(pending.line.id, grant, cancel))
        else:
            self.withdraw(pending, CANCELLED)

    async def force_cancel(self, request: p.ForceCancel) -> p.Answer:
        if not self._objects.owns(request.id):
            try:
                return await self._peers.ask(p.owner_of(request.id), request)
            except NodeGone:
                return p.Answer()
        if (pending := self._maker_of(request.id)) and pending.task.actor:
            return p.Answer(
                refusal=f"force=True cannot cancel {pending.task.name}(), which is a call of an "
                "actor: leave it out, or end the actor with kill"
            )
        self.cancel(p.Cancel(request.id, True, request.recursive))
        return p.Answer()

    def cancel_children(self, cancel: p.Cancel) -> None:
        """Of a task that runs on this node, which is therefore their home."""
        children = [key for key, each in self._unfinished.items() if each.task.parent == cancel.id]
        for child in children:
            self.cancel(p.Cancel(child, cancel.force, recursive=True))

    def end_job(self, job_id: str, detail: str) -> None:
        failure = failed(Failure.CANCELLED, f"the task's job ended: {detail}")

        def withdraw(some: Sequence[Pending]) -> None:
            for pending in some:
                if pending.job.id == job_id:
                    self.withdraw(pending, failure)

        # The youngest go first, so that none is pushed because an older one left its line.
        self._background.in_slices(list(reversed(self._unfinished.values())), withdraw)

    def _tell_unread(self, job: p.Job, error: Value) -> None:
        """Otherwise a call whose result is dropped would fail in silence."""
        if job.home and job.options.log_to_driver:
            raised = error.failure is Failure.RAISED
            text = (
                msgpack.decode(error.data, type=p.Raised).traceback
                if raised
                else error.data.decode()
            )
            self._peers.send(job.home, p.Output(job.id, "roost", f"Unhandled error: {text}", True))

    def _maker_of(self, result_id: ObjectId) -> Pending | None:
        pending = self._unfinished.get(result_id) or self._objects.maker_of(result_id)
        return pending if isinstance(pending, Pending) and not pending.over else None

    def _on_done(self, host: NodeRef, done: p.Done) -> None:
        line = self.lines.get(done.demand)
        if line is None or not line.on_done(done):
            self._objects.discard(done.finished.values)

    def _on_lost(self, host: NodeRef, lost: p.Lost) -> None:
        if line := self.lines.get(lost.demand):
            line.on_lost(lost)
