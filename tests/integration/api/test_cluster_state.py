"""Tests what the SDK gives Ray's libraries: the key-value store, actors' states, and the rest."""

import json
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
from roost.util import state
from roost.util.state.exception import RayStateApiException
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


def test_the_state_api_lists_tasks_as_ray_does(job, tmp_path):
    own = [("job_id", "=", roost.get_runtime_context().get_job_id())]
    held = call.options(name="hold").remote(until_exists, tmp_path / "gate")
    after = call.options(name="after").remote(str, held)
    wait_until(lambda: state.list_tasks(filters=[*own, ("state", "=", "running")]))
    assert state.get_task(after).state == "PENDING_ARGS_AVAIL"
    counts = state.summarize_tasks()["cluster"]["summary"]["after"]["state_counts"]
    assert counts == {"PENDING_ARGS_AVAIL": 1}
    roost.cancel(after)
    (tmp_path / "gate").touch()
    broken = call.options(name="broken").remote(int, "x")
    roost.wait([held, after, broken], num_returns=3)
    tasks = {task.name: task for task in away(state.list_tasks, filters=own)}
    assert {name: (task.state, task["error_type"]) for name, task in tasks.items()} == {
        "hold": ("FINISHED", None),
        "after": ("FAILED", "TASK_CANCELLED"),
        "broken": ("FAILED", "TASK_EXECUTION_EXCEPTION"),
        "call": (tasks["call"].state, None),
    }
    assert "ValueError: invalid literal" in tasks["broken"].error_message
    assert state.get_task("0" * 28) is None
    with pytest.warns(UserWarning, match="past its limit"):
        assert len(state.list_tasks(limit=1)) == 1
    roost.timeline(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    (event,) = [each for each in events if each["args"]["task_id"] == held.hex()]
    assert (event["cat"], event["name"]) == ("task::hold", "hold")
    assert event["ts"] + event["dur"] == pytest.approx(1000 * tasks["hold"].end_time_ms, abs=1000)


def test_the_state_api_reads_the_rest_with_or_without_a_job(cluster):
    with driving(cluster, namespace="shop"):
        job_id = roost.get_runtime_context().get_job_id()
        actor = Caller.options(name="till", **AWAY).remote()
        pid, node = roost.get([actor.call.remote(os.getpid), actor.call.remote(node_id)])
        roost.get([actor.call.remote(print, line) for line in ("one", "two")])
        group = roost.util.placement_group([{"CPU": 1}])
        assert state.get_placement_group(group.id.hex()).creator_job_id == job_id
        (found,) = state.list_actors(filters=[("name", "=", "till"), ("state", "!=", "DEAD")])
        assert (found.pid, found.node_id, found.ray_namespace) == (pid, node, "shop")
        lasting = Caller.options(lifetime="detached").remote()
        wait_until(lambda: state.get_actor(lasting._actor_id.hex()))
        detached = state.list_actors(filters=[("is_detached", "=", True)])
        assert lasting._actor_id.hex() in [each.actor_id for each in detached]
        assert found.is_detached is False
        roost.kill(lasting)
        wait_until(lambda: "".join(state.get_log(actor_id=found.actor_id)) == "one\ntwo\n")
    with mock.patch.dict(os.environ, ROOST_TOKEN=cluster.token, ROOST_ADDRESS=cluster.address):
        assert state.get_actor(found.actor_id).state == "DEAD"
        assert state.summarize_actors()["cluster"]["summary"]["Caller"]["state_counts"]["DEAD"]
        assert state.list_jobs()[0] == state.get_job(job_id)
        assert (state.get_job(job_id).status, state.get_job("none")) == ("SUCCEEDED", None)
        assert state.list_nodes(filters=[("is_head_node", "=", False)])[0].node_id == node
        (name,) = state.list_logs(node_id=node, glob_filter=f"*-{pid}.*")["worker_out"]
        assert list(state.get_log(node_id=node, filename=name, tail=1)) == ["two\n"]
        with pytest.raises(RayStateApiException, match="cannot filter by 'colour'"):
            state.list_nodes(filters=[("colour", "=", "red")])
    assert not roost.is_initialized()
