"""Tests clusters that other machines can reach: their TLS, how they are joined, and resumes."""

import shlex
import signal
import socket
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from roost.local_cluster import process_records
from roost.state_dir.folder import StateDir
from roost_supervisor.redis_server import find_program
from tests.support.certificates import Authority
from tests.support.control_client import cluster_file
from tests.support.own_network import HOST, own_network
from tests.support.sentinel import IN_URL, Server, has_tls
from tests.support.waiting import wait_until

FILE = cluster_file({"resources": {"CPU": 1}})
# A large value crosses from the joined node to the head, and then to the driver.
SCRIPT = """
import roost
from roost.util.state import list_nodes
roost.init()
made = roost.remote(resources={"far": 1}, num_cpus=0)(lambda: bytes(1_000_000)).remote()
print(len(roost.get(made)), len(list_nodes(filters=[("state", "=", "ALIVE")])))
"""


@pytest.fixture(autouse=True)
def _network():
    if not has_tls():
        pytest.skip("this build of Redis has no TLS")
    with own_network():
        yield


def copied(command):
    """Split a printed command into its variables and the words after its program."""
    words = shlex.split(command)
    variables = dict(word.split("=", 1) for word in words if word.startswith("ROOST_"))
    return variables, words[len(variables) + 1 :]


def join(cluster, other_machine):
    variables, words = copied(cluster.json("invite")["node"])
    raylet = other_machine.spawn_roost(*words, "--resources", '{"far": 1}', env=variables)
    wait_until(lambda: raylet.poll() is not None or far_nodes(cluster))
    assert raylet.poll() is None, raylet.stderr.read()
    return raylet


def far_nodes(cluster):
    nodes = cluster.status()["nodes"]
    return [node for node in nodes if node["type"] != "head" and node["state"] == "ALIVE"]


def drive(cluster, other_machine):
    variables, words = copied(cluster.json("invite")["driver"])
    other_machine.write("script.py", SCRIPT)
    done = other_machine.run(sys.executable, *words, env=variables)
    assert done.stdout.startswith("1000000 "), done.stderr


def redis_url(cluster):
    return urlsplit((cluster.state_dir / "redis-url").read_text())


def answers_in_the_clear(url):
    with socket.create_connection((url.hostname, url.port), 30) as connection:
        connection.sendall(b"PING\r\n")
        try:
            return connection.recv(100).startswith(b"-NOAUTH")
        except ConnectionResetError:
            return False


def restart(cluster, *options):
    """Stop the head, which leaves a node that was joined by hand, and return `up`'s result."""
    assert cluster.roost("stop").returncode == 0
    return cluster.roost("up", cluster.file, "--no-dashboard", "--host", HOST, *options)


@pytest.mark.parametrize("own_certificate", [False, True])
def test_all_is_encrypted_and_the_token_is_enough_to_join(
    start_cluster, sandbox, tmp_path, own_certificate
):
    env = Authority(tmp_path).issue("own", "DNS:*.nodes.example").env if own_certificate else {}
    cluster = start_cluster(FILE, "--host", HOST, env=env)
    url = redis_url(cluster)
    assert url.scheme == "rediss" and not answers_in_the_clear(url)
    raylet = join(cluster, sandbox)
    drive(cluster, sandbox)
    job = "submit", "--resource=far=1", "--", sys.executable, "-m", "roost_cli", "why"
    assert cluster.roost(*job).returncode == 0
    assert not list(sandbox.folder.rglob("*.key"))

    def redis_ports(pid):
        return {each.raddr.port for each in psutil.Process(pid).net_connections() if each.raddr}

    assert url.port in redis_ports(raylet.pid)
    for local in process_records.running(StateDir(cluster.state_dir), "gcs", "raylet"):
        assert url.port not in redis_ports(local.pid)
    wrong = {"ROOST_ADDRESS": cluster.address, "ROOST_TOKEN": "wrong"}
    assert "refused the token" in sandbox.roost("status", env=wrong).stderr

    done = restart(cluster)
    assert (done.returncode, "unencrypted" in done.stderr) == (0, False), done.stderr
    assert "invite" in done.stdout and cluster.token not in done.stdout
    drive(cluster, sandbox)


def test_an_unencrypted_cluster_resumes_as_it_was_until_asked(start_cluster, sandbox):
    cluster = start_cluster(FILE, "--host", HOST, "--no-tls")
    url, raylet = redis_url(cluster), join(cluster, sandbox)
    assert answers_in_the_clear(url)
    # The last release did not store this.
    (cluster.state_dir / "head-host").unlink()
    done = restart(cluster)
    assert done.returncode == 0 and "its token and all of its traffic" in done.stderr
    assert redis_url(cluster) == url
    drive(cluster, sandbox)

    raylet.send_signal(signal.SIGINT)
    raylet.wait(30)
    done = restart(cluster, "--tls")
    assert (done.returncode, "unencrypted" in done.stderr) == (0, False), done.stderr
    assert not answers_in_the_clear(redis_url(cluster))
    assert restart(cluster, "--no-tls").returncode == 0
    assert redis_url(cluster) == url and not (cluster.state_dir / "tls-ca").exists()


def test_a_redis_without_tls_is_refused_and_the_cluster_stays_as_it_was(start_cluster):
    cluster = start_cluster(FILE)
    url, path = redis_url(cluster), cluster.env["PATH"]
    # It fails as such a build does, and is otherwise the real one.
    script = f'! grep -q tls-port "$1" && exec {find_program()} "$1"; echo no TLS support; exit 1'
    cluster.write("redis-server", f"#!/bin/sh\n{script}\n").chmod(0o755)
    cluster.env["PATH"] = f"{cluster.folder}:{path}"
    done = restart(cluster)
    assert done.returncode == 1 and "--no-tls" in done.stderr
    assert redis_url(cluster) == url and not (cluster.state_dir / "tls-ca").exists()

    cluster.env["PATH"] = path
    assert restart(cluster).returncode == 0
    assert redis_url(cluster).scheme == "rediss"


def test_a_users_own_plain_redis_is_warned_of(sandbox, tmp_path):
    file = sandbox.write("cluster.yaml", FILE)
    with Server(tmp_path, f"bind 127.0.0.1 {HOST}") as redis:
        env = {"ROOST_REDIS_URL": f"redis://:{IN_URL}@{HOST}:{redis.port}"}
        done = sandbox.roost("up", file, "--no-dashboard", "--host", HOST, env=env)
        assert done.returncode == 0 and "write rediss in ROOST_REDIS_URL" in done.stderr
        assert (sandbox.state_dir / "tls-ca").exists()
        assert sandbox.roost("down").returncode == 0


@pytest.mark.parametrize(("switch", "is_https"), [("", True), ("0", False)])
def test_a_scripts_own_dashboard_has_tls_beyond_loopback(sandbox, switch, is_https):
    script = f"import roost; print(roost.init(num_cpus=1, dashboard_host={HOST!r}).dashboard_url)"
    done = sandbox.run(sys.executable, "-c", script, env={"ROOST_USE_TLS": switch})
    assert (done.returncode, done.stdout.startswith("https://")) == (0, is_https), done.stderr
