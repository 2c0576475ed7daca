"""Tests the public gRPC API, on the GCS itself and through the head raylet's relay."""

import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from roost.v1 import control_plane_pb2 as v1
from tests.support.control_client import Control, cluster_file, shape
from tests.support.waiting import wait_until

Code = grpc.StatusCode
METHODS = v1.DESCRIPTOR.services_by_name["ControlPlane"].methods


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_file({"resources": {"CPU": 2, "GPU": 1}, "min_workers": 1}))


@pytest.fixture(scope="module")
def addresses(cluster):
    services = Control(cluster.address, cluster.token).GetStatus().services
    return {"head": cluster.address} | {s.role: s.address for s in services if s.role != "redis"}


@pytest.fixture(params=["head", "gcs"])
def control(request, cluster, addresses):
    return Control(addresses[request.param], cluster.token)


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        answer = call()
        if isinstance(answer, grpc.Call):
            next(answer)
    return caught.value.code(), caught.value.details()


@pytest.mark.parametrize("role", ["head", "gcs", "autoscaler"])
def test_every_service_has_health_checks_and_reflection(cluster, addresses, role):
    control = Control(addresses[role], cluster.token)
    check = health_pb2_grpc.HealthStub(control.channel).Check
    answer = check(health_pb2.HealthCheckRequest(), metadata=control.metadata)
    assert answer.status == answer.SERVING
    assert refusal(lambda: check(health_pb2.HealthCheckRequest()))[0] is Code.UNAUTHENTICATED
    reflect = reflection_pb2_grpc.ServerReflectionStub(control.channel).ServerReflectionInfo
    question = reflection_pb2.ServerReflectionRequest(list_services="")
    (reply,) = reflect(iter([question]), metadata=control.metadata)
    names = {service.name for service in reply.list_services_response.service}
    assert "grpc.health.v1.Health" in names
    assert ("roost.v1.ControlPlane" in names) == (role != "autoscaler")


@pytest.mark.parametrize("role", ["head", "gcs"])
@pytest.mark.parametrize("token", [None, "wrong"])
def test_every_call_needs_the_token(addresses, role, token):
    control = Control(addresses[role], token)
    codes = {refusal(getattr(control, method.name))[0] for method in METHODS}
    assert codes == {Code.UNAUTHENTICATED}


def test_a_job_runs_once_however_often_it_is_submitted(control, request):
    program = "import os, sys; print(os.environ['WORD']); print('e', file=sys.stderr); sys.exit(3)"
    job = {"job_id": f"job-{request.node.callspec.id}", "env": {"WORD": "$HOME"}}
    for _ in range(2):
        control.SubmitJob(command=[sys.executable, "-c", program], shape=shape(CPU=1), **job)
    *chunks, last = control.ReadJobOutput(job_id=job["job_id"], follow=True)
    assert b"".join(chunk.data for chunk in chunks if not chunk.stderr) == b"$HOME\n"
    assert b"".join(chunk.data for chunk in chunks if chunk.stderr) == b"e\n"
    assert (last.job.state, last.job.exit_code) == ("FAILED", 3)
    assert list(control.ReadJobOutput(job_id=job["job_id"], after_cursor=last.cursor))[:-1] == []
    assert control.CancelJob(job_id=job["job_id"]).job.state == "FAILED"


def test_an_impossible_job_says_why_until_it_is_cancelled(control):
    id = control.SubmitJob(command=["true"], shape=shape(GPU=8)).job.id
    (waiting,) = control.Why(id=id[:6]).waiting
    assert (waiting.kind, waiting.reason, waiting.outlook) == ("job", "NO_NODE_TYPE", "never")
    assert "worker has GPU 1 (7 short)" in waiting.detail
    assert control.CancelJob(job_id=id).job.state == "CANCELLED"
    assert not control.Why(id=id).waiting


def test_a_group_takes_shares_of_a_device_and_gives_them_back(control):
    def free_share():
        return control.workers()[0].devices[0].available

    group = control.CreateGroup(bundles=[shape(GPU=0.3), shape(GPU=0.6)], name="pair").group
    assert (group.state, group.strategy, free_share()) == ("CREATED", "PACK", 0.1)
    again = refusal(lambda: control.CreateGroup(bundles=[shape(CPU=1)], name="pair"))
    assert again[0] is Code.ALREADY_EXISTS
    assert control.RemoveGroup(group_id=group.id).group.state == "REMOVED"
    assert free_share() == 1


