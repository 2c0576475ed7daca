"""Tests the fenced append and leadership, on a real Redis."""

import pytest

from roost.internal.events_pb2 import Batch, Event
from roost.internal.notices_pb2 import NodeBatch
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import leader_address, renew_leadership, resign, take_leadership
from roost.store.log import LOG_FORMAT, Log
from roost.store.log_errors import Fenced
from roost.system.errors import ClusterError, Unavailable
from tests.support.redis import taken_port


@pytest.fixture
async def store(redis_url):
    store = await ClusterStore.connect(redis_url, "test")
    yield store
    await store.close()


def batch(sequence, epoch, trigger_id="a"):
    return Batch(
        format=LOG_FORMAT, sequence=sequence, epoch=epoch, events=[Event(trigger_id=trigger_id)]
    )


async def lengths(store, *streams):
    return [await store.redis.command("XLEN", store.key(name)) for name in streams]


async def test_one_append_reaches_the_log_and_the_nodes(store):
    leader = await take_leadership(store, "here")
    await Log(store).append(batch(1, leader.epoch), {"n": NodeBatch(sequence=1)})
    assert await Log(store).read(0) == [batch(1, leader.epoch)]
    assert await anext(store.follow_node("n")) == NodeBatch(sequence=1, epoch=1)


async def test_repeating_a_stored_batch_writes_nothing(store):
    leader = await take_leadership(store, "here")
    for _ in range(2):
        await Log(store).append(batch(1, leader.epoch), {"n": NodeBatch(sequence=1)})
    assert await lengths(store, "log", "node:n") == [1, 1]


@pytest.mark.parametrize("sequence", [1, 3])
async def test_a_batch_out_of_sequence_is_refused_whole(store, sequence):
    leader = await take_leadership(store, "here")
    await Log(store).append(batch(1, leader.epoch), {})
    with pytest.raises(Fenced, match="the log ends at 1"):
        await Log(store).append(batch(sequence, leader.epoch, "b"), {"n": NodeBatch()})
    assert await lengths(store, "log", "node:n") == [1, 0]


async def test_a_node_stream_that_cannot_take_its_notice_stops_the_whole_append(store):
    leader = await take_leadership(store, "here")
    await store.redis.command("XADD", store.key("node:b"), "7-0", "b", "")
    with pytest.raises(Fenced, match="ahead of the log"):
        await Log(store).append(batch(1, leader.epoch), {"a": NodeBatch(), "b": NodeBatch()})
    assert await lengths(store, "log", "node:a") == [0, 0]


async def test_a_replaced_leader_can_write_nothing(store):
    old = await take_leadership(store, "old")
    assert await take_leadership(store, "new") is None
    await resign(store, old)
    new = await take_leadership(store, "new")
    assert new.epoch == old.epoch + 1
    assert not await renew_leadership(store, old)
    with pytest.raises(Fenced, match="no longer the leader"):
        await Log(store).append(batch(1, old.epoch), {})
    await resign(store, old)
    assert await leader_address(store) == "new"


async def test_a_log_from_a_later_format_is_refused(store):
    leader = await take_leadership(store, "here")
    await Log(store).append(Batch(format=LOG_FORMAT + 1, sequence=1, epoch=leader.epoch), {})
    with pytest.raises(ClusterError, match="this Roost reads up to"):
        await Log(store).read(0)


async def test_failures_to_connect_name_the_cause_and_not_the_password(redis_url):
    place = redis_url.rpartition("@")[2]
    with pytest.raises(ClusterError, match=f"^Redis at {place} refused the password$"):
        await ClusterStore.connect(f"redis://:hunter2@{place}", "test")
    with taken_port() as port, pytest.raises(Unavailable, match="no Redis answers") as caught:
        await ClusterStore.connect(f"redis://:hunter2@127.0.0.1:{port}", "test")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ClusterError, match="URL is not valid"):
        await ClusterStore.connect("http://127.0.0.1", "test")
