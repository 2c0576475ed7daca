"""Tests tasks and actor methods that yield: their items, errors, cancellation and reasons."""

import asyncio
import itertools
import os
import pickle
import threading

import pytest

import roost
from roost import exceptions
from roost.protocol import WINDOW_ITEMS
from tests.support.driving import (
    call,
    cluster_of,
    driving,
    reason_of,
    stored_blobs,
    until_exists,
)
from tests.support.waiting import wait_until

FAR = {"resources": {"far": 0.1}}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 1}, worker={"CPU": 1, "far": 1}))
    with driving(cluster):
        yield cluster


pytestmark = pytest.mark.usefixtures("cluster")


def steps(*each):
    """Yield each argument that is a value, and call each that is a function."""
    for step in each:
        if callable(step):
            step()
        else:
            yield step


stream = roost.remote(steps).options(**FAR)


@roost.remote(**FAR)
def count(progress, most=None):
    try:
        for n in itertools.islice(itertools.count(), most):
            with progress.open("a") as file:
                file.write("x")
            yield n
    finally:
        progress.with_suffix(".closed").touch()


@roost.remote(**FAR)
class Plain:
    def stream(self, *each):
        yield from steps(*each)


@roost.remote(**FAR)
class Async:
    async def stream(self, *each):
        for item in steps(*each):
            await asyncio.sleep(0)
            yield item

    def plain(self, *each):
        yield from steps(*each)


@roost.remote
async def async_stream(*each):
    for item in steps(*each):
        yield item


SOURCES = {
    "task": lambda: stream,
    "async task": lambda: async_stream,
    "actor": lambda: Plain.remote().stream,
    "threaded actor": lambda: Plain.options(max_concurrency=2).remote().stream,
    "async actor": lambda: Async.remote().stream,
    "plain method of an async actor": lambda: Async.remote().plain,
}


def outcomes(refs):
    def outcome(ref):
        try:
            return roost.get(ref, timeout=30)
        except exceptions.RayTaskError as error:
            return type(error.cause)
        except exceptions.RayError as error:
            return type(error)

    return [outcome(ref) for ref in refs]


def once(marker, fail):
    def step():
        if not marker.exists():
            marker.touch()
            fail()

    return step


def crash():
    os._exit(1)


def fail():
    raise KeyError


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_items_arrive_while_the_generator_runs_and_its_error_comes_last(source, tmp_path):
    large, many = bytes(300_000), range(WINDOW_ITEMS + 10)
    items = source().remote(large, lambda: until_exists(tmp_path / "go"), *many, fail)
    assert roost.get(next(items)) == large
    assert (items.next_ready(), items.is_finished()) == (False, False)
    assert roost.wait([items], timeout=0) == ([], [items])
    (tmp_path / "go").touch()
    assert roost.wait([items]) == ([items], [])
    assert items.next_ready()
    assert roost.get(items.completed()) is None
    assert outcomes(items) == [*many, KeyError]
    assert (items.next_ready(), items.is_finished()) == (False, True)


def test_a_stream_is_read_by_a_coroutine_or_by_a_task_that_lends_its_cpu():
    async def read():
        return [await ref async for ref in stream.remote(1, 2, 3)]

    assert asyncio.run(read()) == [1, 2, 3]
    assert roost.get(call.options(**FAR).remote(lambda: outcomes(stream.remote(4, 5)))) == [4, 5]
    assert list(stream.remote()) == []


def test_an_item_outlives_its_stream_and_keeps_the_objects_inside_it():
    @roost.remote(**FAR)
    def nested():
        yield [roost.put("inner")]

    (item,) = nested.remote()
    assert roost.get(call.remote(lambda refs: roost.get(refs[0]), item)) == "inner"


@pytest.mark.parametrize("fault", [crash, fail])
def test_a_retry_repeats_no_item(fault, tmp_path):
    task = stream.options(retry_exceptions=True)
    assert outcomes(task.remote(1, 2, once(tmp_path / "a", fault), 3)) == [1, 2, 3]
    actor = Plain.options(max_restarts=1, max_task_retries=1).remote()
    method = actor.stream.options(retry_exceptions=True)
    assert outcomes(method.remote(1, 2, once(tmp_path / "b", fault), 3)) == [1, 2, 3]


def test_a_crash_or_a_failed_input_ends_the_stream_with_its_error():
    items = stream.options(max_retries=0).remote(1, crash)
    assert outcomes([items.completed()]) == [exceptions.WorkerCrashedError]
    assert outcomes(items) == [1, exceptions.WorkerCrashedError]
    assert outcomes(Plain.remote().stream.remote(1, crash)) == [1, exceptions.ActorDiedError]
    assert outcomes(stream.remote(call.remote(fail))) == [KeyError]


