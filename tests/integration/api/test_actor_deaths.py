"""Tests that a dead actor's name is free, and that its record has the first cause of death."""

import contextlib
import os
import signal
import threading

import pytest

import roost
from roost.exceptions import ActorDiedError, ActorUnavailableError
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support.driving import Caller, cluster_of, driving, is_gone, until_exists
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 2}))


@pytest.fixture
def job(cluster):
    with driving(cluster):
        yield


@contextlib.contextmanager
def gcs_paused(cluster):
    processes = [each for each in cluster.processes() if "roost_gcs" in each.cmdline()]
    assert processes
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.mark.parametrize("end", [(os._exit, 1), (roost.actor.exit_actor,)])
def test_the_name_is_free_once_a_caller_has_heard_of_the_death(job, end):
    for _ in range(10):
        actor = Caller.options(name="one").remote()
        with pytest.raises(ActorDiedError):
            roost.get(actor.call.remote(*end))
        with pytest.raises(ValueError, match="no actor is named"):
            roost.get_actor("one")


@pytest.mark.parametrize(("restarts", "error"), [(0, ActorDiedError), (1, ActorUnavailableError)])
def test_a_caller_hears_of_a_crash_only_when_it_is_recorded(cluster, job, restarts, error):
    actor = Caller.options(max_restarts=restarts).remote()
    pid = roost.get(actor.call.remote(os.getpid))
    with gcs_paused(cluster):
        crash = actor.call.remote(os._exit, 7)
        wait_until(lambda: is_gone(pid))
        assert roost.wait([crash], timeout=0.3)[0] == []
    with pytest.raises(error, match="exited with code 7"):
        roost.get(crash)


def test_a_crash_is_recorded_whatever_else_ends_the_actor_at_that_moment(cluster):
    def crashed(**options):
        actor = Caller.options(num_cpus=0, **options).remote()
        ids.append(actor._actor_id.hex())
        os.kill(roost.get(actor.call.remote(os.getpid)), signal.SIGKILL)
        return actor

    ids = []
    with driving(cluster):
        roost.kill(crashed())
        roost.kill(crashed(max_restarts=0), no_restart=False)
        crashed()
        group = roost.util.placement_group([{"CPU": 1}])
        _kept = crashed(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
        roost.util.remove_placement_group(group)
        sound = Caller.remote()
        roost.get(sound.call.remote(int))
        roost.kill(sound)
        _kept_too = crashed()

    def details():
        actors = {each["id"]: each for each in cluster.json("status", "--all")["actors"]}
        return [actors[key]["detail"] for key in (*ids, sound._actor_id.hex())]

    wait_until(lambda: all("SIGKILL" in detail for detail in details()[:-1]))
    assert details()[-1] == "it was killed by kill()"
    assert "SIGKILL" in cluster.roost("history", ids[0]).stdout


def test_kill_with_restart_reaches_a_constructor_that_is_stuck(job, tmp_path):
    @roost.remote
    class Stuck:
        def __init__(self, path):
            if not path.exists():
                path.touch()
                threading.Event().wait()

    lucky = Stuck.options(max_restarts=1).remote(tmp_path / "lucky")
    doomed = Stuck.remote(tmp_path / "doomed")
    unplaced = Stuck.options(resources={"none": 1}).remote(tmp_path)
    first, *others = [actor.__ray_ready__.remote() for actor in (lucky, doomed, unplaced)]
    until_exists(tmp_path / "lucky")
    until_exists(tmp_path / "doomed")
    for actor in (lucky, doomed, unplaced):
        roost.kill(actor, no_restart=False)
    assert roost.get(first, timeout=30)
    for ref in others:
        with pytest.raises(ActorDiedError, match="no_restart=False"):
            roost.get(ref, timeout=30)


def test_calls_keep_their_order_across_retried_exceptions_and_other_callers_pass(job):
    @roost.remote(max_task_retries=-1)
    class Log:
        def __init__(self):
            self.items = []

        @roost.method(retry_exceptions=True)
        def add_after(self, needed, item):
            self.items.index(needed)
            self.items.append(item)

        def add(self, item):
            self.items.append(item)
            return self.items

    log = Log.remote()
    log.add_after.remote("other", 0)
    log.add_after.remote(0, 1)
    last = log.add.remote(2)
    other = Caller.remote().call.remote(lambda: roost.get(log.add.remote("other")))
    assert roost.get([other, last], timeout=30) == [["other"], ["other", 0, 1, 2]]
