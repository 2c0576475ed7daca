"""Tests, on real processes, faults that users of Ray reported. The transcripts cover them too.

Each test's docstring names the report in Ray's issue tracker.
"""

import os
import signal

import psutil

from roost.local_cluster import process_records
from roost.state_dir.folder import StateDir
from tests.support.control_client import Control, cluster_file, shape
from tests.support.waiting import wait_until


def started(start_cluster, worker, **top):
    cluster = start_cluster(cluster_file(worker, **top))
    return cluster, Control(cluster.address, cluster.token)


def kill(cluster, *roles):
    for process in process_records.running(StateDir(cluster.state_dir), *roles):
        process.signal(signal.SIGKILL)
        wait_until(lambda process=process: not process.alive)


def free_cpus(control):
    return {node.id: node.available["CPU"] for node in control.workers()}


def test_removing_a_group_that_one_node_never_confirmed_frees_the_other(start_cluster):
    """ray#64693"""
    _, control = started(start_cluster, {"resources": {"CPU": 1}, "min_workers": 2}, max_workers=2)
    answers, silent = control.workers()
    os.kill(silent.pid, signal.SIGSTOP)
    half = control.CreateGroup(bundles=[shape(CPU=1)] * 2).group
    os.kill(silent.pid, signal.SIGKILL)
    control.RemoveGroup(group_id=half.id)
    assert free_cpus(control)[answers.id] == 1
    wait_until(lambda: silent.id not in free_cpus(control))
    new = control.CreateGroup(bundles=[shape(CPU=1)]).group
    assert new.state == "CREATED"
    assert not any(bundle.node_id for bundle in control.group(half.id).bundles)


def test_a_bundle_comes_back_though_its_node_misses_the_release(start_cluster):
    """ray#64696"""
    worker = {"resources": {"CPU": 4}, "min_workers": 1}
    cluster, control = started(start_cluster, worker, max_workers=1)
    (node,) = control.workers()
    script = """
import roost, time
from roost.util import placement_group
group = placement_group([{"CPU": 4}], name="held")
roost.get(roost.remote(time.sleep).options(num_cpus=4, placement_group=group).remote(600))
"""
    cluster.spawn_roost("run", cluster.write("script.py", script))
    wait_until(
        lambda: control.GetStatus().groups and psutil.Process(node.pid).children()[0].children()
    )
    os.kill(node.pid, signal.SIGSTOP)
    control.RemoveGroup(group_id="held")
    # Nobody is left who remembers sending the release.
    kill(cluster, "gcs")
    wait_until(control.status)
    assert free_cpus(control) == {node.id: 0}
    os.kill(node.pid, signal.SIGCONT)
    wait_until(lambda: free_cpus(control) == {node.id: 4})


def test_an_instance_that_vanishes_after_a_failed_removal_stops_nothing(start_cluster):
    """ray#60566"""
    cluster, control = started(start_cluster, {"resources": {"CPU": 1}}, idle_timeout_minutes=0.01)
    control.RequestResources(shapes=[{"shape": shape(CPU=1), "count": 3}])
    stuck = wait_until(lambda: len(nodes := control.workers()) == 3 and nodes)[0]
    # The provider cannot read or delete a record that is a folder.
    record = cluster.state_dir / "instances" / f"{stuck.instance_id}.json"
    record.unlink()
    record.mkdir()
    control.RequestResources(shapes=[])

    def left():
        return {each.id: each for each in control.GetStatus().instances if each.state != "ENDED"}

    wait_until(lambda: list(left()) == [stuck.instance_id])
    record.rmdir()
    wait_until(lambda: not left() and not control.workers())


def test_scaling_goes_on_after_the_whole_head_starts_again(start_cluster):
    """ray#54353"""
    worker = {"resources": {"CPU": 1}}
    cluster, control = started(start_cluster, worker, max_workers=5, idle_timeout_minutes=0.01)
    kept = control.CreateGroup(bundles=[shape(CPU=1)] * 2).group
    wait_until(lambda: control.group(kept.id).state == "CREATED")
    before = {node.id for node in control.workers()}

    kill(cluster, "gcs", "raylet", "autoscaler", "redis")
    wait_until(control.status)
    more = control.CreateGroup(bundles=[shape(CPU=1)]).group
    wait_until(lambda: control.group(more.id).state == "CREATED")
    assert before < {node.id for node in control.workers()}
    assert len(control.GetStatus().instances) == 3
    for group in (kept, more):
        control.RemoveGroup(group_id=group.id)
    wait_until(lambda: not control.workers())
