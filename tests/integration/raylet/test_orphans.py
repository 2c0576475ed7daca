"""Tests that tasks end with their submitter, unless someone still refers to their results."""

import itertools
import os
import signal
import time
from pathlib import Path

import pytest

import roost
from roost import exceptions
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    is_all_free,
    is_gone,
    until_exists,
)
from tests.support.joining import join_node, on
from tests.support.waiting import wait_until

# What a worker keeps between its calls.
kept = []


def keep(*things):
    kept.extend(things)
    return len(kept)


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 2}))


@pytest.fixture(autouse=True)
def job(cluster):
    with driving(cluster):
        yield


def stay(folder):
    """Leave this process's id in the folder, and run until `go` appears beside it."""
    Path(folder, str(os.getpid())).touch()
    until_exists(Path(folder).with_name("go"))
    return "finished"


@roost.remote
def count_for_ever(folder):
    Path(folder, str(os.getpid())).touch()
    for number in itertools.count():
        yield number
        time.sleep(0.01)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pids").mkdir()
    return tmp_path / "pids"


def pids(folder, count):
    wait_until(lambda: len(os.listdir(folder)) >= count)
    return list(map(int, os.listdir(folder)))


def until_all_ended(folder):
    wait_until(lambda: all(map(is_gone, pids(folder, 1))) and is_all_free())


def test_queued_running_and_dependent_tasks_end_with_a_killed_actor(folder):
    def submit():
        chain = call.remote(stay, folder)
        for _ in range(2000):
            chain = call.remote(str, chain)
        roost.get([chain, *(call.remote(stay, folder) for _ in range(20))])

    actor = Caller.remote()
    actor.call.remote(submit)
    pids(folder, 2)
    roost.kill(actor)
    until_all_ended(folder)
    assert len(os.listdir(folder)) == 2


@pytest.mark.parametrize("end", ["crash", "force"])
def test_generators_and_grandchildren_end_with_a_task(folder, end):
    def child():
        roost.get(call.remote(stay, folder))

    def parent():
        items = count_for_ever.remote(folder)
        Path(folder.with_name("parent")).write_text(str(os.getpid()))
        roost.get([call.remote(child), items.completed()])

    ref = call.options(max_retries=0).remote(parent)
    pids(folder, 2)
    if end == "crash":
        os.kill(int(folder.with_name("parent").read_text()), signal.SIGKILL)
    else:
        roost.cancel(ref, force=True, recursive=False)
    until_all_ended(folder)


def test_a_task_runs_on_while_another_process_refers_to_its_result(folder):
    actor = Caller.remote()
    first, second, last = roost.get(
        actor.call.remote(lambda: [call.options(num_cpus=0.5).remote(stay, folder) for _ in "abc"])
    )
    running = pids(folder, 3)
    del first
    roost.kill(actor)
    wait_until(lambda: sum(map(is_gone, running)) == 1)
    del second
    wait_until(lambda: sum(map(is_gone, running)) == 2)
    folder.with_name("go").touch()
    assert roost.get(last) == "finished"


def test_what_a_task_submitted_before_it_returned_outlives_its_worker(folder):
    def write_when_told():
        folder.with_name("result").write_text(stay(folder))

    def fire_and_forget():
        call.remote(write_when_told)
        return os.getpid()

    pid = roost.get(roost.remote(max_calls=1)(fire_and_forget).remote())
    wait_until(lambda: is_gone(pid) and roost.available_resources().get("CPU") == 1)
    folder.with_name("go").touch()
    wait_until(folder.with_name("result").exists)


def test_a_busy_actor_ends_with_the_only_process_that_had_its_handle(folder):
    def start():
        keep(child := Caller.options(num_cpus=1).remote())
        child.call.remote(stay, folder)

    parent = Caller.remote()
    roost.get(parent.call.remote(start))
    (pid,) = pids(folder, 1)
    roost.kill(parent)
    wait_until(lambda: is_gone(pid), timeout_s=20)


def test_a_dead_callers_messages_are_delivered_and_the_calls_it_waited_for_are_not(folder):
    def send(shared):
        shared.call.remote(keep, "message")
        roost.wait([awaited := shared.call.remote(keep, "awaited", "too")], timeout=0)
        keep(awaited, call.remote(stay, folder))

    shared, caller = Caller.remote(), Caller.remote()
    busy = shared.call.remote(stay, folder)
    (shared_pid,) = pids(folder, 1)
    roost.get(caller.call.remote(send, shared))
    (task_pid,) = set(pids(folder, 2)) - {shared_pid}
    roost.kill(caller)
    wait_until(lambda: is_gone(task_pid))
    folder.with_name("go").touch()
    assert roost.get([busy, shared.call.remote(keep)]) == ["finished", 1]


def test_tasks_and_a_shared_actors_generator_end_with_their_submitters_node(
    cluster, sandbox, folder
):
    @roost.remote
    class Counter:
        def count(self):
            yield from count_for_ever._function(folder.parent)

        def ping(self):
            return "free"

    def parent(counter):
        items = counter.count.remote()
        next(items)
        roost.get(call.options(**here).remote(stay, folder))

    here = {"resources": {"node:__internal_head__": 0.001}}
    node, counter = join_node(cluster, sandbox), Counter.options(**here).remote()
    ref = call.options(**on(node), max_retries=0).remote(parent, counter)
    (pid,) = pids(folder, 1)
    node.kill()
    with pytest.raises((exceptions.NodeDiedError, exceptions.WorkerCrashedError)):
        roost.get(ref)
    wait_until(lambda: is_gone(pid))
    assert roost.get(counter.ping.remote(), timeout=30) == "free"
