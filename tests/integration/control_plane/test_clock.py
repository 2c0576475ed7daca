"""Tests that setting the wall clock changes no timeout, and that history is still dated by it."""

import os
import signal
import time

import pytest

from roost.store.cluster_store import ClusterStore
from roost.store.leadership import LEADERSHIP_MS, take_leadership
from roost.store.service_list import list_services
from roost.system.clock import Clock, wall_ms
from roost.v1.status_pb2 import Service
from tests.support.control_client import Control, cluster_file, shape
from tests.support.tampering import Tampering
from tests.support.waiting import wait_until

HOUR_S, MONTH_S = 3600, 30 * 86_400


@pytest.fixture
async def store(redis_url):
    store = await ClusterStore.connect(redis_url, "test")
    yield store
    await store.close()


def test_timeouts_and_dates_across_jumps_a_failover_and_a_stop(start_cluster, tmp_path):
    tampering = Tampering(tmp_path)
    worker = {"resources": {"CPU": 1}, "max_workers": 1, "idle_timeout_s": HOUR_S}
    cluster = start_cluster(cluster_file(worker), env=tampering.env)
    control = Control(cluster.address, cluster.token)

    def told(words):
        events = wait_until(control.status) and control.GetHistory().events
        return [each for each in events if words in f"{each.description}: {each.detail}"]

    def idle_node():
        control.RequestResources(shapes=[{"shape": shape(CPU=1)}])
        (node,) = wait_until(control.workers)
        control.RequestResources()
        return node

    node = idle_node()
    tampering.set_clock(MONTH_S)
    leader = next(each for each in control.GetStatus().services if each.leader)
    killed_ms = wall_ms() + MONTH_S * 1000
    os.kill(leader.pid, signal.SIGKILL)
    # Nothing else happens, and the change of leader is in the history all the same.
    (change,) = wait_until(lambda: told("new GCS leader"))
    assert killed_ms <= change.time_ms <= wall_ms() + MONTH_S * 1000
    (kept,) = control.workers()
    assert kept.id == node.id and kept.idle_s < HOUR_S
    assert told("the cluster started")[0].time_ms < wall_ms()

    tampering.set_clock(-HOUR_S)
    os.kill(node.pid, signal.SIGSTOP)
    wait_until(lambda: not control.workers())
    (death,) = told("left the cluster: it sent no report")
    assert death.time_ms >= change.time_ms

    idle_node()
    assert cluster.json("stop") == {"stopped": True}
    wait_until(lambda: not cluster.processes())
    cluster.up(cluster_file(worker))
    assert told("left the cluster: the cluster was shut down")
    assert not told("preempted")
    control.channel.close()


def test_a_clock_follows_the_leader_exactly_on_its_machine():
    leader, follower = Clock(), Clock()
    leader.advance_to(leader.now_ms() + MONTH_S * 1000)
    follower.follow(leader.reading())
    assert leader.now_us() <= follower.now_us() <= leader.now_us()


def test_a_clock_goes_on_from_the_last_reading_of_another_machine_or_boot():
    clock, began_s = Clock(), time.monotonic()
    clock.follow("5000000 0 elsewhere leader")
    first_us = clock.now_us()
    clock.follow("5000000 0 elsewhere leader")
    assert 5_000_000 <= first_us <= clock.now_us() < 5_001_000 + (time.monotonic() - began_s) * 1e6


async def test_a_dead_leader_is_replaced_though_redis_clock_was_set_back(store):
    await take_leadership(store, "old")
    await store.redis.command("EXPIRE", store.key("leader"), HOUR_S)
    await take_leadership(store, "new")
    assert await store.redis.command("PTTL", store.key("leader")) <= LEADERSHIP_MS


async def test_a_live_leader_stays_though_redis_clock_was_set_forward(store, monkeypatch):
    monkeypatch.setattr("roost.store.leadership.cluster_clock", Clock())
    monkeypatch.setattr("roost.store.leadership._RECENT_RENEWAL_S", HOUR_S)
    await take_leadership(store, "old")
    await take_leadership(store, "new")
    await store.redis.command("SET", store.key("clock"), Clock().reading())
    await store.redis.command("DEL", store.key("leader"))
    assert await take_leadership(store, "new") is None


async def test_a_service_that_was_listed_before_redis_clock_was_set_back_is_forgotten(store):
    entry = Service(role="autoscaler").SerializeToString()
    await store.redis.command("ZADD", store.key("services"), wall_ms() + HOUR_S * 1000, entry)
    assert [each.role for each in await list_services(store, "")] == ["redis"]
