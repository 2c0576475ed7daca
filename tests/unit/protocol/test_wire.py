"""Tests that batches of messages survive being cut into pieces."""

from hypothesis import given
from hypothesis import strategies as st

from roost import protocol as p
from roost.protocol.wire import Unpacker, pack


@given(st.lists(st.lists(st.binary())), st.integers(1, 50))
def test_a_stream_may_be_cut_anywhere(batches, piece):
    batches = [[p.Put("id", p.Value(data)) for data in batch] for batch in batches]
    stream, unpacker = b"".join(map(pack, batches)), Unpacker()
    found = [
        m for at in range(0, len(stream), piece) for m in unpacker.feed(stream[at : at + piece])
    ]
    assert found == [message for batch in batches for message in batch]
