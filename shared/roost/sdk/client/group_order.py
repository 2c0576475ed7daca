"""Decides which of a process's calls about groups may go unanswered, and what must wait for them.

An answer takes an append to the log, so waiting for each would allow one group per fsync. The GCS
takes one process's calls in their order, even across a reconnect, but tasks and results travel
another way. So those wait until the calls that were sent ahead of them have been answered.

Running work must outlast the GCS's absence. So once a call is overdue, it delays only the threads
and tasks that have to do with its group.

Nothing here has a thread, a lock or a clock. `group_calls` does the sending and the waiting.
"""

from collections import deque
from collections.abc import Hashable
from enum import Enum, auto
from typing import Any

from roost import protocol as p
from roost.core.model.states import GroupState
from roost.internal.calls_pb2 import Answer
from roost.internal.types_pb2 import ActorSpec, GroupSpec

MAX_UNANSWERED = 1000
# How long an answer is trusted. That is about as long as the GCS itself may not know that a node
# has died.
FRESH_S = 0.25
OVERDUE_S = 1.0
# The limit on each table of remembered things. Forgetting one only costs a wait.
_MAX_REMEMBERED = 10_000


class Hold(Enum):
    """How long a message is held for an unanswered call."""

    # It does not depend on the call, as far as can be seen.
    UNTIL_OVERDUE = auto()
    # It may depend on the call. Its sender gets an error if the GCS takes too long.
    UNTIL_TIMEOUT = auto()
    # It is a result. Nobody could be told of a timeout, and it must outlast the GCS's absence.
    UNTIL_ANSWERED = auto()


class SentCall:
    """A call to create or remove one group, and its answer once that has come."""

    done = False
    answer: p.Answer | None = None
    # Until when its answer may be taken to say that the group is placed.
    placed_until_s = 0.0

    def __init__(self, group_id: str, request: Hashable, thread: Hashable, now_s: float) -> None:
        self.group_id = group_id
        # Equal for creations that ask for the same, and None for a removal.
        self.request = request
        self.overdue_s = now_s + OVERDUE_S
        self.caller = thread
        # The threads that have pickled the group.
        self.picklers: set[Hashable] = set()


class GroupOrder:
    """One session's unanswered calls about groups, and their recent answers."""

    def __init__(self) -> None:
        # The calls that were sent ahead. Those at the start may have been answered since.
        self.unanswered: deque[SentCall] = deque()
        # Creations since the process last did anything that could have changed a group.
        self.latest: dict[str, SentCall] = {}
        # The requests that were placed at once when last made. The GCS has checked them already.
        self._placed_before: dict[Hashable, None] = {}
        # Unnamed groups that end with this job, so that no other process can look for them.
        self._private: dict[str, None] = {}
        self._last_priority = 0

    def may_create_ahead(self, spec: GroupSpec, request: Hashable) -> bool:
        """True if the group is private, and the last equal request was placed at once."""
        return _is_private(spec) and request in self._placed_before

    def holds_on_creation(self, spec: GroupSpec) -> list[SentCall]:
        """Return the calls whose answers must come before a creation is sent.

        If both calls came in one turn of the GCS, the higher priority would win, though it was
        asked for later.
        """
        return self._earlier() if spec.priority != self._last_priority else []

    def oldest_if_full(self) -> SentCall | None:
        """Return the call to wait for, if no more may be unanswered."""
        oldest = self._oldest()
        return oldest if len(self.unanswered) >= MAX_UNANSWERED else None

    def on_sent_ahead(self, sent: SentCall) -> None:
        """List a call that its caller does not wait for, so that later messages have to."""
        self.unanswered.append(sent)

    def on_creating(self, spec: GroupSpec) -> None:
        self._last_priority = spec.priority

    def on_created(self, spec: GroupSpec, sent: SentCall) -> None:
        _remember(self.latest, spec.id, sent)
        if _is_private(spec):
            _remember(self._private, spec.id, None)

    def begin_removal(self, group_id: str) -> bool:
        """Note a removal. Return True if it may be sent ahead, as the group is private."""
        self.forget_answers()
        is_private = group_id in self._private
        self._private.pop(group_id, None)
        return is_private

    def on_answer(self, sent: SentCall, answer: p.Answer | None, now_s: float) -> None:
        """Record a call's answer, which is None if the session has ended."""
        sent.answer, sent.done = answer, True
        if sent.request is None:
            return
        self._placed_before.pop(sent.request, None)
        if not isinstance(answer, p.GcsAnswer):
            return
        if Answer.FromString(answer.data).group.state == GroupState.CREATED:
            _remember(self._placed_before, sent.request, None)
            # A late answer may have waited out a lost link, and so be as old as its call.
            sent.placed_until_s = min(now_s, sent.overdue_s) + FRESH_S

    def on_pickled(self, group_id: str, thread: Hashable) -> None:
        """Note that what this thread sends next may have the group inside it."""
        for sent in self.unanswered:
            if sent.group_id == group_id:
                sent.picklers.add(thread)

    def forget_answers(self) -> None:
        """Stop trusting the answers to earlier creations, as a group may be about to change."""
        self.latest.clear()

    def holds_on(self, message: p.Message, thread: Hashable) -> list[tuple[SentCall, Hold]]:
        """Return the calls that a message must not overtake, and how long to wait for each."""
        if isinstance(message, p.Put):
            pickled = [sent for sent in self._earlier() if thread in sent.picklers]
            return [(sent, Hold.UNTIL_TIMEOUT) for sent in pickled]
        if not isinstance(message, p.Submit | p.CreateActor | p.Finished | p.Yielded):
            return []
        self.forget_answers()
        is_result = isinstance(message, p.Finished | p.Yielded)
        full_hold = Hold.UNTIL_ANSWERED if is_result else Hold.UNTIL_TIMEOUT
        return [
            (sent, full_hold if self._must_precede(sent, message, thread) else Hold.UNTIL_OVERDUE)
            for sent in self._earlier()
        ]

    def overdue_s(self) -> float:
        """Return when the oldest call is overdue. Answers come in order, so the rest are too."""
        oldest = self._oldest()
        return oldest.overdue_s if oldest else 0.0

    def _must_precede(self, sent: SentCall, message: p.Message, thread: Hashable) -> bool:
        """True if the message may depend on the call, and must wait even if that is overdue."""
        if thread == sent.caller or thread in sent.picklers:
            return True
        if isinstance(message, p.CreateActor):
            spec = ActorSpec.FromString(message.spec)
            return spec.bundle.group_id == sent.group_id or spec.priority > self._last_priority
        # The bytes are searched and not parsed, as a thousand calls may be compared with each task.
        return isinstance(message, p.Submit) and sent.group_id.encode() in message.task.task_class

    def _oldest(self) -> SentCall | None:
        """Return the oldest unanswered call, having dropped the answered ones before it."""
        while self.unanswered and self.unanswered[0].done:
            self.unanswered.popleft()
        return self.unanswered[0] if self.unanswered else None

    def _earlier(self) -> list[SentCall]:
        """Return a copy of the unanswered calls, so that no wait covers those sent meanwhile."""
        return list(self.unanswered) if self._oldest() else []


def _is_private(spec: GroupSpec) -> bool:
    return bool(spec.job_id and not spec.name)


def _remember(table: dict[Any, Any], key: Hashable, value: object) -> None:
    """Add to a table that is emptied whenever it is full."""
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value
