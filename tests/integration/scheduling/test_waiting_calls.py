"""Tests that Python and the cluster give one reason for each wait that the scheduler never sees."""

import asyncio
import os
import signal
import threading

import pytest

import roost
from tests.support.control_client import Control
from tests.support.driving import Caller, call, cluster_of, driving, until_exists
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 2, "near": 1}, worker={"CPU": 1, "far": 1}))


@pytest.fixture
def listed(cluster):
    """Give a function that returns what `Why` lists for a query, or else what the status does."""
    control = Control(cluster.address, cluster.token)
    with driving(cluster, log_to_driver=False), control.channel:
        yield lambda query="": (control.Why(id=query) if query else control.GetStatus()).waiting


def agreed(listed, demand, name, reason):
    """Wait until both interfaces give this reason in the same words, and return the entry."""

    def found():
        told = roost.why(demand)
        said = told and (name, reason, told.outlook, told.detail, told.fix)
        same = (e for e in listed() if (e.name, e.reason, e.outlook, e.detail, e.fix) == said)
        return told and told.reason == reason and next(same, None)

    return wait_until(found)


far = {"num_cpus": 0, "resources": {"far": 0.01}}


@roost.remote(num_cpus=0)
class Source:
    def ping(self):
        return 1

    def items(self):
        yield from range(10)


def paused_items(source):
    next(stream := source.items.options(_generator_backpressure_num_objects=1).remote())
    return stream


def test_a_call_names_the_call_ahead_and_passes_that_on_to_its_dependents(listed, tmp_path):
    actor = Caller.options(name="worker", **far).remote()
    first = actor.call.options(name="slow").remote(until_exists, tmp_path / "go")
    behind = [actor.call.options(name="quick").remote(int) for _ in range(3)]
    dependent = call.options(name="sum").remote(abs, behind[0])
    entry = agreed(listed, behind[2], "quick", "BEHIND_CALL")
    assert entry.detail == "It is behind slow(), as actor worker runs one call at a time."
    assert wait_until(lambda: [(e.name, e.count) for e in listed("worker")] == [("quick", 3)])
    assert "BEHIND_CALL" in agreed(listed, dependent, "sum", "WAITING_FOR_INPUT").detail
    assert [entry.name for entry in listed("sum")] == ["sum"]
    assert roost.why(first) is None
    (tmp_path / "go").touch()
    roost.get([dependent, *behind])
    wait_until(lambda: not listed())


def test_only_the_calls_past_their_groups_limit_wait(listed):
    @roost.remote(num_cpus=0, max_concurrency=2, concurrency_groups={"io": 1})
    class Server:
        async def serve(self):
            await asyncio.Event().wait()

        @roost.method(concurrency_group="io")
        async def read(self):
            await asyncio.Event().wait()

    server = Server.remote()
    served, read = [server.serve.remote() for _ in range(3)], server.read.remote()
    entry = agreed(listed, served[2], "Server.serve", "BEHIND_CALL")
    assert (entry.count, "2 calls at a time" in entry.detail) == (1, True)
    assert [roost.why(each) for each in (*served[:2], read)] == [None] * 3
    assert [entry.name for entry in listed("serve")] == ["Server.serve"]


def test_an_actor_that_is_not_running_is_found_by_its_class_and_its_methods(listed):
    actor = Source.options(name="feed", num_gpus=1).remote()
    agreed(listed, actor.ping.remote(), "feed", "NO_NODE_TYPE")
    for query in ("feed", "Source", "Source.ping"):
        assert [entry.name for entry in listed(query)] == ["feed"]


def test_a_call_behind_a_paused_generator_says_to_read_it(listed):
    stream = paused_items(source := Source.options(**far).remote())
    behind = source.ping.remote()
    wait_until(lambda: "paused" in agreed(listed, behind, "Source.ping", "BEHIND_CALL").detail)
    list(stream)
    assert roost.get(behind) == 1


def test_a_call_behind_one_that_waits_for_impossible_work_is_stuck(listed):
    actor = Caller.options(num_cpus=0).remote()
    actor.call.remote(lambda: roost.get(call.options(name="huge", num_gpus=9).remote(int)))
    behind = actor.call.options(name="next").remote(int)
    wait_until(lambda: agreed(listed, behind, "next", "BEHIND_CALL").outlook == "stuck")
    assert "task huge, whose reason is NO_NODE_TYPE" in roost.why(behind).detail


def test_a_constructor_names_the_argument_that_it_lacks(listed):
    @roost.remote
    class Model:
        def __init__(self, weights):
            pass

    model = Model.remote(call.options(name="load", num_gpus=9).remote(int))
    entry = agreed(listed, model, "Model", "WAITING_FOR_INPUT")
    assert (entry.kind, entry.outlook, "load()" in entry.detail) == ("actor", "never", True)
    assert len(listed("Model")) == 1


def get_own_call():
    return roost.get(roost.get_runtime_context().current_actor.call.remote(int))


