"""Tests who holds what in a status, and a status that is too large."""

from roost.core.model.quantities import ONE
from roost.core.snapshot import capture, restore
from roost.core.views import status as views
from roost.core.views.shorten import shorten
from roost.v1.control_plane_pb2 import GetStatusResponse
from tests.support.sample_history import cluster_of


def described(holder):
    devices = [(each.index, each.amount) for each in holder.devices]
    return holder.kind, holder.name, holder.job_id, holder.count, dict(holder.resources), devices


def test_a_node_shows_each_holder_once_with_its_devices():
    cluster = cluster_of(w={"resources": {"CPU": 1}, "max_workers": 0})
    cluster.join("n", {"CPU": 8 * ONE, "GPU": 2 * ONE})
    cluster.group("ring", [{"CPU": 2, "GPU": 1}, {"CPU": 1}])
    cluster.actor("inner", {"CPU": 1, "GPU": 0.25}, inside="ring", bundle=0)
    cluster.tasks("map", {"CPU": 1, "GPU": 0.3}, count=5)
    cluster.wait(2)
    status = views.status(cluster.state, cluster.now_ms)
    ring, tasks = next(node for node in status.nodes if node.id == "n").holders
    assert described(ring) == ("group", "ring", "main", 2, {"CPU": 3, "GPU": 1}, [(0, 1)])
    assert [described(each) for each in ring.members] == [
        ("actor", "inner", "main", 1, {"CPU": 1, "GPU": 0.25}, [(0, 0.25)])
    ]
    assert described(tasks) == ("task", "map", "main", 3, {"CPU": 3, "GPU": 0.9}, [(1, 0.9)])
    assert tasks.id == status.waiting[0].id


def test_an_instance_that_has_ended_grows_no_older():
    cluster = cluster_of(w={"resources": {"CPU": 1}, "max_workers": 1, "idle_timeout_s": 5})
    cluster.tasks("work", {"CPU": 1}, takes=3)
    cluster.wait(60)
    for state in (cluster.state, restore(capture(cluster.state))):
        (instance,) = views.status(state, cluster.now_ms).instances
        assert (instance.state, instance.age_s) == ("ENDED", 10 + 3 + 5)


def test_a_blocked_task_holds_its_gpu_share_and_not_the_cpu_that_it_has_lent():
    cluster = cluster_of(w={"resources": {"CPU": 1}, "max_workers": 0})
    cluster.join("n", {"CPU": ONE, "GPU": ONE})
    cluster.tasks("parent", {"CPU": 1, "GPU": 0.25})
    cluster.wait(1)
    cluster.tasks("child", {"CPU": 1})
    cluster.settle()
    cluster.block("parent", on=["child"])
    cluster.wait(1)
    node = next(n for n in views.status(cluster.state, cluster.now_ms).nodes if n.id == "n")
    assert [described(each) for each in node.holders] == [
        ("task", "parent", "main", 1, {"GPU": 0.25}, [(0, 0.25)]),
        ("task", "child", "main", 1, {"CPU": 1}, []),
    ]


def large_status():
    return GetStatusResponse(
        nodes=[{"id": f"n{n}", "holders": [{"name": "h" * 100}] * 8} for n in range(10)],
        actors=[{"id": str(n), "name": "a" * 100} for n in range(1000)],
        waiting=[{"reason": "BUSY"}] * 3,
    )


def test_a_status_that_fits_is_left_whole():
    status = large_status()
    shorten(status, status.ByteSize())
    assert status == large_status()


def test_a_status_that_is_too_large_loses_the_ends_of_its_largest_lists_and_says_so():
    status = large_status()
    shorten(status, 8000)
    assert status.ByteSize() <= 8000
    holders = sum(len(node.holders) for node in status.nodes)
    assert status.omitted == {"actors": 1000 - len(status.actors), "holders": 80 - holders}
    assert (status.actors[0].id, len(status.nodes), len(status.waiting)) == ("0", 10, 3)


def test_one_entry_that_is_too_large_goes_too():
    status = GetStatusResponse(jobs=[{"command": ["x" * 5000]}], nodes=[{"id": "n"}])
    shorten(status, 1000)
    assert (status.omitted, len(status.nodes)) == ({"jobs": 1}, 1)
