"""Sends a process's calls to create and remove groups, without waiting where that cannot show.

An answer takes an append to the log, so waiting for each would allow one group per fsync. The GCS
takes one process's calls in their order, but tasks and results travel another way. So those wait
here until the calls that were sent ahead of them have been answered.

Running work must outlast the GCS's absence. So once a call is overdue, it delays only the threads
and tasks that have to do with its group.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from roost import protocol as p
from roost.core.model.states import GroupState
from roost.internal.calls_pb2 import Answer, Call
from roost.internal.types_pb2 import ActorSpec, GroupSpec
from roost.sdk.client.printing import say

MAX_UNANSWERED = 1000
# The limit on each table of remembered things. Forgetting one only costs a wait.
_MAX_REMEMBERED = 10_000
# How long an answer is trusted. That is about as long as the GCS itself may not know that a node
# has died.
_FRESH_S = 0.25
_OVERDUE_S = 1.0


class _GcsCaller(Protocol):
    """The methods of `Session` that carry the calls. The session owns the `GroupCalls`."""

    def call(self, call: Call) -> Answer: ...

    def ask_ahead(
        self, question: p.Question[p.Answer], on_answer: Callable[[p.Answer | None], object]
    ) -> int: ...

    def await_answer(self, is_answered_within: Callable[[float], bool]) -> None: ...

    def accepted(self, answer: p.Answer | None) -> p.Answer: ...


class _SentCall:
    """A call to create or remove one group, and its answer once that has come."""

    done = False
    answer: p.Answer | None = None
    answered_s = 0.0
    placed = False

    def __init__(self, group_id: str) -> None:
        self.group_id = group_id
        self.overdue_s = time.monotonic() + _OVERDUE_S
        self.caller = threading.current_thread()
        # The threads that have pickled the group.
        self.picklers: set[threading.Thread] = set()


class GroupCalls:
    """One session's calls about groups, and their recent answers. Any thread may use it."""

    def __init__(self, session: _GcsCaller) -> None:
        self._session = session
        self._lock = threading.RLock()
        self._answers = threading.Condition(self._lock)
        self._unanswered: deque[_SentCall] = deque()
        # Creations since the process last did anything that could have changed a group.
        self._latest: dict[str, _SentCall] = {}
        # The requests that were placed at once when last made. The GCS has checked them already.
        self._placed_before: dict[Hashable, None] = {}
        # Unnamed groups that end with this job, so that no other process can look for them.
        self._private: dict[str, None] = {}
        self._last_priority = 0

    def create(self, spec: GroupSpec, request: Hashable) -> None:
        """Ask the GCS for a group. Raises ValueError if it waited, and the group was refused.

        `request` is equal for groups that ask for the same. The call is not waited for if the group
        is private and the last equal request was placed at once.
        """
        private = bool(spec.job_id and not spec.name)
        waits = not (private and request in self._placed_before)

        def on_answer(sent: _SentCall) -> None:
            """Remember whether the group was placed, and report a refusal that nobody awaits."""
            answer = sent.answer
            if isinstance(answer, p.GcsAnswer):
                sent.placed = Answer.FromString(answer.data).group.state == GroupState.CREATED
            with self._lock:
                self._placed_before.pop(request, None)
                if sent.placed:
                    _remember(self._placed_before, request, None)
            # The job may reach its limit of waiting demand while calls are on their way. Their
            # callers have moved on, so the refusal is printed. The next such call waits, and
            # raises.
            if not waits and isinstance(answer, p.Refusal | p.Fault):
                problem = f"group {spec.id} was refused, and counts as removed"
                say(f"{problem}: {answer.detail}")

        # If both calls came in one turn of the GCS, the higher priority would win, though it was
        # asked for later.
        if spec.priority != self._last_priority:
            for earlier in self._earlier():
                self._wait_for(earlier)
            self._last_priority = spec.priority
        sent = self._send(spec.id, Call(create_group=spec), on_answer, ahead=not waits)
        if waits:
            self._wait_for(sent)
            self._session.accepted(sent.answer)
        with self._lock:
            _remember(self._latest, spec.id, sent)
            if private:
                _remember(self._private, spec.id, None)

    def remove(self, group_id: str) -> None:
        """Ask the GCS to remove a group. The call is not waited for if the group is private."""
        with self._lock:
            self._latest.clear()
            private = group_id in self._private
            self._private.pop(group_id, None)
        if private:
            # The answer is not awaited: removal is refused only if the group is gone already.
            self._send(group_id, Call(remove_group=group_id), lambda sent: None, ahead=True)
        else:
            self._session.call(Call(remove_group=group_id))

    def was_just_placed(self, group_id: str) -> bool:
        """True if a fresh answer to the group's creation says so. If not, ask the GCS."""
        sent = self._latest.get(group_id)
        if sent is None or not self._is_answered(sent, _FRESH_S):
            return False
        return sent.placed and time.monotonic() - sent.answered_s < _FRESH_S

    def before_sending(self, messages: Sequence[p.Message]) -> None:
        """Wait for the unanswered calls that these messages must not overtake."""
        if not (self._unanswered or self._latest):
            return
        for message in messages:
            if isinstance(message, p.Submit | p.CreateActor | p.Finished | p.Yielded):
                self.forget_answers()
                self._wait_to_send(message)
            elif isinstance(message, p.Put):
                for sent in self._earlier():
                    if threading.current_thread() in sent.picklers:
                        self._wait_for(sent)

    def on_pickled(self, group_id: str) -> None:
        """Note that what this thread sends next may have the group inside it."""
        with self._lock:
            for sent in self._unanswered:
                if sent.group_id == group_id:
                    sent.picklers.add(threading.current_thread())

    def forget_answers(self) -> None:
        """Stop trusting the answers to earlier creations, as a group may be about to change."""
        with self._lock:
            self._latest.clear()

    def _wait_to_send(self, message: p.Message) -> None:
        """Wait for each earlier call: fully if the message depends on it, or else until overdue."""
        for sent in self._earlier():
            if not self._must_precede(sent, message):
                # Answers come in order, so all are overdue once the oldest is.
                if oldest := self._oldest():
                    self._is_answered(sent, oldest.overdue_s - time.monotonic())
            elif isinstance(message, p.Finished | p.Yielded):
                # Nobody could be told of a timeout, and a result must outlast the GCS's absence.
                self._is_answered(sent, None)
            else:
                self._wait_for(sent)

    def _must_precede(self, sent: _SentCall, message: p.Message) -> bool:
        """True if the message may depend on the call, and must wait even if that is overdue."""
        thread = threading.current_thread()
        if thread is sent.caller or thread in sent.picklers:
            return True
        if isinstance(message, p.CreateActor):
            spec = ActorSpec.FromString(message.spec)
            return spec.bundle.group_id == sent.group_id or spec.priority > self._last_priority
        # The bytes are searched and not parsed, as a thousand calls may be compared with each task.
        return isinstance(message, p.Submit) and sent.group_id.encode() in message.task.task_class

    def _send(
        self, group_id: str, call: Call, on_answer: Callable[[_SentCall], None], ahead: bool
    ) -> _SentCall:
        """Send a call. With `ahead` its caller does not wait, so later messages have to.

        A call that its caller waits for delays no other thread.
        """
        while (oldest := self._oldest()) and len(self._unanswered) >= MAX_UNANSWERED:
            self._wait_for(oldest)
        sent = _SentCall(group_id)

        def on_reply(answer: p.Answer | None) -> None:
            """Record the answer. This runs on the session's reader thread."""
            sent.answer, sent.answered_s = answer, time.monotonic()
            try:
                on_answer(sent)
            finally:
                with self._lock:
                    sent.done = True
                    self._answers.notify_all()

        self._session.ask_ahead(p.CallGcs(call.SerializeToString()), on_reply)
        # A call is listed only once it is sent, so that nothing waits for one that Ctrl-C kept from
        # being sent.
        if ahead:
            with self._lock:
                self._unanswered.append(sent)
        return sent

    def _oldest(self) -> _SentCall | None:
        """Return the oldest unanswered call, having dropped the answered ones before it."""
        with self._lock:
            while self._unanswered and self._unanswered[0].done:
                self._unanswered.popleft()
            return self._unanswered[0] if self._unanswered else None

    def _earlier(self) -> list[_SentCall]:
        """Return a copy of the unanswered calls, so that no wait covers those sent meanwhile."""
        with self._lock:
            return list(self._unanswered) if self._oldest() else []

    def _wait_for(self, sent: _SentCall) -> None:
        self._session.await_answer(lambda timeout_s: self._is_answered(sent, timeout_s))

    def _is_answered(self, sent: _SentCall, within_s: float | None) -> bool:
        with self._lock:
            return sent.done or self._answers.wait_for(lambda: sent.done, within_s)


def _remember(table: dict[Any, Any], key: Hashable, value: object) -> None:
    """Add to a table that is emptied whenever it is full."""
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value
