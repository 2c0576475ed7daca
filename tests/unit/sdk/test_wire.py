import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roost import protocol as p
from roost.exceptions import RayTaskError
from roost.protocol.wire import Unpacker, pack


@given(st.lists(st.lists(st.binary())), st.integers(1, 50))
def test_a_stream_may_be_cut_anywhere(batches, piece):
    batches = [[p.Put("id", p.Value(data)) for data in batch] for batch in batches]
    stream, unpacker = b"".join(map(pack, batches)), Unpacker()
    found = [
        m for at in range(0, len(stream), piece) for m in unpacker.feed(stream[at : at + piece])
    ]
    assert found == [message for batch in batches for message in batch]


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
