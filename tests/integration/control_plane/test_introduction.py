"""Tests what a client with only the token believes, and which Redis a name lets it trust."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography import x509

from roost.internal.introduction_pb2 import IntroduceResponse
from roost.internal.introduction_pb2_grpc import add_IntroductionServicer_to_server
from roost.local_cluster.certificates import find_or_generate, with_tls
from roost.net.addresses import is_loopback
from roost.rpc import introduction
from roost.rpc.server import Server
from roost.rpc.tls import Tls
from roost.state_dir.folder import ADDRESS, TOKEN, StateDir
from roost.state_dir.tls_switch import asked_for
from roost.store.cluster_store import ClusterStore
from roost.system.errors import ClusterError, TlsError, Unavailable
from roost_supervisor.full_disk import DiskFullServer
from tests.support import sentinel
from tests.support.certificates import Authority


@pytest.fixture(autouse=True)
def _no_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path / "empty"))
    # The servers here stand for those on other machines.
    monkeypatch.setattr(introduction, "is_loopback", lambda host: False)
    monkeypatch.setattr(introduction.channels.learned, "addresses", set())
    monkeypatch.setattr(introduction.channels.learned, "for_service", None)


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca")).issue("own", "DNS:cluster.example")


@pytest.mark.parametrize("with_certificate", [True, False])
def test_a_server_that_lacks_the_token_is_not_believed_and_never_sees_it(issued, with_certificate):
    seen = []

    class Unsigned:
        def Introduce(self, request, context):
            seen.append(f"{request}{context.invocation_metadata()}")
            return IntroduceResponse(signature=request.signature)

        GetCertificate = Introduce

    server = grpc.server(ThreadPoolExecutor(1))
    add_IntroductionServicer_to_server(Unsigned(), server)
    if with_certificate:
        pair = issued.key.read_bytes(), issued.cert.read_bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with pytest.raises(TlsError, match="cannot prove"):
            introduction.join_through(f"127.0.0.1:{port}", "the-token", to_serve=True)
    finally:
        server.stop(None).wait()
    assert len(seen) == 1 and "the-token" not in seen[0]


def test_a_service_learns_nothing_from_a_head_that_is_not_there_yet(monkeypatch):
    monkeypatch.setattr(introduction, "is_loopback", is_loopback)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match="no cluster answers"):
            introduction.join_through(f"127.0.0.1:{unheard.getsockname()[1]}", "token")
    assert introduction.channels.learned.for_service is None


def test_a_server_of_an_earlier_release_may_be_waited_out():
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with pytest.raises(Unavailable, match="earlier release"):
            introduction.credentials_for(f"127.0.0.1:{port}", "token")
    finally:
        server.stop(None).wait()


def test_another_clusters_tls_settings_do_not_count_as_asking_for_tls(tmp_path, monkeypatch):
    Tls(str(tmp_path / "ca.pem")).store(StateDir.current())
    StateDir.current().store(TOKEN, "ours")
    assert introduction.rules_out_plain_text()
    monkeypatch.setenv("ROOST_TOKEN", "theirs")
    assert not introduction.rules_out_plain_text()
    monkeypatch.setenv("ROOST_USE_TLS", "1")
    assert introduction.rules_out_plain_text()


async def test_whoever_asks_for_tls_does_not_run_without_it(monkeypatch):
    monkeypatch.setattr(introduction, "is_loopback", is_loopback)
    server = Server("token")
    await server.start()
    monkeypatch.setenv("ROOST_USE_TLS", "1")
    StateDir.current().store(ADDRESS, server.address)
    StateDir.current().store(TOKEN, "token")
    try:
        for call in (introduction.credentials_for, introduction.join_through):
            with pytest.raises(TlsError, match="has no TLS"):
                await asyncio.to_thread(call, server.address, "token")
    finally:
        await server.stop()
    with pytest.raises(TlsError, match="has no certificate"):
        Server("token")
    with pytest.raises(TlsError, match="turned off"):
        asked_for(False)


async def test_the_ca_is_sent_without_a_key_that_shares_its_file(issued, tmp_path, monkeypatch):
    (bundle := tmp_path / "bundle").write_bytes(issued.ca.read_bytes() + issued.key.read_bytes())
    with monkeypatch.context() as own:
        for name, value in (issued.env | {"ROOST_TLS_CA": str(bundle)}).items():
            own.setenv(name, value)
        server = Server("token")
    await server.start()
    try:
        found = await asyncio.to_thread(introduction.credentials_for, server.address, "token")
    finally:
        await server.stop()
    assert (found.roots, found.name) == (issued.ca.read_bytes().strip(), "cluster.example")


async def test_a_named_redis_needs_that_name_under_that_ca_alone(issued, tmp_path, monkeypatch):
    if not sentinel.has_tls():
        pytest.skip("this build of Redis has no TLS")
    generated = find_or_generate(StateDir(tmp_path / "home"), "127.0.0.1")
    # The machine trusts the server's CA, as it does every public one.
    monkeypatch.setenv("SSL_CERT_FILE", str(issued.ca))
    with sentinel.Server(tmp_path, "tls-auth-clients no", tls=issued) as server:
        url = f"redis://:{sentinel.IN_URL}@127.0.0.1:{server.port}"
        right = Tls(str(issued.ca), name="cluster.example")
        await (await ClusterStore.connect(with_tls(url, right), "id")).close()
        for wrong in (Tls(right.ca, name="other.example"), Tls(generated.ca, name=right.name)):
            with pytest.raises(ClusterError, match="is not trusted"):
                await ClusterStore.connect(with_tls(url, wrong), "id")


async def test_a_full_disk_is_named_over_tls_and_the_unix_socket(sandbox):
    tls, problem = find_or_generate(StateDir(sandbox.state_dir), "::1"), "No space left on device"
    path = sandbox.folder / "socket"
    servers = [
        DiskFullServer(("127.0.0.1", 0), problem, tls.server_context()),
        DiskFullServer(path, problem),
    ]
    url = with_tls(f"redis://:word@127.0.0.1:{servers[0].server_address[1]}", tls)
    try:
        for local_socket in ("", str(path)):
            with pytest.raises(ClusterError, match="disk"):
                await ClusterStore.connect(url, "id", local_socket)
    finally:
        for server in servers:
            server.close()


def test_a_generated_certificate_is_valid_on_a_clock_that_is_behind(tmp_path):
    tls = find_or_generate(StateDir(tmp_path / "a folder"), "10.0.0.5")
    found = x509.load_pem_x509_certificate(tls.roots())
    assert found.not_valid_before_utc.year == 2000
    assert Tls(tls.ca, tls.cert, tls.key, "10.0.0.5").checked_name() == "10.0.0.5"
