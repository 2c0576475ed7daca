"""A resumable stream delivers each byte once and in order, however its connections break."""

import random
from collections import deque

import pytest

from roost.protocol.resumable import WINDOW_BYTES, Segment, StreamReceiver, StreamSender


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
