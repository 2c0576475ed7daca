"""Tests the autoscaler with the process provider. tests/scenarios tests its decisions."""

import os
import signal

import psutil

from roost.v1.control_plane_pb2 import ShapeCount
from tests.support.control_client import Control, cluster_file, shape
from tests.support.waiting import wait_until


def autoscaler_pid(control):
    return next((s.pid for s in control.GetStatus().services if s.role == "autoscaler"), None)


def test_a_request_brings_nodes_up_to_the_cap_and_they_leave_with_its_job(start_cluster):
    worker = {"resources": {"CPU": 2}, "min_workers": 1, "max_workers": 3, "idle_timeout_s": 0.2}
    cluster = start_cluster(cluster_file(worker))
    control = Control(cluster.address, cluster.token)
    job = control.SubmitJob(command=["sleep", "600"]).job
    control.RequestResources(job_id=job.id, shapes=[ShapeCount(shape=shape(CPU=1), count=100)])
    wait_until(lambda: len(control.workers()) == 3)
    pids = [node.pid for node in control.workers()]
    control.CancelJob(job_id=job.id)
    wait_until(lambda: sum(map(psutil.pid_exists, pids)) == 1)
    wait_until(
        lambda: (
            sorted(i.state for i in control.GetStatus().instances) == ["ENDED", "ENDED", "RUNNING"]
        )
    )


def test_a_restarted_autoscaler_adopts_its_nodes_and_replaces_one_that_dies(start_cluster):
    cluster = start_cluster(cluster_file({"resources": {"CPU": 1}, "max_workers": 2}))
    control = Control(cluster.address, cluster.token)
    id = control.CreateGroup(bundles=[shape(CPU=1)] * 2).group.id
    lost, kept = wait_until(lambda: (g := control.group(id)).state == "CREATED" and g.bundles)
    os.kill(old := autoscaler_pid(control), signal.SIGKILL)
    wait_until(lambda: autoscaler_pid(control) not in (None, old))
    os.kill(next(n.pid for n in control.workers() if n.id == lost.node_id), signal.SIGKILL)
    wait_until(lambda: control.group(id).bundles[0].node_id not in ("", lost.node_id))
    assert control.group(id).bundles[1] == kept
    assert len(control.GetStatus().instances) == 3


def test_a_silent_autoscaler_and_a_failing_launch_are_the_reasons(start_cluster):
    cluster = start_cluster(cluster_file({"resources": {"CPU": 1}}))
    control = Control(cluster.address, cluster.token)
    os.kill(pid := autoscaler_pid(control), signal.SIGSTOP)
    id = control.CreateGroup(bundles=[shape(CPU=1)]).group.id
    wait_until(lambda: control.reasons() == ["AUTOSCALER_DOWN"])
    # A file where the provider keeps its records makes every launch fail.
    obstacle = cluster.state_dir / "instances"
    obstacle.touch()
    os.kill(pid, signal.SIGCONT)
    (waiting,) = wait_until(
        lambda: [w for w in control.Why().waiting if w.reason == "LAUNCH_FAILING"]
    )
    assert "cannot start a raylet" in waiting.detail
    assert "The next try is in" in waiting.detail
    obstacle.unlink()
    wait_until(lambda: control.group(id).state == "CREATED")