def test_backpressure_pauses_a_generator_until_it_is_read_cancelled_or_dropped(tmp_path):
    paced = count.options(_generator_backpressure_num_objects=2)
    items = paced.remote(progress := tmp_path / "cancelled")
    for read in range(3):
        wait_until(lambda n=read: progress.exists() and progress.stat().st_size == n + 2)
        assert roost.wait([items.completed()], timeout=0.05)[0] == []
        assert progress.stat().st_size == read + 2
        assert roost.get(next(items)) == read
    roost.cancel(items)
    assert outcomes(items) == [exceptions.TaskCancelledError]
    assert progress.with_suffix(".closed").exists()
    roost.get(paced.remote(tmp_path / "dropped", 9).completed(), timeout=30)
    assert (tmp_path / "dropped").stat().st_size == 9


@pytest.mark.parametrize("actor", [Plain, Async])
def test_cancel_stops_an_actors_generator_and_leaves_the_actor(actor):
    handle = actor.remote()
    items = handle.stream.options(_generator_backpressure_num_objects=1).remote(1, 2, 3, crash)
    roost.cancel(next(items))
    assert outcomes(items)[-1] is exceptions.TaskCancelledError
    assert outcomes(handle.stream.remote(7)) == [7]


def test_unread_items_are_freed_with_their_stream(cluster):
    @roost.remote(**FAR)
    def large():
        for _ in range(3):
            yield bytes(300_000)

    wait_until(lambda: not stored_blobs(cluster))
    items = large.remote()
    roost.get(completed := items.completed())
    kept = next(items)
    assert len(stored_blobs(cluster)) == 3
    del items
    wait_until(lambda: len(stored_blobs(cluster)) == 1)
    assert (len(roost.get(kept)), roost.get(completed)) == (300_000, None)


def test_a_stream_that_waits_says_why():
    items = stream.options(num_gpus=1).remote(1)
    wait_until(lambda: reason_of(items) == "NO_NODE_TYPE")
    roost.cancel(items)
    assert outcomes(items) == [exceptions.TaskCancelledError]


def test_dynamic_and_counted_results_keep_what_was_yielded_before_an_error():
    listed = roost.get(stream.options(num_returns="dynamic").remote(1, bytes(300_000), fail))
    assert isinstance(listed, roost.DynamicObjectRefGenerator)
    assert (len(listed), outcomes(listed)) == (3, [1, bytes(300_000), KeyError])
    three = stream.options(num_returns=3)
    assert outcomes(three.remote(1, fail)) == [1, KeyError, KeyError]
    assert outcomes(three.remote(1, 2)) == [1, 2, ValueError]
    assert outcomes(three.remote(1, 2, 3, 4)) == [1, 2, 3]


def test_misuse_is_named():
    @roost.remote
    def locks():
        yield 1
        yield threading.Lock()

    with pytest.raises(TypeError, match=r"could not serialize item 1 of locks\(\)"):
        roost.get(list(locks.remote()))
    with pytest.raises(TypeError, match="only by the process that made it"):
        call.remote(list, stream.remote())
    with pytest.raises(ValueError, match="needs a generator"):
        call.options(num_returns="streaming")


def test_yield_gives_the_time_that_its_item_took_to_store_and_yield_from_takes_any_iterator():
    class Channel(map):
        def send(self, message):
            raise AssertionError(message)

    def inner():
        stats = yield "item"
        yield from range(2)
        yield from Channel(str, ["received"])
        yield stats.object_creation_dur_s > 0

    def outer(*_):
        yield from inner()

    async def in_async(*_):
        stats = yield "item"
        yield stats.object_creation_dur_s > 0

    expected = ["item", 0, 1, "received", True]
    in_async_actor = roost.remote(type("Both", (), {"outer": outer, "other": in_async})).remote()
    assert outcomes(roost.remote(outer).remote()) == expected
    assert outcomes(in_async_actor.outer.remote()) == expected
    assert outcomes(roost.remote(in_async).remote()) == ["item", True]


def test_a_read_with_a_timeout_gives_the_nil_reference_until_there_is_an_item(tmp_path):
    items = stream.remote(lambda: until_exists(tmp_path / "go"), "item")
    nothing = items._next_sync(timeout_s=0)
    assert nothing.is_nil()
    assert pickle.loads(pickle.dumps(nothing)) == roost.ObjectRef.nil()
    with pytest.raises(ValueError, match="names no object"):
        roost.get(nothing)
    (tmp_path / "go").touch()
    assert not items._stream_exhausted()
    assert roost.get(items._next_sync(timeout_s=-1)) == "item"
    wait_until(items.is_finished)
    assert items._stream_exhausted()
    with pytest.raises(StopIteration):
        items._next_sync(timeout_s=0)
