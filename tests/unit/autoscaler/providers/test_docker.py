"""Tests what the Docker provider asks for, and what it says without an engine."""

import contextlib
import http.server
import io
import json
import tarfile
import threading

import pytest
from docker.context import ContextAPI

from roost.core.model.quantities import ONE
from roost.core.model.spec import NO_FILE, NodeType
from roost.state_dir.folder import LOOPBACK, StateDir
from roost_autoscaler.providers.docker import container
from roost_autoscaler.providers.docker.engine import Engine
from roost_autoscaler.providers.docker.provider import DockerProvider
from roost_autoscaler.providers.docker.settings import ContainerSettings, settings_for
from roost_autoscaler.providers.interface import LaunchRequest, ProviderContext, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig
from roost_autoscaler.providers.launch_locations import LaunchLocations

PLAIN = ContainerSettings("roost", [], "host", None)
JOIN_CONFIG = JoinConfig("localhost:1", {"token": b"secret", "key.pem": b"private"})


@pytest.fixture(autouse=True)
def no_docker_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for name in ("DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"):
        monkeypatch.delenv(name, raising=False)


def launch(**amounts):
    return LaunchRequest("w-1", NodeType("w", {k: int(n * ONE) for k, n in amounts.items()}), "w-1")


def test_a_type_replaces_the_image_and_adds_volumes():
    own = NodeType("w", node_config_json=json.dumps({"image": "cuda", "volumes": ["b:/b"]}))
    found = settings_for(own, {"image": "roost", "volumes": ["a:/a"], "gpus": [1, "GPU-x"]})
    assert found == ContainerSettings("cuda", ["a:/a", "b:/b"], "host", [1, "GPU-x"])


@pytest.mark.parametrize(
    ("provider", "node_config", "words"),
    [
        ({}, {}, "w has no image: set provider.image"),
        ({"imag": "x"}, {}, "provider: .*`imag`.* takes image, volumes, network, gpus"),
        ({"image": "x", "gpus": 2}, {}, r"provider: Expected `array.*gpus"),
        ({"image": "x"}, {"network": "n"}, "node type w: node_config: .*`network`"),
    ],
)
def test_a_bad_setting_is_named(provider, node_config, words):
    with pytest.raises(ProviderError, match=words):
        settings_for(NodeType("w", node_config_json=json.dumps(node_config)), provider)


@pytest.mark.parametrize(
    ("amount", "listed", "taken", "picked"),
    [
        (0, None, {"0"}, []),
        (2, None, {"0", "2"}, ["1", "3"]),
        (0.5, None, set(), ["0"]),
        (2, [4, 4, "GPU-x", 5], {"5"}, ["4", "GPU-x"]),
    ],
)
def test_a_node_gets_whole_gpus_that_no_other_has(amount, listed, taken, picked):
    assert container.pick_gpus(launch(GPU=amount), PLAIN._replace(gpus=listed), taken) == picked


def test_only_a_node_with_gpus_sees_any():
    with_gpus = container.request("c", launch(GPU=2), PLAIN, JOIN_CONFIG, ["1", "3"])
    assert with_gpus["HostConfig"]["DeviceRequests"] == [
        {"DeviceIDs": ["1", "3"], "Capabilities": [["gpu"]]}
    ]
    assert container.gpus_of(with_gpus) == {"1", "3"}
    without = container.request("c", launch(CPU=1), PLAIN, JOIN_CONFIG, [])
    assert without["HostConfig"]["DeviceRequests"] == []
    assert "NVIDIA_VISIBLE_DEVICES=void" in without["Env"]


def test_on_the_hosts_network_a_node_can_resolve_itself_and_the_head():
    request = container.request("c", launch(), PLAIN, JOIN_CONFIG, [])
    assert request["HostConfig"]["ExtraHosts"] == ["w-1:127.0.0.1", "localhost:127.0.0.1"]


