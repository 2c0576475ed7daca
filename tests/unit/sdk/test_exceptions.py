"""Tests that a task's error is also an instance of its cause's class."""

import pickle

import pytest

from roost.exceptions import RayTaskError


@pytest.mark.parametrize(
    ("cause", "field"),
    [
        (KeyError("k"), "args"),
        (OSError(2, "gone", "file"), "filename"),
        (UnicodeDecodeError("ascii", b"\xff", 0, 1, "bad"), "reason"),
        (StopIteration(5), "value"),
        (ExceptionGroup("two", [KeyError(1), OSError()]), "message"),
    ],
)
def test_a_task_error_stands_in_for_its_cause_even_after_pickling(cause, field):
    error = pickle.loads(pickle.dumps(RayTaskError("f", "the traceback", cause)))
    assert isinstance(error, type(cause))
    assert isinstance(error, RayTaskError)
    assert (str(error), getattr(error, field)) == ("the traceback", getattr(cause, field))
