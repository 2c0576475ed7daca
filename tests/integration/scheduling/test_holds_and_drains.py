"""Tests holds, half-placed groups and the drain command, on nodes that join one cluster by hand."""

import json
import signal
import time

import pytest

import roost
from roost.util import placement_group, placement_group_table, remove_placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support.driving import Caller, call, cluster_of, driving, reason_of, until_exists
from tests.support.joining import alive, join_node, on
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 2}))


@pytest.fixture
def job(cluster):
    with driving(cluster):
        yield


@pytest.mark.usefixtures("job")
def test_a_stream_of_small_tasks_is_held_back_for_a_large_group(tmp_path):
    call.remote(until_exists, tmp_path / "first")
    wait_until(lambda: roost.available_resources().get("CPU") == 1)
    gang = placement_group([{"CPU": 2}], name="gang")
    wait_until(lambda: reason_of(gang) == "BUSY")
    call.remote(until_exists, tmp_path / "passer")
    stream = [call.remote(time.sleep, 0.2) for _ in range(500)]
    (tmp_path / "first").touch()

    wait_until(lambda: reason_of(stream[-1]) == "HELD_FOR_OTHER")
    assert "held for group gang" in roost.why(stream[-1]).detail
    (tmp_path / "passer").touch()
    assert gang.wait(30)


@pytest.mark.usefixtures("job")
def test_tasks_are_not_shut_out_by_a_group_that_their_job_asks_for_later():
    # They last past the time after which a hold would begin.
    earlier = [call.remote(time.sleep, 0.25) for _ in range(52)]
    gang = placement_group([{"CPU": 2}])
    roost.get(earlier, timeout=60)
    assert gang.wait(30)


@pytest.mark.usefixtures("job")
def test_of_two_half_placed_groups_the_younger_lets_go(cluster, sandbox):
    def join(name):
        return join_node(cluster, sandbox, resources=json.dumps({name: 1}))

    def create(name):
        group = placement_group([{"left": 1}, {"right": 1}], name=name)
        assert group.wait(30)
        return group

    first_left, _ = join("left"), join("right")
    older = create("older")
    _, second_right = join("left"), join("right")
    younger = create("younger")
    inside = PlacementGroupSchedulingStrategy(younger, 0)
    actor = Caller.options(num_cpus=0, resources={"left": 1}, scheduling_strategy=inside).remote()
    roost.get(actor.call.remote(int))

    for raylet in (first_left, second_right):
        raylet.send_signal(signal.SIGINT)
    wait_until(lambda: reason_of(older) == reason_of(younger) == "DEADLOCK")
    assert "needs what half-placed group younger holds" in roost.why(older).detail
    wait_until(lambda: placement_group_table(older)["state"] == "CREATED")
    assert reason_of(younger) == "BUSY"
    with pytest.raises(roost.exceptions.RayActorError, match="group younger let go"):
        roost.get(actor.call.remote(int))


@pytest.mark.usefixtures("job")
def test_drain_says_what_it_waits_for_and_a_deadline_ends_the_wait(cluster, sandbox):
    raylet = join_node(cluster, sandbox)
    actor = Caller.options(name="tenant", **on(raylet)).remote()
    roost.get(actor.call.remote(int))

    waiting = cluster.spawn_roost("drain", raylet.id[:8])
    assert waiting.stderr.readline().endswith(f"node {raylet.id} waits for actor tenant\n")
    assert cluster.json("drain", raylet.id, "--deadline=0")["state"] == "DEAD"
    said, _ = waiting.communicate(timeout=30)
    assert (waiting.returncode, said) == (
        0,
        f"Node {raylet.id} has left: it was drained on request.\n",
    )
    assert raylet.id not in alive()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "there is no node 'nowhere'"),
        (["HEAD"], "the head cannot be drained"),
        (["HEAD", "--deadline=-1"], "a deadline is from 0 to"),
        (["HEAD", "--deadline=soon"], "--deadline must be a finite number"),
    ],
)
@pytest.mark.usefixtures("job")
def test_drain_names_bad_input(cluster, arguments, cause):
    head = roost.get_runtime_context().get_node_id()
    done = cluster.roost("drain", *(head if each == "HEAD" else each for each in arguments))
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert cause in done.stderr


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize("later", ["group", "actor"])
def test_a_call_does_not_overtake_the_report_of_a_task_submitted_before_it(later):
    for number in range(10):
        # A class of its own each time, so that no lease is at hand.
        task = call.options(num_cpus=1, priority=-number).remote(int)
        if later == "group":
            holder, end = placement_group([{"CPU": 2}], priority=-number), remove_placement_group
        else:
            holder, end = Caller.options(num_cpus=2, priority=-number).remote(), roost.kill
        assert roost.get(task, timeout=20) == 0
        end(holder)
        wait_until(lambda: roost.available_resources().get("CPU") == 2)
