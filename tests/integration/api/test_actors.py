"""Tests actors on a real cluster: the order of calls, resources, lifetimes, restarts and names."""

import asyncio
import atexit
import os
import sys
import threading

import pytest

import roost
from roost import exceptions
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    free_besides_memory,
    is_all_free,
    is_gone,
    reason_of,
    until_exists,
)
from tests.support.waiting import wait_until

FAR = {"resources": {"far": 0.01}, "num_cpus": 0}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 2}, worker={"CPU": 1, "far": 1}))


@pytest.fixture
def job(cluster):
    with driving(cluster):
        wait_until(lambda: roost.available_resources().get("CPU") == 3)
        yield


@roost.remote
class Log:
    def __init__(self, *first):
        self.items = list(first)

    def add(self, item):
        self.items.append(item)
        return list(self.items)

    def call(self, function, *args):
        return function(*args)

    @roost.method(num_returns=2)
    def ends(self):
        return self.items[0], self.items[-1]

    @staticmethod
    def double(n):
        return 2 * n


def test_calls_keep_their_order_even_when_an_earlier_one_waits_for_its_input(job, tmp_path):
    log = Log.options(**FAR).remote()
    late = call.remote(lambda: until_exists(tmp_path / "go") or "late")
    calls = [log.add.remote(late), *(log.add.remote(n) for n in range(200))]
    wait_until(lambda: reason_of(calls[-1]) == "WAITING_FOR_INPUT")
    # Another caller on the same node is not held up.
    other = call.options(label_selector={"ray.io/node-group": "head"})
    assert roost.get(other.remote(lambda: roost.get(log.add.remote("other")))) == ["other"]
    (tmp_path / "go").touch()
    assert roost.get(calls[-1]) == ["other", "late", *range(200)]


def test_methods_of_every_kind(job):
    log = Log.remote(1, 2, 3)
    assert roost.get([*log.ends.remote(), log.double.remote(4)]) == [1, 3, 8]
    assert roost.get(log.__ray_ready__.remote()) is True
    with pytest.raises(ZeroDivisionError):
        roost.get(log.call.remote(divmod, 1, 0))
    assert roost.get(log.add.remote(4)) == [1, 2, 3, 4]
    with pytest.raises(TypeError, match=r"Log.add\(\): missing a required argument"):
        log.add.remote()
    with pytest.raises(AttributeError, match="no method 'nothing'"):
        log.nothing.remote()


def test_an_actor_holds_a_cpu_only_if_it_states_resources(job):
    actors = [Log.remote() for _ in range(5)]
    actors += [Log.options(resources=stated).remote() for stated in ({}, {"far": 1})]
    roost.get([actor.add.remote(1) for actor in actors])
    assert free_besides_memory() == {"CPU": 2}


def test_an_actor_takes_no_resources_until_its_arguments_are_ready(job, tmp_path):
    late = call.options(num_cpus=0).remote(lambda: until_exists(tmp_path / "go") or "late")
    log = Log.options(num_cpus=1).remote(late)
    assert "the result of call()" in roost.why(log).detail
    assert reason_of(log.add.remote(1)) == "WAITING_FOR_INPUT"
    assert is_all_free()
    (tmp_path / "go").touch()
    assert roost.get(log.add.remote(2)) == ["late", 1, 2]


def test_a_constructor_that_raises_is_final_and_shows_its_traceback(job, tmp_path):
    @roost.remote(max_restarts=5)
    class Broken:
        def __init__(self):
            with (tmp_path / "tries").open("a") as file:
                file.write("x")
            raise LookupError("no model")

    with pytest.raises(exceptions.ActorDiedError, match=r"(?s)in __init__.*LookupError: no model"):
        roost.get(Broken.remote().__ray_ready__.remote())
    assert (tmp_path / "tries").read_text() == "x"
    with pytest.raises(exceptions.ActorDiedError, match="ZeroDivisionError"):
        roost.get(Log.remote(call.remote(divmod, 1, 0)).add.remote(1))


def test_kill_fails_running_and_later_calls_and_frees_the_resources(job, tmp_path):
    log = Log.options(num_cpus=1).remote()
    pid, running = (
        roost.get(log.call.remote(os.getpid)),
        log.call.remote(until_exists, tmp_path / "x"),
    )
    roost.kill(log)
    for ref in (running, log.add.remote(1)):
        with pytest.raises(exceptions.RayActorError, match="killed"):
            roost.get(ref)
    wait_until(is_all_free)
    assert is_gone(pid)


