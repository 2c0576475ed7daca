"""Tests one cluster with TLS and debug logs: who gets in, and where secrets must never show."""

import subprocess
import sys

import grpc
import pytest
import redis
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from roost import protocol as p
from roost.internal import calls_pb2, raylet_pb2
from roost.protocol.wire import Unpacker, pack
from roost.rpc.channels import WRONG_TOKEN, open_channel
from roost.rpc.tls import Tls
from roost.sdk.client.transport import SocketTransport
from roost.state_dir.folder import StateDir
from roost.system.errors import TlsError
from roost.v1 import control_plane_pb2 as v1
from roost.v1.control_plane_pb2_grpc import ControlPlaneStub
from tests.support.certificates import Authority
from tests.support.control_client import cluster_file
from tests.support.waiting import wait_until

TOKEN, WRONG, VALUE = "the-secret-token", "a-wrong-secret-token", "a-secret-value"
RIGHT = [("authorization", f"Bearer {TOKEN}")]
# A driver that cannot see the raylet's socket comes by gRPC, and large values cross between nodes.
SCRIPT = f"""
import os, roost
roost.init(runtime_env={{"env_vars": {{"KEY": "{VALUE}"}}}})
make = roost.remote(lambda: os.environ["KEY"].encode() * 100_000)
print(len(roost.get(make.remote())))
"""


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    file = cluster_file({"resources": {"CPU": 2}, "min_workers": 1})
    env = {"ROOST_TOKEN": TOKEN, "ROOST_LOG_LEVEL": "debug"}
    return start_module_cluster(file, "--tls", env=env)


@pytest.fixture(scope="module")
def plane(cluster):
    with open_channel(cluster.address, StateDir(cluster.state_dir)) as channel:
        yield ControlPlaneStub(channel)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


def servers(plane):
    status = plane.GetStatus(v1.GetStatusRequest(), metadata=RIGHT, timeout=30)
    found = [each.address for each in (*status.services, *status.nodes)]
    assert [each.role for each in status.services] == ["redis", "gcs", "autoscaler"]
    assert len(status.nodes) == 2
    return found[1:]


def from_afar(cluster, **env):
    elsewhere = cluster.folder / "elsewhere"
    elsewhere.mkdir(exist_ok=True)
    places = dict.fromkeys(("ROOST_HOME", "TMPDIR"), str(elsewhere))
    return places | {"ROOST_ADDRESS": cluster.address} | env


def methods_of(channel):
    """Return the methods that this server lists, and those of any Roost server, listed or not."""
    ask = reflection_pb2.ServerReflectionRequest(list_services="")
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    (reply,) = stub.ServerReflectionInfo(iter([ask]), metadata=RIGHT, timeout=30)
    pool = descriptor_pool.Default()
    services = {pool.FindServiceByName(s.name) for s in reply.list_services_response.service}
    for module in (v1, calls_pb2, raylet_pb2, health_pb2):
        services.update(module.DESCRIPTOR.services_by_name.values())
    return [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]


def test_every_call_of_every_server_needs_the_token(cluster, plane):
    wrong = ("", "Bearer ", f"Bearer {WRONG}", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", TOKEN)
    for address in servers(plane):
        with open_channel(address, StateDir(cluster.state_dir)) as channel:
            methods = methods_of(channel)
            assert {"/grpc.health.v1.Health/Watch", "/roost.internal.Gcs/Discover"} < set(methods)
            for method in methods:
                for metadata in ([], *([("authorization", value)] for value in wrong)):
                    call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30)
                    with pytest.raises(grpc.RpcError):
                        next(call)
                    assert (call.code().name, call.details()) == ("UNAUTHENTICATED", WRONG_TOKEN)


def test_a_raylets_socket_needs_the_token(cluster):
    options = p.JobOptions("host", (), "", False, True, False, priority=0)
    hellos = [p.Attach(token, "", "name", "space", options, {}, "") for token in ("", WRONG)]
    for first in (*hellos, p.Goodbye("no hello at all")):
        transport = SocketTransport.find(cluster.address, str(cluster.temporary))
        transport.send(pack([first]))
        replies = Unpacker().feed(b"".join(iter(transport.receive, b"")))
        transport.close()
        assert replies == [p.Goodbye(WRONG_TOKEN, wrong_token=True)]


def test_no_server_speaks_in_the_clear(plane):
    for address in servers(plane):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            with pytest.raises(grpc.RpcError) as raised:
                channel.unary_unary("/grpc.health.v1.Health/Check")(b"", 30, RIGHT)
            assert raised.value.code() is grpc.StatusCode.UNAVAILABLE


