"""Tests that results which are lost with a node or with a file are made again, by Ray's rules."""

import asyncio
import os
import signal
from collections import Counter

import numpy as np
import pytest

import roost
from roost import exceptions
from roost.util import placement_group, remove_placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support.driving import (
    call,
    cluster_of,
    driving,
    is_all_free,
    reason_of,
    stored_blobs,
    until_exists,
)
from tests.support.joining import alive, join_node, joining, on
from tests.support.waiting import wait_until

NOT_REMADE = exceptions.ObjectReconstructionFailedError
ONE_SLOT = '{"CPU": 1, "slot": 1}'


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 0}))


@pytest.fixture
def join(cluster, sandbox):
    yield from joining(cluster, sandbox)


class Runs:
    """Counts the runs of tasks by name, in a file that all nodes share."""

    def __init__(self, folder):
        self.path = folder / "runs"
        self.path.touch()

    def add(self, name):
        """Count one run, and return how many there have been of that name."""
        with self.path.open("a") as file:
            file.write(f"{name}\n")
        return self.counts()[name]

    def counts(self):
        return Counter(self.path.read_text().split())


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path)


def large(number):
    return np.full(20_000, number)


def numbers(refs):
    return [int(array[0]) for array in roost.get(list(refs), timeout=60)]


def made(*refs):
    """Wait until the objects have values, and copy none of them."""
    _, rest = roost.wait(list(refs), num_returns=len(refs), fetch_local=False, timeout=60)
    assert not rest


async def awaited(ref):
    return await ref


def crash(node):
    node.kill()
    wait_until(lambda: node.id not in alive())


@roost.remote
def add(runs, name, *parts):
    """Return a large array of the sum of some numbers and arrays, or of references in a list."""
    runs.add(name)
    flat = [each for part in parts for each in (roost.get(part) if type(part) is list else [part])]
    return large(sum(int(np.ravel(each)[0]) for each in flat))


@roost.remote(max_restarts=-1, num_cpus=0, resources={"slot": 0.1})
class Maker:
    def __init__(self, start=0):
        self.start = int(np.ravel(start)[0])
        self.seen = []

    def make(self, runs, name, number):
        runs.add(name)
        return large(self.start + number)

    def note(self, value):
        self.seen.append(int(np.ravel(value)[0]))
        return self.seen


def test_a_graph_is_made_again_from_inputs_that_nobody_refers_to(join, runs, cluster):
    node = join(resources=ONE_SLOT)
    small = call.remote(lambda: runs.add("small"))
    first = add.remote(runs, "first", small, roost.put(10), roost.put(large(100)), large(1000))
    left, right = add.remote(runs, "left", first), add.remote(runs, "right", [first])
    top = add.remote(runs, "top", left, right)
    # The only reference to this function's object goes with the function.
    last = roost.remote(lambda array: array + 1).remote(top)
    dropped = add.remote(runs, "dropped", 1)
    made(last, dropped)
    del small, first, left, right, top, dropped
    # The large put and the large argument are kept, and the stages are not.
    wait_until(lambda: len(stored_blobs(cluster)) == 2)
    crash(node)
    # Each task takes the only slot, so none may have it while it waits for an input.
    reader = add.options(resources={"slot": 1}).remote(runs, "reader", last)
    future = last.future()
    join(resources=ONE_SLOT)
    assert numbers([last, reader]) == [2223, 2223]
    assert future.result(60)[0] == asyncio.run(awaited(last))[0] == 2223
    twice = dict.fromkeys(["first", "left", "right", "top"], 2)
    assert runs.counts() == {"small": 1, "dropped": 1, "reader": 1, **twice}
    del last, reader, future
    wait_until(lambda: not stored_blobs(cluster))


def test_a_chain_is_made_again(join):
    node, step = join(), roost.remote(lambda array: array + 1)
    last = call.remote(large, 0)
    for _ in range(100):
        last = step.remote(last)
    made(last)
    crash(node)
    join()
    assert numbers([last]) == [100]