def test_each_kind_of_cycle_is_a_deadlock(listed, cluster):
    @roost.remote(num_cpus=0)
    class Eager:
        def __init__(self):
            get_own_call()

        def call(self, function):
            pass

    @roost.remote(num_cpus=0)
    class Blocking:
        async def call(self, function):
            return function()

    def read_late(source):
        stream = paused_items(source)
        return roost.get(source.ping.remote()), stream

    def wait_for_itself(box):
        (own,) = wait_until(lambda: roost.get(box.call.remote(getattr, os, "handed", None)))
        return roost.get(own)

    method = Caller.options(**far).remote().call.options(name="method").remote(get_own_call)
    constructor, on_a_loop = Eager.remote(), Blocking.remote().call.remote(get_own_call)
    reader = call.options(name="reader", **far).remote(read_late, Source.remote())
    box = Caller.options(num_cpus=0).remote()
    task = call.options(name="task", num_cpus=0).remote(wait_for_itself, box)
    box.call.remote(setattr, os, "handed", [task])

    assert "max_concurrency" in agreed(listed, method, "method", "DEADLOCK").fix
    assert "constructor of actor Eager" in agreed(listed, constructor, "Eager", "DEADLOCK").detail
    agreed(listed, on_a_loop, "Blocking.call", "DEADLOCK")
    assert agreed(listed, reader, "reader", "DEADLOCK").detail == (
        "reader() waits with no timeout for Source.items(), which is paused until its items are "
        "read by reader()"
    )
    agreed(listed, task, "task", "DEADLOCK")
    for asked in ((), ("--at", "0s")):
        shown = cluster.json("why", "method", *asked)["waiting"]
        assert [(each["kind"], each["reason"]) for each in shown] == [("task", "DEADLOCK")]


@pytest.mark.parametrize("way", ["thread", "async"])
def test_a_cycle_that_something_could_still_end_is_named_as_likely(listed, way):
    @roost.remote(num_cpus=0, max_concurrency=1)
    class Awaiting:
        async def call(self, _):
            await roost.get_runtime_context().current_actor.call.remote(int)

    def beside_a_thread():
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        get_own_call()

    actor = (Caller.options(num_cpus=0) if way == "thread" else Awaiting).remote()
    actor.call.remote(beside_a_thread)
    (entry,) = wait_until(lambda: [each for each in listed() if "a deadlock" in each.detail])
    assert (entry.reason, entry.outlook) == ("BEHIND_CALL", "queued")


def test_functions_that_share_a_backlog_are_listed_under_their_own_names(listed):
    names = ["train", "evaluate"] * 30 + ["report"]
    refs = [call.options(name=name, num_gpus=9).remote(int) for name in names]
    expected = {"train": 30, "evaluate": 30, "report": 1}
    wait_until(lambda: {each.name: each.count for each in listed()} == expected)
    agreed(listed, refs[-1], "report", "NO_NODE_TYPE")
    assert [(each.name, each.count) for each in listed("evaluate")] == [("evaluate", 30)]


def crash_unless(path):
    if not path.exists():
        os.kill(os.getpid(), signal.SIGUSR1)


@pytest.mark.parametrize("kind", ["constructor", "method", "task"])
def test_a_crash_loop_is_named_with_its_cause_and_ends_once_that_is_mended(listed, tmp_path, kind):
    @roost.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
    class Fragile:
        def __init__(self):
            if kind == "constructor":
                crash_unless(tmp_path / "mended")

        def work(self):
            crash_unless(tmp_path / "mended")

    if kind == "task":
        ref = call.options(name="Fragile", max_retries=-1).remote(crash_unless, tmp_path / "mended")
    else:
        ref = Fragile.remote().work.remote()
    entry = agreed(listed, ref, "Fragile", "CRASH_LOOP")
    assert (entry.outlook, "SIGUSR1" in entry.detail) == ("stuck", True)
    (tmp_path / "mended").touch()
    assert roost.get(ref, timeout=30) is None
    wait_until(lambda: not listed())


def test_a_call_that_is_retried_for_ever_is_a_crash_loop_and_keeps_its_place(listed, tmp_path):
    actor, mended = Caller.remote(), tmp_path / "mended"
    options = {"name": "read", "max_task_retries": -1, "retry_exceptions": True}
    reading = actor.call.options(**options).remote(mended.read_text)
    behind = actor.call.options(name="remove").remote(mended.unlink)
    assert "retry_exceptions" in agreed(listed, reading, "read", "CRASH_LOOP").detail
    agreed(listed, behind, "remove", "BEHIND_CALL")
    mended.touch()
    assert roost.get([reading, behind], timeout=30) == ["", None]


def test_a_call_that_crashes_an_actor_which_answers_others_is_a_crash_loop(listed):
    @roost.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
    class Fragile:
        async def ping(self):
            pass

        async def work(self, me):
            await me.ping.remote()
            os.kill(os.getpid(), signal.SIGUSR1)

    actor = Fragile.remote()
    work = actor.work.remote(actor)
    assert "SIGUSR1" in agreed(listed, work, "Fragile.work", "CRASH_LOOP").detail
    roost.kill(actor)
    with pytest.raises(roost.exceptions.ActorDiedError):
        roost.get(work, timeout=30)