def test_an_actor_lives_while_any_handle_or_call_does(job):
    assert roost.get(Log.remote().add.remote(1)) == [1]
    keeper, log = Log.options(**FAR).remote(), Log.remote()
    pid = roost.get(log.call.remote(os.getpid))
    keeper.add.remote(log)
    del log
    for n in range(20):
        assert roost.get(roost.get(keeper.add.remote(0))[0].add.remote(n))[-1] == n
    del keeper
    wait_until(lambda: is_gone(pid))


def test_a_handle_can_be_used_elsewhere_before_its_actor_exists(job):
    far = Caller.options(**FAR).remote()
    for n in range(10):
        used = far.call.remote(lambda log, n: roost.get(log.add.remote(n)), Log.remote(), n)
        assert roost.get(used) == [n]


def test_an_actor_outlives_the_task_that_made_it(job):
    log = roost.get(call.options(max_calls=1, **FAR).remote(lambda: Log.remote("made")))
    assert roost.get(log.add.remote(1)) == ["made", 1]


def test_restarts_start_from_the_constructor_until_they_run_out(job):
    def restarted():
        return roost.get_runtime_context().was_current_actor_reconstructed

    log = Log.options(max_restarts=2, **FAR).remote(roost.put("first"))
    assert roost.get([log.call.remote(restarted), log.add.remote(1)]) == [False, ["first", 1]]
    with pytest.raises(exceptions.ActorUnavailableError, match="exited with code 7"):
        roost.get(log.call.remote(os._exit, 7))
    assert roost.get([log.call.remote(restarted), log.add.remote(2)]) == [True, ["first", 2]]
    roost.kill(log, no_restart=False)
    assert roost.get(log.add.remote(3)) == ["first", 3]
    roost.kill(log, no_restart=False)
    with pytest.raises(exceptions.ActorDiedError):
        roost.get(log.add.remote(4))


def test_retried_calls_keep_their_order_across_a_restart(job, tmp_path):
    def crash_once():
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os._exit(1)

    log = Log.options(max_restarts=1, max_task_retries=1).remote()
    calls = [log.call.remote(crash_once), *(log.add.remote(n) for n in range(100))]
    assert roost.get(calls)[-1] == list(range(100))


def test_exit_actor_is_final_and_keeps_earlier_results(job):
    log = Log.options(max_restarts=-1, **FAR).remote()
    before, leaving = log.add.remote(1), log.call.remote(roost.actor.exit_actor)
    for ref in (leaving, log.add.remote(2)):
        with pytest.raises(exceptions.ActorDiedError, match="exit_actor"):
            roost.get(ref)
    assert roost.get(before) == [1]


def test_names(job):
    first = Log.options(name="log").remote("first")
    assert roost.get(call.remote(lambda: roost.get(roost.get_actor("log").add.remote(1))))
    with pytest.raises(ValueError, match="taken"):
        Log.options(name="log").remote()
    same = Log.options(name="log", get_if_exists=True).remote()
    assert roost.get(same.add.remote(2)) == ["first", 1, 2]
    assert roost.get(same.call.remote(lambda: roost.get_runtime_context().current_actor)) == first
    with pytest.raises(ValueError, match="no actor is named"):
        roost.get_actor("log", namespace="other")
    roost.kill(same)
    assert roost.get(Log.options(name="log").remote().add.remote(3)) == [3]


def test_a_named_actor_ends_with_its_last_handle_and_frees_its_name_at_once(job):
    for round_ in range(8):
        log = Log.options(name="log", get_if_exists=bool(round_ % 2)).remote()
        assert roost.get(log.add.remote(round_)) == [round_]
        del log
    made = Log.options(name="log", namespace="other").remote()
    found = roost.get_actor("log", namespace="other")
    del made
    assert roost.util.list_named_actors(all_namespaces=True) == [
        {"name": "log", "namespace": "other"}
    ]
    pid = roost.get(found.call.remote(os.getpid))
    del found
    wait_until(lambda: is_gone(pid))


def test_get_if_exists_never_gives_an_actor_that_another_node_has_just_let_go(job):
    def use_and_drop():
        shared = Log.options(name="shared", get_if_exists=True)
        return [roost.get(shared.remote().double.remote(n)) for n in range(15)]

    users = [call.options(**where).remote(use_and_drop) for where in ({}, FAR)]
    assert roost.get(users) == [list(range(0, 30, 2))] * 2


def test_get_if_exists_needs_no_arguments_for_an_actor_that_exists(job):
    @roost.remote
    class Box:
        def __init__(self, item):
            self.item = item

        def read(box, self):
            return box.item, self

    class Plain(Box.__ray_actor_class__):
        pass

    shared = roost.remote(Plain).options(name="box", get_if_exists=True)
    with pytest.raises(TypeError, match="item"):
        shared.remote()
    first = shared.remote(1)
    assert shared.remote() == shared.remote(threading.Lock()) == first
    assert roost.get(first.read.remote(self=2)) == (1, 2)


