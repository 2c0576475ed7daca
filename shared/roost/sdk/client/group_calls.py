"""A process's calls to create and remove groups, sent without waiting where that cannot show.

An answer takes an append to the log, so waiting for each would allow one group per fsync. The GCS
takes one process's calls in their order. Tasks and results travel another way, so they wait here
until the calls that were sent ahead have been answered. Running work must outlast the GCS's
absence, so an overdue call holds up only the threads and tasks that have to do with its group.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from roost import protocol as p
from roost.internal.calls_pb2 import Answer, Call
from roost.internal.types_pb2 import ActorSpec, GroupSpec
from roost.sdk.client.printing import say

if TYPE_CHECKING:
    from roost.sdk.client.session import Session

MAX_UNANSWERED = 1000
# Of each thing remembered. Forgetting one only costs a wait.
_MAX_REMEMBERED = 10_000
# About as long as the GCS itself may not know that a node has died.
_FRESH_S = 0.25
_OVERDUE_S = 1.0


class _Sent:
    done = False
    answer: p.Answer | None = None
    answered_s = 0.0
    placed = False

    def __init__(self, group_id: str) -> None:
        self.group_id = group_id
        self.overdue_s = time.monotonic() + _OVERDUE_S
        self.caller = threading.current_thread()
        # The threads that have pickled the group.
        self.passers: set[threading.Thread] = set()


class GroupCalls:
    """Any thread may call it."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._lock = threading.RLock()
        self._answers = threading.Condition(self._lock)
        self._unanswered: deque[_Sent] = deque()
        # Creations since the process last did anything that could have changed a group.
        self._latest: dict[str, _Sent] = {}
        # Requests whose like was placed at once, the last time. The GCS has checked them already.
        self._proven: dict[Hashable, None] = {}
        # Unnamed groups that end with this job, so that no other process can look for them.
        self._private: dict[str, None] = {}
        self._last_priority = 0

    def create(self, spec: GroupSpec, request: Hashable) -> None:
        """`request` is equal for groups that ask for the same. Raises ValueError if refused."""
        private = bool(spec.job_id and not spec.name)
        waits = not (private and request in self._proven)

        def on_answer(sent: _Sent) -> None:
            answer = sent.answer
            sent.placed = bool(answer and Answer.FromString(answer.data).group.state == "CREATED")
            with self._lock:
                self._proven.pop(request, None)
                if sent.placed:
                    _remember(self._proven, request, None)
            if not waits and answer and answer.refusal:
                problem = f"group {spec.id} was refused, and counts as removed"
                say(f"{problem}: {answer.refusal}")

        # In one turn of the GCS the more urgent would win, though it was asked for later.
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
        with self._lock:
            self._latest.clear()
            private = group_id in self._private
            self._private.pop(group_id, None)
        if private:
            # It can only be refused for being gone already.
            self._send(group_id, Call(remove_group=group_id), lambda sent: None, ahead=True)
        else:
            self._session.call(Call(remove_group=group_id))

    def was_just_placed(self, group_id: str) -> bool:
        """Whether the answer to its creation says so. If not, the GCS has to be asked."""
        sent = self._latest.get(group_id)
        if sent is None or not self._is_answered(sent, _FRESH_S):
            return False
        return sent.placed and time.monotonic() - sent.answered_s < _FRESH_S

    def before(self, messages: Sequence[p.Message]) -> None:
        """Returns once these may be sent."""
        if not (self._unanswered or self._latest):
            return
        for message in messages:
            if isinstance(message, p.Submit | p.CreateActor | p.Finished | p.Yielded):
                self.forget_answers()
                self._wait_to_send(message)
            elif isinstance(message, p.Put):
                for sent in self._earlier():
                    if threading.current_thread() in sent.passers:
                        self._wait_for(sent)

    def passing_on(self, group_id: str) -> None:
        """What this thread sends next may have the group inside it."""
        with self._lock:
            for sent in self._unanswered:
                if sent.group_id == group_id:
                    sent.passers.add(threading.current_thread())

    def forget_answers(self) -> None:
        with self._lock:
            self._latest.clear()

    def _wait_to_send(self, message: p.Message) -> None:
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

    def _must_precede(self, sent: _Sent, message: p.Message) -> bool:
        if (thread := threading.current_thread()) is sent.caller or thread in sent.passers:
            return True
        if isinstance(message, p.CreateActor):
            spec = ActorSpec.FromString(message.spec)
            return spec.bundle.group_id == sent.group_id or spec.priority > self._last_priority
        # A search of the bytes, as a thousand calls may be compared with each task.
        return isinstance(message, p.Submit) and sent.group_id.encode() in message.task.task_class

    def _send(
        self, group_id: str, call: Call, on_answer: Callable[[_Sent], None], ahead: bool
    ) -> _Sent:
        """A call that its caller waits for holds up no other thread."""
        while (oldest := self._oldest()) and len(self._unanswered) >= MAX_UNANSWERED:
            self._wait_for(oldest)
        sent = _Sent(group_id)

        def take(answer: p.Answer | None) -> None:
            """On the thread that reads."""
            sent.answer, sent.answered_s = answer, time.monotonic()
            try:
                on_answer(sent)
            finally:
                with self._lock:
                    sent.done = True
                    self._answers.notify_all()

        self._session.ask_ahead(p.CallGcs(call.SerializeToString()), take)
        # Only now, so that nothing waits for a call that Ctrl-C kept from being sent.
        if ahead:
            with self._lock:
                self._unanswered.append(sent)
        return sent

    def _oldest(self) -> _Sent | None:
        with self._lock:
            while self._unanswered and self._unanswered[0].done:
                self._unanswered.popleft()
            return self._unanswered[0] if self._unanswered else None

    def _earlier(self) -> list[_Sent]:
        """A copy, so that nothing waits for what other threads send meanwhile."""
        with self._lock:
            return list(self._unanswered) if self._oldest() else []

    def _wait_for(self, sent: _Sent) -> None:
        self._session.await_answer(lambda timeout_s: self._is_answered(sent, timeout_s))

    def _is_answered(self, sent: _Sent, within_s: float | None) -> bool:
        with self._lock:
            return sent.done or self._answers.wait_for(lambda: sent.done, within_s)


def _remember(table: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value
