"""Tests that `init` joins the right cluster, also after a fork, and prints no secret or escape."""

import fcntl
import os
import signal
import subprocess
import threading
from pathlib import Path

import cloudpickle
import pytest

import roost
from roost import protocol as p
from roost.sdk.client import runtime
from roost.sdk.client.waiters import WaitCondition, Waiter
from roost.sdk.driver import discovery
from roost.state_dir.folder import ADDRESS, CLUSTER_ID, TOKEN, StateDir
from tests.support.driving import call, cluster_of, driving, script
from tests.support.redis import taken_port
from tests.support.waiting import wait_until

FORKS = """
    import multiprocessing, pytest, roost

    def job():
        return roost.get_runtime_context().get_job_id()

    def child():
        assert not roost.is_initialized()
        with pytest.raises(roost.exceptions.RaySystemError, match="call init"):
            task.remote()
        with roost.init():
            assert task.remote().future().result(30) == job() != parent_job
            with pytest.raises(ValueError, match="process that forked"):
                roost.get(kept)

    roost.init()
    task, parent_job = roost.remote(job), job()
    kept = task.remote()
    kept.future().result()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert roost.get([kept, task.remote()]) == [parent_job] * 2
    print(process.exitcode)
"""


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 2}), "--dashboard")


@pytest.fixture
def state_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path))
    monkeypatch.setattr(discovery, "HEAD_TIMEOUT_S", 0.2)
    monkeypatch.setattr(discovery, "_UNSUPERVISED_HEAD_TIMEOUT_S", 0.2)
    return StateDir(tmp_path)


@pytest.mark.parametrize(
    "first_use",
    [
        "from roost import put; put(1)",
        "from roost.util import get_node_ip_address; get_node_ip_address()",
        "from roost.autoscaler.sdk import request_resources; request_resources()",
        "from roost import serve; serve.status()",
        f"import pickle; pickle.loads({cloudpickle.dumps(roost.remote(lambda: 1))!r}).remote()",
    ],
    ids=["roost", "util", "autoscaler", "serve", "pickle"],
)
def test_the_first_call_connects_however_roost_was_reached(cluster, first_use):
    source = f"{first_use}; import roost; print(roost.is_initialized())"
    done = cluster.run(*script(cluster, source))
    assert done.stdout == "True\n", done.stderr


def test_a_worker_loads_neither_the_drivers_code_nor_grpc(cluster):
    source = """
        import sys, roost

        @roost.remote
        def loaded():
            roost.get(roost.put(1))
            return [name for name in sys.modules if name.startswith(("roost.sdk.driver", "grpc"))]

        print(roost.get(loaded.remote()))
    """
    done = cluster.run(*script(cluster, source))
    assert done.stdout == "[]\n", done.stderr


def test_as_ray_takes_no_module_of_the_sdks_from_the_current_folder(cluster, tmp_path):
    (tmp_path / "queue.py").write_text("raise SystemExit('the wrong queue')")
    path = script(cluster, "import ray; print(ray.get(ray.put(1)))")[-1]
    done = cluster.roost("run", "--as-ray", path, cwd=tmp_path)
    assert done.stdout == "1\n", done.stderr


def test_a_forked_child_starts_a_job_of_its_own(cluster):
    done = cluster.run(*script(cluster, FORKS))
    assert done.stdout == "0\n", done.stderr


def test_a_forked_child_of_a_remote_driver_is_told_why_it_cannot(cluster):
    done = cluster.run(*script(cluster, FORKS), env={"TMPDIR": str(cluster.folder)})
    assert done.stdout == "1\n" and "multiprocessing's 'spawn'" in done.stderr, done.stderr


def test_the_dashboards_key_is_in_its_link_and_in_no_repr(cluster):
    source = "import roost; c = roost.init(); print(c.dashboard_url); print(c, vars(c))"
    link, shown = cluster.run(*script(cluster, source)).stdout.splitlines()
    assert link.partition("key=")[2] not in shown


def test_names_reach_a_drivers_terminal_with_their_escapes_written_out(cluster, capfd):
    def said():
        lines.append(capfd.readouterr())
        return "".join(each.out + each.err for each in lines)

    name, lines = "a\x1b[2Jb", []
    with driving(cluster):
        never = call.options(name=name, num_gpus=1).remote(print)
        roost.get(call.options(name=name).remote(print, "hello"))
        wait_until(lambda: "hello" in said() and "is waiting" in said())
        roost.cancel(never)
    assert "\x1b" not in said() and said().count(r"a\x1b[2Jb") >= 2


def test_a_callback_that_fails_or_blocks_leaves_nobody_waiting(cluster):
    with driving(cluster):
        session, ref = runtime.session(), call.remote(int)
        session.ask_ahead(p.Ping(), lambda answer: 1 / 0)
        session.watch([ref._id], Waiter(WaitCondition(1, fetch=True), lambda: 1 / 0))
        assert roost.get(ref) == 0

        gate, released = cluster.folder / "gate", threading.Event()
        first = call.remote(lambda: wait_until(gate.exists)).future()
        first.add_done_callback(lambda _: released.wait())
        gate.touch()
        try:
            first.result(30)
            assert call.remote(int).future().result(30) == 0
        finally:
            released.set()


def test_init_waits_for_a_head_that_restarts(cluster):
    source = "import roost; roost.init; print(); input(); print(roost.init()['address'])"
    driver = cluster.spawn(*script(cluster, source), stdin=subprocess.PIPE)
    driver.stdout.readline()
    os.kill(cluster.status()["nodes"][0]["pid"], signal.SIGKILL)
    assert driver.communicate("\n")[0].strip() == cluster.address


def test_init_raises_if_a_starting_cluster_gets_no_head(state_dir):
    with state_dir.lock_file.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ConnectionError, match=r"still starting.*roost down.*address='local'"):
            roost.put(1)


def test_init_raises_at_an_address_that_a_dead_cluster_left(state_dir):
    with taken_port() as port:
        for setting, value in ((ADDRESS, f"127.0.0.1:{port}"), (TOKEN, "t"), (CLUSTER_ID, "c")):
            state_dir.store(setting, value)
        with pytest.raises(ConnectionError, match=r"roost up FILE.*address='local'"):
            roost.init()


def test_a_scripts_own_cluster_is_announced_beside_a_stopped_one_and_kept_from_sweeps(sandbox):
    StateDir(sandbox.state_dir).store(CLUSTER_ID, "stopped")
    source = "import os, roost; roost.init(); print(os.environ['ROOST_INHERITED_HOME']); input()"
    driver = sandbox.spawn(*script(sandbox, source), stdin=subprocess.PIPE)
    own_state_dir = Path(driver.stdout.readline().strip())
    folder = os.open(own_state_dir, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(folder)
    # A cleaner of temporary files ignores the lock. The services must end even if it removes their
    # records.
    for record in (own_state_dir / "processes").iterdir():
        record.unlink()
    assert "is stopped, so this script starts a separate one" in driver.communicate("\n")[1]
    wait_until(lambda: not sandbox.processes())