def test_an_actor_may_let_a_call_pass_one_that_waits_for_its_input(job, tmp_path):
    log = Log.options(allow_out_of_order_execution=True).remote()
    late = log.add.remote(call.remote(until_exists, tmp_path / "go"))
    assert roost.get(log.add.remote("early")) == ["early"]
    (tmp_path / "go").touch()
    assert roost.get(late) == ["early", None]


def test_a_method_can_see_its_actors_id_and_that_it_is_cancelled(job, tmp_path):
    def until_cancelled():
        context = roost.get_runtime_context()
        (tmp_path / "begun").touch()
        wait_until(context.is_canceled)
        (tmp_path / context.actor_id.hex()).touch()

    log = Log.remote()
    running = log.call.remote(until_cancelled)
    until_exists(tmp_path / "begun")
    roost.cancel(running)
    wait_until((tmp_path / log._actor_id.hex()).exists)


def test_max_pending_calls_counts_only_unfinished_ones(job, tmp_path):
    log = Log.options(max_pending_calls=2).remote()
    pending = [log.call.remote(until_exists, tmp_path / "go"), log.add.remote(1)]
    with pytest.raises(exceptions.PendingCallsLimitExceeded, match="2 unfinished calls"):
        log.add.remote(2)
    (tmp_path / "go").touch()
    roost.get(pending)
    assert roost.get([log.add.remote(3), log.add.remote(4)])[-1] == [1, 3, 4]


def test_only_a_detached_actor_outlives_its_job(cluster):
    with driving(cluster, namespace="shared"):
        Log.options(name="kept", lifetime="detached", max_restarts=1).remote("first")
        owned = Log.options(name="owned").remote()
        pid = roost.get(owned.call.remote(os.getpid))
    with driving(cluster, namespace="shared"):
        wait_until(lambda: is_gone(pid))
        kept = roost.get_actor("kept")
        assert roost.get(kept.call.remote(lambda: roost.get(call.remote(abs, -1)))) == 1
        roost.kill(kept, no_restart=False)
        assert roost.get(kept.add.remote(1)) == ["first", 1]
        roost.kill(kept)


def test_an_async_actor_interleaves_its_calls_and_cancels_them(job):
    @roost.remote
    class Gate:
        def __init__(self):
            self.loop, self.event = asyncio.get_running_loop(), asyncio.Event()

        async def wait(self, refs):
            await self.event.wait()
            return await refs[0]

        def open(self, _):
            self.event.set()

    gate = Gate.options(**FAR).remote()
    waiting, cancelled = (gate.wait.remote([roost.put(n)]) for n in (1, 2))
    roost.get(gate.__ray_ready__.remote())
    roost.cancel(cancelled)
    with pytest.raises(exceptions.TaskCancelledError):
        roost.get(cancelled)
    gate.open.remote(call.remote(bytes, 10**6))
    assert roost.get(waiting) == 1


def test_a_threaded_actor_runs_calls_side_by_side(job):
    @roost.remote(max_concurrency=3)
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def meet(self):
            return self.barrier.wait(30)

    meeting = Meeting.remote()
    assert sorted(roost.get([meeting.meet.remote() for _ in range(3)])) == [0, 1, 2]


def test_a_crash_reads_as_death_only_when_no_restart_is_left(job, tmp_path):
    log = Log.options(max_restarts=2, **FAR).remote()
    with pytest.raises(exceptions.ActorUnavailableError):
        roost.get(log.call.remote(os._exit, 1))
    running = log.call.remote(lambda: (tmp_path / "begun").touch() or until_exists(tmp_path / "x"))
    wait_until((tmp_path / "begun").exists)
    roost.kill(log, no_restart=False)
    with pytest.raises(exceptions.ActorUnavailableError):
        roost.get(running)
    with pytest.raises(exceptions.ActorDiedError):
        roost.get(log.call.remote(os._exit, 1))


