"""Tests how Ray is reached: addresses, versions, its token and TLS, and the command line."""

import asyncio
import http.server
import socket
import threading

import grpc
import pytest

from roost.core.model.errors import InvalidInput
from roost.ray_cluster import connection as calls
from roost.rpc.server import Server
from roost.system.errors import ClusterError
from roost.v1.status_pb2 import Waiting
from tests.ray_cluster.replay import HERE
from tests.support.certificates import Authority

TOKEN = "ray-secret-1234"


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("ray://127.0.0.1:10001", "Ray Client's"),
        ("http://me:hunter2@127.0.0.1:8265", "the dashboard's"),
        ("127.0.0.1", "has no port"),
        ("127.0.0.1:99999", "not a port"),
        ("", "not a host and a port"),
    ],
)
def test_an_address_that_is_not_the_gcs_s(why, address, words):
    with pytest.raises(InvalidInput, match=f"{words}.*HOST:6379") as error:
        why(address)
    assert "hunter2" not in str(error.value)


def test_nothing_listens(why):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(
            ClusterError, match=r"nothing listens there.*ray\.init\(\) picks a port"
        ):
            why(f"127.0.0.1:{bound.getsockname()[1]}")


def test_the_dashboard_s_port(why):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(ClusterError, match="dashboard's"):
                why(f"127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


def test_another_grpc_server(replay, why):
    ray = replay("nothing_waits")
    ray.drop(calls.VERSION)
    with pytest.raises(ClusterError, match="is not the GCS of a Ray"):
        why(ray)


async def test_a_roost_address(why):
    server = Server("roost-secret")
    await server.start()
    try:
        with pytest.raises(ClusterError, match="is a Roost cluster"):
            await asyncio.to_thread(why, server.address)
    finally:
        await server.grpc.stop(None)


@pytest.mark.parametrize("version", ["2.9.3", "2.99.0", "3.0.0.dev0", ""])
def test_an_unknown_version(replay, why, version):
    ray = replay("nothing_waits")
    ray.reply(calls.VERSION).version = version
    with pytest.raises(ClusterError, match=rf"{version}.*tested with Ray 2\.60"):
        why(ray)


def test_a_near_version_is_read_with_a_warning(replay, sandbox):
    ray = replay("nothing_waits")
    ray.reply(calls.VERSION).version = "2.59.1"
    done = sandbox.roost("why", "--ray", ray.address)
    assert "Nothing is waiting." in done.stdout
    assert done.stderr.startswith("warning: this is Ray 2.59.1")


def test_another_cluster_s_file_is_a_warning(replay, sandbox):
    file = HERE / "clusters/fractional.yaml"
    done = sandbox.roost("why", "--ray", replay("uneven_bundles").address, "--cluster", file)
    assert done.stderr.startswith("warning: The cluster file is left out")
    assert "node ffff..0001" in done.stdout


def test_the_token_is_found_where_ray_finds_it(replay, why, monkeypatch, tmp_path):
    ray = replay("leftover_shares", token=TOKEN)
    monkeypatch.setenv("ROOST_TOKEN", "roost-secret")
    with pytest.raises(ClusterError, match="needs its token: set RAY_AUTH_TOKEN"):
        why(ray)
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text(f"{TOKEN}\r\n", "utf-16")
    # This reason takes the raylet's reply too.
    assert why(ray, "leftover")["waiting"][0]["reason"] == "RAY_MISSED_LAUNCH"
    assert set(ray.headers) == {None, f"Bearer {TOKEN}"}

    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "other"))
    with pytest.raises(InvalidInput, match="other, which cannot be read"):
        why(ray)
    (tmp_path / "other").write_text("wrong-secret")
    with pytest.raises(ClusterError, match=r"refused the token from .*other$"):
        why(ray)
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    assert why(ray)["waiting"]


def test_the_token_is_not_sent_unasked(replay, why, monkeypatch):
    ray = replay("busy")
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    why(ray)
    assert set(ray.headers) == {None}


def test_tls(replay, why, monkeypatch, tmp_path):
    issued = Authority(tmp_path).issue("ray")
    pair = issued.key.read_bytes(), issued.cert.read_bytes()
    credentials = grpc.ssl_server_credentials([pair], issued.ca.read_bytes(), True)
    ray = replay("leftover_shares", credentials=credentials)
    with pytest.raises(ClusterError, match="RAY_USE_TLS=1"):
        why(ray)
    monkeypatch.setenv("RAY_USE_TLS", "1")
    monkeypatch.setenv("RAY_TLS_CA_CERT", str(issued.ca))
    monkeypatch.setenv("RAY_TLS_SERVER_KEY", str(issued.key))
    with pytest.raises(InvalidInput, match="set RAY_TLS_SERVER_CERT too"):
        why(ray)
    monkeypatch.setenv("RAY_TLS_SERVER_CERT", str(issued.cert))
    assert why(ray, "leftover")["waiting"][0]["reason"] == "RAY_MISSED_LAUNCH"


def test_the_json_has_every_field_of_why(replay, why):
    (entry,) = why(replay("max_workers"))["waiting"]
    assert set(entry) == {*Waiting.DESCRIPTOR.fields_by_name, "assignment"}


def test_the_page_shows_the_assignment_and_keeps_names_as_text(replay, sandbox):
    ray = replay("fractional_gpus")
    ray.reply(calls.GROUPS).groups[0].name = "[red]\x1b[2J"
    page = sandbox.roost(
        "why", "--ray", ray.address, "--cluster", HERE / "clusters/fractional.yaml"
    )
    assert r"RAY_MISSED_PLACEMENT (stuck): group [red]\x1b[2J" in page.stdout
    assert page.stdout.index("0.7 of GPU 1") < page.stdout.index("Not seen:")


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--cluster", "x.yaml"], "needs --ray"), (["--ray", "127.0.0.1", "--at", "5m"], "--at")],
)
def test_options_that_do_not_go_together(sandbox, options, words):
    done = sandbox.roost("why", *options)
    assert (done.returncode, words in done.stderr) == (2, True)
