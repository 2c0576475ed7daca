"""Tests `serve.batch` in this process. `test_live_traffic.py` has it in replicas."""

import asyncio
import itertools
import math
import pickle
import traceback

import cloudpickle
import numpy
import pytest

from roost import serve
from roost.serve._replica import batch_queue, request_context
from roost.serve.exceptions import RayServeException


def outcomes(*calls):
    return asyncio.gather(*calls, return_exceptions=True)


async def turns(count=20):
    """Let every task that can run go as far as it can."""
    for _ in range(count):
        await asyncio.sleep(0)


async def read(items):
    return [item async for item in items]


async def batch_of(items):
    return [items] * len(items)


async def test_a_batch_runs_when_it_is_full_and_the_rest_when_they_have_waited():
    full = serve.batch(max_batch_size=2, batch_wait_timeout_s=math.inf)(batch_of)
    assert await outcomes(*map(full, "abcd")) == [["a", "b"]] * 2 + [["c", "d"]] * 2
    timed = serve.batch(max_batch_size=2.0, batch_wait_timeout_s=0)(batch_of)
    assert await outcomes(*map(timed, "abc")) == [["a", "b"]] * 2 + [["c"]]
    assert await serve.batch(batch_of)("a") == ["a"]


async def test_instances_and_callers_with_other_arguments_are_kept_apart_after_pickling():
    class Model:
        def __init__(self, scale):
            self.scale = scale

        @serve.batch(max_batch_size=3)
        async def __call__(self, xs, ys=None, *, tag=None):
            return [(self.scale, xs, ys, tag)] * len(xs)

    await Model(0)(0)
    one, two = map(pickle.loads(cloudpickle.dumps(Model)), (1, 2))
    assert await outcomes(one(1, 2), two(3, tag="t"), one(ys=5, xs=4), one(6)) == [
        (1, [1, 4], [2, 5], None),
        (2, [3], None, ["t"]),
        (1, [1, 4], [2, 5], None),
        (1, [6], None, None),
    ]
    with pytest.raises(TypeError, match=r"__call__\(\): missing a required argument: 'xs'"):
        await one()


@pytest.mark.parametrize("concurrent", [1, 2])
async def test_calls_that_come_while_all_batches_run_fill_the_next(concurrent):
    begun, go = [], asyncio.Event()

    @serve.batch(max_batch_size=3, batch_wait_timeout_s=0, max_concurrent_batches=concurrent)
    async def held(items):
        begun.append(items)
        await go.wait()
        return items

    calls = []
    for n in range(concurrent + 3):
        calls.append(asyncio.create_task(held(n)))
        await turns()
    assert begun == [[n] for n in range(concurrent)]
    go.set()
    assert await outcomes(*calls) == list(range(concurrent + 3))
    assert begun[concurrent:] == [list(range(concurrent, concurrent + 3))]


async def test_batch_size_fn_keeps_order_and_fails_only_what_it_cannot_fit_or_measure():
    sized = serve.batch(max_batch_size=5, batch_size_fn=sum)(batch_of)
    results = await outcomes(*map(sized, [2, "x", 2, 4, 1, 9, 3]))
    assert [type(each) if isinstance(each, Exception) else each for each in results] == [
        *([2, 2], TypeError, [2, 2], [4, 1], [4, 1], RuntimeError, [3])
    ]
    assert "size of 9, which is greater than max_batch_size (5)" in str(results[5])


async def test_the_setters_apply_to_later_batches():
    batched = serve.batch(max_batch_size=9, batch_wait_timeout_s=math.inf)(batch_of)
    batched.set_max_batch_size(2)
    assert await outcomes(batched(1), batched(2)) == [[1, 2]] * 2
    batched.set_batch_wait_timeout_s(0)
    assert await batched(3) == [3]
    assert (batched._get_max_batch_size(), batched._get_batch_wait_timeout_s()) == (2, 0)
    with pytest.raises(ValueError, match="max_batch_size is 0"):
        batched.set_max_batch_size(0)


@pytest.mark.parametrize(
    ("outcome", "kind", "text"),
    [
        (KeyError("weights"), KeyError, "weights"),
        (asyncio.CancelledError(), RayServeException, "was cancelled"),
        ([1], RayServeException, "which has 3, but it gave 1"),
        (None, RayServeException, "but it gave a NoneType"),
    ],
)
async def test_a_failed_batch_fails_each_caller_and_not_the_next_batch(outcome, kind, text):
    @serve.batch
    async def predict(items):
        if "bad" not in items:
            return numpy.array(items)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    errors = await outcomes(predict("a"), predict("bad"), predict("b"))
    assert all(type(error) is kind and text in str(error) for error in errors)
    names = [frame.name for frame in traceback.extract_tb(errors[0].__traceback__)]
    assert names.count("raise_error") == 1
    assert await predict("c") == "c"


