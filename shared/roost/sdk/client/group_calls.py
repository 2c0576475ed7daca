"""Sends a process's calls to create and remove groups, without waiting where that cannot show.

`group_order` decides who waits for what. This module has the lock, the clock and the waiting.
"""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from roost import protocol as p
from roost.internal.calls_pb2 import Answer, Call
from roost.internal.types_pb2 import GroupSpec
from roost.sdk.client import group_order
from roost.sdk.client.group_order import GroupOrder, Hold, SentCall
from roost.sdk.client.printing import say


class _GcsCaller(Protocol):
    """The methods of `Session` that carry the calls. The session owns the `GroupCalls`."""

    def call(self, call: Call) -> Answer: ...

    def ask_ahead(
        self, question: p.Question[p.Answer], on_answer: Callable[[p.Answer | None], object]
    ) -> int: ...

    def await_answer(self, is_answered_within: Callable[[float], bool]) -> None: ...

    def accepted(self, answer: p.Answer | None) -> p.Answer: ...


class GroupCalls:
    """One session's calls about groups. Any thread may use it."""

    def __init__(self, session: _GcsCaller) -> None:
        self._session = session
        self._order = GroupOrder()
        self._lock = threading.RLock()
        self._answers = threading.Condition(self._lock)

    def create(self, spec: GroupSpec, request: Hashable) -> None:
        """Ask the GCS for a group. Raises ValueError if it waited, and the group was refused.

        `request` is equal for groups that ask for the same.
        """
        with self._lock:
            ahead = self._order.may_create_ahead(spec, request)
            holds = self._order.holds_on_creation(spec)
        for earlier in holds:
            self._wait_for(earlier)
        self._order.on_creating(spec)
        sent = self._send(spec.id, request, Call(create_group=spec), ahead)
        if not ahead:
            self._wait_for(sent)
            self._session.accepted(sent.answer)
        with self._lock:
            self._order.on_created(spec, sent)

    def remove(self, group_id: str) -> None:
        """Ask the GCS to remove a group. The call is not waited for if the group is private."""
        with self._lock:
            ahead = self._order.begin_removal(group_id)
        if ahead:
            # The answer is not awaited: removal is refused only if the group is gone already.
            self._send(group_id, None, Call(remove_group=group_id), ahead=True)
        else:
            self._session.call(Call(remove_group=group_id))

    def was_just_placed(self, group_id: str) -> bool:
        """True if a fresh answer to the group's creation says so. If not, ask the GCS."""
        sent = self._order.latest.get(group_id)
        if sent is None or not self._is_answered(sent, group_order.FRESH_S):
            return False
        return time.monotonic() < sent.placed_until_s

    def before_sending(self, messages: Sequence[p.Message]) -> None:
        """Wait for the unanswered calls that these messages must not overtake."""
        order = self._order
        if not (order.unanswered or order.latest):
            return
        for message in messages:
            with self._lock:
                holds = order.holds_on(message, threading.current_thread())
            for sent, hold in holds:
                if hold is Hold.UNTIL_TIMEOUT:
                    self._wait_for(sent)
                elif hold is Hold.UNTIL_ANSWERED:
                    self._is_answered(sent, None)
                else:
                    with self._lock:
                        left_s = order.overdue_s() - time.monotonic()
                    self._is_answered(sent, left_s)

    def on_pickled(self, group_id: str) -> None:
        """Note that what this thread sends next may have the group inside it."""
        with self._lock:
            self._order.on_pickled(group_id, threading.current_thread())

    def forget_answers(self) -> None:
        """Stop trusting the answers to earlier creations, as a group may be about to change."""
        with self._lock:
            self._order.forget_answers()

    def _send(self, group_id: str, request: Hashable, call: Call, ahead: bool) -> SentCall:
        """Send a call. With `ahead` its caller does not wait, so later messages have to.

        A call that its caller waits for delays no other thread.
        """
        while oldest := self._oldest_if_full():
            self._wait_for(oldest)
        sent = SentCall(group_id, request, threading.current_thread(), time.monotonic())

        def on_reply(answer: p.Answer | None) -> None:
            """Record the answer. This runs on the session's reader thread."""
            # The job may reach its limit of waiting demand while calls are on their way. Their
            # callers have moved on, so the refusal is printed. The next such call waits, and
            # raises.
            if ahead and request is not None and isinstance(answer, p.Refusal | p.Fault):
                say(f"group {group_id} was refused, and counts as removed: {answer.detail}")
            with self._lock:
                self._answers.notify_all()
                self._order.on_answer(sent, answer, time.monotonic())

        self._session.ask_ahead(p.CallGcs(call.SerializeToString()), on_reply)
        # A call is listed only once it is sent, so that nothing waits for one that Ctrl-C kept from
        # being sent.
        if ahead:
            with self._lock:
                self._order.on_sent_ahead(sent)
        return sent

    def _oldest_if_full(self) -> SentCall | None:
        with self._lock:
            return self._order.oldest_if_full()

    def _wait_for(self, sent: SentCall) -> None:
        self._session.await_answer(lambda timeout_s: self._is_answered(sent, timeout_s))

    def _is_answered(self, sent: SentCall, within_s: float | None) -> bool:
        with self._lock:
            return sent.done or self._answers.wait_for(lambda: sent.done, within_s)
