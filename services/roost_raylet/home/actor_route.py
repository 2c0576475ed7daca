"""Sends this node's calls to one actor, in order and across its restarts.

`actor_calls` tells a route where its actor is, and the route pushes calls straight to that host.
This is the per-call path.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection

from msgspec.structs import replace

from roost import protocol as p
from roost.internal.types_pb2 import TaskClass
from roost.protocol import Failure, NodeRef, ObjectId, Value, failed
from roost_raylet.home.crash_pauses import CrashPauses
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.home.tasks import Tasks
from roost_raylet.ports import SLICE


class ActorRoute:
    """The TaskQueue for this node's calls to one actor.

    A call passes from its caller's queue to `_unsent`, and from there to the actor's host.

    Callers hear of a crash only once the GCS has recorded it. Otherwise they could find the dead
    actor's name still taken, or end its job or drop its handle, which would be recorded as the
    cause in place of the crash.
    """

    def __init__(self, first: PendingTask, tasks: Tasks) -> None:
        self.actor = first.task.actor
        self.id = p.hex_of(self.actor)
        self.job = first.job
        self.group_id = TaskClass.FromString(first.task.task_class).bundle.group_id
        self.incarnation = 0
        # Empty until this incarnation is known to be alive, and once it is known to be gone.
        self.node: NodeRef = ""
        self.death: Value | None = None
        # Whether a call has come since the route was last checked for idleness.
        self.used = True
        # Called with the incarnation when calls begin to wait for its end to be recorded.
        self.on_unrecorded: Callable[[int], object] = lambda incarnation: None
        self._last_ended = 0
        # How many of the earlier incarnations gave way, and so used no restart.
        self._preemptions = 0
        self._max_restarts = first.task.max_restarts
        self._tasks = tasks
        # By caller: the calls that lack an input. In an ordered actor also a call that may be
        # retried for its exception, until it has ended, and all those behind either.
        self._caller_queues: dict[str, OrderedDict[ObjectId, PendingTask]] = {}
        # The calls that are ready, while no incarnation is known or earlier ones are still being
        # sent.
        self._unsent: OrderedDict[ObjectId, PendingTask] = OrderedDict()
        self.pushed: dict[ObjectId, PendingTask] = {}
        # The calls that a crash has cost, each with its error.
        self._failing: dict[ObjectId, tuple[PendingTask, Value]] = {}
        self.paused = CrashPauses(tasks.loop, self._send)

    @property
    def has_calls(self) -> bool:
        return bool(
            self._caller_queues or self._unsent or self.pushed or self._failing or self.paused
        )

    def ahead_of(self, pending: PendingTask) -> PendingTask:
        """Return the call that this one waits behind in its caller's queue, or else itself.

        That call either lacks an input, or has been sent and may yet be retried.
        """
        queue = self._caller_queues.get(pending.caller) if pending.task.ordered else None
        return next(iter(queue.values())) if queue and pending.task.id in queue else pending

    def enter(self, pending: PendingTask) -> None:
        """Give a new call its place in its caller's order, before its inputs are awaited.

        Later calls of the same caller wait behind one that lacks an input. Other callers' calls do
        not, or a task that produces that input could never call the actor.
        """
        pending.queue, self.used = self, True
        behind = pending.task.ordered and pending.caller in self._caller_queues
        if pending.task.inputs or behind or _blocks_later_calls(pending):
            self._caller_queues.setdefault(pending.caller, OrderedDict())[pending.task.id] = pending

    def add(self, pending: PendingTask) -> None:
        pending.transition(TaskState.QUEUED)
        if self.death:
            self._tasks.withdraw(pending, self.death)
        elif pending.task.ordered and pending.caller in self._caller_queues:
            self._advance(pending.caller)
        else:
            self.remove(pending)
            self._send(pending)

    def remove(self, pending: PendingTask) -> None:
        key = pending.task.id
        self._unsent.pop(key, None)
        self.pushed.pop(key, None)
        self._failing.pop(key, None)
        self.paused.remove(pending)
        if (queue := self._caller_queues.get(pending.caller)) and queue.pop(key, None):
            self._advance(pending.caller)

    def on_alive(self, node: NodeRef, incarnation: int, preemptions: int = 0) -> None:
        """Send calls to a new incarnation. Those that were pushed to the last one are lost."""
        # This news can overtake the last host's word that the actor gave way.
        only_gave_way = preemptions - self._preemptions == incarnation - self.incarnation
        self.lose_incarnation("it was restarted", () if only_gave_way else None)
        self.on_end_recorded(self.incarnation)
        # The answer to a kill can overtake the news that this incarnation had started.
        self.node = node if incarnation > self._last_ended else ""
        self.incarnation, self._preemptions = incarnation, preemptions
        self._send_unsent()

    def on_dead(self, failure: Value) -> None:
        """Fail every call, present and future, as the actor will not restart."""
        failure = replace(failure, actor_id=self.id)
        self.node, self.death = "", failure
        self.on_end_recorded(self.incarnation)
        waiting = [each for queue in self._caller_queues.values() for each in queue.values()]
        calls = [
            *self.pushed.values(),
            *self._unsent.values(),
            *self.paused.remove_all(),
            *waiting,
        ]
        self._caller_queues, self._unsent, self.pushed = {}, OrderedDict(), {}
        # A call that may be retried is also in its caller's queue, even just after it has ended.
        unended = [pending for pending in dict.fromkeys(calls) if not pending.ended]
        self._tasks.fail_each(unended, lambda _: failure)

    def on_end_recorded(self, incarnation: int) -> None:
        """Fail the calls that an incarnation's end cost, as the GCS has recorded that end."""
        self._last_ended = max(self._last_ended, incarnation)
        if incarnation != self.incarnation or not self._failing:
            return
        failing, self._failing = self._failing, {}
        calls = [pending for pending, _ in failing.values()]
        self._tasks.fail_each(calls, lambda task: failing[task.id][1])
        for pending in calls:
            self.remove(pending)

    def on_done(self, done: p.Done) -> bool:
        """Finish or retry a call.

        An incarnation that was cut off may still answer after the next has started. Its results are
        dropped.
        """
        finished = done.finished
        pending = self.pushed.pop(finished.task, None) if done.grant == self.incarnation else None
        if pending is None:
            return False
        if finished.retry and pending.use_retry():
            self._tasks.discard(finished)
            if not self.paused.after_exception(pending):
                pending.transition(TaskState.QUEUED)
                self._send(pending)
        else:
            self._tasks.on_answered(pending, finished)
            if pending.task.retry_on:
                self.remove(pending)
        return True

    def on_lost(self, lost: p.GrantLost) -> None:
        """Handle the host's word that the present incarnation has ended."""
        if lost.grant != self.incarnation:
            return
        oldest, begun = next(iter(self.pushed.values()), None), set(lost.begun)
        self.lose_incarnation(lost.detail, begun, lost.final, lost.failure, lost.cause)
        # The GCS sees no crash loop in an actor that answers other calls beside the one that
        # crashes it. That call soon becomes the oldest, so the loop is counted here.
        if oldest is None or oldest.task.ordered or not lost.crashed:
            return
        key = oldest.task.id
        is_retried = key in begun and key in self._unsent
        if is_retried and self.paused.after_crash(oldest, lost.detail):
            del self._unsent[key]

    def lose_incarnation(
        self,
        detail: str,
        begun: Collection[ObjectId] | None = None,
        final: bool = False,
        failure: Failure | None = None,
        cause: bytes = b"",
    ) -> None:
        """Take back the pushed calls, as the incarnation that had them is gone.

        Those in `begun` reached the actor, and use a retry or fail. The rest go to the next
        incarnation, in order. If `begun` is None the host has not said, and any may have reached
        it.
        """
        self.node, pushed, self.pushed = "", self.pushed, {}
        exhausted = []
        for key, pending in reversed(pushed.items()):
            needs_no_retry = begun is not None and key not in begun and not pending.cancelled
            if needs_no_retry or pending.use_retry():
                pending.transition(TaskState.QUEUED)
                self._unsent[key] = pending
                self._unsent.move_to_end(key, last=False)
            else:
                pending.transition(TaskState.LOST)
                pending.loss = cause
                exhausted.append(pending)
        has_restart_left = not 0 <= self._max_restarts < self.incarnation - self._preemptions
        restarts = has_restart_left and not final
        # One error serves all the calls of a method, of which there may be a million.
        error = functools.cache(lambda name: _lost(self.id, name, detail, restarts, failure))
        for pending in reversed(exhausted):
            self._failing[pending.task.id] = pending, error(pending.task.name)
        if exhausted:
            self.on_unrecorded(self.incarnation)

    def _advance(self, caller: str) -> None:
        """Send the calls at the front of a caller's queue, up to one that must wait."""
        if not (queue := self._caller_queues.get(caller)):
            self._caller_queues.pop(caller, None)
            return
        for _ in range(SLICE):
            key, first = next(iter(queue.items()))
            if not first.ended:
                if first.state is not TaskState.QUEUED or key in self._unsent:
                    return
                self._send(first)
                if _blocks_later_calls(first):
                    return
            del queue[key]
            if not queue:
                del self._caller_queues[caller]
                return
        self._tasks.loop.soon(self._advance, caller)

    def _send(self, pending: PendingTask) -> None:
        if self.node and not self._unsent:
            self._push(pending)
        else:
            self._unsent[pending.task.id] = pending

    def _send_unsent(self) -> None:
        for _ in range(SLICE):
            if not (self.node and self._unsent):
                return
            self._push(self._unsent.popitem(last=False)[1])
        self._tasks.loop.soon(self._send_unsent)

    def _push(self, pending: PendingTask) -> None:
        self.pushed[pending.task.id] = pending
        self._tasks.push(pending, self, self.node, self.incarnation, 0)


def _blocks_later_calls(pending: PendingTask) -> bool:
    """True if the caller's later calls must wait for this one's result.

    A call that is retried for its exception would otherwise run after them. A crash needs no such
    care, since the calls behind it are lost too and sent again in order.
    """
    task = pending.task
    return bool(task.retry_on and pending.retries and task.ordered and not task.concurrency_group)


def _lost(actor_id: str, name: str, detail: str, restarts: bool, failure: Failure | None) -> Value:
    """Return the failure of a call that had reached an incarnation when that ended."""
    what, kind = f"the actor died during {name}()", failure or Failure.ACTOR_DIED
    if restarts:
        what, kind = f"{what}, and is being restarted", Failure.ACTOR_UNAVAILABLE
    return failed(kind, f"{what}: {detail}", actor_id)