def test_each_loss_uses_a_retry_even_during_a_rerun(join, runs, tmp_path):
    def slow_when_rerun():
        if runs.add("slow") == 2:
            until_exists(tmp_path / "never")
        return large(4)

    node = join()
    once = add.options(max_retries=1).remote(runs, "once", 1)
    always = add.options(max_retries=-1).remote(runs, "always", 2)
    slow = add.remote(runs, "after", call.remote(slow_when_rerun))
    made(once, always, slow)
    crash(node)
    node = join()
    wait_until(lambda: runs.counts()["slow"] == 2)
    made(once, always)
    assert runs.counts()["once"] == runs.counts()["always"] == 2
    crash(node)
    join()
    assert numbers([always, slow]) == [2, 4]
    with pytest.raises(NOT_REMADE, match=f"{node.id} died.*add.. has used all its max_retries"):
        roost.get(once)
    assert runs.counts() == {"once": 2, "always": 3, "slow": 3, "after": 2}


def test_what_may_not_run_again_says_why(join, runs):
    def raises_when_rerun():
        if runs.add("raises") > 1:
            raise KeyError("second run")
        return large(1)

    node = join(resources=ONE_SLOT)
    actor, gone = Maker.remote(), Maker.options(max_task_retries=1, max_restarts=0).remote()
    never = add.options(max_retries=0).remote(runs, "never", 1)
    lost = {
        "add.. has max_retries=0": never,
        "make.. is an actor's method with max_task_retries=0": actor.make.remote(runs, "call", 1),
        "did not run, as its input failed.*max_retries=0": add.remote(runs, "after", never),
        "the actor Maker died": gone.make.remote(runs, "gone", 1),
        "cannot be made again: add.. cannot run": add.options(
            scheduling_strategy=roost.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                node.id, soft=False
            )
        ).remote(runs, "pinned", 1),
    }
    raises = call.remote(raises_when_rerun)
    made(raises, *lost.values())
    # A result does not keep its actor alive.
    del gone, never
    wait_until(lambda: roost.available_resources()["slot"] == pytest.approx(0.9))
    crash(node)
    join(resources=ONE_SLOT)
    for message, ref in lost.items():
        with pytest.raises(NOT_REMADE, match=message):
            roost.get(ref, timeout=60)
    with pytest.raises(KeyError, match="second run"):
        roost.get(raises, timeout=60)
    once = dict.fromkeys(["never", "call", "after", "gone", "pinned"], 1)
    assert runs.counts() == {"raises": 2, **once}


def test_only_the_lost_ones_of_several_results_are_replaced(join, runs):
    def three():
        run = runs.add("three")
        return large(run), large(run), run

    def nested():
        child = add.remote(runs, "child", 7)
        return large(0), [roost.put(runs.add("nested"))], int(roost.get(child)[0])

    node = join()
    copied, lost, small = call.options(num_returns=3).remote(three)
    containing = call.remote(nested)
    assert numbers([copied]) == [1]
    made(containing)
    crash(node)
    join()
    assert (numbers([copied, lost]), roost.get(small)) == ([1, 2], 1)
    _, (inner,), from_child = roost.get(containing, timeout=60)
    assert (roost.get(inner), from_child) == (2, 7)
    assert runs.counts() == {"three": 2, "nested": 2, "child": 2}


