"""The fenced append and leadership, on a real Redis."""

import pytest

from roost.bus.errors import ClusterError, Fenced, Unavailable
from roost.bus.leadership import leader_address, renew_leadership, resign, take_leadership
from roost.bus.log import LOG_FORMAT, Log
from roost.bus.streams import Bus
from roost.internal.events_pb2 import Batch, Event
from roost.internal.notices_pb2 import NodeBatch
from tests.support.redis import taken_port


@pytest.fixture
async def bus(redis_url):
    bus = await Bus.connect(redis_url, "test")
    yield bus
    await bus.close()


def batch(sequence, epoch, cause="a"):
    return Batch(format=LOG_FORMAT, sequence=sequence, epoch=epoch, events=[Event(cause=cause)])


async def lengths(bus, *streams):
    return [await bus.redis.command("XLEN", bus.key(name)) for name in streams]


async def test_one_append_reaches_the_log_and_the_nodes(bus):
    leader = await take_leadership(bus, "here")
    await Log(bus).append(batch(1, leader.epoch), {"n": NodeBatch(sequence=1)})
    assert await Log(bus).read(0) == [batch(1, leader.epoch)]
    assert await anext(bus.follow_node("n")) == NodeBatch(sequence=1)


async def test_repeating_a_stored_batch_writes_nothing(bus):
    leader = await take_leadership(bus, "here")
    for _ in range(2):
        await Log(bus).append(batch(1, leader.epoch), {"n": NodeBatch(sequence=1)})
    assert await lengths(bus, "log", "node:n") == [1, 1]


@pytest.mark.parametrize("sequence", [1, 3])
async def test_a_batch_out_of_sequence_is_refused_whole(bus, sequence):
    leader = await take_leadership(bus, "here")
    await Log(bus).append(batch(1, leader.epoch), {})
    with pytest.raises(Fenced, match="the log ends at 1"):
        await Log(bus).append(batch(sequence, leader.epoch, "b"), {"n": NodeBatch()})
    assert await lengths(bus, "log", "node:n") == [1, 0]


async def test_a_node_stream_that_cannot_take_its_notice_stops_the_whole_append(bus):
    leader = await take_leadership(bus, "here")
    await bus.redis.command("XADD", bus.key("node:b"), "7-0", "b", "")
    with pytest.raises(Fenced, match="ahead of the log"):
        await Log(bus).append(batch(1, leader.epoch), {"a": NodeBatch(), "b": NodeBatch()})
    assert await lengths(bus, "log", "node:a") == [0, 0]


async def test_a_replaced_leader_can_write_nothing(bus):
    old = await take_leadership(bus, "old")
    assert await take_leadership(bus, "new") is None
    await resign(bus, old)
    new = await take_leadership(bus, "new")
    assert new.epoch == old.epoch + 1
    assert not await renew_leadership(bus, old)
    with pytest.raises(Fenced, match="no longer the leader"):
        await Log(bus).append(batch(1, old.epoch), {})
    await resign(bus, old)
    assert await leader_address(bus) == "new"


async def test_a_log_from_a_later_format_is_refused(bus):
    leader = await take_leadership(bus, "here")
    await Log(bus).append(Batch(format=LOG_FORMAT + 1, sequence=1, epoch=leader.epoch), {})
    with pytest.raises(ClusterError, match="this Roost reads up to"):
        await Log(bus).read(0)


async def test_failures_to_connect_name_the_cause_and_not_the_password(redis_url):
    place = redis_url.rpartition("@")[2]
    with pytest.raises(ClusterError, match=f"^Redis at {place} refused the password$"):
        await Bus.connect(f"redis://:hunter2@{place}", "test")
    with taken_port() as port, pytest.raises(Unavailable, match="no Redis answers") as caught:
        await Bus.connect(f"redis://:hunter2@127.0.0.1:{port}", "test")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ClusterError, match="URL is not valid"):
        await Bus.connect("http://127.0.0.1", "test")
