"""Tests the table of a task's legal moves."""

import pytest

from roost import protocol as p
from roost_raylet.home.task_state import LEGAL_MOVES, IllegalMove, PendingTask, TaskState


@pytest.fixture
def pending():
    task = p.Task("me@here/1", "f", b"", 1, b"", (), (), "me@here/code")
    return PendingTask(task, p.JobInfo("job", "", "me@here", p.JobOptions()), "caller", 0)


def test_a_task_can_end_from_every_state():
    assert set(LEGAL_MOVES) == set(TaskState)
    for state in set(TaskState) - {TaskState.FINISHED}:
        assert TaskState.FINISHED in LEGAL_MOVES[state]


def test_a_task_has_a_host_only_while_it_is_pushed(pending):
    pending.transition(TaskState.QUEUED)
    pending.transition(TaskState.PUSHED, ("host@there", 7))
    assert pending.push == ("host@there", 7)
    pending.transition(TaskState.FINISHED)
    assert (pending.push, pending.ended) == (None, True)


def test_an_illegal_move_raises_and_changes_nothing(pending):
    pending.transition(TaskState.FINISHED)
    with pytest.raises(IllegalMove, match=r"f\(\) cannot go from finished to finished"):
        pending.transition(TaskState.FINISHED)
    assert pending.state is TaskState.FINISHED