def test_the_items_of_generators_are_made_again(join, runs, tmp_path):
    @roost.remote(num_cpus=0)
    def items(name, count, fewer=0, raises=False, gate=None):
        is_first = runs.add(name) == 1
        for number in range(count if is_first else count - fewer):
            if gate and number == 2:
                until_exists(gate)
            yield large(number)
        if raises:
            raise KeyError(name)

    items = items.options(resources={"slot": 0.1})
    dynamic = items.options(num_returns="dynamic")
    node = join(resources=ONE_SLOT)
    unread, running = items.remote("unread", 3), items.remote("running", 4, gate=tmp_path / "go")
    early = [next(running), next(running)]
    finished, shorter = list(items.remote("finished", 3)), list(items.remote("shorter", 3, 1))
    staged = [add.remote(runs, "staged", item) for item in items.remote("source", 2)]
    listed = list(roost.get(dynamic.remote("dynamic", 3, raises=True)))
    counted = items.options(num_returns=2).remote("counted", 2)
    made(unread.completed(), *staged, *counted)
    crash(node)
    join(resources=ONE_SLOT)
    assert numbers(early) == numbers(staged) == numbers(counted) == numbers(shorter[:2]) == [0, 1]
    assert numbers(unread) == numbers(finished) == numbers(listed[:3]) == [0, 1, 2]
    with pytest.raises(KeyError, match="dynamic"):
        roost.get(listed[3])
    with pytest.raises(NOT_REMADE, match=r"items\(\) ran again, but yielded only 2 items"):
        roost.get(shorter[2], timeout=60)
    (tmp_path / "go").touch()
    assert numbers(running) == [2, 3]
    assert runs.counts().pop("staged") == 4
    assert set((runs.counts() - Counter(staged=4)).values()) == {2}


def test_an_actor_makes_its_result_again_before_the_calls_that_need_it(join, runs):
    node = join(resources=ONE_SLOT)
    actor = Maker.options(max_task_retries=2).remote()
    result = actor.make.remote(runs, "call", 5)
    # This actor takes the only CPU, which the rerun of its constructor's input needs.
    built = Maker.options(num_cpus=1, max_task_retries=1).remote(add.remote(runs, "start", 30))
    made(result, built.note.remote(0))
    crash(node)
    calls = [actor.note.remote(result), actor.note.remote(6)]
    join(resources=ONE_SLOT)
    assert roost.get(calls, timeout=60) == [[5], [5, 6]]
    assert numbers([built.make.remote(runs, "built", 1)]) == [31]
    assert runs.counts() == {"call": 2, "start": 2, "built": 1}


def test_async_and_threaded_actors_go_on_with_other_calls(join, runs):
    @roost.remote(num_cpus=0)
    class Reader:
        async def read(self, value=0):
            return int(np.ravel(value)[0])

    other = join(resources='{"CPU": 0, "slot": 1}')
    node = join()
    lost = add.remote(runs, "lost", 3)
    readers = [
        Reader.options(max_concurrency=1, **on(other)).remote().read,
        Maker.options(max_concurrency=2).remote().note,
    ]
    made(lost, *(read.remote(0) for read in readers))
    # The calls are sent while the input still seems to be there.
    node.send_signal(signal.SIGSTOP)
    waiting = [read.remote(lost) for read in readers for _ in range(2)]
    crash(node)
    assert roost.get([read.remote(1) for read in readers], timeout=60) == [1, [0, 1]]
    assert wait_until(lambda: reason_of(waiting[0]) == "RECONSTRUCTING")
    roost.cancel(waiting[0])
    with pytest.raises(exceptions.TaskCancelledError):
        roost.get(waiting[0], timeout=60)
    join()
    assert roost.get(waiting[1], timeout=60) == 3
    assert [seen[-1] for seen in roost.get(waiting[2:], timeout=60)] == [3, 3]


@pytest.mark.parametrize("has_other_node", [False, True])
def test_an_actor_holds_nothing_while_its_constructors_input_is_made_again(
    join, runs, has_other_node
):
    node = join(resources=ONE_SLOT)
    start = add.options(resources={"slot": 1}).remote(runs, "start", 1)
    actor = Maker.options(max_restarts=1).remote(start)
    made(actor.note.remote(0))
    if has_other_node:
        # The actor is placed there before its owner has heard of the loss.
        join(resources=ONE_SLOT)
    crash(node)
    if not has_other_node:
        wait_until(lambda: reason_of(actor) == "RECONSTRUCTING")
        join(resources=ONE_SLOT)
    assert numbers([actor.make.remote(runs, "call", 1)]) == [2]


