"""Tests the GCS's answer to Serve on which actors to stop, by then stopping them."""

import pytest

from roost.core.model.quantities import to_amounts
from roost.core.model.spec import ClusterSpec, NodeType, QueueSpec
from roost.core.snapshot import capture, restore
from roost.core.views.answers import StateReader
from roost.internal.calls_pb2 import Call
from tests.virtual.cluster import VirtualCluster

CPU = {"CPU": 1}


def cluster_with(queues=(), **nodes):
    """Return a cluster that cannot grow. Each node has its name as the label `at`."""
    cluster = VirtualCluster(ClusterSpec("c", "head", (NodeType("head"),), 0, queues=queues))
    for id, resources in nodes.items():
        cluster.join(id, to_amounts(resources), {"at": id})
    return cluster


def to_stop(cluster, *stoppable):
    """Return the answer for the actor `new`, having checked it against what then happens.

    Where the answer is empty, all the stoppable actors are stopped, to no avail.
    """
    cluster.wait(1)
    assert not cluster.state.demand("new").leases
    call = Call(actors_to_stop={"waiting_ids": ["new", "unknown"], "stoppable_ids": stoppable})
    chosen = list(StateReader(cluster.state, cluster.now_ms).answer(call).actor_ids.ids)
    for id in chosen or stoppable:
        bundle = cluster.state.demand(id).ask.bundle
        cluster.remove(bundle.group_id) if bundle else cluster.kill(id)
    cluster.wait(1)
    assert bool(cluster.state.demand("new").leases) == bool(chosen)
    return chosen


def test_the_first_that_helps_is_chosen():
    cluster = cluster_with(a={"CPU": 3})
    for id in ("x", "y", "z", "new"):
        cluster.actor(id, CPU)
    assert to_stop(cluster, "y", "x", "z") == ["y"]


def test_shares_on_different_devices_do_not_add_up():
    cluster = cluster_with(a={"GPU": 2})
    for id, share in (("other1", 0.6), ("other2", 0.6), ("x", 0.4), ("y", 0.4), ("new", 0.8)):
        cluster.actor(id, {"GPU": share})
    assert to_stop(cluster, "x", "y") == []


@pytest.mark.parametrize(("stoppable", "chosen"), [("x", ""), ("xy", "y")])
def test_room_on_a_node_with_the_wrong_labels_does_not_help(stoppable, chosen):
    cluster = cluster_with(a=CPU, b=CPU)
    for id, node in (("x", "a"), ("y", "b"), ("new", "b")):
        cluster.actor(id, CPU, where={"at": node})
    assert to_stop(cluster, *stoppable) == list(chosen)


def test_what_is_free_on_another_node_does_not_count():
    cluster = cluster_with(a={"CPU": 1, "GPU": 1}, b={"CPU": 1})
    cluster.actor("other", CPU, where={"at": "a"})
    cluster.actor("x", CPU)
    cluster.actor("new", {"CPU": 1, "GPU": 1})
    assert to_stop(cluster, "x") == []


def test_a_larger_actor_takes_several_of_one_node_and_no_others():
    cluster = cluster_with(a={"CPU": 2}, b={"CPU": 2})
    for id, node in (("w", "a"), ("x", "b"), ("y", "b"), ("z", "a")):
        cluster.actor(id, CPU, where={"at": node})
    cluster.actor("new", {"CPU": 2})
    assert to_stop(cluster, *"wxyz") == ["x", "y"]


@pytest.mark.parametrize("cap", ["job", "queue"])
@pytest.mark.parametrize(("stoppable", "chosen"), [("x", ""), ("xy", "y")])
def test_only_what_counts_against_a_full_cap_helps(cap, stoppable, chosen):
    cluster = cluster_with([QueueSpec("q", limit=to_amounts(CPU))], a={"CPU": 3})
    cluster.job("capped", **({"cap": CPU} if cap == "job" else {"queue": "q"}))
    for id, job in (("x", "main"), ("y", "capped"), ("new", "capped")):
        cluster.actor(id, CPU, job=job)
    assert to_stop(cluster, *stoppable) == list(chosen)


def test_nothing_is_stopped_for_room_that_other_work_would_get():
    cluster = cluster_with(a=CPU)
    for id in ("x", "older", "new"):
        cluster.actor(id, CPU)
    assert to_stop(cluster, "x") == []


def test_room_on_a_draining_node_does_not_help():
    cluster = cluster_with(a=CPU, b=CPU)
    for id in ("x", "other", "new"):
        cluster.actor(id, CPU)
    cluster.drain("a")
    assert to_stop(cluster, "x") == []


def test_an_actor_with_no_resources_may_be_in_the_way_of_a_limit():
    cluster = cluster_with()
    cluster.actor("x", {})
    for id in ("y", "new"):
        cluster.actor(id, {}, per_node=1)
    assert to_stop(cluster, "x", "y") == ["y"]


def test_an_actor_in_a_group_stands_for_all_its_bundles():
    cluster = cluster_with(a=CPU, b=CPU)
    for id in ("x", "new"):
        cluster.group(f"{id}-group", [CPU, CPU])
        cluster.actor(id, CPU, inside=f"{id}-group", bundle=0)
    assert to_stop(cluster, "x") == ["x"]


@pytest.mark.parametrize(
    ("case", "chosen"),
    [
        ("plain", ["x"]),
        ("another owner's replica stays for now", ["x"]),
        ("not offered", []),
        ("an actor keeps the node", []),
        ("older work would get the new node", []),
        ("no type has its label", []),
    ],
)
def test_a_draining_node_is_emptied_only_if_its_successor_would_be_launched(case, chosen):
    worker = NodeType("w", to_amounts({"CPU": 2}), max_workers=1)
    cluster = VirtualCluster(ClusterSpec("c", "head", (NodeType("head"), worker), 1))
    cluster.actor("x", CPU)
    if "another" in case or "keeps" in case:
        cluster.actor("other", CPU, replaceable="another" in case)
    cluster.wait(20)
    node_id = cluster.state.demand("x").node_id
    cluster.drain(node_id)
    if "older" in case:
        cluster.actor("older", {"CPU": 2})
    cluster.actor("new", CPU, where={"at": "a"} if "label" in case else None)
    cluster.wait(1)
    offered = [] if case == "not offered" else [node_id]
    asked = {"waiting_ids": ["new"], "stoppable_ids": ["x"], "draining_node_ids": offered}
    before = restore(capture(cluster.state))
    answer = StateReader(cluster.state, cluster.now_ms).answer(Call(actors_to_stop=asked))
    assert (list(answer.actor_ids.ids), restore(capture(cluster.state))) == (chosen, before)
    for id in ("x", "other") if "another" in case else ("x",):
        cluster.kill(id)
    cluster.wait(30)
    assert bool(cluster.state.demand("new").leases) == bool(chosen or not offered)
