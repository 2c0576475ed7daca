"""Tests `roost stop`, and what the next `roost up` makes of the state that it keeps."""

import os
import signal
import sys

import pytest

import roost
from roost.local_cluster import process_records
from roost.state_dir.folder import StateDir
from tests.support.control_client import Control, shape
from tests.support.driving import Caller, cluster_of, driving, node_id, script
from tests.support.waiting import wait_until

FILE = cluster_of({"CPU": 1}, worker={"CPU": 2, "worker": 2})
SERVE = """
    import sys
    from roost import serve

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    def greet():
        return "hello"

    if sys.argv[1:]:
        serve.start(proxy_location="Disabled")
        serve.run(greet.bind(), route_prefix=None)
    print(serve.get_app_handle("default").remote().result())
"""


def kill(cluster, *roles):
    for role in roles:
        (process,) = process_records.running(StateDir(cluster.state_dir), role)
        process.signal(signal.SIGKILL)
        wait_until(lambda process=process: not process.alive)


def test_work_resumes_after_stop_and_up(start_cluster):
    cluster = start_cluster(FILE)
    control = Control(cluster.address, cluster.token)
    group = control.CreateGroup(bundles=[shape(worker=1)], name="kept").group
    assert cluster.run(*script(cluster, SERVE), "deploy").stdout.split()[-1] == "hello"
    with driving(cluster, namespace="kept"):
        # The actor starts on the worker, and the head is free to take it as the worker ends.
        in_the_way = control.CreateGroup(bundles=[shape(CPU=1)]).group
        actor = Caller.options(name="a", lifetime="detached", max_restarts=1, num_cpus=1).remote()
        assert roost.get(actor.call.remote(node_id)) != node_id()
        control.RemoveGroup(group_id=in_the_way.id)
        once = Caller.options(name="once", lifetime="detached", num_cpus=0).remote()
        roost.get(once.call.remote(node_id))
    running = control.SubmitJob(command=["sleep", "600"], shape=shape(worker=1)).job
    waiting = control.SubmitJob(command=["true"], shape=shape(worker=1)).job
    wait_until(lambda: any(process.name() == "sleep" for process in cluster.processes()))

    done = cluster.roost("stop", "--force")
    assert done.returncode == 0
    ended = [line.partition("end for good: ")[2] for line in done.stderr.splitlines()]
    assert ended == ["once", f"{running.id} ({running.name})"]
    assert "`roost up FILE` resumes it" in done.stdout
    wait_until(lambda: not cluster.processes())
    assert cluster.json("stop") == {"stopped": False}
    for command in ("status", "history"):
        done = cluster.roost(command)
        assert done.returncode == 1 and "is stopped: resume it" in done.stderr
    joining = cluster.run(sys.executable, "-c", "import roost; roost.init('auto')")
    assert "is stopped. `roost up FILE` resumes it" in joining.stderr

    cluster.up(FILE)
    control = Control(cluster.address, cluster.token)
    wait_until(lambda: control.group(group.id).state == "CREATED")
    for job, state in ((running, "FAILED"), (waiting, "SUCCEEDED")):
        assert list(control.ReadJobOutput(job_id=job.id, follow=True))[-1].job.state == state
    with driving(cluster, namespace="kept"):
        assert roost.get(roost.get_actor("a").call.remote(abs, -1)) == 1
    assert cluster.run(*script(cluster, SERVE)).stdout.split()[-1] == "hello"
    assert "the cluster was shut down" in cluster.roost("history").stdout


@pytest.mark.parametrize("killed", [["supervisor"], ["supervisor", "autoscaler", "gcs", "redis"]])
def test_stop_ends_what_a_crash_has_left(start_cluster, killed):
    cluster = start_cluster(FILE)
    job = cluster.json("submit", "--", "echo", "kept")
    kill(cluster, *killed)
    assert cluster.json("stop") == {"stopped": True}
    wait_until(lambda: not cluster.processes())
    cluster.up(FILE)
    assert cluster.roost("logs", job["id"]).stdout == "kept\n"


def test_an_interrupted_stop_finishes_and_a_node_joined_by_hand_is_named(start_cluster):
    cluster = start_cluster(cluster_of({"CPU": 0}))
    elsewhere = {"ROOST_HOME": str(cluster.folder / "other"), "ROOST_TOKEN": cluster.token}
    raylet = cluster.spawn_roost("raylet", "--address", cluster.address, env=elsewhere)
    (node,) = wait_until(Control(cluster.address, cluster.token).workers)
    assert f"pid {raylet.pid} on" in cluster.roost("stop").stderr
    cluster.up(cluster.file.read_text())
    assert cluster.roost("submit", "--cpu", 1, "--", "true").returncode == 0
    assert [each.id for each in Control(cluster.address, cluster.token).workers()] == [node.id]

    state_dir = StateDir(cluster.state_dir)
    stopping = cluster.spawn_roost("stop")
    wait_until(lambda: not process_records.running(state_dir, "autoscaler"), interval_s=0.01)
    os.killpg(stopping.pid, signal.SIGINT)
    assert "Traceback" not in stopping.communicate()[1]
    wait_until(lambda: not process_records.running(state_dir))
    assert "Deleted the stopped cluster" in cluster.roost("down").stdout


def test_stop_touches_no_cluster_but_the_state_directorys(sandbox):
    assert sandbox.json("stop") == {"stopped": False}
    assert not sandbox.state_dir.exists()
    remote = sandbox.roost("stop", env={"ROOST_ADDRESS": "127.0.0.1:1"})
    assert remote.returncode == 1 and "run `roost stop` where it was started" in remote.stderr
    composed = sandbox.roost("stop", env={"ROOST_STOP_COMMAND": "docker compose down --volumes"})
    assert composed.returncode == 1 and "To keep its state" in composed.stderr
    assert sandbox.roost("stop", "some-job").returncode == 2