def test_a_new_actor_waits_for_an_input_that_was_lost_while_it_awaited_another(
    join, runs, tmp_path
):
    @roost.remote(num_cpus=0, resources={"slot": 1})
    class Pair:
        def __init__(self, first, second):
            self.first = first

        def read(self):
            return self.first

    node = join(resources=ONE_SLOT)
    first = add.options(resources={"slot": 1}).remote(runs, "first", 4)
    made(first)
    second = call.options(**on(join(resources='{"CPU": 0}')))
    second = second.remote(until_exists, tmp_path / "go")
    pair = Pair.remote(first, second)
    wait_until(lambda: reason_of(pair) == "WAITING_FOR_INPUT")
    crash(node)
    wait_until(lambda: roost.why(first))
    (tmp_path / "go").touch()
    made(second)
    join(resources=ONE_SLOT)
    assert numbers([pair.read.remote()]) == [4]


def test_an_actor_with_no_handle_left_is_replaced_at_the_cost_of_a_restart(join, runs, cluster):
    @roost.remote(max_restarts=1, max_task_retries=-1, num_cpus=0, resources={"slot": 1})
    class Stage:
        def __init__(self, start):
            self.start = int(start[0])

        async def add(self, array):
            itself = roost.get_runtime_context().current_actor
            return array + await itself.get_start.remote()

        async def get_start(self):
            return self.start

    def is_slot_free():
        return roost.available_resources().get("slot") == 1

    node = join(resources=ONE_SLOT)
    killed = Maker.options(max_task_retries=1).remote()
    of_killed = killed.make.remote(runs, "killed", 1)
    made(of_killed)
    roost.kill(killed)
    del killed
    # Each stage takes the only slot, so the second may not start before the first has ended.
    last = large(0)
    for start in (roost.put(large(1)), add.remote(runs, "start", 10)):
        stage = Stage.options(name="stage").remote(start)
        last = stage.add.remote(stage.add.remote(last))
        made(last)
        del stage, start
        wait_until(is_slot_free)
    crash(node)

    def reasons_of_stages():
        return {e["reason"] for e in cluster.json("why")["waiting"] if e["name"] == "Stage"}

    # The first lacks a node, and the second its input.
    wait_until(lambda: reasons_of_stages() == {"NO_NODE_TYPE", "RECONSTRUCTING"})
    node = join(resources=ONE_SLOT)
    assert roost.get(call.remote(lambda array: int(array[0]), last), timeout=60) == 22
    with pytest.raises(NOT_REMADE, match="killed by kill"):
        roost.get(of_killed, timeout=60)
    wait_until(is_slot_free)
    crash(node)
    with pytest.raises(NOT_REMADE, match="the actor Stage died: no handle"):
        roost.get(last, timeout=60)
    assert runs.counts() == {"killed": 1, "start": 2}
    del last
    wait_until(lambda: not stored_blobs(cluster))


def test_a_task_in_a_group_runs_again_in_its_bundle(join, runs):
    node = join()
    group = placement_group([{"CPU": 1}])
    strategy = PlacementGroupSchedulingStrategy(group, 0)
    result = add.options(scheduling_strategy=strategy).remote(runs, "bundle", 3)
    made(result)
    crash(node)
    join()
    assert numbers([result]) == [3]
    remove_placement_group(group)
    wait_until(is_all_free)


def test_a_rerun_ends_when_it_is_cancelled_or_nobody_needs_it(join, runs, cluster):
    node = join()
    cancelled = add.remote(runs, "cancelled", add.remote(runs, "before", 1))
    dropped = add.remote(runs, "dropped", add.remote(runs, "before", 1))
    made(cancelled, dropped)
    crash(node)
    wait_until(lambda: roost.why(cancelled))
    assert roost.wait([cancelled], timeout=0, fetch_local=False)[0] == []
    roost.cancel(cancelled)
    del dropped
    with pytest.raises(exceptions.TaskCancelledError):
        roost.get(cancelled, timeout=60)
    wait_until(lambda: not cluster.status()["waiting"])
    assert runs.counts() == {"before": 2, "cancelled": 1, "dropped": 1}


