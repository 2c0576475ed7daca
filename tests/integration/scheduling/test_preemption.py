"""Tests that real tasks, actors, groups and jobs see a warning, stop, and start again."""

import asyncio
import contextlib
import time
from pathlib import Path

import roost
from roost.util import placement_group, remove_placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support.driving import Caller, cluster_of, driving, reason_of, script, until_exists
from tests.support.waiting import wait_until

FILE = cluster_of({"CPU": 5})


def note(path, word):
    with Path(path).open("a") as file:
        file.write(f"{word}\n")


def notes(path):
    return path.read_text().split() if path.exists() else []


def until_warned():
    while not roost.get_runtime_context().is_preempted():
        time.sleep(0.01)


@roost.remote(num_cpus=0.5, max_retries=0)
def leaving_task(path):
    if notes(path):
        return notes(path)
    note(path, "began")
    until_warned()
    note(path, "saved")
    return roost.get_runtime_context().give_way()


@roost.remote(num_cpus=0.5)
class Saver:
    """Notes each start and each shutdown."""

    def __init__(self, path):
        self.path = path
        note(path, "start")

    def until_warned(self):
        note(self.path, "call")
        until_warned()
        return "first"

    def starts(self):
        return notes(self.path).count("start")

    def __ray_shutdown__(self):
        note(self.path, "shutdown")


@roost.remote(num_cpus=0.5)
class AsyncSaver:
    """Has a call that gives way."""

    def __init__(self, path):
        self.path = path
        note(path, "start")

    async def work(self):
        context = roost.get_runtime_context()
        while notes(self.path).count("start") == 1:
            context.give_way()
            await asyncio.sleep(0.01)
        return "again"


@roost.remote(num_cpus=0, preemptible=False)
def unwilling_child(path):
    note(path, "began")
    until_exists(path.with_name("end"))
    note(path, "ended")


@roost.remote(num_cpus=0.5)
def leaving_parent(path):
    if not notes(path):
        unwilling_child.remote(path)
        until_warned()
        roost.get_runtime_context().give_way()


@contextlib.contextmanager
def urgent_work():
    """Have an actor of a higher priority take the whole cluster for the block."""
    urgent = Caller.options(num_cpus=5, priority=1, preemptible=False).remote()
    roost.get(urgent.call.remote(int))
    yield
    roost.kill(urgent)


def test_work_that_leaves_early_loses_nothing(start_cluster, tmp_path):
    cluster = start_cluster(FILE | {"preemption": {"grace_s": 3600, "min_runtime_s": 0}})
    task, plain, threaded, member, coroutine, job, child = (tmp_path / name for name in "abcdefg")
    source = f"""
        import pathlib, time

        path = pathlib.Path({str(job)!r})
        if not path.exists():
            path.write_text("began")
            time.sleep(3600)
        path.write_text("again")
    """
    command = script(cluster, source)
    done = cluster.roost("submit", "--detach", "--preemptible", "--cpu", "0.5", "--", *command)
    assert done.returncode == 0, done.stderr
    with driving(cluster, preemptible=True):
        group = placement_group([{"CPU": 0.5}] * 2)
        inside = PlacementGroupSchedulingStrategy(group)
        savers = {
            plain: Saver.remote(plain),
            threaded: Saver.options(max_concurrency=2).remote(threaded),
            member: Saver.options(scheduling_strategy=inside).remote(member),
        }
        running = [each.until_warned.remote() for each in savers.values()]
        queued = savers[plain].starts.remote()
        async_saver = AsyncSaver.remote(coroutine)
        repeated, result = async_saver.work.remote(), leaving_task.remote(task)
        parent = leaving_parent.remote(child)
        wait_until(lambda: all(map(notes, (task, coroutine, job, child))))
        wait_until(lambda: all("call" in notes(path) for path in savers))
        with urgent_work():
            assert roost.get(running) == ["first"] * 3
            wait_until(lambda: reason_of(savers[plain]) == "GAVE_WAY")
            later = [each.starts.remote() for each in savers.values()]
        assert roost.get([queued, *later]) == [2] * 4
        assert roost.get([result, repeated]) == [["began", "saved"], "again"]
        assert all(notes(path) == ["start", "call", "shutdown", "start"] for path in savers)
        wait_until(lambda: notes(job) == ["again"])
        roost.get(parent)
        child.with_name("end").touch()
        wait_until(lambda: notes(child) == ["began", "ended"])
        remove_placement_group(group)
