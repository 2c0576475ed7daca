"""A resumable stream delivers each byte once and in order, however its connections break."""

import random
from collections import deque

import pytest

from roost.protocol.resumable import (
    HEARTBEAT_S,
    LINK_FRAME_BYTES,
    WINDOW_BYTES,
    LinkSender,
    Segment,
    StreamReceiver,
    StreamSender,
)


@pytest.mark.parametrize("seed", range(50))
def test_bytes_arrive_once_though_old_connections_deliver_late(seed: int) -> None:
    rng = random.Random(seed)
    sender, receiver = StreamSender(), StreamReceiver()
    connections: list[deque[Segment]] = [deque()]
    acknowledgements = [0]
    sent = received = b""
    for _ in range(300):
        match rng.choice(["send", "send", "deliver", "deliver", "acknowledge", "break"]):
            case "send":
                data = rng.randbytes(rng.randint(1, 9))
                sent += data
                connections[-1].append(sender.add(data))
            case "deliver":
                if connection := rng.choice(connections[-3:]):
                    received += receiver.accept(*connection.popleft())
            case "acknowledge":
                acknowledgements.append(receiver.acknowledge())
                sender.acknowledge(rng.choice(acknowledgements))
            case "break":
                connections.append(deque(sender.to_resend()))
        assert sent.startswith(received)
    for segment in connections[-1]:
        received += receiver.accept(*segment)
    assert received == sent
    sender.acknowledge(receiver.acknowledge())
    assert sender.to_resend() == []


def test_a_sender_is_full_until_it_hears_from_the_receiver() -> None:
    sender, receiver = StreamSender(), StreamReceiver()
    receiver.accept(*sender.add(bytes(WINDOW_BYTES)))
    assert sender.is_full
    assert receiver.must_acknowledge()
    assert sender.acknowledge(receiver.acknowledge())
    assert not sender.is_full
    assert not receiver.must_acknowledge()


def test_frames_grow_on_a_fast_link_and_stay_small_on_a_slow_one() -> None:
    sender, unsent = LinkSender(), bytearray(2**21)
    sizes = []
    for heartbeats in [0] * 10 + [2] * 3:
        for _ in range(heartbeats):
            sender.tick(HEARTBEAT_S)
        sizes.append(len(sender.cut(unsent).data))
        sender.acknowledge(sender.offset)
    assert (sizes[0], sizes[9], sizes[10:]) == (LINK_FRAME_BYTES, 2**20, [LINK_FRAME_BYTES] * 3)


@pytest.mark.parametrize("pieces_before", [0, 1, 3])
def test_a_large_frame_is_sent_again_in_pieces_and_may_still_arrive(pieces_before: int) -> None:
    sender, receiver = LinkSender(), StreamReceiver()
    large = sender.add(random.Random(0).randbytes(2 * LINK_FRAME_BYTES + 5))
    arrivals = sender.to_resend()
    assert [len(each.data) for each in arrivals] == [LINK_FRAME_BYTES, LINK_FRAME_BYTES, 5]
    arrivals.insert(pieces_before, large)
    received = b""
    for segment in arrivals:
        received += receiver.accept(*segment)
        sender.acknowledge(receiver.acknowledge())
        assert sender.unacknowledged_bytes == len(large.data) - len(received)
    assert received == large.data
