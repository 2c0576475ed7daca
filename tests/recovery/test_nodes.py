"""Tests nodes that join by hand, leave, stall and die, under work that is running."""

import functools
import os
import signal
import subprocess
import sys

import psutil
import pytest

import roost
from roost import exceptions
from roost.util import placement_group, placement_group_table
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    is_gone,
    node_id,
    until_exists,
)
from tests.support.joining import alive, join_node, on, raylet_command
from tests.support.waiting import wait_until

LARGE = 10**6


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 0}))


@pytest.fixture
def join(cluster, sandbox):
    with driving(cluster):
        wait_until(lambda: len(alive()) == 1)
        yield functools.partial(join_node, cluster, sandbox)


def start_children():
    stray = subprocess.Popen(
        ["sh", "-c", "sleep 600 & echo $!"], stdout=subprocess.PIPE, start_new_session=True
    )
    return os.getpid(), subprocess.Popen(["sleep", "600"]).pid, int(stray.stdout.readline())


def test_a_raylet_with_the_wrong_token_or_a_bad_flag_does_not_join(cluster, sandbox):
    before = len(cluster.status()["nodes"])
    for flags, token, code, message in (
        ((), "wrong", 1, "refused the token"),
        (("--port", cluster.address.rpartition(":")[2]), cluster.token, 1, "cannot listen on"),
        (("--instance-id", "nobody"), cluster.token, 1, "does not expect instance nobody"),
        (("--num-cpus", "-1"), cluster.token, 2, "--num-cpus cannot be negative"),
    ):
        done = sandbox.run(*raylet_command(cluster, *flags), env={"ROOST_TOKEN": token})
        assert (done.returncode, message in done.stderr) == (code, True), done.stderr
        assert "Traceback" not in done.stderr
    # With Redis's URL at hand, only the GCS can tell that the token is wrong.
    done = cluster.run(sys.executable, "-m", "roost_raylet", env={"ROOST_TOKEN": "wrong"})
    assert "refused the token" in done.stderr
    assert len(cluster.status()["nodes"]) == before
    assert not list(sandbox.temporary.iterdir())


def test_when_a_raylet_is_killed_its_processes_end_and_its_work_moves(join, sandbox, tmp_path):
    doomed = join()
    running = call.options(num_cpus=0.5).remote(lambda: until_exists(tmp_path / "go") or node_id())
    once = call.options(max_retries=0, num_cpus=0.5).remote(until_exists, tmp_path / "go")
    fixed, moving = Caller.remote(), Caller.options(max_restarts=1, max_task_retries=1).remote()
    pids = roost.get(fixed.call.remote(start_children))
    roost.get(moving.call.remote(int))
    wait_until(lambda: not (roost.why(running) or roost.why(once)))
    survivor = join()
    group = placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD")
    assert group.wait(30)
    before = placement_group_table(group)["bundles_to_node_id"]

    doomed.kill()
    wait_until(lambda: all(map(is_gone, pids)))
    (tmp_path / "go").touch()
    assert roost.get([running, moving.call.remote(node_id)]) == [survivor.id] * 2
    with pytest.raises(exceptions.WorkerCrashedError, match=f"node {doomed.id} died"):
        roost.get(once)
    with pytest.raises(exceptions.ActorDiedError):
        roost.get(fixed.call.remote(int))
    assert placement_group_table(group)["state"] == "RESCHEDULING"
    spare = join()
    assert group.wait(30)
    after = {index: spare.id if node == doomed.id else node for index, node in before.items()}
    assert placement_group_table(group)["bundles_to_node_id"] == after
    assert len(list(sandbox.temporary.iterdir())) == 2


def test_objects_of_a_node_that_stopped_raise_typed_errors_unless_another_copy_exists(join):
    leaving, staying = join(), join()
    there = call.options(**on(leaving))
    only_there, copied, small = (there.remote(bytes, size) for size in (LARGE, LARGE, 5))
    owned_there = roost.get(there.remote(lambda: roost.put(5)))
    made_there = roost.get(there.remote(Caller.options(**on(staying)).remote))
    assert roost.get(made_there.call.remote(int)) == 0
    assert roost.get(call.options(**on(staying)).remote(len, copied)) == LARGE
    roost.wait([only_there, small], num_returns=2, fetch_local=False)
    pid = roost.get(there.remote(os.getpid))

    leaving.send_signal(signal.SIGINT)
    assert leaving.wait() == 0
    assert is_gone(pid)
    assert list(map(len, roost.get([copied, small]))) == [LARGE, 5]
    with pytest.raises(exceptions.ObjectLostError, match="last copy is gone"):
        roost.get(only_there)
    with pytest.raises(exceptions.ObjectLostError):
        roost.get(call.remote(len, only_there))
    with pytest.raises(exceptions.OwnerDiedError, match=leaving.id):
        roost.get(owned_there)
    with pytest.raises(exceptions.ActorDiedError, match="owner"):
        wait_until(lambda: roost.get(made_there.call.remote(int)))


def test_a_node_declared_dead_ends_its_workers_and_rejoins_under_a_new_id(join):
    raylet = join()
    actor = Caller.options(max_restarts=1, max_task_retries=1).remote()
    old_pid = roost.get(actor.call.remote(os.getpid))
    raylet.send_signal(signal.SIGSTOP)
    try:
        asked = actor.call.remote(lambda: (os.getpid(), node_id()))
        wait_until(lambda: raylet.id not in alive())
    finally:
        raylet.send_signal(signal.SIGCONT)
    new_pid, new_node = roost.get(asked)
    assert new_pid != old_pid
    assert new_node in alive() - {raylet.id}
    assert is_gone(old_pid)


def test_a_raylet_replaces_its_fork_server(join):
    raylet, actor = join(), Caller.options(max_restarts=1, max_task_retries=1).remote()
    old_pid = roost.get(actor.call.remote(os.getpid))
    (fork_server,) = psutil.Process(raylet.pid).children()
    fork_server.kill()
    wait_until(lambda: is_gone(old_pid))
    assert roost.get(actor.call.remote(lambda: "grpc" in sys.modules)) is False


@pytest.mark.parametrize("role", ["gcs", "redis"])
def test_work_goes_on_while_a_service_is_away_and_new_work_says_so(join, cluster, role):
    join()
    actor = Caller.remote()
    pid = roost.get(actor.call.remote(os.getpid))
    away = next(each["pid"] for each in cluster.status()["services"] if each["role"] == role)
    os.kill(away, signal.SIGSTOP)
    try:
        task = call.remote(abs, -1)
        wait_until(lambda: "does not answer" in roost.why(task).detail)
        assert roost.get(actor.call.remote(os.getpid)) == pid
    finally:
        os.kill(away, signal.SIGCONT)
    assert roost.get([task, actor.call.remote(os.getpid)]) == [1, pid]
