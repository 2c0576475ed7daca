"""Tests that preemptible work which ignores its warning is stopped, and starts again."""

import roost
from tests.support.driving import Caller, call, cluster_of, driving, script, until_exists
from tests.support.waiting import wait_until

FILE = cluster_of({"CPU": 2}) | {"preemption": {"grace_s": 0.1, "min_runtime_s": 0}}


def blocks_once(path):
    if not path.exists():
        path.touch()
        until_exists(path.with_name("never"))
    return "again"


def test_work_that_stays_is_stopped_at_the_deadline(start_cluster, tmp_path):
    paths = tmp_path / "task", tmp_path / "call"
    with driving(start_cluster(FILE), preemptible=True):
        actor = Caller.options(num_cpus=1).remote()
        kept = actor.call.remote(bytes, 10**6)
        task = call.options(num_cpus=1, max_retries=0).remote(blocks_once, paths[0])
        running = actor.call.remote(blocks_once, paths[1])
        wait_until(lambda: all(path.exists() for path in paths))
        urgent = Caller.options(num_cpus=2, priority=1, preemptible=False).remote()
        roost.get(urgent.call.remote(int))
        assert len(roost.get(kept)) == 10**6
        roost.kill(urgent)
        assert roost.get([task, running]) == ["again"] * 2


def test_a_command_that_stays_is_killed_with_no_second_warning(start_cluster, tmp_path):
    cluster, path = start_cluster(FILE), tmp_path / "signals"
    source = f"""
        import signal, time

        file = open({str(path)!r}, "a", buffering=1)
        signal.signal(signal.SIGTERM, lambda *_: print("warned", file=file))
        print("began", file=file)
        time.sleep(3600)
    """
    command = script(cluster, source)
    done = cluster.roost("submit", "--detach", "--preemptible", "--cpu", "1", "--", *command)
    assert done.returncode == 0, done.stderr
    wait_until(lambda: path.exists() and path.read_text())
    with driving(cluster):
        urgent = Caller.options(num_cpus=2, priority=1).remote()
        roost.get(urgent.call.remote(int))
        assert path.read_text().count("warned") <= 1
