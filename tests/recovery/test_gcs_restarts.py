"""Tests that the cluster carries on when the GCS and Redis go down under running work."""

import os
import signal

import grpc
import psutil
import pytest

from roost.rpc.call_errors import lacks_leader
from roost.rpc.channels import open_channel, token_metadata
from roost.v1.control_plane_pb2 import GetStatusRequest
from roost.v1.control_plane_pb2_grpc import ControlPlaneStub
from tests.support.control_client import Control, cluster_file, shape
from tests.support.waiting import wait_until


def pid_of(status, role):
    return next(s.pid for s in status.services if s.role == role and (s.leader or role != "gcs"))


def facts(status):
    nodes = [(node.id, node.state, dict(node.available)) for node in status.nodes]
    return nodes, [(job.id, job.state) for job in status.jobs], list(status.groups)


@pytest.mark.parametrize(
    ("role", "number", "replicas"),
    [("gcs", signal.SIGKILL, 1), ("redis", signal.SIGKILL, 1), ("gcs", signal.SIGSTOP, 2)],
    ids=["killed GCS", "killed Redis", "paused leader"],
)
def test_the_state_is_folded_again_and_work_goes_on(start_cluster, role, number, replicas):
    file = cluster_file({"resources": {"CPU": 2}, "min_workers": 1})
    cluster = start_cluster(file, "--gcs-replicas", replicas)
    control = Control(cluster.address, cluster.token)
    gate = cluster.folder / "gate"
    command = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done; echo done', str(gate)]
    job = control.SubmitJob(command=command, shape=shape(CPU=1)).job
    control.CreateGroup(bundles=[shape(CPU=1)], name="kept")
    before = control.GetStatus()

    os.kill(victim := pid_of(before, role), number)
    after = wait_until(lambda: (now := control.status()) and pid_of(now, role) != victim and now)
    if number is signal.SIGSTOP:
        os.kill(victim, signal.SIGCONT)
    assert facts(after) == facts(before)

    second = control.CreateGroup(bundles=[shape(CPU=2)]).group
    wait_until(lambda: control.group(second.id).state == "CREATED")
    gate.touch()
    *chunks, last = control.ReadJobOutput(job_id=job.id, follow=True)
    assert (b"".join(chunk.data for chunk in chunks), last.job.state) == (b"done\n", "SUCCEEDED")
    assert [node.state for node in control.GetStatus().nodes] == ["ALIVE"] * 3


def test_a_crashed_node_that_no_provider_knows_is_noticed_by_its_stream(start_cluster):
    cluster = start_cluster(cluster_file({"resources": {"CPU": 1}}))
    control = Control(cluster.address, cluster.token)
    raylet = cluster.spawn_roost("raylet", "--no-detect")
    wait_until(control.workers)
    raylet.kill()
    (dead,) = wait_until(lambda: [n for n in control.GetStatus().nodes if n.state == "DEAD"])
    assert dead.detail.startswith("its connection closed")


def test_the_head_marks_a_call_that_fails_only_for_want_of_a_leader(start_cluster):
    cluster = start_cluster(cluster_file({"resources": {"CPU": 1}}))
    gcs = psutil.Process(pid_of(Control(cluster.address, cluster.token).GetStatus(), "gcs"))
    supervisor = gcs.parent()

    def failure_at(address):
        with open_channel(address) as channel, pytest.raises(grpc.RpcError) as raised:
            metadata = token_metadata(cluster.token)
            ControlPlaneStub(channel).GetStatus(GetStatusRequest(), metadata=metadata)
        return raised.value

    supervisor.suspend()
    try:
        gcs.kill()
        assert lacks_leader(failure_at(cluster.address))
    finally:
        supervisor.resume()
    assert not lacks_leader(failure_at(f"unix:{cluster.folder}/nothing"))
