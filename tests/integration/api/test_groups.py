"""Tests placement groups on a real cluster: work in bundles, waiting, and lifetimes."""

import os

import pytest

import roost
from roost import exceptions
from roost.util import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    free_besides_memory,
    is_all_free,
    is_gone,
    node_id,
    reason_of,
    until_exists,
)
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 2}, worker={"CPU": 2, "GPU": 2}))


@pytest.fixture
def job(cluster):
    with driving(cluster):
        wait_until(lambda: free_besides_memory() == {"CPU": 4, "GPU": 2})
        yield


def inside(group, *settings):
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, *settings)}


def test_work_runs_in_the_bundle_that_it_names(job):
    selectors = [{"ray.io/node-group": "worker"}, {}]
    group = placement_group(
        [{"CPU": 1}] * 2, "STRICT_SPREAD", name="pair", bundle_label_selector=selectors
    )
    assert roost.get(group.ready()) == group == get_placement_group("pair")
    row = placement_group_table(group)
    assert row == placement_group_table()[group.id.hex()]
    assert (row["state"], row["name"], row["bundles"][1]) == ("CREATED", "pair", {"CPU": 1})
    nodes = roost.get([call.options(**inside(group, n)).remote(node_id) for n in (0, 1)])
    assert dict(enumerate(nodes)) == row["bundles_to_node_id"]
    assert nodes[0] != nodes[1] == node_id()
    with pytest.raises(ValueError, match="taken"):
        placement_group([{"CPU": 1}], name="pair")


def test_actors_get_their_bundles_devices(job):
    shares = (0.3, 0.3, 0.7, 0.7)
    group = placement_group([{"GPU": share} for share in shares])
    actors = [
        Caller.options(num_cpus=0, num_gpus=share, **inside(group, n)).remote()
        for n, share in enumerate(shares)
    ]
    found = roost.get([actor.call.remote(os.getenv, "CUDA_VISIBLE_DEVICES") for actor in actors])
    assert set(found[:2]) == set(found[2:]) == {"0", "1"}


def test_what_is_free_may_be_a_device_and_part_of_another(job):
    assert placement_group([{"GPU": 0.7}]).wait(30)
    assert free_besides_memory() == {"CPU": 4, "GPU": 1.3}


def test_a_request_that_can_never_fit_its_bundle_raises_at_once(job):
    group = placement_group([{"CPU": 1}, {"GPU": 1}])
    with pytest.raises(ValueError, match="can never fit any bundle"):
        call.options(num_cpus=2, **inside(group)).remote(int)
    with pytest.raises(ValueError, match="can never fit bundle 1"):
        Caller.options(**inside(group, 1)).remote()
    with pytest.raises(ValueError, match="out of range"):
        call.options(placement_group=group, placement_group_bundle_index=2).remote(int)


def test_removal_ends_the_work_inside(job, tmp_path):
    group = placement_group([{"CPU": 2}])
    actor, task = (
        Caller.options(num_cpus=1, **inside(group)).remote(),
        call.options(**inside(group)),
    )
    pid = roost.get(actor.call.remote(os.getpid))
    running, queued = (task.remote(until_exists, tmp_path / "never") for _ in range(2))
    wait_until(lambda: (reason_of(running), reason_of(queued)) == (None, "BUNDLE_FULL"))
    remove_placement_group(group)
    for ref in (running, queued, task.remote(int), group.ready()):
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            roost.get(ref)
    for gone in (actor, Caller.options(**inside(group)).remote()):
        with pytest.raises(exceptions.ActorDiedError, match="was removed"):
            roost.get(gone.call.remote(int))
    assert not group.wait(5)
    wait_until(is_all_free)
    assert is_gone(pid)


def test_a_group_waits_its_turn_and_its_work_says_so(job):
    first, second = (placement_group([{"GPU": 2, "CPU": 1}]) for _ in range(2))
    assert first.wait(30)
    assert first.wait(0)
    assert not second.wait(0.05)
    ref = call.options(**inside(second)).remote(int)
    wait_until(lambda: reason_of(ref) == "WAITING_FOR_GROUP")
    assert reason_of(second) == reason_of(second.ready()) == "BUSY"
    remove_placement_group(first)
    assert roost.get(ref) == 0
    assert roost.why(second) is None


def test_children_join_their_parents_group_only_when_captured(job):
    def child_group(**options):
        return roost.get(call.options(**options).remote(get_current_placement_group))

    group = placement_group([{"CPU": 1}])
    capturing = call.options(**inside(group, -1, True))
    assert roost.get(capturing.remote(child_group)) == group
    assert roost.get(capturing.remote(child_group, **inside(None))) is None
    assert roost.get(capturing.remote(child_group, **inside("default", -1, True))) == group
    assert child_group(**inside("default", -1, True)) is None
    assert roost.get(call.options(**inside(group)).remote(child_group)) is None


def test_only_a_detached_group_outlives_its_job(cluster):
    with driving(cluster, namespace="shared"):
        placement_group([{"GPU": 1}], name="kept", lifetime="detached")
        placement_group([{"GPU": 1}], name="owned")
    with driving(cluster, namespace="shared"):
        with pytest.raises(ValueError, match="no group is named"):
            get_placement_group("owned")
        kept = get_placement_group("kept")
        assert kept.bundle_specs == [{"GPU": 1}]
        remove_placement_group(kept)