def test_force_is_refused_for_a_call_on_any_node_and_leaves_it_running(job, tmp_path):
    running = Log.remote().call.remote(until_exists, tmp_path / "go")
    with pytest.raises(ValueError, match="force=True"):
        roost.cancel(running, force=True)
    with pytest.raises(ValueError, match="force=True"):
        roost.get(call.options(**FAR).remote(lambda r: roost.cancel(r[0], force=True), [running]))
    (tmp_path / "go").touch()
    assert roost.get(running) is None


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("end", ["drop", "terminate", "kill"])
def test_an_actor_cleans_up_unless_it_is_killed(job, tmp_path, end, concurrency):
    @roost.remote(max_concurrency=concurrency)
    class Writer:
        def __init__(self):
            self.file = (tmp_path / "written").open("w")
            atexit.register(lambda: self.file.write("atexit "))

        def __ray_shutdown__(self):
            self.file.write("shutdown ")
            raise OSError("this stops nothing")

        def __del__(self):
            self.file.write("del")

    writer = Writer.remote()
    pid = roost.get(writer.__ray_call__.remote(lambda self: os.getpid()))
    if end == "terminate":
        writer.__ray_terminate__.remote()
    elif end == "kill":
        roost.kill(writer)
    else:
        del writer
    wait_until(lambda: is_gone(pid))
    assert (tmp_path / "written").read_text() == ("" if end == "kill" else "shutdown atexit del")


def test_an_actor_that_is_cleaning_up_ends_with_its_job(cluster, tmp_path):
    @roost.remote
    class Slow:
        def __ray_shutdown__(self):
            (tmp_path / "begun").touch()
            until_exists(tmp_path / "never")

    with driving(cluster):
        pid = roost.get(Slow.remote().__ray_call__.remote(lambda self: os.getpid()))
        wait_until((tmp_path / "begun").exists)
    wait_until(lambda: is_gone(pid), 15)


def test_a_detached_actor_prints_at_its_creator_under_its_repr(job, capsys):
    @roost.remote(lifetime="detached", **FAR)
    class Shard:
        def __repr__(self):
            return "Shard 7"

    shard = Shard.remote()
    pid = roost.get(shard.__ray_call__.remote(lambda self: print("loaded") or os.getpid()))
    roost.kill(shard)
    assert f"(Shard 7 pid={pid}) loaded" in capsys.readouterr().out


def test_actors_can_be_annotated(job):
    class Plain:
        @roost.method
        def host(self):
            return roost.util.get_node_ip_address()

    @roost.remote
    def ask(actor: roost.actor.ActorProxy[Plain]) -> roost.ObjectRef[str]:
        return actor.host.remote()

    remote_class: roost.actor.ActorClass[Plain] = roost.remote(Plain)
    assert roost.actor.ActorClass[Plain].__args__ == (Plain,)
    assert roost.get(roost.get(ask.remote(remote_class.remote()))) == "127.0.0.1"


def test_a_constructors_error_is_shown_though_nobody_calls_the_actor(job, capsys):
    @roost.remote
    class Broken:
        def __init__(self):
            raise LookupError("no weights")

    _kept = Broken.remote()
    wait_until(lambda: "LookupError: no weights" in capsys.readouterr().err)


def test_an_actors_error_has_its_id_and_says_whether_the_constructor_raised(job):
    @roost.remote
    class Broken:
        def __init__(self):
            raise KeyError

    broken, crashing = Broken.remote(), Caller.remote()
    leaving = Caller.options(max_restarts=1).remote()
    for actor, ref in (
        (broken, broken.__ray_ready__.remote()),
        (crashing, crashing.call.remote(os._exit, 1)),
        (leaving, leaving.call.remote(sys.exit, 0)),
    ):
        with pytest.raises(exceptions.ActorDiedError) as caught:
            roost.get(ref, timeout=30)
        assert caught.value.actor_id == actor._actor_id.hex()
        assert caught.value.actor_init_failed == (actor is broken)


def test_a_full_concurrency_group_holds_up_only_its_own_calls(job, tmp_path):
    @roost.remote(concurrency_groups={"io": 1})
    class Threaded:
        def read(self, path):
            until_exists(path)

    @roost.remote(concurrency_groups={"io": 1})
    class Async:
        async def read(self, path):
            while not os.path.exists(path):
                await asyncio.sleep(0.01)

    for actor, path in ((Threaded.remote(), tmp_path / "a"), (Async.remote(), tmp_path / "b")):
        in_group = actor.read.options(concurrency_group="io")
        refs = [in_group.remote(path), in_group.remote(tmp_path)]
        roost.get(actor.read.remote(tmp_path), timeout=30)
        assert roost.wait(refs, timeout=0)[0] == []
        path.touch()
        roost.get(refs, timeout=30)


def test_an_async_constructor_is_awaited_before_any_call(job):
    @roost.remote
    class Late:
        async def __init__(self, divisor):
            self.value = await call.remote(lambda: 6) / divisor

        def read(self):
            return self.value

    assert roost.get(Late.remote(2).read.remote(), timeout=30) == 3
    with pytest.raises(exceptions.ActorDiedError, match="ZeroDivisionError") as caught:
        roost.get(Late.remote(0).read.remote(), timeout=30)
    assert "contextlib" not in str(caught.value)