async def test_a_cancelled_call_leaves_the_queue_and_does_not_disturb_a_running_batch():
    begun, go = [], asyncio.Event()

    @serve.batch(max_batch_size=2, batch_wait_timeout_s=math.inf)
    async def held(items):
        begun.append(items)
        await go.wait()
        return items

    calls = [asyncio.create_task(held(n)) for n in range(5)]
    await turns()
    calls[0].cancel()
    calls[2].cancel()
    await turns()
    go.set()
    assert [await calls[n] for n in (1, 3, 4)] == [1, 3, 4]
    assert begun == [[0, 1], [3, 4]]
    await turns()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_generator_gives_each_caller_its_items_until_its_sentinel_or_an_error():
    ended = []

    @serve.batch
    async def count(limits):
        for n in range(4):
            if n == 2 and -1 in limits:
                raise ValueError("midway")
            yield [StopIteration if n == limit else numpy.array([n, n]) for limit in limits]
        ended.append(limits)

    streams = await outcomes(*(read(count(limit)) for limit in (0, 2, 9)))
    assert [[item[0] for item in items] for items in streams] == [[], [0, 1], [0, 1, 2, 3]]
    short, broken = await outcomes(read(count(1)), read(count(-1)))
    assert (len(short), str(broken), ended) == (1, "midway", [[0, 2, 9]])


async def test_an_endless_generator_waits_for_its_readers_and_stops_with_them(monkeypatch):
    monkeypatch.setattr(batch_queue, "_MAX_ITEMS_AHEAD", 3)
    monkeypatch.setattr(batch_queue, "_MAX_ITEMS_BEHIND", 8)
    made = []

    @serve.batch
    async def endless(items):
        for n in itertools.count():
            made.append(n)
            yield [n] * len(items)

    fast, slow = endless("fast"), endless("slow")
    assert await outcomes(anext(fast), anext(slow)) == [0, 0]
    await turns()
    assert len(made) == 4
    assert [await anext(fast) for _ in range(20)] == list(range(1, 21))
    with pytest.raises(RayServeException, match="fell 8 items behind"):
        await read(slow)
    await fast.aclose()
    later = endless("later")
    assert await anext(later) == 0
    await later.aclose()


async def test_streams_that_are_opened_together_share_a_batch_however_they_are_read():
    @serve.batch(max_batch_size=2, batch_wait_timeout_s=math.inf)
    async def partners(items):
        yield items[::-1]

    await partners("closed").aclose()
    partners("dropped")
    await turns()
    first, second = partners("a"), partners("b")
    assert await asyncio.wait_for(read(first), 30) == ["b"]
    assert await read(second) == ["a"]
    # A replica calls a method that is not async from a thread.
    opened = [await asyncio.to_thread(partners, each) for each in "cd"]
    assert await outcomes(*map(read, opened)) == [["d"], ["c"]]


async def test_a_caller_that_stops_reading_does_not_hold_up_the_next_batch(monkeypatch):
    monkeypatch.setattr(batch_queue, "_MAX_ITEMS_AHEAD", 3)

    @serve.batch
    async def count(items):
        for n in range(10):
            yield [n] * len(items)

    stalled = count("stalled")
    assert await anext(stalled) == 0
    await turns()
    assert await asyncio.wait_for(read(count("next")), 30) == list(range(10))
    assert await read(stalled) == list(range(1, 10))


async def test_a_batch_is_split_by_model():
    @serve.batch(max_batch_size=3, batch_wait_timeout_s=math.inf)
    async def predict(items):
        return [(serve.get_multiplexed_model_id(), items)] * len(items)

    async def ask(model_id, item):
        request_context.model_id.set(model_id)
        return await predict(item)

    assert await outcomes(ask("a", 1), ask("b", 2), ask("a", 3)) == [
        *(("a", [1, 3]), ("b", [2]), ("a", [1, 3]))
    ]


def test_bad_options_are_refused_where_they_are_given():
    for options, kind in [
        ({"max_batch_size": 0}, ValueError),
        ({"max_batch_size": 1.5}, TypeError),
        ({"batch_wait_timeout_s": -1}, ValueError),
        ({"batch_wait_timeout_s": "1"}, TypeError),
        ({"max_concurrent_batches": "2"}, TypeError),
        ({"batch_size_fn": 3}, TypeError),
    ]:
        with pytest.raises(kind, match=next(iter(options))):
            serve.batch(**options)
    for decorator in (serve.batch, serve.batch(max_batch_size=2)):
        with pytest.raises(TypeError, match="goes on an `async def`"):
            decorator(len)
