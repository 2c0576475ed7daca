"""Tests real workers that block on each other, from `get` to the reason that the driver sees."""

import threading

import pytest

import roost
from roost.util import placement_group
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    is_all_free,
    reason_of,
    script,
    until_exists,
)
from tests.support.waiting import wait_until

on_gpu = call.options(num_gpus=1, num_cpus=0)


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 0, "near": 1}, worker={"CPU": 1, "GPU": 1}))


@pytest.fixture
def job(cluster):
    with driving(cluster):
        wait_until(is_all_free)
        yield


@roost.remote(num_cpus=0, resources={"near": 0.1})
class Box:
    """An actor that passes references to a task that is already running, and back."""

    def __init__(self):
        self.refs = []

    def put(self, refs):
        self.refs = refs

    def take(self):
        return self.refs


def handed(box):
    return wait_until(lambda: roost.get(box.take.remote()))[0]


def get_child(box, submit):
    box.put.remote([child := submit()])
    return roost.get(child)


def deadlock_of(demand):
    return wait_until(lambda: (found := roost.why(demand)) and found.reason == "DEADLOCK" and found)


@pytest.mark.usefixtures("job")
def test_a_task_that_gets_a_child_for_its_own_gpu_is_deadlocked_until_it_is_cancelled():
    box = Box.remote()
    parent = on_gpu.options(name="parent").remote(
        get_child, box, lambda: on_gpu.options(name="child").remote(int)
    )
    found = deadlock_of(child := handed(box))
    assert found.outlook == "stuck"
    assert "parent" in found.detail
    assert found.fix
    roost.cancel(parent, recursive=False)
    assert roost.get(child, timeout=30) == 0


@pytest.mark.usefixtures("job")
def test_an_actor_with_the_only_cpu_is_traced_through_another_owner_and_an_input():
    holder = Caller.options(num_cpus=1).remote()
    roost.get(holder.call.remote(int))
    needs_cpu = call.remote(int)
    holder.call.remote(roost.get, [call.options(num_cpus=0).remote(abs, needs_cpu)])
    assert "Caller" in deadlock_of(needs_cpu).detail


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize("kind", ["group", "actor", "stream"])
def test_a_holder_may_be_deadlocked_on_a_group_an_actor_or_a_stream(kind):
    @roost.remote(num_gpus=1)
    def items():
        yield

    def block(box):
        if kind == "stream":
            box.put.remote([(stream := items.remote()).completed()])
            next(stream)
        elif kind == "group":
            get_child(box, placement_group([{"GPU": 1}]).ready)
        else:
            get_child(box, lambda: Caller.options(num_gpus=1).remote().call.remote(int))

    on_gpu.remote(block, box := Box.remote())
    deadlock_of(handed(box))


@pytest.mark.usefixtures("job")
@pytest.mark.parametrize("way", ["timeout", "either", "threaded", "timer"])
def test_a_holder_that_can_still_wake_is_only_busy(way, tmp_path):
    def block(box):
        box.put.remote([child := on_gpu.remote(int)])
        if way == "either":
            roost.wait([child, call.options(num_cpus=0).remote(until_exists, tmp_path / "never")])
        if way == "timer":
            threading.Timer(600, roost.cancel, [child]).start()
        roost.get(child, timeout=600 if way == "timeout" else None)

    holder = Caller.options(num_gpus=1, num_cpus=0, max_concurrency=1 + (way == "threaded"))
    holder.remote().call.remote(block, box := Box.remote())
    child = handed(box)
    # By the time that this later deadlock shows, that wait has been reported too.
    stuck = Caller.options(num_cpus=1).remote()
    stuck.call.remote(get_child, box := Box.remote(), lambda: call.remote(int))
    deadlock_of(handed(box))
    assert reason_of(child) == "BUSY"


@pytest.mark.usefixtures("job")
def test_actors_that_get_each_others_calls_are_deadlocked_and_a_slow_one_is_not(tmp_path):
    def relay(actor):
        return roost.get(actor.call.remote(int))

    def relay_through_task(actor):
        return roost.get(call.options(name="between").remote(relay, actor))

    near = Caller.options(num_cpus=0, resources={"near": 0.1})
    first, second, slow, patient = near.remote(), Caller.remote(), near.remote(), near.remote()
    slow.call.remote(until_exists, tmp_path / "go")
    waiting = patient.call.remote(lambda: roost.get(slow.call.remote(int)))
    ref = first.call.options(name="outer").remote(
        lambda: roost.get(second.call.options(name="inner").remote(relay_through_task, first))
    )
    assert deadlock_of(ref).detail == (
        "outer() waits with no timeout for inner(), which waits for between(), which waits for "
        "work that cannot finish until outer() returns"
    )
    assert roost.why(waiting) is None


def test_the_driver_is_told_of_each_kind_of_deadlock(cluster):
    source = """
        import roost

        @roost.remote(num_gpus=1)
        def train():
            roost.get(train.remote())

        @roost.remote(num_cpus=0)
        class Selfish:
            def ask(self):
                roost.get(roost.get_runtime_context().current_actor.ask.remote())

        roost.get([train.remote(), Selfish.remote().ask.remote()])
    """
    driver = cluster.spawn(*script(cluster, source))
    told = sorted(driver.stderr.readline() for _ in range(4))
    driver.kill()
    assert told[2].startswith("roost: task Selfish.ask is waiting. DEADLOCK: ")
    assert told[3].startswith("roost: task train is waiting. DEADLOCK: ")