def test_a_group_ends_with_its_job(control):
    job = control.SubmitJob(command=["sleep", "600"]).job
    group = control.CreateGroup(bundles=[shape(CPU=1)], job_id=job.id).group
    control.CancelJob(job_id=job.id)
    assert control.group(group.id).state == "REMOVED"


def test_watching_resumes_from_a_sequence_number(control):
    start = control.GetStatus().sequence
    live = control.WatchEvents(after_sequence=start)
    id = control.CreateGroup(bundles=[shape(CPU=1)]).group.id
    control.RemoveGroup(group_id=id)
    seen = []
    while "group_removed" not in [e.kind for b in seen for e in b.events if e.subject == id]:
        seen.append(next(live))
    live.cancel()
    assert [batch.sequence for batch in seen] == list(range(start + 1, start + 1 + len(seen)))
    kinds = [event.kind for batch in seen for event in batch.events if event.subject == id]
    assert kinds == ["group_created", "group_placed", "group_removed", "bundle_freed"]
    resumed = control.WatchEvents(after_sequence=seen[0].sequence)
    assert next(resumed) == seen[1]
    resumed.cancel()


def test_a_request_that_cannot_be_met_is_explained_until_withdrawn(control):
    control.RequestResources(shapes=[v1.ShapeCount(shape=shape(TPU=1))])
    assert [(w.kind, w.reason) for w in control.Why().waiting] == [("request", "NO_NODE_TYPE")]
    control.RequestResources()
    wait_until(lambda: not control.reasons())


@pytest.mark.parametrize(
    ("method", "fields", "code", "words"),
    [
        ("SubmitJob", {}, Code.INVALID_ARGUMENT, "needs a command"),
        ("SubmitJob", {"command": ["a\0"]}, Code.INVALID_ARGUMENT, "NUL"),
        ("SubmitJob", {"command": ["a"], "job_id": "a b"}, Code.INVALID_ARGUMENT, "not an id"),
        ("SubmitJob", {"command": ["a" * 2**21]}, Code.INVALID_ARGUMENT, "at most 1,048,576"),
        (
            "SubmitJob",
            {"command": ["a"], "shape": shape(CPU=-1)},
            Code.INVALID_ARGUMENT,
            "negative",
        ),
        ("CreateGroup", {}, Code.INVALID_ARGUMENT, "at least one bundle"),
        ("CreateGroup", {"bundles": [shape(CPU=0)]}, Code.INVALID_ARGUMENT, "bundle 0 is empty"),
        (
            "CreateGroup",
            {"bundles": [shape(GPU=1.5)]},
            Code.INVALID_ARGUMENT,
            "bundle 0: GPU is 1.5",
        ),
        ("CreateGroup", {"bundles": [shape(CPU=float("nan"))]}, Code.INVALID_ARGUMENT, "finite"),
        ("CreateGroup", {"bundles": [shape(CPU=1)], "strategy": "X"}, Code.INVALID_ARGUMENT, "'X'"),
        ("CreateGroup", {"bundles": [shape(CPU=1)], "job_id": "x"}, Code.NOT_FOUND, "no job x"),
        ("RemoveGroup", {"group_id": "nothing"}, Code.NOT_FOUND, "no group"),
        ("RemoveGroup", {}, Code.INVALID_ARGUMENT, "name a group"),
        ("CancelJob", {"job_id": "nothing"}, Code.NOT_FOUND, "no job"),
        ("ReadJobOutput", {"job_id": "nothing"}, Code.NOT_FOUND, "no job"),
        ("Why", {"id": "nothing"}, Code.NOT_FOUND, "'nothing'"),
        ("WatchEvents", {"after_sequence": 10**9}, Code.OUT_OF_RANGE, "the log ends at"),
    ],
)
def test_bad_input_gets_a_standard_status_and_its_cause(control, method, fields, code, words):
    got, details = refusal(lambda: getattr(control, method)(**fields))
    assert got is code
    assert words in details