def test_work_runs_over_tls_and_no_secret_shows(cluster, plane, authority):
    trusting = from_afar(cluster, ROOST_TLS_CA=(cluster.state_dir / "tls-ca").read_text())
    driver = cluster.spawn(sys.executable, cluster.write("script.py", SCRIPT), env=trusting)
    command = [sys.executable, "-m", "roost_cli", "why"]
    for id, words in (("good", command), ("bad", ["/no/such/program"])):
        job = v1.SubmitJobRequest(job_id=id, command=words, env={"KEY": VALUE})
        plane.SubmitJob(job, metadata=RIGHT)
    with pytest.raises(grpc.RpcError) as refused:
        plane.SubmitJob(v1.SubmitJobRequest(command=["a"], env={"K": f"{VALUE}\0"}), metadata=RIGHT)
    url = (cluster.state_dir / "redis-url").read_text()
    by_redis = {
        "ROOST_REDIS_URL": url,
        "ROOST_CLUSTER_ID": (cluster.state_dir / "cluster-id").read_text(),
    }
    joining = "raylet", "--address", cluster.address
    failures = {
        "refused the token": cluster.spawn_roost(*joining, env={"ROOST_TOKEN": WRONG}),
        "refused the password": cluster.spawn_roost(
            "gcs", env={"ROOST_REDIS_URL": url.replace("@", f"{VALUE}@")}
        ),
        "refused the token: set": cluster.spawn_roost(
            "status", env=from_afar(cluster, ROOST_TOKEN=WRONG)
        ),
        "uses TLS": cluster.spawn_roost("raylet", env=from_afar(cluster, **by_redis)),
        "is not trusted under": cluster.spawn(
            sys.executable,
            "-c",
            "import roost; roost.init()",
            env=from_afar(cluster, ROOST_TLS_CA=str(authority.ca)),
        ),
    }
    shown = [refused.value.details(), command_lines(cluster)]
    for words, process in failures.items():
        shown.append("".join(process.communicate(timeout=30)))
        assert process.returncode and words in shown[-1]
    assert driver.communicate(timeout=60) == (f"{len(VALUE) * 100_000}\n", "")

    def ended():
        status = plane.GetStatus(v1.GetStatusRequest(), metadata=RIGHT)
        states = {job.id: job.state for job in status.jobs if job.command}
        return status if not {"PENDING", "RUNNING"} & set(states.values()) else None

    status = wait_until(ended)
    assert {job.id: job.exit_code == 0 for job in status.jobs if job.command} == {
        "good": True,
        "bad": False,
    }
    for batch in plane.WatchEvents(v1.WatchEventsRequest(), metadata=RIGHT, timeout=30):
        shown.append(str(batch))
        if batch.sequence == status.sequence:
            break
    shown += [str(status), command_lines(cluster)]
    shown += [file.read_text() for file in (cluster.state_dir / "logs").iterdir()]
    key = Tls.of_state_dir(StateDir(cluster.state_dir)).key_and_cert()[0].decode().splitlines()[1]
    secrets = TOKEN, WRONG, key, url.partition("@")[0].rpartition(":")[2]
    assert [secret for secret in (*secrets, VALUE) if secret in "\n".join(shown)] == []
    # The log must keep a job's environment in order to start it, but nothing else.
    with redis.Redis.from_url(url) as client:
        stored = str([client.xrange(name) for name in client.scan_iter(_type="stream")])
    assert VALUE in stored
    assert [secret for secret in secrets if secret in stored] == []


def command_lines(cluster):
    pids = ",".join(str(process.pid) for process in cluster.processes())
    return subprocess.run(
        ["ps", "-ww", "-o", "args", "-p", pids], capture_output=True, text=True
    ).stdout


def test_the_state_dirs_secrets_are_private(cluster):
    for path in (
        cluster.state_dir / "token",
        cluster.state_dir / "redis-url",
        cluster.state_dir / Tls.of_state_dir(StateDir(cluster.state_dir)).key,
    ):
        assert path.stat().st_mode & 0o777 == 0o600


def test_a_server_with_another_name_is_refused(cluster):
    tls = Tls(Tls.of_state_dir(StateDir(cluster.state_dir)).ca, name="other.example")
    assert "not valid for the name other.example" in str(tls.mismatch(cluster.address))


def test_a_plain_server_is_named_as_such(authority):
    server = grpc.server(None)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        assert "does not use TLS" in str(Tls(str(authority.ca)).mismatch(address))
    finally:
        server.stop(None).wait()
    assert Tls(str(authority.ca)).mismatch(address) is None


def test_each_fault_in_the_files_is_named(authority, tmp_path, monkeypatch):
    expired = authority.issue("expired", days=0)
    good, other = authority.issue("good", "DNS:*.nodes.example"), Authority(tmp_path).issue("other")

    def outcome(**changes):
        for name, value in (good.env | {"ROOST_TLS_NAME": ""}).items():
            monkeypatch.setenv(name, str(changes.get(name.rpartition("_")[2].lower(), value)))
        try:
            return Tls.current().checked_name()
        except TlsError as error:
            return str(error)

    assert outcome() == "roost.nodes.example"
    assert outcome(name="a.nodes.example") == "a.nodes.example"
    assert "is not valid for the name b.example" in outcome(name="b.example")
    assert outcome(ca="") == "ROOST_TLS_CERT is set, so set ROOST_TLS_CA too"
    assert "needs ROOST_TLS_KEY" in outcome(key="")
    assert "needs ROOST_TLS_CERT and ROOST_TLS_KEY" in outcome(cert="", key="")
    assert (
        outcome(key="/no/key") == "cannot read ROOST_TLS_KEY (/no/key): No such file or directory"
    )
    assert outcome(cert=tmp_path) == f"cannot read ROOST_TLS_CERT ({tmp_path}): Is a directory"
    assert "holds no PEM certificate" in outcome(cert=good.key)
    assert "holds no PEM certificate" in outcome(ca=good.key)
    assert "holds no PEM private key" in outcome(key=good.cert)
    assert "is not the key of" in outcome(key=other.key)
    assert "is not trusted under ROOST_TLS_CA" in outcome(ca=other.ca)
    assert outcome(key=good.key.read_text()).endswith("give the file's path")
    wait_until(lambda: "certificate has expired" in outcome(cert=expired.cert, key=expired.key))


def test_up_refuses_a_bad_certificate_and_keeps_nothing(sandbox, authority):
    file = sandbox.write("cluster.yaml", cluster_file({"resources": {"CPU": 1}}))
    done = sandbox.roost("up", file, env=authority.issue("up").env | {"ROOST_TLS_KEY": "missing"})
    assert done.returncode == 1
    assert "cannot read ROOST_TLS_KEY" in done.stderr
    assert not list(sandbox.state_dir.glob("t*"))