def test_what_waits_for_a_lost_result_says_so_in_every_interface(join, runs, cluster, tmp_path):
    @roost.remote
    def load():
        if runs.add("load") > 1:
            until_exists(tmp_path / "go")
        return large(1)

    def listed(ref, name, outlook):
        """Return the reason of an object if `roost why` gives its task the same."""
        told = roost.why(ref)
        entries = cluster.json("why")["waiting"]
        same = told and (name, "RECONSTRUCTING", outlook, told.detail)
        found = [(e["name"], e["reason"], e["outlook"], e["detail"]) for e in entries]
        return told if same in found and told.reason == "RECONSTRUCTING" else None

    node = join()
    lost = add.remote(runs, "add", load.remote())
    made(lost)
    crash(node)
    reader = call.remote(len, lost)
    told = wait_until(lambda: listed(reader, "call", "never"))
    assert f"add() is being made again, because node {node.id} died" in told.detail
    assert "load(), which waits: NO_NODE_TYPE" in told.detail
    assert "Join 1 node" in told.fix
    join()
    wait_until(lambda: runs.counts()["load"] == 2)
    assert "load(), which is running" in wait_until(lambda: listed(lost, "add", "coming")).detail
    (tmp_path / "go").touch()
    assert roost.get(reader, timeout=60) == 20_000
    assert roost.why(lost) is None


def test_borrowers_that_have_the_old_value_get_the_new_one(join, runs):
    @roost.remote
    class Holder:
        def hold(self, refs):
            self.refs = refs
            made(*refs)

        def read(self):
            return numbers([self.refs[0], add.remote(runs, "borrowed", self.refs[1])])

    node = join()
    refs = [add.remote(runs, "held", number) for number in (8, 9)]
    made(*refs)
    holder = Holder.options(**on(join())).remote()
    roost.get(holder.hold.remote(refs))
    del refs
    crash(node)
    assert roost.get(holder.read.remote(), timeout=60) == [8, 9]
    assert runs.counts() == {"held": 4, "borrowed": 1}


@pytest.mark.parametrize("by", ["socket", "grpc"])
def test_a_result_whose_files_are_removed_or_cut_short_is_made_again(cluster, sandbox, runs, by):
    def spoil(how):
        for path in [*stored_blobs(cluster), *sandbox.temporary.glob("roost-*/memory/*")]:
            how(path)

    @roost.remote(num_cpus=0, resources={"slot": 0.1}, _generator_backpressure_num_objects=1)
    def paused():
        runs.add("paused")
        yield from map(large, range(4))

    with driving(cluster, by):
        wait_until(lambda: len(alive()) == 1)
        join_node(cluster, sandbox, resources=ONE_SLOT)
        actor = Maker.options(max_task_retries=1).remote()
        read, unread = add.remote(runs, "read", 1), add.remote(runs, "unread", 2)
        for_task, for_call = add.remote(runs, "input", 3), actor.make.remote(runs, "call", 4)
        put, stream = roost.put(large(5)), paused.remote()
        item = next(stream)
        assert numbers([read]) == [1]
        made(unread, for_task, for_call)
        spoil(os.unlink)
        # Each is sent before anyone knows of the loss, and has what the rerun needs.
        task = add.options(max_retries=0).remote(runs, "task", for_task)
        calls = [actor.note.remote(for_call), actor.note.remote(6)]
        assert numbers([read, unread, task, item]) == [1, 2, 3, 0]
        assert roost.get(calls, timeout=60) == [[4], [4, 6]]
        with pytest.raises(NOT_REMADE, match=r"removed or damaged.*put"):
            roost.get(put)
        spoil(lambda path: os.truncate(path, 1000))
        assert numbers([read]) == [1]
        twice = dict.fromkeys(["unread", "input", "call", "paused"], 2)
        assert runs.counts() == {"read": 3, "task": 1, **twice}
