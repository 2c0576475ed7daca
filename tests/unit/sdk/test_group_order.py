"""Runs the real rules for group calls that are sent ahead, under seeded delays and lost links.

The GCS takes the calls in order, and their answers come back in order, however late.
"""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from roost import protocol as p
from roost.core.model.states import GroupState
from roost.internal.calls_pb2 import Answer
from roost.internal.types_pb2 import GroupSpec
from roost.sdk.client.group_order import FRESH_S, OVERDUE_S, GroupOrder, Hold, SentCall
from roost.v1.status_pb2 import Group

PLACED = p.GcsAnswer(Answer(group=Group(state=GroupState.CREATED)).SerializeToString())


class Run:
    """Three threads of one process, each a generator that yields while it waits."""

    def __init__(self, seed):
        self.random, self.order, self.now_s = random.Random(seed), GroupOrder(), 0.0
        self.requests, self.answers = deque(), deque()
        # The calls that have returned to their callers, and when the GCS took each.
        self.made, self.taken_s = [], {}
        self.sent_ahead = 0

    def run(self):
        threads, lost_until_s = [self._thread(name) for name in "abc"], 0.0
        for _ in range(400):
            self.now_s += 0.005
            if self.random.random() < 0.01:
                lost_until_s = self.now_s + self.random.choice([0.1, 2, 20])
            if self.now_s < lost_until_s and self.random.random() < 0.05:
                self.now_s = lost_until_s
            next(self.random.choice(threads))
            if self.now_s >= lost_until_s and self.requests and self.random.random() < 0.5:
                self.answers.append(self.requests.popleft())
                self.taken_s[self.answers[-1]] = self.now_s
            if self.now_s >= lost_until_s and self.answers and self.random.random() < 0.4:
                self.order.on_answer(self.answers.popleft(), PLACED, self.now_s)
            self._check_fresh_answers()

    def _check_fresh_answers(self):
        for sent in self.order.latest.values():
            if self.now_s < sent.placed_until_s:
                assert self.now_s - self.taken_s[sent] < OVERDUE_S + FRESH_S, "a stale answer"

    def _thread(self, name):
        while True:
            action = self.random.choice([self._create, self._remove, self._submit])
            yield from (action if self.made else self._create)(name)
            yield

    def _create(self, thread):
        spec = GroupSpec(id=f"{self.random.getrandbits(64):016x}", job_id="job")
        ahead = self.order.may_create_ahead(spec, "request")
        sent = yield from self._send(SentCall(spec.id, "request", thread, self.now_s), ahead)
        self.order.on_created(spec, sent)

    def _remove(self, thread):
        group_id = self.random.choice(self.made[-3:]).group_id
        ahead = self.order.begin_removal(group_id)
        yield from self._send(SentCall(group_id, None, thread, self.now_s), ahead)

    def _send(self, sent, ahead):
        self.requests.append(sent)
        if ahead:
            self.sent_ahead += 1
            self.order.on_sent_ahead(sent)
        while not (ahead or sent.done):
            yield
        self.made.append(sent)
        return sent

    def _submit(self, thread):
        """Submit a task that runs in a group, or has one among its arguments."""
        group_id, task_class = self.random.choice(self.made[-3:]).group_id, b""
        if self.random.random() < 0.5:
            self.order.on_pickled(group_id, thread)
        else:
            task_class = group_id.encode()
        earlier = [each for each in self.made if each.group_id == group_id or each.caller == thread]
        task = SimpleNamespace(task_class=task_class)
        for sent, hold in self.order.holds_on(p.Submit(task), thread):
            until_s = self.order.overdue_s() if hold is Hold.UNTIL_OVERDUE else float("inf")
            while not sent.done and self.now_s < until_s:
                yield
        assert all(each in self.taken_s for each in earlier), "a task overtook a call"


def run_seeds(count):
    runs = [Run(seed) for seed in range(count)]
    for run in runs:
        run.run()
    return runs


def test_no_task_overtakes_a_call_and_no_old_answer_is_trusted():
    assert sum(run.sent_ahead for run in run_seeds(100)) > 1000


def trust_from_arrival(order, sent, answer, now_s, on_answer=GroupOrder.on_answer):
    sent.overdue_s = now_s
    on_answer(order, sent, answer, now_s)


@pytest.mark.parametrize(
    ("name", "bug", "complaint"),
    [
        ("on_pickled", lambda *_: None, "overtook"),
        ("_must_precede", lambda order, sent, message, thread: thread == sent.caller, "overtook"),
        ("on_answer", trust_from_arrival, "stale"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, name, bug, complaint):
    monkeypatch.setattr(GroupOrder, name, bug)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(100)
