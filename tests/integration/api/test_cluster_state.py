"""Tests what the SDK gives Ray's libraries: the key-value store, actors' states, and the rest."""

import os
import time
from pathlib import Path
from unittest import mock

import pytest

import roost
from roost.internal.calls_pb2 import Call, DrainNode
from roost.sdk.client import runtime
from roost.sdk.cluster_state import kv, nodes, session_folder
from roost.sdk.cluster_state.actors import RayActorState, list_actors
from tests.support.driving import Caller, call, cluster_of, driving, node_id, until_exists
from tests.support.waiting import wait_until

AWAY = {"resources": {"away": 0.1}, "num_cpus": 0}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 1}, other={"CPU": 2, "away": 1}))


@pytest.fixture
def job(cluster):
    with driving(cluster):
        yield


def away(function, *args, **kwargs):
    return roost.get(call.options(**AWAY).remote(function, *args, **kwargs))


def test_every_node_sees_the_same_keys(job):
    assert kv.put("a/1", "é") is False
    assert away(kv.put, b"a/1", b"other", overwrite=False) is True
    assert away(kv.get, "a/1") == "é".encode()
    assert away(kv.put, "a/2", b"") is False
    assert (kv.get("a/2"), kv.exists("a/2"), kv.get("a/"), kv.exists("a/")) == (
        b"",
        True,
        None,
        False,
    )
    assert kv.put("a/1", large := os.urandom(3 * 2**20)) is True
    assert away(kv.get, "a/1") == large

    kv.put("a/1", "apart", namespace="n")
    assert sorted(away(kv.list_keys, "a/")) == [b"a/1", b"a/2"]
    assert (kv.delete("a/"), away(kv.delete, "a/", del_by_prefix=True)) == (0, 2)
    assert (kv.list_keys(""), kv.get("a/1", namespace=b"n")) == ([], b"apart")
    assert kv.delete("a/1", namespace="n") == 1


def test_bad_entries_are_refused(job):
    with pytest.raises(TypeError, match="the value must be str or bytes, not int"):
        kv.put("key", 1)
    with pytest.raises(ValueError, match="pass large data as an object"):
        kv.put("key", bytes(kv.MAX_ENTRY_BYTES))


def test_an_entry_ends_with_the_job_that_wrote_it_last(cluster):
    with driving(cluster, namespace="shared"):
        keeper = Caller.options(name="keeper", lifetime="detached", **AWAY).remote()
        kv.put("driver's", "1")
        kv.put("actor's", "1")
        away(kv.put, "task's", "1")
        roost.get(keeper.call.remote(kv.put, "actor's", "2"))
    with driving(cluster, namespace="shared"):
        wait_until(lambda: kv.list_keys("") == [b"actor's"])
        roost.kill(roost.get_actor("keeper"))
        wait_until(lambda: not kv.list_keys(""))


def test_a_handle_follows_its_actors_state_and_reads_it_without_asking(job, tmp_path):
    @roost.remote(max_restarts=1, **AWAY)
    class Gated:
        def __init__(self):
            until_exists(tmp_path / "open")
            (tmp_path / "open").unlink()

    actor = Gated.remote()

    def reaches(state):
        wait_until(lambda: actor._get_local_state() is state)

    assert actor._get_local_state() is RayActorState.PENDING_CREATION
    (tmp_path / "open").touch()
    roost.get(actor.__ray_ready__.remote())
    assert actor._get_local_state() is RayActorState.ALIVE
    with mock.patch.object(runtime.session(), "send", side_effect=AssertionError):
        assert actor._get_local_state() is RayActorState.ALIVE
    assert away(lambda: actor._get_local_state()) == RayActorState.ALIVE
    (found,) = list_actors(actor._actor_id.hex())
    assert (found.state, found.node_id) == ("ALIVE", away(node_id))

    roost.kill(actor, no_restart=False)
    reaches(RayActorState.RESTARTING)
    (tmp_path / "open").touch()
    roost.get(actor.__ray_ready__.remote())
    assert actor._get_local_state() is RayActorState.ALIVE
    roost.kill(actor)
    reaches(RayActorState.DEAD)
    assert {each.id: each.state for each in list_actors()}[found.id] == "DEAD"
    assert not list_actors("unknown")


def session():
    folder = Path(session_folder.session_dir())
    assert folder.is_dir()
    assert folder == Path(session_folder.temp_dir(), session_folder.session_name())
    return folder


def test_each_node_and_each_remote_driver_has_a_session_folder_of_the_same_name(cluster):
    with driving(cluster):
        here, there = session(), away(session)
    with driving(cluster, by="grpc"):
        remote = session()
    assert len({here, there, remote}) == 3
    assert here.name == there.name == remote.name


def test_node_types_and_drains_are_listed_and_a_node_takes_its_folder_with_it(job):
    listed = nodes.node_types()
    other = {each.name: each for each in listed.types}["other"]
    assert (listed.head_type, listed.max_workers) == ("head", 1)
    assert (other.resources["CPU"], other.min_workers, other.max_workers) == (2, 1, 1)

    staying = Caller.options(**AWAY).remote()
    node, folder = (roost.get(staying.call.remote(each)) for each in (node_id, session))
    assert nodes.drain_deadlines() == {}
    runtime.session().call(Call(drain_node=DrainNode(id=node, deadline_in_ms=3_600_000)))
    deadline = nodes.drain_deadlines()
    assert deadline == {node: pytest.approx((time.time() + 3600) * 1000, abs=60_000)}
    assert nodes.drain_deadlines() == deadline
    roost.kill(staying)
    wait_until(lambda: not folder.exists() and not nodes.drain_deadlines())