def test_secrets_are_files_and_not_in_the_request():
    request = container.request("c", launch(), PLAIN, JOIN_CONFIG, [])
    assert "secret" not in json.dumps(request).replace("secrets", "")
    assert "ROOST_TLS_KEY=/run/roost/key.pem" in request["Env"]
    with tarfile.open(fileobj=io.BytesIO(container.added_files(JOIN_CONFIG))) as tar:
        assert tar.extractfile("run/roost/key.pem").read() == b"private"


@pytest.mark.parametrize(
    ("status", "oom", "line", "ending"),
    [
        (137, True, "", "137 (OOMKilled): give its node type more memory"),
        (1, True, "error: the token is wrong", "status 1: the token is wrong"),
        (0, False, '{"event": "left the cluster"}', "status 0"),
        (127, False, "exec /bin/sh failed", "The image needs /bin/sh"),
    ],
)
def test_an_exit_is_put_in_words(status, oom, line, ending):
    state = {"ExitCode": status, "OOMKilled": oom, "Error": ""}
    assert container.exit_message(state, line).endswith(ending)


async def test_an_engine_that_is_not_there_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", host := f"unix://{tmp_path}/none")
    provider = DockerProvider(ProviderContext(StateDir(tmp_path), "c", LOOPBACK), NO_FILE)
    with pytest.raises(ProviderError, match=f"engine at {host}: No such file.*Start Docker"):
        await provider.instances()
    await provider.close()


@pytest.mark.parametrize(
    ("host", "certificates", "cause"),
    [
        ("nonsense://x", False, "protocol"),
        (f"tcp://{LOOPBACK}:x", False, "Port"),
        (f"tcp://{LOOPBACK}:1", True, "certificate"),
    ],
)
def test_bad_docker_variables_are_named(host, certificates, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", host)
    if certificates:
        monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path))
    with pytest.raises(ProviderError, match=f"engine at {host}: .*{cause}.*Check DOCKER_HOST"):
        Engine().containers()


def streamed(entry):
    chunk = json.dumps(entry).encode()
    return b"200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(chunk), chunk)


@contextlib.contextmanager
def engine_that_answers(reply, monkeypatch):
    """Run a fake Docker engine that answers any POST with `reply`, and then hangs up."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"ApiVersion": "1.41"}')

        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.wfile.write(b"HTTP/1.1 " + reply)

    with http.server.HTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("DOCKER_HOST", f"tcp://{LOOPBACK}:{server.server_port}")
        try:
            with contextlib.closing(Engine()) as engine:
                yield engine
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"status": "Downloading"}, "cannot reach .*Start Docker"),
        ({"error": "denied"}, "cannot pull the image x: denied"),
        ({"errorDetail": {"message": "denied"}}, "cannot pull the image x: denied"),
    ],
)
def test_a_pull_that_breaks_off_says_why(entry, words, monkeypatch):
    with (
        engine_that_answers(streamed(entry), monkeypatch) as engine,
        pytest.raises(ProviderError, match=words),
    ):
        engine.pull("x")


def test_a_recent_engines_refusal_of_a_gpu_names_the_toolkit(monkeypatch):
    refusal = b'500 Error\r\n\r\n{"message": "from CDI: no known GPU vendor found"}'
    with (
        engine_that_answers(refusal, monkeypatch) as engine,
        pytest.raises(ProviderError, match="Install the NVIDIA Container Toolkit"),
    ):
        engine.create("name", {"Image": "x"})


async def test_a_stop_in_another_docker_context_is_not_taken_for_whole(tmp_path, monkeypatch):
    for variable in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    for name in ("first", "second"):
        ContextAPI.create_context(name, host=f"unix://{tmp_path}/{name}.sock")
    context = ProviderContext(StateDir(tmp_path), "c", LOOPBACK)
    ContextAPI.set_current_context("first")
    LaunchLocations(context).record(Engine().name)
    ContextAPI.set_current_context("second")
    with pytest.raises(ProviderError, match=r"first\.sock, and this looked in .*second\.sock"):
        await DockerProvider(context, NO_FILE).release()
    ContextAPI.set_current_context("first")
    await DockerProvider(context, NO_FILE).release()
    assert LaunchLocations(context).recorded() == []
