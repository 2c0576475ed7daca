"""Tests that every call ends, whatever the user's code does to the worker that runs it."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import roost
from roost.actor import exit_actor
from roost.exceptions import ActorDiedError, RayError, RayTaskError
from roost.util import ActorPool
from roost.util.queue import Queue
from tests.support.driving import Caller, call, cluster_of, driving, is_gone, until_exists
from tests.support.waiting import wait_until

FAR = {"resources": {"far": 0.01}, "num_cpus": 0}


@pytest.fixture(scope="module", autouse=True)
def job(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 2}, worker={"CPU": 0, "far": 1}))
    with driving(cluster):
        yield


@roost.remote
class Async:
    async def call(self, function, *args):
        result = function(*args)
        return await result if asyncio.iscoroutine(result) else result


@pytest.fixture(params=["plain", "threaded", "async"])
def actor(request):
    if request.param == "async":
        return Async.options(max_restarts=1).remote()
    return Caller.options(max_restarts=1, max_concurrency=1 + (request.param != "plain")).remote()


def get(refs):
    return roost.get(refs, timeout=25)


def assert_has_exited(actor, ref):
    with pytest.raises(ActorDiedError, match="exit_actor"):
        get(ref)
    with pytest.raises(ActorDiedError, match="exit_actor"):
        get(actor.call.remote(int))


def test_exit_actor_in_another_thread_ends_an_actor_that_is_busy(actor):
    def exit_and_block():
        ThreadPoolExecutor().submit(exit_actor)
        threading.Event().wait()

    assert_has_exited(actor, actor.call.remote(exit_and_block))


def test_exit_actor_in_another_thread_unwinds_it_and_then_cleans_up(tmp_path):
    @roost.remote
    class Watched:
        def __init__(self):
            self.steps = []
            threading.excepthook = lambda _: self.steps.append("traceback")
            threading.Thread(target=self.watch).start()

        def watch(self):
            try:
                exit_actor()
            finally:
                self.steps.append("unwound")

        def __ray_shutdown__(self):
            (tmp_path / "-".join([*self.steps, threading.current_thread().name])).touch()

    _kept = Watched.remote()
    wait_until((tmp_path / "unwound-MainThread").exists)


def test_exit_actor_counts_even_if_it_is_caught(actor):
    def swallow():
        with contextlib.suppress(BaseException):
            exit_actor()

    assert_has_exited(actor, actor.call.remote(swallow))


def test_exit_actor_ends_an_actor_whose_call_catches_it_and_never_returns():
    def swallow():
        with contextlib.suppress(BaseException):
            exit_actor()

    def swallow_and_block():
        swallow()
        threading.Event().wait()

    async def swallow_and_wait():
        asyncio.get_running_loop().call_soon(swallow)
        await asyncio.Event().wait()

    actors = {Caller.remote(): swallow_and_block, Async.remote(): swallow_and_wait}
    for actor, ref in [(actor, actor.call.remote(work)) for actor, work in actors.items()]:
        assert_has_exited(actor, ref)


@pytest.mark.parametrize("where", ["task", "callback", "executor"])
def test_exit_actor_ends_an_async_actor_from_anywhere(where):
    async def child():
        exit_actor()

    async def start_and_wait():
        loop = asyncio.get_running_loop()
        _kept = {
            "task": lambda: loop.create_task(child()),
            "callback": lambda: loop.call_soon(exit_actor),
            "executor": lambda: loop.run_in_executor(None, exit_actor),
        }[where]()
        await asyncio.Event().wait()

    actor = Async.options(max_restarts=1).remote()
    assert_has_exited(actor, actor.call.remote(start_and_wait))


def test_a_child_task_that_exits_crashes_its_actor_and_one_that_is_interrupted_does_not():
    async def in_child(error):
        async def child():
            raise error

        await asyncio.create_task(child())

    actor = Async.remote()
    with pytest.raises(RayTaskError, match="KeyboardInterrupt"):
        get(actor.call.remote(in_child, KeyboardInterrupt()))
    with pytest.raises(ActorDiedError, match="exited with code 2"):
        get(actor.call.remote(in_child, SystemExit(2)))


@pytest.mark.parametrize("harm", ["fill", "shut down", "stop", "task factory"])
def test_an_async_actor_needs_nothing_of_its_loop_that_the_user_can_spoil(harm):
    def spoil():
        loop, executor = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        loop.set_default_executor(executor)
        {
            "fill": lambda: executor.submit(threading.Event().wait),
            "shut down": executor.shutdown,
            "stop": loop.stop,
            "task factory": lambda: loop.set_task_factory(lambda *_: 1 / 0),
        }[harm]()

    actor = Async.options(**FAR).remote()
    get(actor.call.remote(spoil))
    assert get(actor.call.remote(len, roost.put(bytes(10**6)))) == 10**6


def test_calls_end_when_all_the_loops_tasks_are_cancelled(tmp_path):
    def cancel_others():
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    actor = Async.remote()
    get(actor.call.remote(int))
    # This call blocks the loop while the others queue up, so the first of them runs before the rest
    # have begun.
    actor.call.remote(until_exists, tmp_path / "go")
    refs = [actor.call.remote(cancel_others) for _ in range(50)]
    (tmp_path / "go").touch()
    assert roost.wait(refs, num_returns=len(refs), timeout=25)[1] == []


@pytest.mark.parametrize("kind", [KeyboardInterrupt, asyncio.CancelledError, StopIteration])
def test_pickling_that_raises_anything_fails_only_its_call(actor, kind):
    def throw(*_):
        raise kind

    class Unsendable:
        __reduce__ = throw

    class Unloadable:
        __setstate__ = throw

        def __init__(self):
            self.padding = bytes(10**6)

    far_input = call.options(**FAR).remote(Unloadable)
    for ref in (actor.call.remote(Unsendable), actor.call.remote(id, far_input)):
        with pytest.raises(RayTaskError, match=kind.__name__):
            get(ref)
    assert get(actor.call.remote(abs, -1)) == 1


def test_a_call_ends_whatever_it_does_to_the_standard_streams(actor):
    def spoil():
        sys.stderr.close()
        del sys.stdout

    get(actor.call.remote(spoil))
    with pytest.raises(ZeroDivisionError):
        get(actor.call.remote(divmod, 1, 0))
    with pytest.raises(roost.exceptions.RayActorError, match="exited with code 1"):
        get(actor.call.remote(sys.exit, "no config"))


@pytest.mark.parametrize(("then", "exit_code"), [(int, 0), (sys.exit, 0), (lambda: 1 / 0, 1)])
def test_a_forked_child_that_returns_into_the_worker_exits(actor, then, exit_code):
    def fork():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return then()

    assert get([actor.call.remote(fork), call.remote(fork)]) == [exit_code] * 2


def test_a_multiprocessing_child_of_a_call_exits_cleanly(actor):
    def fork():
        child = multiprocessing.get_context("fork").Process()
        child.start()
        child.join()
        return child.exitcode

    assert get(actor.call.remote(fork)) == 0


def test_a_child_that_is_forked_in_a_callback_does_not_go_on_with_the_loop():
    async def fork():
        loop = asyncio.get_running_loop()
        forked = loop.create_future()
        loop.call_soon(lambda: (pid := os.fork()) and forked.set_result(pid))
        return os.waitpid(await forked, 0)[1]

    assert get(Async.remote().call.remote(fork)) == 0


def test_a_signal_handler_that_exits_an_idle_actor_is_no_crash():
    def handle_sigterm():
        signal.signal(signal.SIGTERM, lambda *_: exit_actor())
        return os.getpid()

    actor = Caller.options(max_restarts=1).remote()
    os.kill(pid := get(actor.call.remote(handle_sigterm)), signal.SIGTERM)
    wait_until(lambda: is_gone(pid))
    assert_has_exited(actor, actor.call.remote(int))


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_actor_whose_special_methods_raise_still_starts_and_exits(concurrency):
    @roost.remote(max_concurrency=concurrency)
    class Prickly:
        def __repr__(self):
            sys.exit(3)

        def __getattr__(self, name):
            raise KeyError(name)

        def __del__(self):
            raise KeyboardInterrupt

        def call(self, function):
            return function()

    actor = Prickly.remote()
    assert_has_exited(actor, actor.call.remote(exit_actor))


def test_a_constructors_error_that_cannot_be_described_is_reported():
    class Proxy(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    @roost.remote
    class Broken:
        async def __init__(self):
            sys.stderr.close()
            raise Proxy("no model")

    with pytest.raises(ActorDiedError, match="Proxy: no model"):
        get(Broken.remote().__ray_ready__.remote())


def test_a_future_ends_with_an_error_whose_every_attribute_raises():
    class Opaque(Exception):
        def __getattribute__(self, name):
            raise KeyError(name)

    def throw():
        raise Opaque

    assert issubclass(type(call.remote(throw).future().exception(25)), Opaque)


def test_the_escapes_in_a_name_are_spelled_out_in_errors_and_reasons():
    name = "red\x1b[31m"
    named = call.options(name=name, max_retries=0)
    crashed = named.remote(os._exit, 1)
    for ref in (named.remote(divmod, 1, 0), crashed, named.remote(id, crashed)):
        with pytest.raises(RayError) as caught:
            get(ref)
        assert str(caught.value).startswith(r"red\x1b[31m()")
        assert name not in str(caught.value)
    for ref in (named.options(num_returns=2).remote(int)[0], named.remote(threading.Lock)):
        with pytest.raises(RayError) as caught:
            get(ref)
        assert name not in str(caught.value)
    waiting = call.options(resources={name: 1}).remote(int)
    wait_until(lambda: r"red\x1b[31m" in str(roost.why(waiting)))
    roost.cancel(waiting)


def test_an_async_generator_task_does_not_wait_for_its_executor():
    @roost.remote(max_calls=1)
    async def items():
        asyncio.get_running_loop().run_in_executor(None, threading.Event().wait)
        yield 1

    assert get(items.remote().completed()) is None


def run(actor, work):
    return actor.call.remote(*work)


@pytest.mark.parametrize("take", [ActorPool.get_next, ActorPool.get_next_unordered])
def test_a_pool_that_has_lost_its_last_actor_reports_each_queued_item(take):
    pool, outcomes = ActorPool([Caller.remote()]), []
    for work in ((abs, -1), (id, threading.Lock()), (abs, -2), (os._exit, 1), (abs, 3), (abs, 4)):
        pool.submit(run, work)
    while pool.has_next():
        try:
            outcomes.append(take(pool, timeout=25))
        except (TypeError, ActorDiedError) as error:
            outcomes.append(type(error))
    assert outcomes == [1, TypeError, 2, *[ActorDiedError] * 3]
    with pytest.raises(ActorDiedError):
        list(pool.map(run, [(abs, 5)]))


def test_map_on_a_pool_with_no_actor_raises():
    with pytest.raises(RuntimeError, match="no actor for 2 items"):
        list(ActorPool([]).map_unordered(run, [(abs, 1), (abs, 2)]))


async def test_a_queue_serves_any_number_of_waiters_and_tells_them_of_its_death():
    queue = Queue()
    first, *rest = [asyncio.ensure_future(queue.get_async()) for _ in range(1100)]
    await asyncio.sleep(0)
    first.cancel()
    await asyncio.wait([first])
    assert queue.empty()
    await queue.put_async("item")
    assert await rest[0] == "item"
    roost.kill(queue.actor)
    errors = await asyncio.gather(*rest[1:], return_exceptions=True)
    assert {type(error) for error in errors} == {ActorDiedError}
