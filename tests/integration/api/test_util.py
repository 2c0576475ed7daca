"""Tests the corner cases of `roost.util`. tests/programs shows its everyday use."""

import os

import pytest

import roost
from roost.exceptions import ActorDiedError
from roost.util import ActorPool
from roost.util.queue import Empty, Full, Queue
from tests.support.driving import Caller, cluster_of, driving, until_exists


@pytest.fixture(scope="module", autouse=True)
def job(start_module_cluster):
    with driving(start_module_cluster(cluster_of({"CPU": 1}))):
        yield


def run(actor, work):
    return actor.call.remote(*work)


def test_a_timeout_keeps_the_result_unless_it_is_given_up(tmp_path):
    pool = ActorPool([Caller.remote(), Caller.remote()])
    pool.submit(run, (until_exists, tmp_path / "go"))
    pool.submit(run, (abs, -1))
    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0)
    assert pool.get_next_unordered() == 1
    assert pool.has_next()
    with pytest.raises(TimeoutError, match="gave up"):
        pool.get_next_unordered(timeout=0, ignore_if_timedout=True)
    with pytest.raises(StopIteration):
        pool.get_next()
    (tmp_path / "go").touch()


def test_a_dead_actor_leaves_the_pool_and_its_queued_work_waits_for_another():
    pool, spare = ActorPool([Caller.remote()]), Caller.remote()
    pool.submit(run, (os._exit, 1))
    pool.submit(run, (abs, -2))
    with pytest.raises(ActorDiedError):
        pool.get_next()
    assert pool.pop_idle() is None
    pool.push(spare)
    with pytest.raises(ValueError, match="already"):
        pool.push(spare)
    assert pool.get_next() == 2
    assert pool.pop_idle() == spare


def test_map_drops_earlier_results_and_takes_methods_with_several():
    pool = ActorPool([Caller.remote()])
    pool.submit(run, (abs, -1))
    pool.submit(run, (abs, -2))
    pairs = pool.map(lambda it, n: it.call.options(num_returns=2).remote(divmod, n, 2), [5, 6])
    assert list(pairs) == [[2, 1], [3, 0]]


def test_as_completed_does_not_wait_for_an_earlier_call(tmp_path):
    slow, quick = Caller.remote(), Caller.remote()
    refs = [run(slow, (until_exists, tmp_path / "go")), run(quick, (abs, -1))]
    assert next(roost.util.as_completed(refs, chunk_size=1)) == 1
    found = roost.util.as_completed(refs, yield_obj_refs=True, timeout=0.01)
    assert next(found) == refs[1]
    (tmp_path / "go").touch()
    assert list(found) == refs[:1]


def test_map_unordered_reads_its_items_only_as_results_are_taken():
    items = iter(range(-10, 0))
    results = roost.util.map_unordered(roost.remote(abs), items, backpressure_size=3, chunk_size=2)
    first = next(results)
    assert next(items) == -7
    assert sorted([first, *results]) == [1, 2, 3, 4, 5, 6, 8, 9, 10]


def test_a_queue_loses_nothing_to_a_timeout_or_a_batch_that_fails():
    queue = Queue(2, actor_options={"name": "queue"})
    assert roost.util.list_named_actors() == ["queue"]
    with pytest.raises(Empty):
        queue.get(timeout=0.01)
    queue.put("a", timeout=0)
    with pytest.raises(Full, match="room for 1 items, not 2"):
        queue.put_nowait_batch(iter("bc"))
    with pytest.raises(Empty, match="holds 1 items, not 2"):
        queue.get_nowait_batch(2)
    queue.put("b")
    with pytest.raises(Full):
        queue.put("c", timeout=0.01)
    with pytest.raises(ValueError, match="timeout is -1"):
        queue.get(timeout=-1)
    assert [queue.get(timeout=0), queue.get(), queue.size()] == ["a", "b", 0]


@pytest.mark.parametrize("force", [False, True])
def test_shutdown_wakes_whoever_waits(force):
    queue, consumer = Queue(), Caller.remote()
    waiting = consumer.call.remote(Queue.get, queue)
    queue.shutdown(force=force)
    with pytest.raises(ActorDiedError):
        roost.get(waiting)
    with pytest.raises(RuntimeError, match="shut down"):
        queue.put(1)
